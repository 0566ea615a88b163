#include "remote/executor/backend.h"

#include "local/threads.h"
#include "remote/executor/executor.h"

static const dfrt_backend backend = {
    .needs_own_worker = true,
    .load = dfrt_thread_load,
    .open = dfrt_thread_open,
    .close = dfrt_thread_close,
    .unload = dfrt_thread_unload,
    .serve = dfrt_hosted_serve,
    .cancel = dfrt_thread_cancel,
    .dequeue = dfrt_hosted_dequeue,
    .send = dfrt_hosted_send,
    .log = dfrt_hosted_log,
    .stop_call = dfrt_hosted_stop_call,
    .is_cancelled = dfrt_hosted_is_cancelled,
    .caller_deadline = dfrt_hosted_caller_deadline,
    .cancel_earlier = dfrt_hosted_cancel_earlier,
};

static const dfrt_backend loop_backend = {
    .needs_own_worker = true,
    .load = dfrt_thread_load,
    .open = dfrt_thread_open,
    .close = dfrt_thread_close,
    .unload = dfrt_thread_unload,
    .serve = dfrt_hosted_serve_loop,
    .log = dfrt_hosted_log,
    .stop_call = dfrt_hosted_stop_open_call,
    .is_cancelled = dfrt_hosted_is_cancelled,
    .caller_deadline = dfrt_hosted_caller_deadline,
    .cancel_earlier = dfrt_hosted_cancel_earlier,
    .poll = dfrt_hosted_poll,
    .end_step = dfrt_hosted_end_step,
};

void dfrt_attach_to_driver(dfrt_run* run) {
  run->local_backend = &backend;
  run->loop_backend = &loop_backend;
  if (!run->flow.graph->nodes->is_cross_host)
    dfrt_pool_borrow_from(run->flow.pool, dfrt_local_executor_lease);
}
