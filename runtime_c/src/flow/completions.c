// Keeps a completion queue's signal, eventfd and event in step with its list.
#include <sys/eventfd.h>

#include "flow/internal.h"

DFRT_NOINLINE void dfrt_completions_add(dfrt_txn* txn) {
  dfrt_completions* queue = txn->completions;
  txn->is_announced = true;
  dfrt_list_append(&queue->answers, &txn->completion_link);
  if (queue->answers.count == 1 && queue->descriptor >= 0) eventfd_write(queue->descriptor, 1);
  dfrt_notify(&queue->signal);
  if (!queue->posts_events || queue->is_posted) return;
  queue->is_posted = true;
  dfrt_post_event(queue->flow, &queue->event);
}

void dfrt_completions_remove(dfrt_txn* txn) {
  dfrt_completions* queue = txn->completions;
  txn->is_announced = false;
  dfrt_list_remove(&queue->answers, &txn->completion_link);
  if (queue->answers.count == 0 && queue->descriptor >= 0) eventfd_read(queue->descriptor, &(eventfd_t){0});
}
