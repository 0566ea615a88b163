// What all of the bridge needs: NumPy's table of functions, and raising and catching exceptions.
#define DFPY_IMPORTS_NUMPY
#include "bridge.h"

PyObject *dfpy_skip, *dfpy_hooks;

bool dfpy_import_numpy(void) { return _import_array() == 0; }

void* dfpy_raise(PyObject* exception) {
  if (exception != NULL) {
    PyErr_SetObject((PyObject*)Py_TYPE(exception), exception);
    Py_DECREF(exception);
  }
  return NULL;
}

PyObject* dfpy_catch(void) {
  PyObject *type, *exception, *traceback;
  PyErr_Fetch(&type, &exception, &traceback);
  PyErr_NormalizeException(&type, &exception, &traceback);
  if (traceback != NULL) PyException_SetTraceback(exception, traceback);
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  return exception;
}

static void* raise_memory_error(unsigned long long size, unsigned long long used, unsigned long long limit) {
  return dfpy_raise(PyObject_CallMethod(dfpy_hooks, "memory_error", "KKK", size, used, limit));
}

void* dfpy_refuse_memory(dfrt_pool* pool, uint64_t size) {
  const dfrt_pool_stats stats = dfrt_pool_read_stats(pool);
  return raise_memory_error(size, stats.used_at_refusal, stats.limit);
}

void* dfpy_refuse_beyond_limit(dfrt_pool* pool, uint64_t size) {
  const dfrt_pool_stats stats = dfrt_pool_read_stats(pool);
  return raise_memory_error(size, stats.used_bytes, stats.limit);
}
