#include "remote/transport/shm.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

void dfrt_doorbell_await(dfrt_doorbell* doorbell, bool (*condition)(const void*), const void* argument) {
  const int64_t spin_limit = dfrt_spin_time();
  for (dfrt_spinner spinner = {0}; !condition(argument);) {
    if (dfrt_spin_for_process(&spinner, spin_limit)) continue;
    atomic_store(&doorbell->is_asleep, 1);
    if (!condition(argument)) syscall(SYS_futex, &doorbell->is_asleep, FUTEX_WAIT, 1, NULL);
    atomic_store(&doorbell->is_asleep, 0);
  }
}

void dfrt_doorbell_force(dfrt_doorbell* doorbell) {
  atomic_store(&doorbell->is_asleep, 0);
  syscall(SYS_futex, &doorbell->is_asleep, FUTEX_WAKE, 1);
}

static void write_what_fits(dfrt_ring* ring, dfrt_pipe* pipe) {
  const uint64_t written = atomic_load_explicit(&ring->written, memory_order_relaxed);
  const size_t wanted = pipe->end - pipe->start;
  // Touch the reader's cache line once a lap, and not once a record.
  if (written - ring->last_read + wanted > DFRT_RING_BYTES) ring->last_read = atomic_load(&ring->read);
  const size_t size =
      dfrt_smaller(wanted, DFRT_RING_BYTES - dfrt_smaller(written - ring->last_read, DFRT_RING_BYTES));
  if (size == 0) return;
  const size_t at = written % DFRT_RING_BYTES, first = dfrt_smaller(size, DFRT_RING_BYTES - at);
  memcpy(ring->bytes + at, pipe->bytes + pipe->start, first);
  if (first < size) memcpy(ring->bytes, pipe->bytes + pipe->start + first, size - first);
  atomic_store(&ring->written, written + size);
  pipe->start += size;
}

bool dfrt_ring_write(dfrt_ring* ring, dfrt_pipe* pipe) {
  if (pipe->is_broken) return true;
  write_what_fits(ring, pipe);
  if (pipe->start < pipe->end) {
    // Try again after setting the flag, since the reader may have made room just before.
    atomic_store(&ring->is_writer_waiting, true);
    write_what_fits(ring, pipe);
  }
  dfrt_pipe_compact(pipe);
  return pipe->start == pipe->end;
}

bool dfrt_ring_read(dfrt_ring* ring, dfrt_pipe* pipe) {
  const uint64_t read = atomic_load_explicit(&ring->read, memory_order_relaxed);
  const uint64_t size = atomic_load(&ring->written) - read;
  if (size == 0) return false;
  pipe->is_broken |= size > DFRT_RING_BYTES;
  if (!pipe->is_broken) {
    dfrt_pipe_compact(pipe);
    const size_t at = read % DFRT_RING_BYTES, first = dfrt_smaller(size, DFRT_RING_BYTES - at);
    dfrt_put(pipe, ring->bytes + at, first);
    if (first < size) dfrt_put(pipe, ring->bytes, size - first);
  }
  atomic_store(&ring->read, read + size);
  return atomic_load(&ring->is_writer_waiting) && atomic_exchange(&ring->is_writer_waiting, false);
}
