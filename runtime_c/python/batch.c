// A batch as its Python UDF sees it: the metadata of its members, and exceptions in their places.
#include "calling.h"

static const dflow_msg* current_members(void) {
  const dflow_call* call = dfpy_current_call();
  return call != NULL ? dfrt_call_members(call) : NULL;
}

// A list of meta tuples inside a batch, and None elsewhere.
static PyObject* batch_members(PyObject* Py_UNUSED(module), PyObject* Py_UNUSED(nothing)) {
  const dflow_msg* members = current_members();
  if (members == NULL) Py_RETURN_NONE;
  PyObject* metas = PyList_New((Py_ssize_t)dfrt_msg_item_count(members));
  for (Py_ssize_t index = 0; metas != NULL && index < PyList_GET_SIZE(metas); index++) {
    PyObject* meta = dfpy_meta_tuple(dfrt_msg_item(members, (size_t)index));
    PyList_SET_ITEM(metas, index, meta);
    if (meta == NULL) Py_CLEAR(metas);
  }
  return metas;
}

// 0 outside a batch.
static PyObject* batch_size(PyObject* Py_UNUSED(module), PyObject* Py_UNUSED(nothing)) {
  const dflow_msg* members = current_members();
  return PyLong_FromSize_t(members != NULL ? dfrt_msg_item_count(members) : 0);
}

static bool fail_member(dflow_call* call, Py_ssize_t index, dfrt_member_fault fault, PyObject* exception) {
  dfrt_buffer* cause = dfpy_hold(dfrt_replica_pool(dfrt_call_node(call)), exception);
  if (cause != NULL) dfrt_call_fail_member(call, (size_t)index, fault, cause);
  return cause != NULL;
}

// refuse_member(index, error, is_input), for a spec check. A check that refuses an input must then raise.
static PyObject* refuse_member(PyObject* Py_UNUSED(module), PyObject* args) {
  Py_ssize_t index;
  PyObject* error;
  int is_input;
  if (!PyArg_ParseTuple(args, "nOp", &index, &error, &is_input)) return NULL;
  const dflow_msg* members = current_members();
  if (members == NULL || (size_t)index >= dfrt_msg_item_count(members))
    return PyErr_Format(PyExc_IndexError, "this call has no member %zd", index);
  if (!fail_member(dfpy_current_call(), index, is_input ? DFRT_BAD_INPUT : DFRT_BAD_RESULT, error))
    return NULL;
  Py_RETURN_NONE;
}

static bool may_hold_exceptions(PyObject* value) {
  return PyList_Check(value) || PyTuple_Check(value) ||
         (PyArray_Check(value) && PyArray_TYPE((PyArrayObject*)value) == NPY_OBJECT &&
          PyArray_NDIM((PyArrayObject*)value) == 1);
}

// Fails the members that have an exception in `value`, and gives a list with df.SKIP in their places. If
// there are none, it gives `value` itself.
static PyObject* take_from_output(dflow_call* call, PyObject* value) {
  if (PyExceptionInstance_Check(value)) return dfpy_raise(Py_NewRef(value));
  if (!may_hold_exceptions(value)) return Py_NewRef(value);
  PyObject* items = PySequence_List(value);
  if (items == NULL) return NULL;
  const bool fits = (size_t)PyList_GET_SIZE(items) == dfrt_msg_item_count(dfrt_call_members(call));
  bool has_any = false;
  for (Py_ssize_t index = 0; index < PyList_GET_SIZE(items); index++) {
    PyObject* item = PyList_GET_ITEM(items, index);
    if (!PyExceptionInstance_Check(item)) continue;
    // In a list of the wrong length, the exception belongs to no member, so it fails the whole call.
    if (!fits) dfpy_raise(Py_NewRef(item));
    if (!fits || !fail_member(call, index, DFRT_RETURNED_ERROR, item)) {
      Py_DECREF(items);
      return NULL;
    }
    PyList_SetItem(items, index, Py_NewRef(dfpy_skip));
    has_any = true;
  }
  if (!has_any) Py_SETREF(items, Py_NewRef(value));
  return items;
}

// `outputs` is a tuple or a list.
static PyObject* take_from_outputs(dflow_call* call, PyObject* outputs) {
  PyObject* given = PySequence_Tuple(outputs);
  PyObject* taken = given != NULL ? PyTuple_New(PyTuple_GET_SIZE(given)) : NULL;
  bool has_changed = false;
  for (Py_ssize_t index = 0; taken != NULL && index < PyTuple_GET_SIZE(taken); index++) {
    PyObject* value = take_from_output(call, PyTuple_GET_ITEM(given, index));
    has_changed |= value != PyTuple_GET_ITEM(given, index);
    PyTuple_SET_ITEM(taken, index, value);
    if (value == NULL) Py_CLEAR(taken);
  }
  Py_XDECREF(given);
  // Keep the UDF's own container, since its reference count tells whether its arrays need a copy.
  if (taken != NULL && !has_changed) Py_SETREF(taken, Py_NewRef(outputs));
  return taken;
}

PyObject* dfpy_screen_batch(dflow_call* call, PyObject* owner, PyObject* result, uint32_t output_count) {
  // A call that delivers an exception has no members.
  if (dfrt_call_members(call) == NULL) return Py_NewRef(result);
  if (output_count == 1 ? PyTuple_Check(result) : output_count > 1 && PyList_Check(result)) {
    PyObject* answer = PyObject_CallMethod(owner, "refuse_if_ambiguous", "(O)", result);
    if (answer != Py_None) return answer;
    Py_DECREF(answer);
  }
  const bool has_several = output_count > 1 && (PyTuple_Check(result) || PyList_Check(result));
  return has_several ? take_from_outputs(call, result) : take_from_output(call, result);
}

PyMethodDef dfpy_batch_methods[] = {
    DFPY_METHOD("batch_members", batch_members, METH_NOARGS),
    DFPY_METHOD("batch_size", batch_size, METH_NOARGS),
    DFPY_METHOD("refuse_member", refuse_member, METH_VARARGS),
    {0},
};
