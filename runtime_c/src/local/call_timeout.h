// The node option call_timeout. The process that makes a call times it, so time in a queue, on the wire or
// behind another call never counts. Every function expects the run's lock.
#pragma once

#include "local/replica.h"

void dfrt_call_timer_set(dfrt_task* task);
void dfrt_call_timer_clear(dfrt_task* task);

static inline bool dfrt_call_is_timed(const dfrt_task* task) {
  return task->replica->desc->call_timeout > 0 && task->replica->channel == NULL;
}
// Around a call, or one step of a generator. If the time runs out in between, `task->is_overdue` is set.
static inline void dfrt_call_timer_start(dfrt_task* task) {
  if (dfrt_call_is_timed(task)) dfrt_call_timer_set(task);
}
static inline void dfrt_call_timer_stop(dfrt_task* task) {
  if (dfrt_call_is_timed(task)) dfrt_call_timer_clear(task);
}

// Counts and logs that the call took too long, and ends what waits for it.
void dfrt_call_time_out(dfrt_task* task);
// For a call that has just said it is pending: times it out, and returns true, if all its tries together have
// taken too long.
bool dfrt_pending_call_times_out(dfrt_processor* processor);
