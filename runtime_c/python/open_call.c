#include "open_call.h"

#include <structmember.h>

#include "failure.h"

// The base of the Python class that runs one call's task. The call owns it, through dfrt_call_host_state().
typedef struct open_call {
  PyObject ob_base;
  dflow_call* call;  // NULL once the call has ended
  PyObject* outcome;
  bool has_yielded;
  bool has_raised;
} open_call;

// The context variable that holds a task's open call, or NULL until a replica has had a loop.
static PyObject* current;

dflow_call* dfpy_current_call(void) {
  dflow_call* call = dfrt_current_call();
  PyObject* value = NULL;
  if (call != NULL || current == NULL || PyContextVar_Get(current, NULL, &value) < 0) return call;
  if (value != Py_None) call = ((open_call*)value)->call;
  Py_DECREF(value);
  return call;
}

dflow_node* dfpy_current_node(void) {
  dflow_node* node = dfrt_current_node();
  const dflow_call* call = node == NULL ? dfpy_current_call() : NULL;
  return call != NULL ? dfrt_call_node(call) : node;
}

PyObject* dfpy_open_call(dflow_call* call, PyObject* start, PyObject* result, PyObject* context) {
  PyObject* self = PyObject_CallFunctionObjArgs(start, result, context, NULL);
  if (self == NULL) return NULL;
  if (self == Py_None) {
    Py_DECREF(self);
    return Py_NewRef(result);
  }
  ((open_call*)self)->call = call;
  *dfrt_call_host_state(call) = self;
  dfrt_call_set_status(call, DFRT_STATUS_SUSPENDED);
  return Py_NewRef(dfpy_skip);
}

PyObject* dfpy_take_outcome(dflow_call* call) {
  open_call* self = *dfrt_call_host_state(call);
  PyObject* outcome = self->outcome;
  self->outcome = NULL;
  if (self->has_yielded) dfrt_call_set_status(call, DFRT_STATUS_YIELDED);
  return self->has_raised ? dfpy_raise(outcome) : outcome;
}

// The outcome is an attribute and no argument, so that the runtime gets the only reference to it. It can then
// take an array without a copy.
static PyObject* deliver(open_call* self, bool has_yielded, bool has_raised) {
  dflow_call* call = self->call;
  if (call == NULL || self->outcome == NULL) return PyErr_Format(PyExc_RuntimeError, "nothing to deliver");
  self->has_yielded = has_yielded;
  self->has_raised = has_raised;
  // The runtime frees the call, and may let other threads run meanwhile.
  if (!has_yielded) self->call = NULL;
  const bool goes_on = dfrt_loop_deliver(call);
  if (!has_yielded) Py_DECREF(self);
  return PyBool_FromLong(goes_on);
}

static PyObject* deliver_item(open_call* self, PyObject* Py_UNUSED(nothing)) {
  return deliver(self, true, false);
}
static PyObject* deliver_result(open_call* self, PyObject* Py_UNUSED(nothing)) {
  return deliver(self, false, false);
}
static PyObject* deliver_error(open_call* self, PyObject* Py_UNUSED(nothing)) {
  return deliver(self, false, true);
}

static PyObject* is_open(open_call* self, PyObject* Py_UNUSED(nothing)) {
  return PyBool_FromLong(self->call != NULL);
}

static void dealloc(PyObject* self) {
  Py_XDECREF(((open_call*)self)->outcome);
  Py_TYPE(self)->tp_free(self);
}

PyTypeObject dfpy_open_call_type = {
    DFPY_TYPE("OpenCall", open_call, dealloc),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_methods =
        (PyMethodDef[]){
            DFPY_METHOD("deliver_item", deliver_item, METH_NOARGS),
            DFPY_METHOD("deliver_result", deliver_result, METH_NOARGS),
            DFPY_METHOD("deliver_error", deliver_error, METH_NOARGS),
            DFPY_METHOD("is_open", is_open, METH_NOARGS),
            {0},
        },
    .tp_members = (PyMemberDef[]){{"outcome", T_OBJECT_EX, offsetof(open_call, outcome), 0, NULL}, {0}},
};

void dfpy_run_loop(dflow_node* node) {
  PyObject* result = PyObject_CallMethod(dfrt_replica_host(node), "serve", NULL);
  if (result == NULL) dfpy_fail(node, DFLOW_E_NODE_FAILED, "call");
  Py_XDECREF(result);
}

static void tell_task(dflow_call* call, const char* method) {
  // A KeyboardInterrupt that was meant for a call must not keep a task from hearing of its end.
  dfpy_discard_interrupt();
  PyObject* self = *dfrt_call_host_state(call);
  PyObject* result = PyObject_CallMethod(self, method, NULL);
  if (result == NULL) PyErr_WriteUnraisable(self);
  Py_XDECREF(result);
}

void dfpy_resume_task(dflow_call* call) { tell_task(call, "resume"); }
void dfpy_cancel_task(dflow_call* call) { tell_task(call, "cancel"); }

static PyObject* configure_open_calls(PyObject* Py_UNUSED(module), PyObject* variable) {
  Py_XSETREF(current, Py_NewRef(variable));
  Py_RETURN_NONE;
}

static PyObject* poll_loop(PyObject* Py_UNUSED(module), PyObject* descriptor) {
  return PyBool_FromLong(dfrt_loop_poll((int)PyLong_AsLong(descriptor)));
}

static PyObject* set_loop_waiting(PyObject* Py_UNUSED(module), PyObject* is_waiting) {
  dfrt_loop_set_waiting(is_waiting == Py_True);
  Py_RETURN_NONE;
}

PyMethodDef dfpy_open_call_methods[] = {
    DFPY_METHOD("configure_open_calls", configure_open_calls, METH_O),
    DFPY_METHOD("poll_loop", poll_loop, METH_O),
    DFPY_METHOD("set_loop_waiting", set_loop_waiting, METH_O),
    {0},
};
