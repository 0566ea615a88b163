// What a run has been waiting for the longest, and the event that reports a wait as long as the graph's
// `stall_time`.
#pragma once

#include "run/run.h"

// Before the run starts.
void dfrt_watch_for_stalls(dfrt_run* run);

// The rest expect the run's lock.
// Since when a caller's transaction has waited for admission, or DFRT_NEVER.
int64_t dfrt_unadmitted_since(const dfrt_run* run);
bool dfrt_is_in_call(const dfrt_processor* processor);
// The stage's processor that has been in its call the longest, or NULL if none is in one.
const dfrt_processor* dfrt_longest_in_call(const dfrt_stage* stage);
