#include "memory/pool.h"

#include <stdlib.h>

#include "base/sync.h"
#include "base/tuning.h"
#include "memory/header.h"

// Four classes to each doubling, so a buffer wastes at most a fifth of its room. Class 0 has no bytes.
#define LINE 64
#define MAX_SIZE ((uint64_t)1 << 46)
#define CLASS_COUNT 160

typedef struct free_header {
  struct free_header* next;
} free_header;

struct dfrt_pool {
  dfrt_spin_lock lock;
  unsigned fork_count;
  bool has_creator;
  bool caches;
  uint64_t peak_bytes;
  dfrt_pool_stats stats;  // its used_bytes are without the charges
  atomic_ullong charged_bytes;
  uint64_t exempt_arena_bytes;
  // Newest first: its pages are mapped, and likely in the cache.
  dfrt_buffer* free_buffers[CLASS_COUNT][DFRT_SHARED + 1];
  dfrt_arena* arena;
  dfrt_borrow borrow;
  free_header* free_headers;
  uint32_t free_header_count;
  dfrt_copies copies;
};

static uint8_t class_of(uint64_t size) {
  const uint64_t lines = (size + LINE - 1) / LINE;
  if (lines <= 8) return (uint8_t)lines;
  const int shift = 61 - __builtin_clzll(lines - 1);
  return (uint8_t)(4 * (uint64_t)shift + ((lines - 1) >> shift) + 1);
}

static uint64_t bytes_of(uint8_t size_class) {
  const uint64_t lines =
      size_class <= 8 ? size_class : (uint64_t)((size_class - 1) % 4 + 5) << ((size_class - 1) / 4 - 1);
  return sizeof(dfrt_buffer) + lines * LINE;
}

// NULL unless AddressSanitizer is in the process, as it is for a sanitized UDF.
__attribute__((weak, visibility("default"))) void __asan_poison_memory_region(const volatile void*, size_t);
__attribute__((weak, visibility("default"))) void __asan_unpoison_memory_region(const volatile void*, size_t);

// Tells AddressSanitizer a buffer's true size. Rounding up and recycling would otherwise hide an access past
// a tensor's end, or after its release.
static void expose(dfrt_buffer* buffer, uint64_t size) {
  if (__asan_poison_memory_region == NULL || buffer->storage != DFRT_ON_HEAP) return;
  __asan_poison_memory_region(buffer + 1, bytes_of(buffer->size_class) - sizeof *buffer);
  __asan_unpoison_memory_region(buffer + 1, size);
}

dfrt_pool* dfrt_pool_create(uint64_t limit) {
  dfrt_pool* pool = calloc(1, sizeof *pool);
  if (pool == NULL) return NULL;
  pool->fork_count = dfrt_fork_count;
  pool->has_creator = pool->caches = true;
  pool->stats.limit = limit < MAX_SIZE ? limit : MAX_SIZE;
  return pool;
}

dfrt_copies* dfrt_pool_copies(dfrt_pool* pool) { return &pool->copies; }

static _Thread_local dfrt_copies* const* thread_copies;
void dfrt_count_thread_copies_in(dfrt_copies* const* slot) { thread_copies = slot; }

void dfrt_count_copy(dfrt_pool* pool, dfrt_copies* copies, uint64_t bytes) {
  if (copies == NULL && thread_copies != NULL) copies = *thread_copies;
  // When a UDF calls another run, its copies count there as a caller's.
  if (copies == NULL || copies->pool != pool) copies = &pool->copies;
  atomic_fetch_add_explicit(&copies->count, 1, memory_order_relaxed);
  atomic_fetch_add_explicit(&copies->bytes, bytes, memory_order_relaxed);
}

void dfrt_pool_share(dfrt_pool* pool, dfrt_arena* arena) { pool->arena = arena; }
void dfrt_pool_borrow_from(dfrt_pool* pool, dfrt_borrow borrow) { pool->borrow = borrow; }

DFRT_NOINLINE static void destroy(dfrt_pool* pool) {
  if (pool->arena != NULL) dfrt_arena_destroy(pool->arena);
  free(pool);
}

static void unlock_or_free(dfrt_pool* pool) {
  const bool is_unused = !pool->has_creator && pool->stats.live_buffers + pool->stats.live_messages == 0;
  dfrt_spin_unlock(&pool->lock);
  if (is_unused) destroy(pool);
}

