// An intrusive list. A link is the first member of whatever is listed, so the two pointers are one.
#pragma once

#include <stddef.h>

typedef struct dfrt_link {
  struct dfrt_link* next;
  struct dfrt_link* previous;
} dfrt_link;

typedef struct dfrt_list {
  dfrt_link* head;
  dfrt_link* tail;
  size_t count;
} dfrt_list;

// The struct of which `pointer` is this member.
#define DFRT_CONTAINER(type, member, pointer) ((type*)((char*)(pointer) - offsetof(type, member)))

#define DFRT_EACH(type, item, list) \
  for (type* item = (type*)(list)->head; item != NULL; item = (type*)((dfrt_link*)item)->next)

static inline void* dfrt_list_first(const dfrt_list* list) { return list->head; }

// At the end, if `next` is NULL.
static inline void dfrt_list_insert_before(dfrt_list* list, void* next, void* item) {
  dfrt_link** back = next != NULL ? &((dfrt_link*)next)->previous : &list->tail;
  dfrt_link *link = item, *previous = *back;
  link->next = next;
  link->previous = previous;
  *back = link;
  if (previous != NULL) {
    previous->next = link;
  } else {
    list->head = link;
  }
  list->count++;
}

static inline void dfrt_list_append(dfrt_list* list, void* item) {
  dfrt_list_insert_before(list, NULL, item);
}
static inline void dfrt_list_prepend(dfrt_list* list, void* item) {
  dfrt_list_insert_before(list, list->head, item);
}

static inline void dfrt_list_remove(dfrt_list* list, void* item) {
  dfrt_link* link = item;
  *(link->previous != NULL ? &link->previous->next : &list->head) = link->next;
  *(link->next != NULL ? &link->next->previous : &list->tail) = link->previous;
  list->count--;
}

// NULL if the list is empty.
static inline void* dfrt_list_pop(dfrt_list* list) {
  dfrt_link* link = list->head;
  if (link != NULL) dfrt_list_remove(list, link);
  return link;
}
