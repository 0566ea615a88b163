#include "failure.h"

#include "array.h"

bool dfpy_fail(dflow_node* node, dflow_code code, const char* step) {
  PyObject* exception = dfpy_catch();
  dfrt_buffer* cause = dfpy_hold(dfrt_replica_pool(node), exception);
  if (cause == NULL) PyErr_Clear();
  Py_DECREF(exception);
  dfrt_replica_fail(node, code, step, cause);
  return false;
}

static PyObject* cause_of(const dfrt_failure* failure) {
  const dfrt_buffer* cause = failure->cause;
  if (cause == NULL) Py_RETURN_NONE;
  if (cause->size > 0) return PyBytes_FromStringAndSize(cause->bytes, (Py_ssize_t)cause->size);
  // The caller may keep the exception, so nothing that it holds may count against the memory limit.
  PyObject* held = PyObject_CallMethod(dfpy_hooks, "clear_locals", "(O)", cause->owner);
  if (held != NULL)
    Py_SETREF(held, dfpy_snapshot(&(dfpy_walk){.pool = cause->pool, .purpose = DFPY_TO_EXEMPT}, held, false));
  if (held == NULL && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
  // An odd value in the exception must not hide the failure itself.
  if (held == NULL) PyErr_WriteUnraisable(cause->owner);
  Py_XDECREF(held);
  return Py_NewRef(cause->owner);
}

PyObject* dfpy_failure_tuple(dfrt_failure* failure) {
  if (failure == NULL) Py_RETURN_NONE;
  PyObject* tuple = Py_BuildValue(
      "sNNyNNNNNK", dfrt_code_name(failure->code),
      failure->node != DFRT_NO_NODE ? PyLong_FromUnsignedLong(failure->node) : Py_NewRef(Py_None),
      failure->has_trans_id ? PyLong_FromUnsignedLongLong(failure->trans_id) : Py_NewRef(Py_None),
      failure->message, cause_of(failure), PyBool_FromLong(failure->is_fatal),
      PyBool_FromLong(failure->was_noticed), PyBool_FromLong(failure->is_excused),
      PyBool_FromLong(failure->ends_source), (unsigned long long)failure->sequence);
  dfrt_failure_release(failure);
  dfpy_drop_released();
  return tuple;
}
