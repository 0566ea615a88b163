// Which replicas have work, and how each gets a thread for it. Every function expects the run's lock.
#pragma once

#include "local/replica.h"

bool dfrt_processor_has_work(const dfrt_processor* processor);
// The same for a source or a queue proc, whether or not it is allowed to run now.
bool dfrt_origin_has_work(const dfrt_processor* processor);
// Of the replica's processors that this worker may run, the one with the oldest work; or NULL.
dfrt_processor* dfrt_replica_next_processor(const dfrt_replica* replica, const dfrt_worker* worker);
// Moves the processor to the state that it waits in.
void dfrt_processor_rest(dfrt_processor* processor);

// Drains the flow, and finds threads for the work that this makes. It also happens before the lock is
// released.
void dfrt_advance(dfrt_flow* flow);
// Finds the replica a thread, if it has work and no thread.
void dfrt_schedule(dfrt_replica* replica);
// The same, when its worker has let go of it.
void dfrt_schedule_after_step(dfrt_replica* replica);
// The same for one of the stage's replicas that has work.
void dfrt_schedule_stage(dfrt_stage* stage);
// A step calls this before it releases the lock, since its replica may be the only one that was woken for
// other work too.
void dfrt_schedule_other_replicas(const dfrt_replica* replica);
