// How a caller takes the results of pushed transactions.
#include <stdlib.h>

#include "run/exchange.h"
#include "run/run.h"

static dflow_code await_next(dfrt_flow* flow, uint32_t output, int64_t deadline, dflow_msg** sample,
                             dfrt_failure** failure) {
  for (;;) {
    dfrt_finish_deferred_work(&flow->lock);
    if (dfrt_output_take(flow, output, sample, failure) || flow->has_nothing_wanted) return DFLOW_OK;
    if (flow->is_stopping) return DFLOW_E_CLOSED;
    if (!dfrt_wait(&flow->pull_signal, &flow->lock, deadline)) return DFLOW_E_TIMEOUT;
  }
}

static void note_puller(dfrt_run* run) {
  if (run->pulling_threads == 0) run->first_puller = pthread_self();
  if (run->pulling_threads < 2)
    run->pulling_threads = pthread_equal(run->first_puller, pthread_self()) ? 1 : 2;
}

dflow_code dfrt_pull(dfrt_run* run, uint32_t output, double timeout, dflow_msg** sample,
                     dfrt_failure** failure) {
  dfrt_flow* flow = &run->flow;
  *sample = NULL;
  *failure = NULL;
  dflow_code code = DFLOW_OK;
  dfrt_acquire(&flow->lock);
  note_puller(run);
  if (!dfrt_output_take(flow, output, sample, failure)) {
    if (output != DFRT_ANY_OUTPUT) flow->outputs[output].pullers++;
    dfrt_begin_wait(flow, DFRT_PULLER);
    code = await_next(flow, output, dfrt_deadline_in(timeout), sample, failure);
    dfrt_end_wait(flow, DFRT_PULLER);
    if (output != DFRT_ANY_OUTPUT) flow->outputs[output].pullers--;
  }
  dfrt_unlock(&flow->lock);
  return code;
}

static bool would_wait(const dfrt_flow* flow) {
  for (uint32_t output = 0; output < flow->graph->output_count; output++) {
    if (flow->outputs[output].queue.count > 0) return false;
  }
  return flow->unread_failures.count == 0 && !flow->has_nothing_wanted && !flow->is_stopping;
}

dflow_code dfrt_watch_pull(dfrt_run* run, dfrt_completions* queue, uint64_t token) {
  dfrt_watch* watch = malloc(sizeof *watch);
  if (watch == NULL) return DFLOW_E_MEMORY;
  *watch = (dfrt_watch){.queue = queue, .token = token, .is_for_pull = true};
  dfrt_acquire(&run->flow.lock);
  const bool must_wait = would_wait(&run->flow);
  if (must_wait) {
    dfrt_list_append(&run->flow.pull_watches, watch);
    dfrt_begin_wait(&run->flow, DFRT_PULLER);
  } else {
    free(watch);
  }
  dfrt_unlock(&run->flow.lock);
  return must_wait ? DFLOW_E_TIMEOUT : DFLOW_OK;
}

void dfrt_end_pull_watches(dfrt_run* run) {
  dfrt_acquire(&run->flow.lock);
  dfrt_wake_pullers(&run->flow);
  dfrt_unlock(&run->flow.lock);
}

dfrt_failure* dfrt_take_unread_failure(dfrt_run* run) {
  dfrt_acquire(&run->flow.lock);
  dfrt_failure* failure = dfrt_output_take_failure(&run->flow);
  if (failure == NULL &&
      (failure = dfrt_failure_retain(dfrt_list_pop(&run->flow.unclaimed_failures))) != NULL) {
    failure->is_unclaimed = false;
    failure->was_taken = true;
  }
  dfrt_unlock(&run->flow.lock);
  return failure;
}
