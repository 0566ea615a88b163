// A growable buffer of length-prefixed records, in private memory. A transport moves its bytes.
//
// Records are built and parsed here, and not in shared memory, so that one may be of any size and cannot
// change while it is being checked.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

typedef struct dfrt_record {
  uint64_t size;  // with this header
  uint32_t channel;
  uint16_t lane;
  uint16_t kind;
} dfrt_record;

// The bytes from `start` to `end` are still to be sent, or still to be parsed.
typedef struct dfrt_pipe {
  char* bytes;
  size_t capacity;
  size_t start;
  size_t end;
  size_t record;   // the offset of the last record that was begun
  bool is_broken;  // an allocation failed, or the data is corrupt
} dfrt_pipe;

// A pipe for parsing records in place. It does not own the bytes.
static inline dfrt_pipe dfrt_pipe_over(const char* bytes, size_t size) {
  return (dfrt_pipe){.bytes = (char*)bytes, .end = size};
}

void dfrt_pipe_clear(dfrt_pipe* pipe);
bool dfrt_pipe_grow(dfrt_pipe* pipe, size_t more);
// Reclaims the space before `start`, which invalidates every cursor.
void dfrt_pipe_compact(dfrt_pipe* pipe);

static inline void dfrt_put(dfrt_pipe* pipe, const void* bytes, size_t size) {
  if (size > pipe->capacity - pipe->end && !dfrt_pipe_grow(pipe, size)) return;
  memcpy(pipe->bytes + pipe->end, bytes, size);
  pipe->end += size;
}

// A record's body is whatever is put between these two.
void dfrt_pipe_begin(dfrt_pipe* pipe, uint16_t kind, uint32_t channel, uint32_t lane);
void dfrt_pipe_end(dfrt_pipe* pipe);
void dfrt_put_record(dfrt_pipe* pipe, uint16_t kind, uint32_t channel, uint32_t lane, const void* body,
                     size_t size);

// The unread part of a record's body.
typedef struct dfrt_cursor {
  const char* at;
  size_t left;
} dfrt_cursor;

// Consumes `size` bytes and returns their address, or NULL if fewer are left.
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

// Consumes the next record. Returns false if no complete record is there.
bool dfrt_pipe_next(dfrt_pipe* pipe, dfrt_record* record, dfrt_cursor* body);
