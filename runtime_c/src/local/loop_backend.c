#include "local/loop_backend.h"

#include "local/concurrent.h"
#include "local/dispatch.h"
#include "local/event_loop.h"
#include "local/threads.h"

static bool poll_flow(dfrt_worker* worker) {
  dfrt_replica* replica = worker->owner;
  if (dfrt_replica_is_wanted(replica)) return replica->runnable.step(&replica->runnable, worker);
  DFRT_EACH_OPEN_CALL(call, replica) {
    if (!call->is_cancelled) dfrt_concurrent_cancel(call, worker);
  }
  return false;
}

// A generator that goes straight on must not take the only turn that another proc could have.
static bool leaves_a_turn(const dfrt_replica* replica) {
  return replica->processors->next_of_node == NULL ||
         replica->running_steps + 1 < dfrt_calls_per_replica(replica->desc);
}

static bool end_step(dfrt_open_call* call, int32_t status, dfrt_worker* worker) {
  (void)worker;
  dfrt_replica* replica = call->processor->replica;
  const bool is_open = dfrt_concurrent_conclude(call, status);
  dfrt_advance(replica->flow);
  const bool goes_on = is_open && !call->is_running && !dfrt_open_call_is_unwanted(call) &&
                       !replica->flow->tap.is_full && leaves_a_turn(replica) &&
                       dfrt_open_call_may_resume(call);
  if (goes_on) dfrt_concurrent_resume(call);
  dfrt_schedule(replica);
  return goes_on;
}

const dfrt_backend dfrt_loop_backend = {
    .needs_own_worker = true,
    .load = dfrt_thread_load,
    .open = dfrt_thread_open,
    .close = dfrt_thread_close,
    .unload = dfrt_thread_unload,
    .serve = dfrt_loop_run,
    .start_step = dfrt_loop_start_step,
    .cancel_call = dfrt_loop_cancel,
    .poll = poll_flow,
    .end_step = end_step,
};
