// The base of the bridge, which holds every call to CPython and NumPy. Every function of the bridge needs the
// GIL unless it says otherwise, and one that returns NULL or false has set an exception.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL dfpy_array_api
#ifndef DFPY_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include "base/sync.h"
#include "host/runtime.h"
#include "local/interpreter.h"
#include "run/exchange.h"

// CPython's method tables want one type for functions of several.
#define DFPY_METHOD(name, function, flags) {name, (PyCFunction)(void (*)(void))function, flags, NULL}
// The fields that each of our PyTypeObjects begins with.
#define DFPY_TYPE(name, object, dealloc)                                                              \
  .ob_base = {PyObject_HEAD_INIT(NULL) 0}, .tp_name = "dflowc." name, .tp_basicsize = sizeof(object), \
  .tp_dealloc = dealloc

// bridge.c
extern PyObject* dfpy_skip;   // df.SKIP
extern PyObject* dfpy_hooks;  // the module dflowc._binding.hooks
bool dfpy_import_numpy(void);
// Raises `exception` and takes its reference. If it is NULL, the exception that is set stays. Returns NULL.
void* dfpy_raise(PyObject* exception);
// Clears the exception that is set, and returns it.
PyObject* dfpy_catch(void);
// These raise resource.memory and return NULL: after the pool refused an allocation, and for memory of
// Python's own that would pass the limit.
void* dfpy_refuse_memory(dfrt_pool* pool, uint64_t size);
void* dfpy_refuse_beyond_limit(dfrt_pool* pool, uint64_t size);

// reference.c
// A buffer that holds a reference to the object, and may be released without the GIL.
dfrt_buffer* dfpy_hold(dfrt_pool* pool, PyObject* object);
// As dfpy_hold(), but the buffer also holds a copy of `bytes`.
dfrt_buffer* dfpy_hold_with(dfrt_pool* pool, PyObject* object, PyObject* bytes);
// If the buffer is from dfpy_hold(), counts `size` bytes for its object against the memory limit.
void dfpy_charge(dfrt_buffer* buffer, uint64_t size);
// Drops the references of the buffers that the runtime has released. This may run finalisers.
void dfpy_drop_released(void);

// gil.c. "Patience" is how long other threads spin for the GIL before they sleep, while it is held by:
#define DFPY_WORKER_PATIENCE_NS 400000  // a worker that makes quick calls until its queues are empty
#define DFPY_CALLER_PATIENCE_NS 100000  // a caller that is likely to wait for the run next
#define DFPY_BRIEF_PATIENCE_NS 15000    // a caller that may do anything next
void dfpy_claim_gil(int patience);
PyThreadState* dfpy_release_gil(void);
void dfpy_take_gil(PyThreadState* state, int patience);
// A worker's way into and out of the interpreter; see dfrt_interpreter.
void dfpy_enter(bool is_quick);
void dfpy_leave(void);
void dfpy_end_thread(void);
// For the program's exit: from now on, a worker that wants the GIL sleeps for ever.
PyObject* dfpy_bar_workers(PyObject* module, PyObject* nothing);
// Discards a KeyboardInterrupt that was sent to this thread and has not been raised yet.
void dfpy_discard_interrupt(void);
