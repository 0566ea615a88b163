// Calling a Python UDF (steps.c), its batches (batch.c), and what it asks of the runtime (call.c).
#pragma once

#include "open_call.h"
#include "value.h"

extern const dflow_python_api dfpy_steps;
void dfpy_abort_call(dflow_call* call);
// Fails each member whose place in the result has an exception, and gives what is left to send. `owner` is
// the call site's.
PyObject* dfpy_screen_batch(dflow_call* call, PyObject* owner, PyObject* result, uint32_t output_count);
dflow_msg* dfpy_run_model(dflow_node* node, const char* name, dflow_msg* inputs);
