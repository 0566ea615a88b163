#include "memory/extras.h"

#include <stdlib.h>
#include <string.h>

const dfrt_extras* dfrt_extras_in(const dfrt_buffer* buffer) {
  static const dfrt_extras empty;
  return buffer != NULL ? buffer->bytes : &empty;
}

dfrt_buffer* dfrt_extras_create(dfrt_pool* pool, const dfrt_extras* head, const char* attributes) {
  dfrt_buffer* buffer = dfrt_buffer_alloc_local(pool, sizeof *head + head->attributes_size);
  if (buffer == NULL) return NULL;
  dfrt_extras* extras = memcpy(buffer->bytes, head, sizeof *head);
  if (head->attributes_size > 0) memcpy(extras->attributes, attributes, head->attributes_size);
  return buffer;
}

static void drop_renamed(dfrt_buffer* buffer) {
  free(buffer->owner);
  dfrt_buffer_recycle(buffer);
}

dfrt_buffer* dfrt_extras_rename(dfrt_pool* pool, const dfrt_buffer* buffer, const dfrt_stream_name* name) {
  const dfrt_extras* old = dfrt_extras_in(buffer);
  const size_t size = sizeof *old + old->attributes_size;
  dfrt_extras* extras = malloc(size);
  dfrt_buffer* renamed = extras != NULL ? dfrt_buffer_foreign(pool, DFRT_HOSTED, extras, drop_renamed) : NULL;
  if (renamed == NULL) {
    free(extras);
    return NULL;
  }
  renamed->bytes = memcpy(extras, old, size);
  renamed->size = size;
  extras->stream = *name;
  return renamed;
}

bool dfrt_stream_name_set(dfrt_stream_name* name, const char* text, size_t size) {
  if (size > sizeof name->text) return false;
  *name = (dfrt_stream_name){.is_set = true, .size = (uint8_t)size};
  // FNV-1a. C++ code may store the number, so the hash must never change.
  uint64_t hash = 0xCBF29CE484222325u;
  for (size_t index = 0; index < size; index++) {
    name->text[index] = text[index];
    hash = (hash ^ (uint8_t)text[index]) * 0x100000001B3u;
  }
  name->number = (int64_t)hash;
  return true;
}

const dfrt_stream_name* dfrt_stream_name_in(const dfrt_buffer* extras, int64_t stream_id) {
  const dfrt_stream_name* name = &dfrt_extras_in(extras)->stream;
  return name->is_set && name->number == stream_id ? name : NULL;
}

bool dfrt_stream_names_equal(const dfrt_stream_name* first, const dfrt_stream_name* second) {
  if (first == NULL || second == NULL) return first == second;
  return first->size == second->size && memcmp(first->text, second->text, first->size) == 0;
}
