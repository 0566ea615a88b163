// Python exceptions as the runtime's failures, and the way back.
#pragma once

#include "bridge.h"

// Moves the exception that is set into the fault of the replica's current step. Returns false.
bool dfpy_fail(dflow_node* node, dflow_code code, const char* step);
// Releases the failure, and gives it as the tuple that _bridge.pyi describes. None for NULL.
PyObject* dfpy_failure_tuple(dfrt_failure* failure);
