// Counted buffers, and the pool that recycles them and message headers. Safe from any thread.
//
// A pool outlives its run for as long as anything from it does: results belong to the caller.
#ifndef DFRT_POOL_H_
#define DFRT_POOL_H_

#include <dflow/udf.h>
#include <stdatomic.h>

typedef struct dfrt_pool dfrt_pool;
typedef dflow_node dfrt_replica;

typedef struct dfrt_arena dfrt_arena;

typedef enum dfrt_storage {
  DFRT_ON_HEAP,     // its bytes follow the header
  DFRT_SHARED,      // in the arena
  DFRT_VIEW,        // a part of the buffer `owner`
  DFRT_FETCHED,     // an enclosure from another host, which the interpreter's `owner` keeps alive
  DFRT_STORED,      // the same, but its bytes are not here
  DFRT_HOSTED,      // memory, or an object, that `owner` keeps alive for the interpreter or a library
  DFRT_REMOTE_REF,  // what stayed in an executor
} dfrt_storage;

enum {
  DFRT_BUFFER_SHOWN = 1,    // the host has an array over it
  DFRT_BUFFER_CHARGED = 2,  // its `size` bytes are not the pool's, but count against the limit
  DFRT_BUFFER_EXEMPT = 4,   // it has left the run, and no longer counts
};

typedef struct dfrt_buffer {
  _Alignas(64) struct dfrt_buffer* next;  // while free, or while its owner waits to be dropped
  dfrt_pool* pool;
  void* bytes;  // on a 64-byte boundary
  uint64_t size;
  void* owner;
  // Called for the last reference, perhaps under a lock. It ends, now or later, in dfrt_buffer_recycle().
  void (*drop)(struct dfrt_buffer* buffer);
  atomic_uint references;
  uint32_t handle;  // what the other process calls it
  union {
    uint32_t incarnation;  // of the executor where it is resident
    uint32_t view;         // in an executor, its number among the loans
  };
  uint8_t size_class;
  uint8_t storage;
  bool is_immutable;  // not writable even by its only reader
  atomic_uchar flags;
} dfrt_buffer;

typedef struct dfrt_pool_stats {
  uint64_t limit;
  uint64_t live_buffers;
  uint64_t live_messages;
  uint64_t used_bytes;  // allocated or charged, and not exempt
  uint64_t cached_bytes;
  uint64_t allocations;      // from the system
  uint64_t used_at_refusal;  // by the whole run
} dfrt_pool_stats;

typedef struct dfrt_copies {
  atomic_ullong count;
  atomic_ullong bytes;
} dfrt_copies;

// Those that no node made.
dfrt_copies* dfrt_pool_copies(dfrt_pool* pool);
// Of a payload, by this node; for NULL, by the one whose code this thread is in, or else by a caller.
void dfrt_count_copy(dfrt_pool* pool, dfrt_replica* replica, uint64_t bytes);

dfrt_pool* dfrt_pool_create(uint64_t limit);
// From now on its large buffers are in the arena, which it takes.
void dfrt_pool_share(dfrt_pool* pool, dfrt_arena* arena);
// In an executor, they are borrowed from the driver. A refusal gives the bytes that the run is using.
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
// A header for what lies elsewhere.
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

static inline bool dfrt_buffer_has(const dfrt_buffer* buffer, unsigned flag) {
  return atomic_load_explicit(&buffer->flags, memory_order_relaxed) & flag;
}

static inline bool dfrt_buffer_is_counted(const dfrt_buffer* buffer) {
  return buffer->size_class > 0 ? !dfrt_buffer_has(buffer, DFRT_BUFFER_EXEMPT)
                                : dfrt_buffer_has(buffer, DFRT_BUFFER_CHARGED);
}

// Memory for one dflow_msg, uninitialised.
void* dfrt_header_alloc(dfrt_pool* pool);
void dfrt_header_recycle(dfrt_pool* pool, void* header);

static inline void* dfrt_buffer_bytes(dfrt_buffer* buffer) { return buffer->bytes; }

// Both accept NULL.
static inline dfrt_buffer* dfrt_buffer_retain(dfrt_buffer* buffer) {
  if (buffer != NULL) atomic_fetch_add_explicit(&buffer->references, 1, memory_order_relaxed);
  return buffer;
}

static inline void dfrt_buffer_release(dfrt_buffer* buffer) {
  // Acquire and release: every reader's last read comes before the buffer's reuse.
  if (buffer != NULL && atomic_fetch_sub_explicit(&buffer->references, 1, memory_order_acq_rel) == 1) {
    buffer->drop(buffer);
  }
}

// True if the caller's reference is the only one, so that it may write.
static inline bool dfrt_buffer_is_private(dfrt_buffer* buffer) {
  // Acquire: our writes must come after the reads of whoever has just let go.
  return !buffer->is_immutable && atomic_load_explicit(&buffer->references, memory_order_acquire) == 1;
}

#endif  // DFRT_POOL_H_
