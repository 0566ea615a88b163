#include "local/event_loop.h"

#include <sys/eventfd.h>

#include "local/call_timeout.h"
#include "local/interpreter.h"

// The loop counts as code of the replica that belongs to no task.
static void return_to_loop(dfrt_worker* worker) { dfrt_begin_call(worker, worker->owner, NULL, false); }

static void tell_task(dfrt_open_call* call, dfrt_worker* worker, void (*tell)(dflow_call*)) {
  dfrt_begin_call(worker, call->task->replica, call->task, false);
  tell(call->task);
  dfrt_worker_end_call(worker);
}

// Steps overlap, so the CPU time that is noted for one is the loop's busy time since the last one ended.
static void time_step(dfrt_open_call* call, const dfrt_worker* worker) {
  dfrt_processor* processor = call->processor;
  dfrt_replica* replica = processor->replica;
  const int64_t now = dfrt_now(), busy_since = atomic_exchange(&replica->loop_busy_since, now);
  processor->span = (dfrt_span){.start = call->step_start,
                                .elapsed = now - call->step_start,
                                .cpu = replica->loop_busy_time + now - busy_since,
                                .run_delay = -1,
                                .process = replica->flow->pid,
                                .thread = worker->tid};
  replica->loop_busy_time = 0;
  call->step_start = now;
  dfrt_timings_add(replica->timings, &processor->span, 1);
  if (replica->flow->tracer != NULL) replica->flow->tracer->call(call->task, &processor->span);
}

// The first call of the wrapper begins the function, and each later one takes what its task has given.
static bool call_wrapper(dfrt_open_call* call, dfrt_worker* worker) {
  dfrt_replica* replica = call->processor->replica;
  const dflow_proc* proc = call->processor->proc;
  dfrt_task* task = call->task;
  task->status = DFLOW_STATUS_OK;
  dfrt_begin_call(worker, replica, task, false);
  const int32_t status = proc->call(replica->self, proc->data, task, task->arguments, task->argument_count);
  dfrt_worker_end_call(worker);
  if (task->status == DFRT_STATUS_SUSPENDED) return false;
  dfrt_call_timer_stop(task);
  time_step(call, worker);
  const bool stays_open = task->status == DFRT_STATUS_YIELDED;
  const bool goes_on = replica->backend->end_step(call, status, worker);
  // It goes on to its next item, or to its clean-up.
  if (stays_open && call->is_running) dfrt_call_timer_start(task);
  return goes_on;
}

void dfrt_loop_start_step(dfrt_open_call* call, dfrt_worker* worker) {
  call->step_start = dfrt_now();
  dfrt_call_timer_start(call->task);
  if (call->task->has_yielded) {
    tell_task(call, worker, dfrt_the_interpreter->resume_task);
  } else {
    call_wrapper(call, worker);
  }
}

void dfrt_loop_cancel(dfrt_open_call* call, dfrt_worker* worker) {
  call->cancelled_at = dfrt_now();
  dfrt_call_timer_start(call->task);
  tell_task(call, worker, dfrt_the_interpreter->cancel_task);
}

void dfrt_loop_run(dfrt_worker* worker) {
  dfrt_replica* replica = worker->owner;
  atomic_store(&replica->loop_busy_since, dfrt_now());
  return_to_loop(worker);
  dfrt_the_interpreter->run_loop(replica);
  dfrt_worker_end_call(worker);
  atomic_store(&replica->loop_busy_since, 0);
  // Otherwise the loop could not run at all, as when the process has no descriptor left.
  if (replica->fault.code == DFLOW_OK) return;
  dfrt_flow_fail(replica->flow, dfrt_failure_from_fault(&replica->fault, replica->index, DFLOW_OK, "", 0));
}

bool dfrt_loop_poll(int descriptor) {
  dfrt_worker* worker = dfrt_current_worker();
  dfrt_replica* replica = worker->owner;
  eventfd_read(descriptor, &(eventfd_t){0});
  dfrt_worker_end_call(worker);
  worker->is_idle = false;
  // The loop's tasks get their turn now and then, however much more there is to do here.
  const int64_t deadline = dfrt_now() + DFRT_LOOP_POLL_NS;
  bool has_more;
  do {
    dfrt_finish_deferred_work(&replica->flow->lock);
  } while ((has_more = replica->backend->poll(worker)) && dfrt_now() < deadline);
  const bool goes_on = dfrt_replica_is_wanted(replica) || replica->open_count > 0;
  worker->descriptor = goes_on ? descriptor : -1;
  worker->is_idle = goes_on;
  if (has_more) dfrt_worker_wake(worker);
  return_to_loop(worker);
  return goes_on;
}

bool dfrt_loop_deliver(dflow_call* task) {
  dfrt_worker* worker = dfrt_current_worker();
  dfrt_replica* replica = worker->owner;
  dfrt_worker_end_call(worker);
  const bool goes_on = call_wrapper(task->open_call, worker);
  if (!dfrt_replica_is_wanted(replica)) dfrt_worker_wake(worker);
  return_to_loop(worker);
  return goes_on;
}

void dfrt_loop_set_waiting(bool is_waiting) {
  dfrt_replica* replica = dfrt_current_worker()->owner;
  const int64_t now = dfrt_now(), since = atomic_exchange(&replica->loop_busy_since, is_waiting ? 0 : now);
  if (since != 0) replica->loop_busy_time += now - since;
}
