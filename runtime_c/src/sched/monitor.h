// The thread that fires a run's timers. It runs no user code, so it is never late.
#pragma once

#include "sched/worker.h"

// With the lock. False if the system has no thread.
bool dfrt_start_monitor(dfrt_scheduler* scheduler);
