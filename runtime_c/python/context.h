// The contextvars.Context that each Python call runs in; dflowc/_binding/contexts.py has the rules.
#pragma once

#include "bridge.h"

PyObject* dfpy_snapshot_context(void);
bool dfpy_context_is_empty(PyObject* context);
// Leaves the context for a new call in `context`, which holds NULL or an empty one to reuse. `overrides` is a
// dict of variables, or NULL.
bool dfpy_prepare_context(const dflow_call* call, PyObject* overrides, PyObject** context);
