#include "base/map.h"

#include <stdlib.h>

// Fibonacci hashing, which spreads consecutive ids well.
static dfrt_entry** bucket_of(const dfrt_map* map, uint64_t key) {
  return &map->buckets[(key * 0x9E3779B97F4A7C15u) >> (64 - map->bucket_bits)];
}

static size_t bucket_count(const dfrt_map* map) {
  return map->buckets != NULL ? (size_t)1 << map->bucket_bits : 0;
}

static void insert(dfrt_map* map, dfrt_entry* entry) {
  entry->next = *bucket_of(map, entry->key);
  *bucket_of(map, entry->key) = entry;
}

// Without the memory for more buckets, look-ups only get slower.
static void grow(dfrt_map* map) {
  dfrt_map grown = {.bucket_bits = map->bucket_bits + 2, .count = map->count};
  if ((grown.buckets = calloc((size_t)1 << grown.bucket_bits, sizeof *grown.buckets)) == NULL) return;
  for (size_t index = 0; index < bucket_count(map); index++) {
    for (dfrt_entry *entry = map->buckets[index], *next; entry != NULL; entry = next) {
      next = entry->next;
      insert(&grown, entry);
    }
  }
  free(map->buckets);
  *map = grown;
}

void* dfrt_map_find(const dfrt_map* map, uint64_t key) {
  dfrt_entry* entry = map->count > 0 ? *bucket_of(map, key) : NULL;
  while (entry != NULL && entry->key != key) entry = entry->next;
  return entry;
}

void* dfrt_map_add(dfrt_map* map, uint64_t key, size_t size) {
  if (map->count >= bucket_count(map)) grow(map);
  dfrt_entry* entry = map->buckets != NULL ? calloc(1, size) : NULL;
  if (entry == NULL) return NULL;
  entry->key = key;
  insert(map, entry);
  map->count++;
  return entry;
}

void dfrt_map_delete(dfrt_map* map, void* entry) {
  dfrt_entry** link = bucket_of(map, ((dfrt_entry*)entry)->key);
  while (*link != entry) link = &(*link)->next;
  *link = (*link)->next;
  map->count--;
  free(entry);
}

void dfrt_map_visit(const dfrt_map* map, void (*visit)(dfrt_entry* entry)) {
  for (size_t index = 0; index < bucket_count(map); index++) {
    for (dfrt_entry* entry = map->buckets[index]; entry != NULL; entry = entry->next) visit(entry);
  }
}

void dfrt_map_clear(dfrt_map* map) {
  for (size_t index = 0; index < bucket_count(map); index++) {
    for (dfrt_entry* entry; (entry = map->buckets[index]) != NULL; free(entry))
      map->buckets[index] = entry->next;
  }
  free(map->buckets);
  *map = (dfrt_map){0};
}
