// A stream of records from one process to another, through a ring in shared memory.
//
// A ring has one writer and one reader, and each publishes with one store, so either may be killed at any
// instruction. Both work in private memory and copy: a record may be of any size, and cannot change while it
// is being checked.
#ifndef DFRT_PIPE_H_
#define DFRT_PIPE_H_

#include <string.h>

#include "base/sync.h"
#include "base/tuning.h"

// What one thread sleeps on, and any process may ring.
typedef struct dfrt_doorbell {
  _Alignas(64) atomic_uint is_asleep;
} dfrt_doorbell;

// Spins, then sleeps, until the condition holds. That must read with sequential consistency, and whoever
// makes it true must store so before ringing: then one of the two sees the other.
void dfrt_doorbell_await(dfrt_doorbell* doorbell, bool (*condition)(const void*), const void* argument,
                         int64_t spin_limit);
void dfrt_doorbell_force(dfrt_doorbell* doorbell);

static inline void dfrt_doorbell_ring(dfrt_doorbell* doorbell) {
  if (atomic_load(&doorbell->is_asleep)) dfrt_doorbell_force(doorbell);
}

typedef struct dfrt_ring {
  _Alignas(64) _Atomic uint64_t written;
  _Alignas(64) _Atomic uint64_t read;
  atomic_bool is_writer_waiting;
  _Alignas(64) char bytes[DFRT_RING_BYTES];
} dfrt_ring;

static inline bool dfrt_ring_has_news(const dfrt_ring* ring) {
  return atomic_load(&ring->written) != atomic_load_explicit(&ring->read, memory_order_relaxed);
}

typedef struct dfrt_record {
  uint64_t size;  // with this header
  uint32_t channel;
  uint16_t lane;
  uint16_t kind;
} dfrt_record;

// One end. It holds the bytes from `start` to `end`.
typedef struct dfrt_pipe {
  dfrt_ring* ring;
  char* bytes;
  size_t capacity;
  size_t start;
  size_t end;
  size_t record;       // where the one that is being written began
  uint64_t last_read;  // by the other end, as the writer last saw it
  bool is_broken;      // for lack of memory, or by a ring that makes no sense
} dfrt_pipe;

// For reading records that are in memory already.
static inline dfrt_pipe dfrt_pipe_over(const char* bytes, size_t size) {
  return (dfrt_pipe){.bytes = (char*)bytes, .end = size};
}

void dfrt_pipe_reset(dfrt_pipe* pipe, dfrt_ring* ring);
bool dfrt_pipe_grow(dfrt_pipe* pipe, size_t more);

static inline void dfrt_put(dfrt_pipe* pipe, const void* bytes, size_t size) {
  if (size > pipe->capacity - pipe->end && !dfrt_pipe_grow(pipe, size)) return;
  memcpy(pipe->bytes + pipe->end, bytes, size);
  pipe->end += size;
}

void dfrt_pipe_begin(dfrt_pipe* pipe, uint16_t kind, uint32_t channel, uint32_t lane);
void dfrt_pipe_end(dfrt_pipe* pipe);
// Moves what fits into the ring. If that is not all, it gives false, and the reader will say when there is
// room.
bool dfrt_pipe_flush(dfrt_pipe* pipe);

// The rest of one record.
typedef struct dfrt_cursor {
  const char* at;
  size_t left;
} dfrt_cursor;

// NULL if there are not so many.
static inline const void* dfrt_take(dfrt_cursor* cursor, uint64_t size) {
  if (size > cursor->left) return NULL;
  cursor->at += size;
  cursor->left -= size;
  return cursor->at - size;
}

static inline bool dfrt_get(dfrt_cursor* cursor, void* target, uint64_t size) {
  const void* source = dfrt_take(cursor, size);
  if (source != NULL) memcpy(target, source, size);
  return source != NULL;
}

// Empties the ring, and so ends every cursor. True if the writer must be told that there is room.
bool dfrt_pipe_fill(dfrt_pipe* pipe);
// False if it has no whole record.
bool dfrt_pipe_next(dfrt_pipe* pipe, dfrt_record* record, dfrt_cursor* body);

#endif  // DFRT_PIPE_H_
