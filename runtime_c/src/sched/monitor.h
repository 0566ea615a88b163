// The thread that fires a run's timers. It runs no user code, so it is never late.
#ifndef DFRT_SCHED_MONITOR_H_
#define DFRT_SCHED_MONITOR_H_

#include "sched/worker.h"

// With the lock. False if the system has no thread.
bool dfrt_start_monitor(dfrt_scheduler* scheduler);

#endif  // DFRT_SCHED_MONITOR_H_
