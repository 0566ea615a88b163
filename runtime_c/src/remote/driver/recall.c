// Takes back pipelined calls that wait behind a slow one, so that another replica can make them.
//
// Calls are sent ahead while they are quick, and an executor makes them in order. Under order="run" the
// results of those behind a slow call would wait for it anyway. Under the other orders they need not.
#include "remote/driver/driver.h"

static int64_t patience_of(const dfrt_channel* channel) {
  return channel->replica->desc->is_cross_host ? DFRT_REMOTE_RECALL_NS : DFRT_RECALL_NS;
}

static bool may_move(const dfrt_slot* slot) {
  if (slot->is_recalled || slot->is_revoked) return false;
  DFRT_EACH_SERVED(each, slot->task) {
    if (each->place != DFRT_ANY_PLACE) return false;
  }
  return true;
}

// The slot stays in use until the executor has skipped the call.
static void take_back(dfrt_slot* slot) {
  dfrt_call_put_back(slot->task, false);
  slot->task = NULL;
}

static void recall(dfrt_channel* channel) {
  for (uint64_t place = channel->answered + 1; place < channel->sent; place++) {
    dfrt_slot* slot = dfrt_slot_at(channel, place);
    if (!may_move(slot)) continue;
    slot->is_recalled = true;
    if (channel->executor->transport->recall(channel, slot)) take_back(slot);
  }
}

static void look(dfrt_timer* timer) {
  dfrt_channel* channel = DFRT_CONTAINER(dfrt_channel, recall_timer, timer);
  if (channel->replica->flow->is_stopping || channel->executor == NULL) return;
  const int64_t elapsed = dfrt_now() - channel->watched_since;
  // A call of the usual length is not worth moving away from, unless another replica has nothing to do.
  if (channel->answered != channel->watched ||
      (elapsed < 2 * channel->call_time && !dfrt_has_idle_sibling(channel->replica))) {
    dfrt_recall_watch(channel);
    return;
  }
  // This shrinks the window, so that the calls do not come straight back.
  dfrt_note_call_time(channel, elapsed);
  recall(channel);
}

void dfrt_recall_watch(dfrt_channel* channel) {
  dfrt_flow* flow = channel->replica->flow;
  if (flow->order == DFRT_ORDER_RUN || channel->replica->set->count == 1 ||
      channel->sent < channel->answered + 2 || dfrt_timer_is_set(&channel->recall_timer))
    return;
  const int64_t now = dfrt_now();
  if (channel->watched != channel->answered || channel->watched_since == 0) channel->watched_since = now;
  channel->watched = channel->answered;
  dfrt_timer_set(&flow->timers, &channel->recall_timer, now + patience_of(channel), look);
}

void dfrt_recall_confirm(dfrt_channel* channel, uint64_t id) {
  for (uint64_t place = channel->answered; place < channel->sent; place++) {
    dfrt_slot* slot = dfrt_slot_at(channel, place);
    if (slot->id == id && slot->task != NULL && !channel->replica->flow->is_stopping) take_back(slot);
  }
}
