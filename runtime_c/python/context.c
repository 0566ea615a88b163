// A snapshot is taken when a transaction is submitted, and is never entered. Each call gets a copy of it,
// which costs the same however many variables are set. A program that sets none allocates nothing for a call.
#include "context.h"

// A dict from a context variable to the function that makes its value safe to use on another thread.
static PyObject* detachers;
// merge(the graph's context, the members' contexts) gives the context of a batch.
static PyObject* merge;

static PyObject* configure_contexts(PyObject* Py_UNUSED(module), PyObject* const* args,
                                    Py_ssize_t Py_UNUSED(count)) {
  Py_XSETREF(detachers, Py_NewRef(args[0]));
  Py_XSETREF(merge, Py_NewRef(args[1]));
  Py_RETURN_NONE;
}

bool dfpy_context_is_empty(PyObject* context) { return PyObject_Size(context) == 0; }

static bool assign(PyObject* context, PyObject* variable, PyObject* value) {
  if (value == NULL || PyContext_Enter(context) < 0) return false;
  PyObject* token = PyContextVar_Set(variable, value);
  Py_XDECREF(token);
  return PyContext_Exit(context) == 0 && token != NULL;
}

// Applies the detachers to a fresh copy of a context, or to NULL, and returns it.
static PyObject* detach(PyObject* context) {
  if (context == NULL || dfpy_context_is_empty(context)) return context;
  PyObject *variable, *detacher;
  for (Py_ssize_t at = 0; context != NULL && PyDict_Next(detachers, &at, &variable, &detacher);) {
    if (PySequence_Contains(context, variable) <= 0) continue;
    PyObject* shared = PyObject_GetItem(context, variable);
    PyObject* own = shared != NULL ? PyObject_CallOneArg(detacher, shared) : NULL;
    if (!assign(context, variable, own)) Py_CLEAR(context);
    Py_XDECREF(own);
    Py_XDECREF(shared);
  }
  return context;
}

PyObject* dfpy_snapshot_context(void) { return detach(PyContext_CopyCurrent()); }

// Whether both give each variable the very same object. Comparing with == would run the user's code.
static bool are_identical(PyObject* first, PyObject* second) {
  if (first == second) return true;
  PyObject* variables = PyObject_Size(first) == PyObject_Size(second) ? PyObject_GetIter(first) : NULL;
  bool are_same = variables != NULL;
  for (PyObject* variable; are_same && (variable = PyIter_Next(variables)) != NULL; Py_DECREF(variable)) {
    PyObject *one = PyObject_GetItem(first, variable), *other = PyObject_GetItem(second, variable);
    are_same = one == other;
    Py_XDECREF(one);
    Py_XDECREF(other);
  }
  Py_XDECREF(variables);
  // A variable that only the first context has raised KeyError.
  if (!are_same) PyErr_Clear();
  return are_same;
}

static PyObject* context_of_batch(const dflow_call* batch, const dflow_call* first) {
  const dflow_call* member = first;
  while (member != NULL && are_identical(dfrt_call_context(first), dfrt_call_context(member)))
    member = dfrt_call_next_member(member);
  if (member == NULL) return Py_NewRef(dfrt_call_context(first));
  PyObject* contexts = PyList_New(0);
  for (member = first; contexts != NULL && member != NULL; member = dfrt_call_next_member(member)) {
    if (PyList_Append(contexts, dfrt_call_context(member)) < 0) Py_CLEAR(contexts);
  }
  return contexts != NULL ? PyObject_CallFunction(merge, "ON", dfrt_call_context(batch), contexts) : NULL;
}

bool dfpy_prepare_context(const dflow_call* call, PyObject* overrides, PyObject** context) {
  const dflow_call* first = dfrt_call_next_member(call);
  PyObject* base = first != NULL ? context_of_batch(call, first) : Py_NewRef(dfrt_call_context(call));
  if (base == NULL) return false;
  if (*context == NULL || overrides != NULL || !dfpy_context_is_empty(base)) {
    PyObject *copy = PyContext_Copy(base), *variable, *value;
    for (Py_ssize_t at = 0;
         copy != NULL && overrides != NULL && PyDict_Next(overrides, &at, &variable, &value);) {
      if (!assign(copy, variable, value)) Py_CLEAR(copy);
    }
    Py_XSETREF(*context, detach(copy));
  }
  Py_DECREF(base);
  return *context != NULL;
}

static PyObject* snapshot_context(PyObject* Py_UNUSED(module), PyObject* Py_UNUSED(nothing)) {
  return dfpy_snapshot_context();
}

PyMethodDef dfpy_context_methods[] = {
    DFPY_METHOD("configure_contexts", configure_contexts, METH_FASTCALL),
    DFPY_METHOD("snapshot_context", snapshot_context, METH_NOARGS),
    {0},
};
