// Makes the steps of open calls on a replica's event loop, in the driver or in an executor. See open_call.h.
//
// The loop is the interpreter's, and runs on the replica's own worker. To the scheduler, that worker is idle
// while it is in the loop, and an eventfd wakes it. The loop calls back through interpreter.h. Every function
// here expects the run's lock, and releases it meanwhile.
#pragma once

#include "local/open_call.h"

// Runs the loop until the replica is no longer wanted, and its open calls have ended.
void dfrt_loop_run(dfrt_worker* worker);
// The backend's end_step() follows each of these, perhaps before it returns.
void dfrt_loop_start_step(dfrt_open_call* call, dfrt_worker* worker);
void dfrt_loop_cancel(dfrt_open_call* call, dfrt_worker* worker);
