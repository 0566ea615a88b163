// Inline calls: the fast path through a line of plain stages, for a call that takes one message and gives
// one.
//
// The general path queues a message, schedules its reader, joins it, cuts a task and publishes that, which
// costs many times a quick call. But if the reader is idle, the outcome is known: this worker calls it next.
// So here the task itself moves on to the reader, with the output as its argument.
//
// Whenever the lock is released, the run is in a state that the general path could have left it in. So no
// other code need know of inline calls, and anything unusual about a message or a call takes the general
// path.
#pragma once

#include "local/replica.h"

// Finds the stages that may call inline, after the wiring or a node's code has changed.
void dfrt_find_inline_calls(dfrt_flow* flow);
// Takes the next task of such a stage, and calls it there and at each reader that it can go on to. For a
// source that has just been called, it begins at the reader. Returns the last processor, whose replica the
// worker then has.
dfrt_processor* dfrt_call_inline(dfrt_processor* processor, dfrt_worker* worker);
