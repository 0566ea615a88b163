// Schedules the open calls of a replica that has an event loop, wherever that runs. See open_call.h. Every
// function expects the run's lock.
#pragma once

#include "local/open_call.h"

// On the replica's own worker: opens, resumes or cancels one call, or takes one reply.
void dfrt_concurrent_step(dfrt_processor* processor, dfrt_worker* worker);
// Asks a call to end.
void dfrt_concurrent_cancel(dfrt_open_call* call, dfrt_worker* worker);
// Begins the next step of a paused call, as far as the scheduler is concerned.
void dfrt_concurrent_resume(dfrt_open_call* call);
// Acts on the end of a step, whose outputs and fault its task has. Returns false if that has freed the call.
bool dfrt_concurrent_conclude(dfrt_open_call* call, int32_t status);
// Frees a call that was never begun, and gives its task back.
void dfrt_concurrent_put_back(dfrt_open_call* call);
