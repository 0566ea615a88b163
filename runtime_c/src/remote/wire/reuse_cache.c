#include "remote/wire/reuse_cache.h"

#include <stdlib.h>

uint32_t dfrt_sent_reuses_find(const dfrt_sent_reuses* sent, const dfrt_reuse* reuse) {
  // The newest is the likeliest, and then those that were added just before it.
  for (uint32_t step = 0, slot = sent->latest; step < sent->count; step++) {
    if (sent->slots[slot] == reuse) return slot;
    slot = (slot > 0 ? slot : sent->count) - 1;
  }
  return DFRT_NO_REUSE_SLOT;
}

uint32_t dfrt_sent_reuses_add(dfrt_sent_reuses* sent, dfrt_reuse* reuse) {
  uint32_t slot = 0;
  while (slot < sent->count && !dfrt_reuse_is_over(sent->slots[slot])) slot++;
  if (slot < sent->count) {
    dfrt_reuse_unwatch(sent->slots[slot]);
  } else {
    dfrt_reuse** slots = realloc(sent->slots, (sent->count + 1) * sizeof *slots);
    if (slots == NULL) return DFRT_NO_REUSE_SLOT;
    sent->slots = slots;
    sent->count++;
  }
  sent->slots[slot] = dfrt_reuse_watch(reuse);
  return sent->latest = slot;
}

void dfrt_sent_reuses_clear(dfrt_sent_reuses* sent) {
  for (uint32_t slot = 0; slot < sent->count; slot++) dfrt_reuse_unwatch(sent->slots[slot]);
  free(sent->slots);
  *sent = (dfrt_sent_reuses){0};
}

static void empty(dfrt_kept_reuse* slot) {
  dfrt_msg_release(slot->msg);
  dfrt_reuse_release(slot->reuse);
  *slot = (dfrt_kept_reuse){0};
}

bool dfrt_kept_reuses_claim(dfrt_kept_reuses* kept, uint32_t slot, uint64_t id) {
  if (slot >= kept->count) {
    dfrt_kept_reuse* slots = realloc(kept->slots, ((size_t)slot + 1) * sizeof *slots);
    if (slots == NULL) return false;
    kept->slots = slots;
    while (kept->count <= slot) slots[kept->count++] = (dfrt_kept_reuse){0};
  }
  dfrt_kept_reuse* claimed = &kept->slots[slot];
  if (claimed->reuse != NULL && claimed->reuse->id == id) return true;
  empty(claimed);
  return (claimed->reuse = dfrt_reuse_create(id)) != NULL;
}

void dfrt_kept_reuses_clear(dfrt_kept_reuses* kept) {
  for (uint32_t slot = 0; slot < kept->count; slot++) empty(&kept->slots[slot]);
  free(kept->slots);
  *kept = (dfrt_kept_reuses){0};
}
