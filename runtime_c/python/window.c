// run.map() over items that are in memory: an iterator of results, which keeps a window of transactions in
// flight. In Python, this loop would cost as much as a whole node.
#include "port.h"

// A transaction; or why its item was refused, which is raised in its place.
typedef struct slot {
  dfrt_txn* txn;
  PyObject* refusal;
} slot;

typedef struct window {
  PyVarObject ob_base;
  dfpy_port* port;
  PyObject* items;    // gives a tuple of values for each; NULL once it has ended
  PyObject* check;    // raises for values that the graph refuses; or None
  PyObject* context;  // a snapshot of that of map()'s caller
  Py_ssize_t first;
  Py_ssize_t count;
  slot slots[];
} window;

static slot pop(window* self) {
  const slot oldest = self->slots[self->first];
  if (++self->first == Py_SIZE(self)) self->first = 0;
  self->count--;
  return oldest;
}

// Nobody has asked for its result, or will.
static void excuse(const window* self, slot unwanted) {
  Py_XDECREF(unwanted.refusal);
  if (unwanted.txn == NULL || dfpy_is_forked(self->port)) return;
  dfrt_cancel(unwanted.txn, true);
  dfrt_release_ticket(unwanted.txn);
}

static PyObject* window_close(window* self, PyObject* Py_UNUSED(nothing)) {
  Py_CLEAR(self->items);
  while (self->count > 0) excuse(self, pop(self));
  Py_RETURN_NONE;
}

static void window_dealloc(PyObject* object) {
  window* self = (window*)object;
  Py_DECREF(window_close(self, NULL));
  Py_XDECREF(self->check);
  Py_XDECREF(self->context);
  Py_XDECREF(self->port);
  Py_TYPE(object)->tp_free(object);
}

// Window(port, items, check, size, context)
static PyObject* window_new(PyTypeObject* type, PyObject* args, PyObject* Py_UNUSED(kwargs)) {
  PyObject *port, *items, *check, *context;
  Py_ssize_t size;
  if (!PyArg_ParseTuple(args, "O!OOnO!", &dfpy_port_type, &port, &items, &check, &size, &PyContext_Type,
                        &context))
    return NULL;
  window* self = (window*)type->tp_alloc(type, size);
  if (self == NULL) return NULL;
  self->port = (dfpy_port*)Py_NewRef(port);
  self->items = Py_NewRef(items);
  self->check = Py_NewRef(check);
  self->context = Py_NewRef(context);
  return (PyObject*)self;
}

static dfrt_txn* submit(const window* self, PyObject* values) {
  if (self->check != Py_None) {
    PyObject* checked = PyObject_CallFunctionObjArgs(self->check, values, Py_None, NULL);
    if (checked == NULL) return NULL;
    Py_DECREF(checked);
  }
  PyObject* const args[] = {values, Py_None, Py_None};
  return dfpy_submit(self->port, args, self->context,
                     &(dfrt_request){.delivery = DFRT_AWAITED, .is_patient = true}, DFPY_CALLER_PATIENCE_NS);
}

static bool fill(window* self) {
  const bool is_forked = dfpy_is_forked(self->port);
  while (self->items != NULL && self->count < Py_SIZE(self) &&
         (self->count == 0 || is_forked || dfrt_has_use_for_more(self->port->run, (uint64_t)self->count))) {
    PyObject* values = PyIter_Next(self->items);
    if (values == NULL) {
      Py_CLEAR(self->items);
      return !PyErr_Occurred();
    }
    slot added = {submit(self, values), NULL};
    Py_DECREF(values);
    if (added.txn == NULL && !PyErr_ExceptionMatches(PyExc_Exception)) return false;
    if (added.txn == NULL) added.refusal = dfpy_catch();
    self->slots[(self->first + self->count++) % Py_SIZE(self)] = added;
  }
  return true;
}

// It may be called again after it has raised.
static PyObject* window_next(PyObject* object) {
  window* self = (window*)object;
  if (!fill(self) || self->count == 0) return NULL;
  const slot oldest = pop(self);
  if (oldest.txn == NULL) return dfpy_raise(oldest.refusal);
  dfrt_answer answer;
  if (!dfpy_await_answer(self->port, oldest.txn, &answer)) {
    excuse(self, oldest);
    return NULL;
  }
  dfrt_release_ticket(oldest.txn);
  return dfpy_answer_to_result(self->port, &answer);
}

PyTypeObject dfpy_window_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "dflowc.Window",
    .tp_basicsize = sizeof(window),
    .tp_itemsize = sizeof(slot),
    .tp_new = window_new,
    .tp_dealloc = window_dealloc,
    .tp_iter = PyObject_SelfIter,
    .tp_iternext = window_next,
    .tp_methods = (PyMethodDef[]){DFPY_METHOD("close", window_close, METH_NOARGS), {0}},
};
