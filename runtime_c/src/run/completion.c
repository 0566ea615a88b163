#include "run/completion.h"

#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "run/run.h"

dfrt_completions* dfrt_completions_create(dfrt_run* run, dfrt_posting posting) {
  dfrt_completions* queue = malloc(sizeof *queue);
  if (queue == NULL) return NULL;
  *queue = (dfrt_completions){
      .flow = &run->flow, .descriptor = -1, .posting = posting, .event.kind = DFRT_EVENT_COMPLETIONS};
  dfrt_acquire(&run->flow.lock);
  dfrt_list_append(&run->completion_queues, queue);
  dfrt_unlock(&run->flow.lock);
  return queue;
}

void dfrt_completions_destroy(dfrt_completions* queue) {
  dfrt_flow* flow = queue->flow;
  dfrt_acquire(&flow->lock);
  dfrt_list_remove(&dfrt_run_of(flow)->completion_queues, queue);
  if (queue->is_posted) dfrt_list_remove(&flow->events, &queue->event);
  dfrt_unlock(&flow->lock);
  if (queue->descriptor >= 0) close(queue->descriptor);
  free(queue);
}

int dfrt_completions_descriptor(dfrt_completions* queue) {
  dfrt_acquire(&queue->flow->lock);
  if (queue->descriptor < 0)
    queue->descriptor = eventfd(queue->answers.count > 0, EFD_CLOEXEC | EFD_NONBLOCK);
  const int descriptor = queue->descriptor;
  dfrt_unlock(&queue->flow->lock);
  return descriptor;
}

static void move(dfrt_watch* watch, dfrt_completions* queue) {
  if (watch->queue == NULL || watch->queue == queue) return;
  const bool has_news = watch->is_announced;
  dfrt_watch_withdraw(watch);
  watch->queue = queue;
  if (has_news) dfrt_watch_announce(watch);
}

bool dfrt_completions_adopt(dfrt_completions* queue, dfrt_txn* ticket) {
  dfrt_acquire(&queue->flow->lock);
  const bool may_move = queue->posting == DFRT_ALWAYS_POSTS || !queue->flow->is_stopping;
  if (may_move) move(&ticket->watch, queue);
  dfrt_unlock(&queue->flow->lock);
  return may_move;
}

void dfrt_completions_hand_over(dfrt_completions* queue, dfrt_completions* heir) {
  dfrt_acquire(&queue->flow->lock);
  const int descriptor = queue->descriptor;
  queue->descriptor = -1;
  queue->heir = heir;
  while (queue->answers.count > 0) move(dfrt_list_first(&queue->answers), heir);
  dfrt_unlock(&queue->flow->lock);
  if (descriptor >= 0) close(descriptor);
}

static void await_tokens(dfrt_completions* queue, int64_t deadline) {
  while (queue->answers.count == 0 && !queue->flow->is_over &&
         dfrt_wait(&queue->signal, &queue->flow->lock, deadline))
    continue;
}

bool dfrt_completions_spin(dfrt_completions* queue) {
  const int64_t deadline = dfrt_now() + dfrt_spin_time();
  dfrt_acquire(&queue->flow->lock);
  await_tokens(queue, deadline);
  const bool has_tokens = queue->answers.count > 0;
  dfrt_unlock(&queue->flow->lock);
  return has_tokens;
}

dflow_code dfrt_completions_take(dfrt_completions* queue, double timeout, uint64_t* tokens, size_t capacity,
                                 size_t* count) {
  dfrt_flow* flow = queue->flow;
  const int64_t deadline = dfrt_deadline_in(timeout);
  dfrt_acquire(&flow->lock);
  await_tokens(queue, deadline);
  for (*count = 0; *count < capacity && queue->answers.count > 0; ++*count) {
    dfrt_watch* watch = dfrt_list_first(&queue->answers);
    tokens[*count] = watch->token;
    dfrt_watch_withdraw(watch);
    watch->queue = NULL;
    if (watch->is_for_pull) free(watch);
  }
  const dflow_code code = *count > 0 ? DFLOW_OK : flow->is_over ? DFLOW_E_CLOSED : DFLOW_E_TIMEOUT;
  dfrt_unlock(&flow->lock);
  return code;
}
