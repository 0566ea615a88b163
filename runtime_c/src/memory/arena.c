#include "memory/arena.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/resources.h"
#include "base/sync.h"
#include "base/tuning.h"
#include "memory/fork_copy.h"

typedef struct span {
  dfrt_link link;
  char* start;
  uint64_t size;
} span;

typedef struct block {
  span span;
  dfrt_arena* arena;
  void* snapshot;  // its private copy, during a fork
  dfrt_buffer buffer;
} block;

// The pool recycles blocks, so this lock is taken only when one is created or freed.
static dfrt_lock lock;
static dfrt_list arenas;

static uint64_t page_size(void) { return (uint64_t)sysconf(_SC_PAGESIZE); }
static uint64_t whole_pages(uint64_t size) { return (size + page_size() - 1) / page_size() * page_size(); }

// A forked child gets a copy of each block that the host has an array over, and loses the rest.
static void snapshot_before_fork(void) {
  dfrt_acquire(&lock);
  DFRT_EACH(dfrt_arena, arena, &arenas) {
    DFRT_EACH(block, each, &arena->blocks) {
      each->snapshot = dfrt_buffer_has(&each->buffer, DFRT_BUFFER_SHOWN)
                           ? dfrt_fork_copy_take(each->span.start, each->span.size)
                           : NULL;
    }
  }
}

static void discard_snapshots(void) {
  DFRT_EACH(dfrt_arena, arena, &arenas) {
    DFRT_EACH(block, each, &arena->blocks) dfrt_fork_copy_discard(each->snapshot, each->span.size);
  }
  dfrt_unlock(&lock);
}

static void adopt_snapshots(void) {
  DFRT_EACH(dfrt_arena, arena, &arenas) {
    if (arena->descriptor >= 0) {
      close(arena->descriptor);
      munmap(arena->base, arena->size);
    }
    DFRT_EACH(block, each, &arena->blocks) {
      munmap(each->span.start, each->span.size);
      dfrt_fork_copy_adopt(each->snapshot, each->span.start, each->span.size);
    }
  }
  arenas = (dfrt_list){0};
  lock = (dfrt_lock){0};
}

static void install_fork_handlers(void) {
  pthread_atfork(snapshot_before_fork, discard_snapshots, adopt_snapshots);
}

static char* map(int descriptor, uint64_t size) {
  char* base = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, descriptor, 0);
  if (base == MAP_FAILED) return NULL;
  // A core dump would fill every hole, and a crash would take minutes to be seen.
  madvise(base, size, MADV_DONTDUMP);
  return base;
}

dfrt_arena* dfrt_arena_create(uint64_t memory_limit) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, install_fork_handlers);

  const uint64_t usable = dfrt_usable_memory("");
  const uint64_t size =
      whole_pages(DFRT_ARENA_SLACK * dfrt_smaller(memory_limit, usable) + DFRT_ARENA_RING_BYTES);
  dfrt_arena* arena = calloc(1, sizeof *arena);
  span* all = malloc(sizeof *all);
  dfrt_acquire(&lock);
  const int descriptor = arena != NULL && all != NULL ? memfd_create("dflowc", MFD_CLOEXEC) : -1;
  char* base = descriptor >= 0 && ftruncate(descriptor, (off_t)size) == 0 ? map(descriptor, size) : NULL;
  if (base != NULL) {
    *arena = (dfrt_arena){.base = base, .size = size, .descriptor = descriptor};
    *all = (span){.start = base, .size = size};
    dfrt_list_append(&arena->gaps, all);
    dfrt_list_append(&arenas, arena);
  }
  dfrt_unlock(&lock);
  if (base != NULL) return arena;
  if (descriptor >= 0) close(descriptor);
  free(all);
  free(arena);
  return NULL;
}

char* dfrt_arena_map(int descriptor, uint64_t* size) {
  struct stat status;
  char* base = fstat(descriptor, &status) == 0 ? map(descriptor, *size = (uint64_t)status.st_size) : NULL;
  close(descriptor);
  return base;
}

void dfrt_arena_close(dfrt_arena* arena) {
  dfrt_acquire(&lock);
  if (arena->descriptor >= 0) close(arena->descriptor);
  arena->descriptor = -1;
  for (span* gap; (gap = dfrt_list_pop(&arena->gaps)) != NULL; free(gap)) munmap(gap->start, gap->size);
  dfrt_unlock(&lock);
}

void dfrt_arena_destroy(dfrt_arena* arena) {
  dfrt_arena_close(arena);
  dfrt_acquire(&lock);
  dfrt_list_remove(&arenas, arena);
  dfrt_unlock(&lock);
  free(arena);
}

// First fit, which keeps the blocks together and the free space in one piece.
static char* cut_from_gap(dfrt_arena* arena, uint64_t size) {
  DFRT_EACH(span, gap, &arena->gaps) {
    if (gap->size < size) continue;
    char* start = gap->start;
    gap->start += size;
    if ((gap->size -= size) == 0) {
      dfrt_list_remove(&arena->gaps, gap);
      free(gap);
    }
    return start;
  }
  return NULL;
}

dfrt_buffer* dfrt_arena_take(dfrt_arena* arena, uint64_t size) {
  block* taken = aligned_alloc(_Alignof(block), sizeof *taken);
  if (taken == NULL) return NULL;
  size = whole_pages(size);
  dfrt_acquire(&lock);
  char* start = cut_from_gap(arena, size);
  *taken = (block){.span = {.start = start, .size = size}, .arena = arena, .buffer.bytes = start};
  if (start != NULL) dfrt_list_append(&arena->blocks, taken);
  // Commit the pages now, so that a shortage is an error here and not a SIGBUS at the first write.
  int refusal = start != NULL ? EINTR : ENOMEM;
  while (refusal == EINTR)
    refusal = posix_fallocate(arena->descriptor, (off_t)dfrt_arena_offset(arena, start), (off_t)size);
  dfrt_unlock(&lock);
  if (refusal == 0) return &taken->buffer;
  if (start != NULL) {
    dfrt_arena_give(&taken->buffer);
  } else {
    free(taken);
  }
  return NULL;
}

static void join_if_adjacent(dfrt_arena* arena, span* first, span* second) {
  if (first == NULL || second == NULL || first->start + first->size != second->start) return;
  first->size += second->size;
  dfrt_list_remove(&arena->gaps, second);
  free(second);
}

void dfrt_arena_give(dfrt_buffer* buffer) {
  block* given = (block*)((char*)buffer - offsetof(block, buffer));
  dfrt_arena* arena = given->arena;
  // The block's record is reused for the gap, so that freeing never allocates.
  span* gap = &given->span;
  madvise(gap->start, gap->size, MADV_REMOVE);
  dfrt_acquire(&lock);
  dfrt_list_remove(&arena->blocks, given);
  if (arena->descriptor < 0) {
    munmap(gap->start, gap->size);
    free(given);
  } else {
    span* next = dfrt_list_first(&arena->gaps);
    while (next != NULL && next->start < gap->start) next = (span*)next->link.next;
    dfrt_list_insert_before(&arena->gaps, next, gap);
    join_if_adjacent(arena, gap, next);
    join_if_adjacent(arena, (span*)gap->link.previous, gap);
  }
  dfrt_unlock(&lock);
}
