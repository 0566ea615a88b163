// What a UDF's Python code asks of the call that it is in. Messages cross as addresses, which cffi then works
// on; these functions are here because they take Python values, or may wait and so must know that they hold
// the GIL.
#include "calling.h"
#include "failure.h"

static dflow_call* current_call(void) {
  dflow_call* call = dfpy_current_call();
  return call != NULL ? call : dfpy_raise(PyObject_CallMethod(dfpy_hooks, "outside_call_error", NULL));
}

// (node, replica, device, meta tuple or None) inside a UDF, and None elsewhere.
static PyObject* current(PyObject* Py_UNUSED(module), PyObject* Py_UNUSED(nothing)) {
  const dflow_node* node = dfpy_current_node();
  if (node == NULL) Py_RETURN_NONE;
  const dflow_params* params = dfrt_replica_params(node);
  const dflow_call* call = dfpy_current_call();
  return Py_BuildValue("sIsN", params->name, params->replica, params->device,
                       call != NULL ? dfpy_meta_tuple(dfrt_call_lead(call)) : Py_NewRef(Py_None));
}

static PyObject* current_models(PyObject* Py_UNUSED(module), PyObject* Py_UNUSED(nothing)) {
  const dflow_node* node = dfpy_current_node();
  PyObject* models = node != NULL ? dfrt_replica_models(node) : NULL;
  return Py_NewRef(models != NULL ? models : Py_None);
}

dflow_msg* dfpy_run_model(dflow_node* node, const char* name, dflow_msg* inputs) {
  PyObject* results =
      PyObject_CallMethod(dfrt_replica_models(node), "run_list", "sN", name, dfpy_to_value(inputs, false));
  dflow_msg* outputs =
      results != NULL ? dfpy_batch_to_message(dfrt_replica_pool(node), results, DFPY_GIVEN) : NULL;
  Py_XDECREF(results);
  if (outputs == NULL) dfpy_fail(node, DFLOW_E_UDF_FAILED, "call");
  return outputs;
}

// alloc(shape, dtype) gives an array from the run's pool, or None outside a UDF.
static PyObject* alloc(PyObject* Py_UNUSED(module), PyObject* const* args, Py_ssize_t Py_UNUSED(count)) {
  const dflow_node* node = dfpy_current_node();
  return node != NULL ? dfpy_alloc_array(dfrt_replica_pool(node), args[0], args[1]) : Py_NewRef(Py_None);
}

// dequeue(input, timeout, as_value) gives (code, the value or the message's address).
static PyObject* dequeue(PyObject* Py_UNUSED(module), PyObject* args) {
  unsigned input;
  double timeout;
  int as_value;
  dflow_call* call = PyArg_ParseTuple(args, "Idp", &input, &timeout, &as_value) ? current_call() : NULL;
  if (call == NULL) return NULL;
  dflow_msg* msg;
  const dflow_code code = dfrt_api()->dequeue(call, input, timeout, &msg);
  if (msg == NULL || !as_value) return Py_BuildValue("sN", dfrt_code_name(code), PyLong_FromVoidPtr(msg));
  PyObject* value = dfpy_to_input(msg, call, NULL, false);
  dfrt_msg_release(msg);
  return Py_BuildValue("sN", dfrt_code_name(code), value);
}

// set_output(output, message, balance or 0) gives whether it was taken.
static PyObject* set_output(PyObject* Py_UNUSED(module), PyObject* args) {
  unsigned output;
  unsigned long long msg, balance;
  dflow_call* call = PyArg_ParseTuple(args, "IKK", &output, &msg, &balance) ? current_call() : NULL;
  if (call == NULL) return NULL;
  return PyBool_FromLong(dfrt_api()->set_output_at(call, output, (dflow_msg*)(uintptr_t)msg,
                                                   (const dflow_balance*)(uintptr_t)balance) == DFLOW_OK);
}

// Gives the address of a new message, which the caller must release.
static PyObject* to_message(PyObject* Py_UNUSED(module), PyObject* value) {
  const dflow_node* node = dfpy_current_node();
  if (node == NULL) return dfpy_raise(PyObject_CallMethod(dfpy_hooks, "outside_call_error", NULL));
  dflow_msg* msg = dfpy_to_message(dfrt_replica_pool(node), value, 0);
  return msg != NULL ? PyLong_FromVoidPtr(msg) : NULL;
}

static PyObject* to_value(PyObject* Py_UNUSED(module), PyObject* address) {
  return dfpy_to_value(PyLong_AsVoidPtr(address), false);
}

// A writable array over a tensor or raw message.
static PyObject* to_mutable(PyObject* Py_UNUSED(module), PyObject* address) {
  return dfpy_mutable_view(PyLong_AsVoidPtr(address));
}

// reuse_cache(input, member of the batch or None) gives the dfpy_reuse_cache() of that argument of the
// current call, or None unless a join reuses it.
static PyObject* reuse_cache(PyObject* Py_UNUSED(module), PyObject* const* args,
                             Py_ssize_t Py_UNUSED(count)) {
  const dflow_call* call = dfpy_current_call();
  const dflow_msg* msg = call != NULL ? dfrt_call_argument(call, (uint32_t)PyLong_AsLong(args[0])) : NULL;
  if (msg != NULL && args[1] != Py_None) {
    const size_t member = PyLong_AsSize_t(args[1]);
    const bool has_member = msg->payload.type == DFLOW_MSG_TENSOR_LIST && member < dfrt_msg_item_count(msg);
    msg = has_member ? dfrt_msg_item(msg, member) : NULL;
  }
  return Py_XNewRef(msg != NULL && msg->reuse != NULL ? dfpy_reuse_cache(msg) : Py_None);
}

static PyObject* expect_torch(PyObject* Py_UNUSED(module), PyObject* change) {
  dfpy_expect_torch(PyLong_AsLong(change));
  Py_RETURN_NONE;
}

PyMethodDef dfpy_call_methods[] = {
    DFPY_METHOD("expect_torch", expect_torch, METH_O),
    DFPY_METHOD("reuse_cache", reuse_cache, METH_FASTCALL),
    DFPY_METHOD("current", current, METH_NOARGS),
    DFPY_METHOD("alloc", alloc, METH_FASTCALL),
    DFPY_METHOD("dequeue", dequeue, METH_VARARGS),
    DFPY_METHOD("set_output", set_output, METH_VARARGS),
    DFPY_METHOD("to_message", to_message, METH_O),
    DFPY_METHOD("to_value", to_value, METH_O),
    DFPY_METHOD("to_mutable", to_mutable, METH_O),
    DFPY_METHOD("current_models", current_models, METH_NOARGS),
    {0},
};
