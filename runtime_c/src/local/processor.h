// Takes one task of a stage through its call and publishes it, in the same way for every kind of UDF. Every
// function expects the run's lock.
#pragma once

#include "local/call.h"

// Makes at most one call, and releases the lock around it.
void dfrt_processor_step(dfrt_processor* processor, dfrt_worker* worker);

// The parts of that step, for a call that is made elsewhere.
// Returns the next task, if it is to be called.
dfrt_task* dfrt_processor_claim(dfrt_processor* processor);
// Ends the processor's task after its call.
void dfrt_processor_conclude(dfrt_processor* processor, bool has_faulted);
// The same for a batch. Unless it `is_packed`, it has a fault and was never called.
void dfrt_processor_conclude_batch(dfrt_processor* processor, dfrt_verdict verdict, bool is_packed);
// Ends a task that is not to be called, because it is unwanted or its node is suspended.
void dfrt_task_dismiss(dfrt_task* task, bool is_suspended);
// Gives a task or a batch whose call was not made back to its stage. With `stays`, it is kept for the same
// replica.
void dfrt_call_put_back(dfrt_task* task, bool stays);
// Yields or ends the processor's task, as its call has said.
void dfrt_processor_finish_call(dfrt_processor* processor, dfrt_worker* worker, dfrt_verdict verdict);
// Gives the task to the replica, and returns true; or ends it, if it is not to be called.
bool dfrt_accept(dfrt_replica* replica, dfrt_task* task);
