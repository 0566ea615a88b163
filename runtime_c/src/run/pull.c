// How a caller takes the results of pushed transactions.
#include "run/exchange.h"
#include "run/run.h"

static dflow_code await_next(dfrt_run* run, uint32_t output, int64_t deadline, dflow_msg** sample,
                             dfrt_failure** failure) {
  for (;;) {
    dfrt_republish_outputs(&run->flow);
    dfrt_advance(&run->flow);
    if (dfrt_output_take(&run->flow, output, sample, failure) || run->flow.has_ended) return DFLOW_OK;
    if (run->flow.is_stopping) return DFLOW_E_CLOSED;
    if (!dfrt_wait(&run->flow.pull_signal, &run->flow.lock, deadline)) return DFLOW_E_TIMEOUT;
  }
}

dflow_code dfrt_pull(dfrt_run* run, uint32_t output, double timeout, dflow_msg** sample,
                     dfrt_failure** failure) {
  *sample = NULL;
  *failure = NULL;
  dflow_code code = DFLOW_OK;
  dfrt_acquire(&run->flow.lock);
  if (!dfrt_output_take(&run->flow, output, sample, failure)) {
    run->flow.puller_count++;
    if (output != DFRT_ANY_OUTPUT) run->flow.outputs[output].pullers++;
    code = await_next(run, output, dfrt_deadline_in(timeout), sample, failure);
    if (output != DFRT_ANY_OUTPUT) run->flow.outputs[output].pullers--;
    run->flow.puller_count--;
  }
  dfrt_unlock(&run->flow.lock);
  return code;
}

dfrt_failure* dfrt_take_unread_failure(dfrt_run* run) {
  dfrt_acquire(&run->flow.lock);
  dfrt_failure* failure = dfrt_list_pop(&run->flow.unread_failures);
  if (failure == NULL &&
      (failure = dfrt_failure_retain(dfrt_list_pop(&run->flow.unclaimed_failures))) != NULL) {
    failure->is_unclaimed = false;
    failure->was_taken = true;
  }
  dfrt_advance(&run->flow);
  dfrt_unlock(&run->flow.lock);
  return failure;
}
