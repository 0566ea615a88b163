// Counted buffers, and the pool that recycles them and message headers. Safe from any thread.
//
// A pool outlives its run for as long as anything from it does: results belong to the caller.
#pragma once

#include "memory/arena.h"
#include "memory/buffer.h"

typedef struct dfrt_pool_stats {
  uint64_t limit;
  uint64_t live_buffers;
  uint64_t live_messages;
  uint64_t used_bytes;  // allocated or charged, and not exempt
  uint64_t cached_bytes;
  uint64_t allocations;      // from the system
  uint64_t used_at_refusal;  // by the whole run
} dfrt_pool_stats;

// Counts the copies of payloads that one node has made, for statistics.
typedef struct dfrt_copies {
  const dfrt_pool* pool;  // of that node's run
  atomic_ullong count;
  atomic_ullong bytes;
} dfrt_copies;

// The copies that callers made, outside any node.
dfrt_copies* dfrt_pool_copies(dfrt_pool* pool);
// Says where this thread keeps the counter of the node whose code it is running. `*slot` is NULL between
// calls.
void dfrt_count_thread_copies_in(dfrt_copies* const* slot);
// Counts one copy in `copies`; if that is NULL, for the node that this thread is running, or else for the
// callers.
void dfrt_count_copy(dfrt_pool* pool, dfrt_copies* copies, uint64_t bytes);

dfrt_pool* dfrt_pool_create(uint64_t limit);
// From now on its large buffers are in the arena, which it takes.
void dfrt_pool_share(dfrt_pool* pool, dfrt_arena* arena);
// In an executor, large buffers are leased from the driver. A refusal sets `used_bytes` to the run's use.
typedef dfrt_buffer* (*dfrt_borrow)(dfrt_pool* pool, uint64_t size, uint64_t* used_bytes);
void dfrt_pool_borrow_from(dfrt_pool* pool, dfrt_borrow borrow);
// Gives up the creator's reference.
void dfrt_pool_release(dfrt_pool* pool);
// Gives free memory back to the system. After a `final` trim nothing more is cached.
void dfrt_pool_trim(dfrt_pool* pool, bool final);
dfrt_pool_stats dfrt_pool_read_stats(dfrt_pool* pool);

// NULL at the pool's limit.
dfrt_buffer* dfrt_buffer_alloc(dfrt_pool* pool, uint64_t size);
// For the runtime's own data, which no other process is to see.
dfrt_buffer* dfrt_buffer_alloc_local(dfrt_pool* pool, uint64_t size);
// A buffer for memory, or an object, that the pool does not own.
dfrt_buffer* dfrt_buffer_foreign(dfrt_pool* pool, dfrt_storage storage, void* owner,
                                 void (*drop)(dfrt_buffer*));
void dfrt_buffer_recycle(dfrt_buffer* buffer);

// Counts the memory that a foreign buffer keeps alive, unless it is counted already. That memory exists, so
// refusing it would free nothing: a charge makes senders wait, and never makes an allocation fail.
void dfrt_buffer_charge(dfrt_buffer* buffer, uint64_t size);
void dfrt_buffer_discharge(dfrt_buffer* buffer);
// Stops counting a buffer that a caller now keeps. False if it is in the arena, which has no room for more of
// those.
bool dfrt_buffer_exempt(dfrt_buffer* buffer);

// Memory for one dflow_msg, uninitialised.
void* dfrt_header_alloc(dfrt_pool* pool);
void dfrt_header_recycle(dfrt_pool* pool, void* header);
// Gives back the headers that this thread has kept for itself, and says whether it is to keep any from now
// on.
void dfrt_keep_headers_at_hand(bool keeps);
