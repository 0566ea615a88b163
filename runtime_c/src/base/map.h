// An intrusive hash table with 64-bit keys. An entry is the first member of whatever is kept. All zeros is an
// empty map.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct dfrt_entry {
  struct dfrt_entry* next;  // in its bucket
  uint64_t key;
} dfrt_entry;

typedef struct dfrt_map {
  dfrt_entry** buckets;
  unsigned bucket_bits;
  size_t count;
} dfrt_map;

// The entry with this key, or NULL.
void* dfrt_map_find(const dfrt_map* map, uint64_t key);
// Adds `size` zeroed bytes as the entry for a key that is not there. Returns NULL if there is no memory.
void* dfrt_map_add(dfrt_map* map, uint64_t key, size_t size);
// Removes an entry, and frees it.
void dfrt_map_delete(dfrt_map* map, void* entry);
// Calls `visit` for each entry. It must not add or delete any.
void dfrt_map_visit(const dfrt_map* map, void (*visit)(dfrt_entry* entry));
// Frees every entry, and leaves the map empty.
void dfrt_map_clear(dfrt_map* map);
