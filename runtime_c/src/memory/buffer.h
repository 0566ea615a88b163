// A reference-counted block of memory: the payload of one or more messages. Safe from any thread.
#pragma once

#include <dflow/udf.h>
#include <stdatomic.h>

typedef struct dfrt_pool dfrt_pool;

typedef enum dfrt_storage {
  DFRT_ON_HEAP,     // its bytes follow the header
  DFRT_SHARED,      // in the arena
  DFRT_VIEW,        // a part of the buffer `owner`
  DFRT_FETCHED,     // an out-of-band payload from another machine, kept alive by `owner`
  DFRT_STORED,      // the same, but still in the object store
  DFRT_HOSTED,      // memory, or an object, that `owner` keeps alive for the interpreter or a library
  DFRT_REMOTE_REF,  // a remote reference: the value stayed in an executor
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
  uint32_t handle;  // its handle in the other process
  union {
    uint32_t incarnation;  // of the executor that holds a remote reference
    uint32_t view;         // in an executor, the number of its lease
  };
  uint8_t size_class;
  uint8_t storage;
  bool is_immutable;  // not writable even by its only reader
  atomic_uchar flags;
} dfrt_buffer;

static inline bool dfrt_buffer_has(const dfrt_buffer* buffer, unsigned flag) {
  return atomic_load_explicit(&buffer->flags, memory_order_relaxed) & flag;
}

static inline bool dfrt_buffer_is_counted(const dfrt_buffer* buffer) {
  return buffer->size_class > 0 ? !dfrt_buffer_has(buffer, DFRT_BUFFER_EXEMPT)
                                : dfrt_buffer_has(buffer, DFRT_BUFFER_CHARGED);
}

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
