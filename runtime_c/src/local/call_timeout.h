// The node option call_timeout. The process that makes a call times it, so time in a queue, on the wire or
// behind another call never counts. Every function expects the run's lock.
#pragma once

#include "local/open_call.h"

void dfrt_call_timer_set(dfrt_task* task);

// Around a call, or one step of a generator. If the time runs out in between, `task->is_overdue` is set.
// Starting a timer that is running changes nothing.
static inline void dfrt_call_timer_start(dfrt_task* task) {
  if (task->replica->desc->call_timeout > 0 && task->replica->channel == NULL) dfrt_call_timer_set(task);
}
static inline void dfrt_call_timer_stop(dfrt_task* task) {
  dfrt_timer_cancel(&task->stage->flow->timers, &task->timeout);
}

// For a replica on a thread: how many calls that have timed out it cannot get rid of, and whether they keep
// it from all other work. A task of an event loop gets a while to heed its cancellation.
uint32_t dfrt_count_hung_calls(const dfrt_replica* replica);
bool dfrt_replica_is_hung(const dfrt_replica* replica);
// How long the replica's event loop has gone without a turn or the end of a step.
int64_t dfrt_loop_blocked_time(const dfrt_replica* replica);

// Counts and logs that the call took too long, and ends what waits for it.
void dfrt_call_time_out(dfrt_task* task);
// For a call that has just said it is pending: times it out, and returns true, if all its tries together have
// taken too long.
bool dfrt_pending_call_times_out(dfrt_processor* processor);