DFRT_NOINLINE static void free_buffer(dfrt_buffer* buffer) {
  if (buffer->storage == DFRT_SHARED) {
    dfrt_arena_give(buffer);
  } else {
    free(buffer);
  }
}

// Takes free buffers out, the largest first, until no more than `keep` bytes are cached.
DFRT_NOINLINE static dfrt_buffer* evict(dfrt_pool* pool, uint64_t keep) {
  dfrt_buffer* evicted = NULL;
  for (int size_class = CLASS_COUNT - 1; size_class >= 0 && pool->stats.cached_bytes > keep;) {
    dfrt_buffer** lists = pool->free_buffers[size_class];
    dfrt_buffer* buffer = lists[lists[DFRT_SHARED] != NULL ? DFRT_SHARED : DFRT_ON_HEAP];
    if (buffer == NULL) {
      size_class--;
      continue;
    }
    lists[buffer->storage] = buffer->next;
    pool->stats.cached_bytes -= bytes_of(buffer->size_class);
    buffer->next = evicted;
    evicted = buffer;
  }
  return evicted;
}

DFRT_NOINLINE static void free_chain(dfrt_buffer* buffer) {
  while (buffer != NULL) {
    dfrt_buffer* next = buffer->next;
    free_buffer(buffer);
    buffer = next;
  }
}

DFRT_NOINLINE void dfrt_pool_trim(dfrt_pool* pool, bool final) {
  dfrt_spin_acquire(&pool->lock);
  if (final) pool->caches = false;
  dfrt_buffer* evicted = evict(pool, 0);
  pool->peak_bytes = pool->stats.used_bytes;
  free_header* header = pool->free_headers;
  pool->free_headers = NULL;
  pool->free_header_count = 0;
  dfrt_spin_unlock(&pool->lock);

  free_chain(evicted);
  if (final && pool->arena != NULL) dfrt_arena_close(pool->arena);
  while (header != NULL) {
    free_header* next = header->next;
    free(header);
    header = next;
  }
}

void dfrt_pool_release(dfrt_pool* pool) {
  dfrt_pool_trim(pool, true);
  dfrt_spin_acquire(&pool->lock);
  pool->has_creator = false;
  unlock_or_free(pool);
}

dfrt_pool_stats dfrt_pool_read_stats(dfrt_pool* pool) {
  dfrt_spin_acquire(&pool->lock);
  dfrt_pool_stats stats = pool->stats;
  dfrt_spin_unlock(&pool->lock);
  stats.used_bytes += atomic_load_explicit(&pool->charged_bytes, memory_order_relaxed);
  return stats;
}

static uint64_t cache_budget(const dfrt_pool* pool) {
  const uint64_t wanted = pool->peak_bytes > DFRT_POOL_CACHE_BYTES ? pool->peak_bytes : DFRT_POOL_CACHE_BYTES;
  const uint64_t room = pool->stats.limit - pool->stats.used_bytes;
  return wanted < room ? wanted : room;
}

DFRT_NOINLINE static dfrt_buffer* make_buffer(dfrt_pool* pool, uint8_t size_class, dfrt_storage storage) {
  if (storage == DFRT_ON_HEAP) return aligned_alloc(LINE, bytes_of(size_class));
  const uint64_t size = bytes_of(size_class) - sizeof(dfrt_buffer);
  dfrt_buffer* buffer = dfrt_arena_take(pool->arena, size);
  if (buffer != NULL) return buffer;
  // Cached blocks may be fragmenting the arena, so free them and try again.
  dfrt_pool_trim(pool, false);
  return dfrt_arena_take(pool->arena, size);
}

// With the lock, which it releases.
static dfrt_buffer* refuse(dfrt_pool* pool, uint64_t used_bytes) {
  pool->stats.used_at_refusal = used_bytes;
  dfrt_spin_unlock(&pool->lock);
  return NULL;
}

