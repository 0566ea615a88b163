#include "local/call_timeout.h"

#include <inttypes.h>
#include <stdio.h>

void dfrt_call_time_out(dfrt_task* task) {
  dfrt_replica* replica = task->replica;
  if (task->is_overdue) return;
  // An executor's reply tells the driver, which has the transactions.
  if (replica->flow->is_in_executor) {
    task->is_overdue = true;
    return;
  }
  char reason[96], line[192];
  snprintf(reason, sizeof reason, "%s took longer than call_timeout=%g",
           task->stage->desc->is_generator ? "a step" : "a call", replica->desc->call_timeout);
  if (task->txn != NULL) {
    snprintf(line, sizeof line, "%s, so transaction %" PRIu64 " is dropped", reason,
             task->txn->meta.trans_id);
  } else if (task->member_count > 0) {
    snprintf(line, sizeof line, "%s, so its batch of %u is dropped", reason, task->member_count);
  } else {
    snprintf(line, sizeof line, "%s", reason);
  }
  dfrt_post_log(replica->flow, replica->index, DFLOW_LOG_WARNING, line);
  replica->timeouts++;
  dfrt_task_time_out(task, reason);
}

static void fire(dfrt_timer* timer) {
  dfrt_task* task = DFRT_CONTAINER(dfrt_task, timeout, timer);
  dfrt_replica* replica = task->replica;
  dfrt_call_time_out(task);
  if (replica->backend->stop_call != NULL) replica->backend->stop_call(task);
}

DFRT_NOINLINE void dfrt_call_timer_set(dfrt_task* task) {
  const dfrt_replica* replica = task->replica;
  if (task->is_overdue || dfrt_timer_is_set(&task->timeout)) return;
  dfrt_timer_set(&replica->flow->timers, &task->timeout, dfrt_deadline_in(replica->desc->call_timeout), fire);
}

int64_t dfrt_loop_blocked_time(const dfrt_replica* replica) {
  const int64_t since = atomic_load(&replica->loop_busy_since);
  return since != 0 ? dfrt_now() - since : 0;
}

// By a call that takes a good part of its time without ever awaiting, so that none can be cancelled.
static bool is_loop_blocked(const dfrt_replica* replica) {
  return dfrt_loop_blocked_time(replica) > dfrt_nanoseconds(replica->desc->call_timeout) / 2;
}

uint32_t dfrt_count_hung_calls(const dfrt_replica* replica) {
  if (replica->desc->call_timeout == 0 || replica->channel != NULL) return 0;
  uint32_t count = 0;
  DFRT_EACH_PROCESSOR(each, replica) count += each->task != NULL && each->task->is_overdue;
  const int64_t latest = is_loop_blocked(replica) ? DFRT_NEVER : dfrt_now() - DFRT_CANCEL_GRACE_NS;
  DFRT_EACH_OPEN_CALL(call, replica) count += call->task->is_overdue && call->task->timeout.deadline < latest;
  return count;
}

bool dfrt_replica_is_hung(const dfrt_replica* replica) {
  const uint32_t count = dfrt_count_hung_calls(replica);
  return count > 0 && (!replica->desc->has_loop || is_loop_blocked(replica) ||
                       count >= dfrt_calls_per_replica(replica->desc));
}

bool dfrt_pending_call_times_out(dfrt_processor* processor) {
  dfrt_task* task = processor->task;
  const double timeout = processor->replica->desc->call_timeout;
  // A source that is pending only has nothing to give yet.
  if (timeout > 0 && !dfrt_is_origin(processor->stage) &&
      dfrt_coarse_now() - processor->entered_at > dfrt_nanoseconds(timeout))
    dfrt_call_time_out(task);
  return task->is_overdue;
}
