// Calls that are tasks of a replica's event loop. dflowc/_binding/event_loop.py has the loop and the tasks.
#pragma once

#include "bridge.h"

// The call, and the node, whose code is running: this thread's, or else those of the current asyncio task,
// which the tasks and threads that it starts inherit. NULL if there is none. They set no exception.
dflow_call* dfpy_current_call(void);
dflow_node* dfpy_current_node(void);

// Has `start` make a task of what the UDF has returned, in this context. Gives df.SKIP if it has, and else
// the result itself.
PyObject* dfpy_open_call(dflow_call* call, PyObject* start, PyObject* result, PyObject* context);
// Gives what the call's task has returned or yielded, or raises what it has raised.
PyObject* dfpy_take_outcome(dflow_call* call);

// Entries of the interpreter.
void dfpy_run_loop(dflow_node* node);
void dfpy_resume_task(dflow_call* call);
void dfpy_cancel_task(dflow_call* call);