static dfrt_buffer* allocate(dfrt_pool* pool, uint64_t size, dfrt_storage storage) {
  dfrt_spin_acquire(&pool->lock);
  if (size > pool->stats.limit - pool->stats.used_bytes) return refuse(pool, pool->stats.used_bytes);
  if (!pool->caches) storage = DFRT_ON_HEAP;
  pool->stats.live_buffers++;
  pool->stats.used_bytes += size;
  if (pool->stats.used_bytes > pool->peak_bytes) pool->peak_bytes = pool->stats.used_bytes;

  const uint8_t size_class = class_of(size);
  dfrt_buffer* buffer = pool->free_buffers[size_class][storage];
  if (buffer != NULL) {
    pool->free_buffers[size_class][storage] = buffer->next;
    pool->stats.cached_bytes -= bytes_of(size_class);
    // The next one was often freed on another core.
    dfrt_prefetch(buffer->next, sizeof *buffer + 16);
    dfrt_spin_unlock(&pool->lock);
  } else {
    // Only a miss makes the pool grow, so this is where it is bounded.
    dfrt_buffer* evicted = evict(pool, cache_budget(pool));
    pool->stats.allocations++;
    dfrt_spin_unlock(&pool->lock);
    free_chain(evicted);
    buffer = make_buffer(pool, size_class, storage);
  }
  if (buffer == NULL) {
    dfrt_spin_acquire(&pool->lock);
    pool->stats.live_buffers--;
    return refuse(pool, pool->stats.used_bytes -= size);
  }
  *buffer = (dfrt_buffer){.pool = pool,
                          .bytes = storage == DFRT_SHARED ? buffer->bytes : buffer + 1,
                          .size = size,
                          .drop = dfrt_buffer_recycle,
                          .references = 1,
                          .size_class = size_class,
                          .storage = (uint8_t)storage};
  expose(buffer, size);
  return buffer;
}

dfrt_buffer* dfrt_buffer_alloc(dfrt_pool* pool, uint64_t size) {
  if (size <= DFRT_INLINE_BYTES || pool->borrow == NULL)
    return allocate(pool, size, size > DFRT_INLINE_BYTES && pool->arena != NULL ? DFRT_SHARED : DFRT_ON_HEAP);
  uint64_t used_bytes = 0;
  dfrt_buffer* buffer = pool->borrow(pool, size, &used_bytes);
  if (buffer != NULL) return buffer;
  dfrt_spin_acquire(&pool->lock);
  return refuse(pool, used_bytes);
}

dfrt_buffer* dfrt_buffer_alloc_local(dfrt_pool* pool, uint64_t size) {
  return allocate(pool, size, DFRT_ON_HEAP);
}

dfrt_buffer* dfrt_buffer_foreign(dfrt_pool* pool, dfrt_storage storage, void* owner,
                                 void (*drop)(dfrt_buffer*)) {
  dfrt_buffer* buffer = allocate(pool, 0, DFRT_ON_HEAP);
  if (buffer != NULL) {
    buffer->storage = (uint8_t)storage;
    buffer->owner = owner;
    buffer->drop = drop;
  }
  return buffer;
}

void dfrt_buffer_charge(dfrt_buffer* buffer, uint64_t size) {
  if (dfrt_buffer_has(buffer, DFRT_BUFFER_CHARGED)) return;
  buffer->size = size;
  // A payload smaller than a header (which is not counted either) is not worth the atomic operations.
  if (size < sizeof(dflow_msg)) return;
  atomic_fetch_add_explicit(&buffer->pool->charged_bytes, size, memory_order_relaxed);
  // Release: whoever discharges it must see the size.
  atomic_fetch_or_explicit(&buffer->flags, DFRT_BUFFER_CHARGED, memory_order_release);
}

void dfrt_buffer_discharge(dfrt_buffer* buffer) {
  // Of two threads that get here, only the one that clears the flag subtracts.
  if (dfrt_buffer_has(buffer, DFRT_BUFFER_CHARGED) &&
      atomic_fetch_and(&buffer->flags, (uint8_t)~DFRT_BUFFER_CHARGED) & DFRT_BUFFER_CHARGED) {
    atomic_fetch_sub_explicit(&buffer->pool->charged_bytes, buffer->size, memory_order_relaxed);
  }
}

bool dfrt_buffer_exempt(dfrt_buffer* buffer) {
  dfrt_pool* pool = buffer->pool;
  dfrt_buffer_discharge(buffer);
  if (buffer->size_class == 0 || pool->fork_count != dfrt_fork_count) return true;
  const uint64_t arena_bytes = buffer->storage == DFRT_SHARED ? buffer->size : 0;
  dfrt_spin_acquire(&pool->lock);
  const bool was_exempt = dfrt_buffer_has(buffer, DFRT_BUFFER_EXEMPT);
  // The arena has a fixed size, and most of what it has beyond the limit is for rounding and gaps.
  const bool has_room = pool->exempt_arena_bytes + arena_bytes <= pool->stats.limit / 2;
  if (!was_exempt && has_room) {
    atomic_fetch_or_explicit(&buffer->flags, DFRT_BUFFER_EXEMPT, memory_order_relaxed);
    pool->stats.used_bytes -= buffer->size;
    pool->exempt_arena_bytes += arena_bytes;
  }
  dfrt_spin_unlock(&pool->lock);
  return was_exempt || has_room;
}

