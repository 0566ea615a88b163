#include "remote/wire/pipe.h"

#include <linux/futex.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

void dfrt_doorbell_await(dfrt_doorbell* doorbell, bool (*condition)(const void*), const void* argument,
                         int64_t spin_limit) {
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

void dfrt_pipe_reset(dfrt_pipe* pipe, dfrt_ring* ring) {
  free(pipe->bytes);
  *pipe = (dfrt_pipe){.ring = ring};
}

bool dfrt_pipe_grow(dfrt_pipe* pipe, size_t more) {
  const size_t capacity = 2 * (pipe->end + more);
  char* bytes = pipe->is_broken ? NULL : realloc(pipe->bytes, capacity);
  if ((pipe->is_broken = bytes == NULL)) return false;
  pipe->bytes = bytes;
  pipe->capacity = capacity;
  return true;
}

// Only once as much is behind as ahead, so that a long record is not moved again for each ringful.
static void forget_what_is_done(dfrt_pipe* pipe) {
  const size_t left = pipe->end - pipe->start;
  if (pipe->start == 0 || pipe->start < left) return;
  if (left > 0) memmove(pipe->bytes, pipe->bytes + pipe->start, left);
  pipe->start = 0;
  pipe->end = left;
  if (left == 0 && pipe->capacity > 16 * DFRT_RING_BYTES) {
    free(pipe->bytes);
    pipe->bytes = NULL;
    pipe->capacity = 0;
  }
}

void dfrt_pipe_begin(dfrt_pipe* pipe, uint16_t kind, uint32_t channel, uint32_t lane) {
  pipe->record = pipe->end;
  dfrt_put(pipe, &(dfrt_record){.channel = channel, .lane = (uint16_t)lane, .kind = kind},
           sizeof(dfrt_record));
}

void dfrt_pipe_end(dfrt_pipe* pipe) {
  const uint64_t size = pipe->end - pipe->record;
  if (!pipe->is_broken) memcpy(pipe->bytes + pipe->record, &size, sizeof size);
}

static void write_what_fits(dfrt_pipe* pipe) {
  dfrt_ring* ring = pipe->ring;
  const uint64_t written = atomic_load_explicit(&ring->written, memory_order_relaxed);
  const size_t wanted = pipe->end - pipe->start;
  // The reader's line is looked at once a lap, and not once a record.
  if (written - pipe->last_read + wanted > DFRT_RING_BYTES) pipe->last_read = atomic_load(&ring->read);
  const size_t size =
      dfrt_smaller(wanted, DFRT_RING_BYTES - dfrt_smaller(written - pipe->last_read, DFRT_RING_BYTES));
  if (size == 0) return;
  const size_t at = written % DFRT_RING_BYTES, first = dfrt_smaller(size, DFRT_RING_BYTES - at);
  memcpy(ring->bytes + at, pipe->bytes + pipe->start, first);
  if (first < size) memcpy(ring->bytes, pipe->bytes + pipe->start + first, size - first);
  atomic_store(&ring->written, written + size);
  pipe->start += size;
}

bool dfrt_pipe_flush(dfrt_pipe* pipe) {
  if (pipe->is_broken) return true;
  write_what_fits(pipe);
  if (pipe->start < pipe->end) {
    // And once more, for a reader who made room before it could see that.
    atomic_store(&pipe->ring->is_writer_waiting, true);
    write_what_fits(pipe);
  }
  forget_what_is_done(pipe);
  return pipe->start == pipe->end;
}

bool dfrt_pipe_fill(dfrt_pipe* pipe) {
  dfrt_ring* ring = pipe->ring;
  const uint64_t read = atomic_load_explicit(&ring->read, memory_order_relaxed);
  const uint64_t size = atomic_load(&ring->written) - read;
  if (size == 0) return false;
  pipe->is_broken |= size > DFRT_RING_BYTES;
  if (!pipe->is_broken) {
    forget_what_is_done(pipe);
    const size_t at = read % DFRT_RING_BYTES, first = dfrt_smaller(size, DFRT_RING_BYTES - at);
    dfrt_put(pipe, ring->bytes + at, first);
    if (first < size) dfrt_put(pipe, ring->bytes, size - first);
  }
  atomic_store(&ring->read, read + size);
  return atomic_load(&ring->is_writer_waiting) && atomic_exchange(&ring->is_writer_waiting, false);
}

bool dfrt_pipe_next(dfrt_pipe* pipe, dfrt_record* record, dfrt_cursor* body) {
  const size_t held = pipe->end - pipe->start;
  if (pipe->is_broken || held < sizeof *record) return false;
  memcpy(record, pipe->bytes + pipe->start, sizeof *record);
  pipe->is_broken = record->size < sizeof *record;
  if (pipe->is_broken || held < record->size) return false;
  *body = (dfrt_cursor){pipe->bytes + pipe->start + sizeof *record, record->size - sizeof *record};
  pipe->start += record->size;
  return true;
}
