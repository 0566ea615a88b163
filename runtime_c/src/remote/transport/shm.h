// Shared memory between the driver and a local executor: rings for records, and doorbells for waking up.
//
// A ring has one writer and one reader, and each publishes with one store, so either may be killed at any
// instruction. Large payloads stay in the arena, where only the driver allocates. It records each lease until
// the executor returns it or dies, so a death leaks nothing and leaves nothing to repair.
#pragma once

#include "remote/wire/codec.h"

// One thread sleeps on a doorbell, and any process may ring it. The I/O thread's is at the arena's start.
typedef struct dfrt_doorbell {
  _Alignas(64) atomic_uint is_asleep;
} dfrt_doorbell;

// Spins, then sleeps, until the condition holds. The condition's loads, and the stores that make it true
// before a ring, must be sequentially consistent. Otherwise each side could miss the other, and lose the
// wake-up.
void dfrt_doorbell_await(dfrt_doorbell* doorbell, bool (*condition)(const void*), const void* argument);
// Wakes the sleeper whatever `is_asleep` says.
void dfrt_doorbell_force(dfrt_doorbell* doorbell);

static inline void dfrt_doorbell_ring(dfrt_doorbell* doorbell) {
  if (atomic_load(&doorbell->is_asleep)) dfrt_doorbell_force(doorbell);
}

typedef struct dfrt_ring {
  _Alignas(64) _Atomic uint64_t written;
  uint64_t last_read;  // the writer's copy of `read`
  _Alignas(64) _Atomic uint64_t read;
  atomic_bool is_writer_waiting;
  _Alignas(64) char bytes[DFRT_RING_BYTES];
} dfrt_ring;

static inline bool dfrt_ring_has_data(const dfrt_ring* ring) {
  return atomic_load(&ring->written) != atomic_load_explicit(&ring->read, memory_order_relaxed);
}

// Moves what fits from the pipe into the ring. Returns false if some is left, in which case the reader will
// report when there is room.
bool dfrt_ring_write(dfrt_ring* ring, dfrt_pipe* pipe);
// Moves everything from the ring into the pipe, which invalidates the pipe's cursors. Returns true if the
// writer must be told that there is room.
bool dfrt_ring_read(dfrt_ring* ring, dfrt_pipe* pipe);

typedef struct dfrt_uplink_memory {
  dfrt_ring ring;
  dfrt_doorbell doorbell;  // rung when the ring has room, and when leases are granted
  atomic_uint answers;     // how many lease requests have been answered; the rest is the last answer
  uint32_t lease_count;
  uint64_t used_bytes;
  dfrt_lease leases[DFRT_MAX_CALLS_AHEAD];
} dfrt_uplink_memory;

// The bits of a call's claim. The executor sets one and the driver the other, and the first decides whether
// the call runs. After a death, the claims say which calls had begun.
enum { DFRT_BEGUN = 1, DFRT_REVOKED = 2 };

// The index of a blocking call's claim. Those before it are for calls that are sent ahead.
// Open calls have none: they begin in order, so `last_begun_id` says which have.
enum { DFRT_BLOCKING_CLAIM = DFRT_MAX_CALLS_AHEAD, DFRT_NO_CLAIM };

// Where an open call can see that it is cancelled while it blocks its event loop, which keeps it from being
// told. Beyond so many open calls, the latest cancellation takes the place of an earlier one.
static inline uint32_t dfrt_claim_of_open_call(uint32_t handle) { return handle % DFRT_MAX_CALLS_AHEAD; }

typedef struct dfrt_lane_memory {
  dfrt_ring ring;
  dfrt_doorbell doorbell;
  atomic_uint claims[DFRT_BLOCKING_CLAIM + 1];
  _Atomic uint64_t cancelled_ids[DFRT_BLOCKING_CLAIM + 1];  // by claim; see dfrt_cancel_record
  _Atomic uint64_t last_begun_id;
  atomic_bool is_closing;
} dfrt_lane_memory;
