// Maps small integer handles to pointers, for another process to use. An invalid handle gives NULL.
#pragma once

#include <stdint.h>
#include <stdlib.h>

#define DFRT_NO_HANDLE UINT32_MAX

typedef struct dfrt_table {
  struct dfrt_table_entry {
    void* item;
    uint32_t next_free;
  }* entries;
  uint32_t size;
  uint32_t first_free;  // `size` if there is none
} dfrt_table;

// The body may take the current item out of the table. `break` only ends the current item's turn.
#define DFRT_EACH_IN_TABLE(type, item, table)                 \
  for (uint32_t handle = 0; handle < (table)->size; handle++) \
    for (type* item = dfrt_table_get(table, handle); item != NULL; item = NULL)

// DFRT_NO_HANDLE if there is no memory.
static inline uint32_t dfrt_table_add(dfrt_table* table, void* item) {
  if (table->first_free == table->size) {
    const uint32_t size = 2 * table->size + 16;
    struct dfrt_table_entry* entries = realloc(table->entries, size * sizeof *entries);
    if (entries == NULL) return DFRT_NO_HANDLE;
    for (uint32_t at = table->size; at < size; at++) entries[at] = (struct dfrt_table_entry){NULL, at + 1};
    table->entries = entries;
    table->size = size;
  }
  const uint32_t handle = table->first_free;
  table->first_free = table->entries[handle].next_free;
  table->entries[handle].item = item;
  return handle;
}

static inline void* dfrt_table_get(const dfrt_table* table, uint32_t handle) {
  return handle < table->size ? table->entries[handle].item : NULL;
}

static inline void* dfrt_table_take(dfrt_table* table, uint32_t handle) {
  void* item = dfrt_table_get(table, handle);
  if (item == NULL) return NULL;
  table->entries[handle] = (struct dfrt_table_entry){NULL, table->first_free};
  table->first_free = handle;
  return item;
}
