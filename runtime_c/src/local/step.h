// What a worker does with a replica that has work. Both functions expect the run's lock.
#pragma once

#include "local/replica.h"

// Runs one step of the processor, in the way that its kind needs, and then schedules or retires its replica.
void dfrt_step(dfrt_worker* worker, dfrt_processor* processor);
// A replica's dfrt_runnable.step: the same for whichever of its processors has the oldest work.
bool dfrt_replica_step(dfrt_runnable* runnable, dfrt_worker* worker);