DFRT_NOINLINE DFRT_HOT void dfrt_buffer_recycle(dfrt_buffer* buffer) {
  dfrt_pool* pool = buffer->pool;
  if (pool->fork_count != dfrt_fork_count) return;
  dfrt_buffer_discharge(buffer);
  const bool is_exempt = dfrt_buffer_has(buffer, DFRT_BUFFER_EXEMPT);
  // A foreign buffer never owned the bytes that its size described.
  if (buffer->size_class == 0) buffer->size = 0;
  if (buffer->size_class == 0 || buffer->storage != DFRT_SHARED) buffer->storage = DFRT_ON_HEAP;
  atomic_store_explicit(&buffer->flags, 0, memory_order_relaxed);
  expose(buffer, 0);
  const uint64_t size = buffer->size;
  dfrt_spin_acquire(&pool->lock);
  if (is_exempt && buffer->storage == DFRT_SHARED) pool->exempt_arena_bytes -= size;
  // Callers may have kept far more buffers than the run will need again, so cache those only within budget.
  if (pool->caches && (!is_exempt || pool->stats.cached_bytes + size <= cache_budget(pool))) {
    dfrt_buffer** list = &pool->free_buffers[buffer->size_class][buffer->storage];
    buffer->next = *list;
    *list = buffer;
    pool->stats.cached_bytes += bytes_of(buffer->size_class);
  } else {
    // Free the buffer while it still counts as live, which keeps the arena alive.
    dfrt_spin_unlock(&pool->lock);
    free_buffer(buffer);
    dfrt_spin_acquire(&pool->lock);
  }
  pool->stats.live_buffers--;
  if (!is_exempt) pool->stats.used_bytes -= size;
  unlock_or_free(pool);
}

// The headers that this thread has recycled last. They still count as live, which keeps their pool alive.
static _Thread_local struct {
  dfrt_pool* pool;
  free_header* first;
  uint32_t room;
} at_hand;

DFRT_NOINLINE static void* take_header(dfrt_pool* pool) {
  dfrt_spin_acquire(&pool->lock);
  free_header* header = pool->free_headers;
  if (header != NULL) {
    pool->free_headers = header->next;
    pool->free_header_count--;
    dfrt_prefetch(header->next, DFRT_MSG_HOT_BYTES);
  } else {
    header = malloc(sizeof(dflow_msg));
    pool->stats.allocations++;
  }
  if (header != NULL) pool->stats.live_messages++;
  dfrt_spin_unlock(&pool->lock);
  return header;
}

DFRT_NOINLINE static void return_header(dfrt_pool* pool, void* memory) {
  if (pool->fork_count != dfrt_fork_count) return;
  free_header* header = memory;
  dfrt_spin_acquire(&pool->lock);
  pool->stats.live_messages--;
  const bool is_kept = pool->caches && pool->free_header_count < DFRT_POOL_CACHE_HEADERS;
  if (is_kept) {
    header->next = pool->free_headers;
    pool->free_headers = header;
    pool->free_header_count++;
  }
  unlock_or_free(pool);
  if (!is_kept) free(header);
}

void* dfrt_header_alloc(dfrt_pool* pool) {
  free_header* header = at_hand.first;
  if (header == NULL || at_hand.pool != pool) return take_header(pool);
  at_hand.first = header->next;
  at_hand.room++;
  return header;
}

void dfrt_header_recycle(dfrt_pool* pool, void* memory) {
  if (at_hand.room == 0 || !pool->caches || (at_hand.first != NULL && at_hand.pool != pool)) {
    return_header(pool, memory);
    return;
  }
  *(free_header*)memory = (free_header){at_hand.first};
  at_hand.first = memory;
  at_hand.pool = pool;
  at_hand.room--;
}

void dfrt_keep_headers_at_hand(bool keeps) {
  while (at_hand.first != NULL) return_header(at_hand.pool, dfrt_header_alloc(at_hand.pool));
  at_hand.room = keeps ? DFRT_HEADERS_AT_HAND : 0;
}
