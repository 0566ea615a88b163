// The part of a message's metadata that is too large to copy at each hop: the caller's user data and
// attributes, and the name of its stream. All the messages that inherit them share one buffer.
//
// A name is a stream_id that was given as a str. The flow and C++ know that stream by a number, the name's
// hash, so no table of names has to be kept. The name applies only to a message that still has its number.
#pragma once

#include "memory/pool.h"

typedef struct dfrt_stream_name {
  int64_t number;
  bool is_set;
  uint8_t size;
  char text[DFLOW_MAX_STREAM_NAME];  // UTF-8
} dfrt_stream_name;

typedef struct dfrt_extras {
  uint32_t user_data_size;
  uint32_t attributes_size;
  uint8_t user_data[DFLOW_MAX_USER_DATA];
  dfrt_stream_name stream;
  char attributes[];  // encoded by the host
} dfrt_extras;

// Empty ones if `buffer` is NULL.
const dfrt_extras* dfrt_extras_in(const dfrt_buffer* buffer);
// A copy of `head`, followed by its `attributes_size` bytes of attributes. NULL if the pool is at its limit.
dfrt_buffer* dfrt_extras_create(dfrt_pool* pool, const dfrt_extras* head, const char* attributes);
// A copy of `buffer`, which may be NULL, with another name. The pool's limit does not apply, since a message
// that inherits its metadata has no way to fail. NULL if the system has no memory.
dfrt_buffer* dfrt_extras_rename(dfrt_pool* pool, const dfrt_buffer* buffer, const dfrt_stream_name* name);

// False if the text is too long.
bool dfrt_stream_name_set(dfrt_stream_name* name, const char* text, size_t size);
// The name that the extras give to this stream, or NULL if it is an int.
const dfrt_stream_name* dfrt_stream_name_in(const dfrt_buffer* extras, int64_t stream_id);
// Either may be NULL, which equals only NULL.
bool dfrt_stream_names_equal(const dfrt_stream_name* first, const dfrt_stream_name* second);
