// Keeps a completion queue's signal, eventfd and event in step with its list.
#include <sys/eventfd.h>

#include "flow/internal.h"

static bool must_post(const dfrt_completions* queue) {
  return queue->posting == DFRT_ALWAYS_POSTS ||
         (queue->posting == DFRT_POSTS_IF_CROWDED && dfrt_flow_is_crowded(queue->flow, 0));
}

DFRT_NOINLINE void dfrt_watch_announce(dfrt_watch* watch) {
  if (watch->is_announced) return;
  if (watch->queue->heir != NULL) watch->queue = watch->queue->heir;
  dfrt_completions* queue = watch->queue;
  watch->is_announced = true;
  dfrt_list_append(&queue->answers, watch);
  if (queue->answers.count == 1 && queue->descriptor >= 0) eventfd_write(queue->descriptor, 1);
  dfrt_notify(&queue->signal);
  if (queue->is_posted || !must_post(queue)) return;
  queue->is_posted = true;
  dfrt_post_event(queue->flow, &queue->event);
}

void dfrt_watch_withdraw(dfrt_watch* watch) {
  if (!watch->is_announced) return;
  dfrt_completions* queue = watch->queue;
  watch->is_announced = false;
  dfrt_list_remove(&queue->answers, watch);
  if (queue->answers.count == 0 && queue->descriptor >= 0) eventfd_read(queue->descriptor, &(eventfd_t){0});
}

void dfrt_wake_pullers(dfrt_flow* flow) {
  dfrt_notify(&flow->pull_signal);
  while (flow->pull_watches.count > 0) {
    flow->pullers--;
    dfrt_note_waiter_gone(flow);
    dfrt_watch_announce(dfrt_list_pop(&flow->pull_watches));
  }
}
