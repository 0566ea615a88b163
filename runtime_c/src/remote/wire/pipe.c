#include "remote/wire/pipe.h"

#include <stdlib.h>

#include "base/tuning.h"

void dfrt_pipe_clear(dfrt_pipe* pipe) {
  free(pipe->bytes);
  *pipe = (dfrt_pipe){0};
}

bool dfrt_pipe_grow(dfrt_pipe* pipe, size_t more) {
  const size_t capacity = 2 * (pipe->end + more);
  char* bytes = pipe->is_broken ? NULL : realloc(pipe->bytes, capacity);
  if ((pipe->is_broken = bytes == NULL)) return false;
  pipe->bytes = bytes;
  pipe->capacity = capacity;
  return true;
}

void dfrt_pipe_compact(dfrt_pipe* pipe) {
  const size_t left = pipe->end - pipe->start;
  // Waiting until half is consumed keeps a long record from being moved again for each ringful.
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

void dfrt_put_record(dfrt_pipe* pipe, uint16_t kind, uint32_t channel, uint32_t lane, const void* body,
                     size_t size) {
  dfrt_pipe_begin(pipe, kind, channel, lane);
  if (size > 0) dfrt_put(pipe, body, size);
  dfrt_pipe_end(pipe);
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
