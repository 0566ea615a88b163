// One sparse memfd that the driver and all executors of a run map whole, so that an offset names the same
// bytes everywhere. Only the driver allocates in it, and keeps the accounting in private memory, because an
// executor may be killed at any instruction. Safe from any thread.
#pragma once

#include "base/list.h"
#include "memory/buffer.h"

typedef struct dfrt_arena {
  dfrt_link link;
  char* base;
  uint64_t size;
  int descriptor;  // -1 once it is closed
  dfrt_list gaps;  // by address
  dfrt_list blocks;
} dfrt_arena;

// NULL if the system refuses.
dfrt_arena* dfrt_arena_create(uint64_t memory_limit);
// Maps the arena in an executor for the life of the process, and closes the descriptor.
char* dfrt_arena_map(int descriptor, uint64_t* size);
// Gives back the address space of all but its blocks, which may outlive the run by far.
void dfrt_arena_close(dfrt_arena* arena);
// Call this once no block is left.
void dfrt_arena_destroy(dfrt_arena* arena);

// Returns zeroed pages, in a buffer of which only `bytes` is set. NULL if the arena is full or closed.
dfrt_buffer* dfrt_arena_take(dfrt_arena* arena, uint64_t size);
void dfrt_arena_give(dfrt_buffer* block);

static inline uint64_t dfrt_arena_offset(const dfrt_arena* arena, const void* address) {
  return (uint64_t)((const char*)address - arena->base);
}
