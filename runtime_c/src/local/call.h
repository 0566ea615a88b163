// One call into a node's code, and what came of it. Every function expects the run's lock, and those that
// take a worker release it around the node's code.
#pragma once

#include "local/replica.h"

typedef enum dfrt_verdict { DFRT_RETURNED, DFRT_YIELDED, DFRT_PENDING, DFRT_FAULTED } dfrt_verdict;

// Calls the processor's task, or resumes it.
dfrt_verdict dfrt_call(dfrt_processor* processor, dfrt_worker* worker);
// The two halves of dfrt_call(). The first needs `worker->now` to be right, and returns the status for the
// second.
int32_t dfrt_invoke(dfrt_processor* processor, dfrt_worker* worker);
dfrt_verdict dfrt_judge(dfrt_processor* processor, int32_t status);
// Makes the exception that a C++ call has raised the task's fault.
void dfrt_call_note_exception(dfrt_task* task);
// Ends the processor's task if it is a generator that has yielded.
void dfrt_call_abort(dfrt_processor* processor, dfrt_worker* worker);
// After DFRT_FAULTED, returns the failure for the task's transaction. If it is the whole run's, fails that
// and returns NULL.
dfrt_failure* dfrt_call_take_failure(dfrt_processor* processor);
// Gives each node that catches exceptions a task that delivers the raiser's.
void dfrt_broadcast_exception(const dfrt_task* raiser, dfrt_txn* txn);
// Counts the failure of a task, which is the call's own or a member of its batch, and broadcasts what the
// call has raised.
void dfrt_count_failure(const dfrt_task* call, const dfrt_task* task, const dfrt_failure* failure);
