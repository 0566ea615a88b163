// run.map(): an iterator of results, which keeps a window of transactions in flight. In Python, this loop
// would cost as much as a whole node.
//
// Items that are in memory are submitted by the reader, before each result. Any other iterable may block,
// which must not hold up finished results, so a feeder thread submits its items by calling feed(). The GIL
// guards the window.
#include "port.h"

#include <structmember.h>

// How often a reader that waits for the feeder looks for a signal, and for the end of the run.
#define SECONDS_BETWEEN_CHECKS 0.05

// A transaction; or why its item was refused, which is raised in its place.
typedef struct slot {
  dfrt_txn* txn;
  PyObject* refusal;
} slot;

typedef struct window {
  PyVarObject ob_base;
  dfpy_port* port;
  PyObject* items;  // gives a tuple of values for each item; NULL once it has ended, or the window is closed
  PyObject* check;  // raises for values that the graph refuses; or None
  // A snapshot of the context of map()'s caller. NULL with a feeder, which runs in that context, so that an
  // item sees the variables that the iterable has set.
  PyObject* context;
  PyObject* failure;  // what ended the feeder's items, or NULL
  // For the reader and the feeder to wait for each other.
  dfrt_lock lock;
  dfrt_signal changed;
  Py_ssize_t first;
  Py_ssize_t count;
  slot slots[];
} window;

static bool has_feeder(const window* self) { return self->context == NULL; }

static void notify(window* self) {
  if (!has_feeder(self) || dfpy_is_forked(self->port)) return;
  dfrt_acquire(&self->lock);
  dfrt_notify(&self->changed);
  dfrt_unlock(&self->lock);
}

// False if the deadline passed. The lock is taken before the GIL is released, so no notification is missed.
static bool await_change(window* self, int64_t deadline) {
  dfrt_acquire(&self->lock);
  PyThreadState* state = dfpy_release_gil();
  const bool has_changed = dfrt_sleep(&self->changed, &self->lock, deadline);
  dfrt_unlock(&self->lock);
  dfpy_take_gil(state, 0);
  return has_changed;
}

static slot pop(window* self) {
  const slot oldest = self->slots[self->first];
  if (++self->first == Py_SIZE(self)) self->first = 0;
  self->count--;
  return oldest;
}

// Cancels an item whose result nobody will read. If it has failed, that is logged and not raised.
static void discard(const window* self, slot unwanted) {
  Py_XDECREF(unwanted.refusal);
  if (unwanted.txn == NULL || dfpy_is_forked(self->port)) return;
  dfrt_cancel(unwanted.txn, true);
  dfrt_release_ticket(unwanted.txn);
}

static PyObject* window_close(window* self, PyObject* Py_UNUSED(nothing)) {
  Py_CLEAR(self->items);
  Py_CLEAR(self->failure);
  while (self->count > 0) discard(self, pop(self));
  notify(self);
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

// Window(port, items, check, size, context or None)
static PyObject* window_new(PyTypeObject* type, PyObject* args, PyObject* Py_UNUSED(kwargs)) {
  PyObject *port, *items, *check, *context;
  Py_ssize_t size;
  if (!PyArg_ParseTuple(args, "O!OOnO", &dfpy_port_type, &port, &items, &check, &size, &context)) return NULL;
  window* self = (window*)type->tp_alloc(type, size);
  if (self == NULL) return NULL;
  self->port = (dfpy_port*)Py_NewRef(port);
  self->items = Py_NewRef(items);
  self->check = Py_NewRef(check);
  if (context != Py_None) self->context = Py_NewRef(context);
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

static bool has_room(const window* self) {
  return self->count == 0 ||
         (self->count < Py_SIZE(self) &&
          (dfpy_is_forked(self->port) || dfrt_has_use_for_more(self->port->run, (uint64_t)self->count)));
}

// Submits the next item. False if there is none, or with an exception. Under a feeder, the reader may close
// the window during any step that runs Python.
static bool add_item(window* self) {
  PyObject* items = Py_NewRef(self->items);
  PyObject* values = PyIter_Next(items);
  Py_DECREF(items);
  slot added = {values != NULL && self->items != NULL ? submit(self, values) : NULL, NULL};
  if (added.txn == NULL && values != NULL && PyErr_ExceptionMatches(PyExc_Exception))
    added.refusal = dfpy_catch();
  Py_XDECREF(values);
  if (self->items == NULL || (added.txn == NULL && added.refusal == NULL)) {
    discard(self, added);
    return false;
  }
  self->slots[(self->first + self->count++) % Py_SIZE(self)] = added;
  return true;
}

// Waits for room, submits one item, and says whether to go on. The loop is left to Python, which lets other
// threads run between two items.
static PyObject* window_feed(window* self, PyObject* Py_UNUSED(nothing)) {
  while (!has_room(self)) await_change(self, DFRT_NEVER);
  const bool is_added = self->items != NULL && add_item(self);
  if (!is_added) {
    // The failure is stored first, or the reader could take the end of the items for a normal one.
    self->failure = PyErr_Occurred() ? dfpy_catch() : NULL;
    if (self->items == NULL) Py_CLEAR(self->failure);
    Py_CLEAR(self->items);
  }
  notify(self);
  return PyBool_FromLong(is_added);
}

// Until the window has an item, or there will be none.
static bool await_feeder(window* self) {
  while (self->count == 0 && self->items != NULL) {
    if (!dfpy_check_process(self->port)) return false;
    const bool is_idle = !await_change(self, dfrt_deadline_in(SECONDS_BETWEEN_CHECKS)) && self->count == 0;
    if (is_idle && self->items != NULL && dfrt_read_run_stats(self->port->run).is_stopping)
      return dfpy_port_raise(self->port, DFLOW_E_CLOSED, NULL, NULL);
    if (PyErr_CheckSignals() < 0) return false;
  }
  return true;
}

static bool fill(window* self) {
  while (self->items != NULL && has_room(self)) {
    if (add_item(self)) continue;
    Py_CLEAR(self->items);
    return !PyErr_Occurred();
  }
  return true;
}

// The slot stays in the window until it has its answer, so that the feeder counts it.
static PyObject* take_oldest(window* self) {
  dfrt_txn* txn = self->slots[self->first].txn;
  if (txn == NULL) return dfpy_raise(pop(self).refusal);
  dfrt_answer answer;
  if (!dfpy_await_answer(self->port, txn, &answer)) {
    discard(self, pop(self));
    return NULL;
  }
  dfrt_release_ticket(pop(self).txn);
  return dfpy_answer_to_result(self->port, &answer);
}

// It may be called again after it has raised.
static PyObject* window_next(PyObject* object) {
  window* self = (window*)object;
  if (!(has_feeder(self) ? await_feeder(self) : fill(self)) || self->count == 0) return NULL;
  PyObject* result = take_oldest(self);
  notify(self);
  return result;
}

PyTypeObject dfpy_window_type = {
    DFPY_TYPE("Window", window, window_dealloc),
    .tp_itemsize = sizeof(slot),
    .tp_new = window_new,
    .tp_iter = PyObject_SelfIter,
    .tp_iternext = window_next,
    .tp_methods = (PyMethodDef[]){DFPY_METHOD("feed", window_feed, METH_NOARGS),
                                  DFPY_METHOD("close", window_close, METH_NOARGS),
                                  {0}},
    .tp_members = (PyMemberDef[]){{"failure", T_OBJECT, offsetof(window, failure), READONLY, NULL}, {0}},
};
