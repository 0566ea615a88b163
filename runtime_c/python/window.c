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

#define NO_SLOT ((Py_ssize_t) - 1)

// An item: its transaction; or why it was refused, which is raised in its place. Both are NULL in a free
// slot.
typedef struct slot {
  dfrt_txn* txn;
  PyObject* refusal;
  Py_ssize_t index;  // in map()'s input
  Py_ssize_t next;   // among the free slots, or those that are due
} slot;

typedef struct window {
  PyVarObject ob_base;
  dfpy_port* port;
  PyObject* items;  // gives a tuple of values for each item; NULL once it has ended, or the window is closed
  PyObject* check;  // raises for values that the graph refuses; or None
  PyObject* meta;   // of every item, as dfpy_submit() takes it
  // A snapshot of the context of map()'s caller. NULL with a feeder, which runs in that context, so that an
  // item sees the variables that the iterable has set.
  PyObject* context;
  PyObject* failure;  // what ended the feeder's items, or NULL
  // For the reader and the feeder to wait for each other.
  dfrt_lock lock;
  dfrt_signal changed;
  // For results in the order in which they finish; else NULL. A ticket's token is its slot.
  dfrt_completions* completions;
  // The slots that the reader takes in turn: all of them, or with `completions` only the refused. The first
  // is atomic because a reader that waits for completions looks at it without the GIL.
  _Atomic(Py_ssize_t) first_due;
  Py_ssize_t last_due;
  Py_ssize_t first_free;
  Py_ssize_t slots_used;  // those beyond have never held an item
  Py_ssize_t count;       // of the items in the window
  Py_ssize_t next_index;
  Py_ssize_t index;    // of the item that the reader took last, or -1 if it raised for another reason
  bool has_lost_item;  // the feeder got an item after the window had closed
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

static Py_ssize_t first_due(window* self) {
  return atomic_load_explicit(&self->first_due, memory_order_relaxed);
}

static void set_first_due(window* self, Py_ssize_t at) {
  atomic_store_explicit(&self->first_due, at, memory_order_relaxed);
}

static Py_ssize_t reserve(window* self) {
  const Py_ssize_t at = self->first_free;
  if (at == NO_SLOT) return self->slots_used++;
  self->first_free = self->slots[at].next;
  return at;
}

static void occupy(window* self, Py_ssize_t at, dfrt_txn* txn, PyObject* refusal) {
  self->slots[at] = (slot){txn, refusal, self->next_index++, NO_SLOT};
  self->count++;
  if (self->completions != NULL && txn != NULL) return;
  if (first_due(self) == NO_SLOT) {
    set_first_due(self, at);
  } else {
    self->slots[self->last_due].next = at;
  }
  self->last_due = at;
}

static slot vacate(window* self, Py_ssize_t at) {
  const slot taken = self->slots[at];
  if (at == first_due(self)) set_first_due(self, taken.next);
  self->slots[at] = (slot){.next = self->first_free};
  self->first_free = at;
  self->count--;
  return taken;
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
  // In turn, so that the runtime gives up the oldest first.
  while (first_due(self) != NO_SLOT) discard(self, vacate(self, first_due(self)));
  for (Py_ssize_t at = 0; self->count > 0; at++) {
    if (self->slots[at].txn != NULL) discard(self, vacate(self, at));
  }
  notify(self);
  Py_RETURN_NONE;
}

static void window_dealloc(PyObject* object) {
  window* self = (window*)object;
  Py_DECREF(window_close(self, NULL));
  if (self->completions != NULL && !dfpy_is_forked(self->port)) dfrt_completions_destroy(self->completions);
  Py_XDECREF(self->check);
  Py_XDECREF(self->meta);
  Py_XDECREF(self->context);
  Py_XDECREF(self->port);
  Py_TYPE(object)->tp_free(object);
}

// Window(port, items, check, meta, size, context or None, is_ordered)
static PyObject* window_new(PyTypeObject* type, PyObject* args, PyObject* Py_UNUSED(kwargs)) {
  PyObject *port, *items, *check, *meta, *context;
  Py_ssize_t size;
  int is_ordered;
  if (!PyArg_ParseTuple(args, "O!OOOnOp", &dfpy_port_type, &port, &items, &check, &meta, &size, &context,
                        &is_ordered) ||
      !dfpy_check_process((dfpy_port*)port)) {
    return NULL;
  }
  window* self = (window*)type->tp_alloc(type, size);
  if (self == NULL) return NULL;
  self->port = (dfpy_port*)Py_NewRef(port);
  self->items = Py_NewRef(items);
  self->check = Py_NewRef(check);
  self->meta = Py_NewRef(meta);
  if (context != Py_None) self->context = Py_NewRef(context);
  self->first_free = NO_SLOT;
  set_first_due(self, NO_SLOT);
  if (is_ordered || (self->completions = dfrt_completions_create(self->port->run, DFRT_NEVER_POSTS)) != NULL)
    return (PyObject*)self;
  Py_DECREF(self);
  return PyErr_NoMemory();
}

static dfrt_txn* submit(const window* self, PyObject* values, Py_ssize_t at) {
  if (self->check != Py_None) {
    PyObject* checked = PyObject_CallFunctionObjArgs(self->check, values, Py_None, NULL);
    if (checked == NULL) return NULL;
    Py_DECREF(checked);
  }
  PyObject* const args[] = {values, Py_None, self->meta};
  dfrt_request request = {
      .delivery = DFRT_AWAITED, .is_patient = true, .completions = self->completions, .token = (uint64_t)at};
  return dfpy_submit(self->port, args, self->context, &request, DFPY_CALLER_PATIENCE_NS);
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
  if (values == NULL) return false;
  const Py_ssize_t at = reserve(self);
  dfrt_txn* txn = self->items != NULL ? submit(self, values, at) : NULL;
  PyObject* refusal = txn == NULL && PyErr_ExceptionMatches(PyExc_Exception) ? dfpy_catch() : NULL;
  const bool is_added = self->items != NULL && (txn != NULL || refusal != NULL);
  // Before `values` is released: a finaliser could let the reader run, and take this slot's token.
  if (is_added) {
    occupy(self, at, txn, refusal);
  } else {
    self->has_lost_item = self->items == NULL && txn == NULL;
    discard(self, (slot){.txn = txn, .refusal = refusal});
  }
  Py_DECREF(values);
  return is_added;
}

// No more items are coming, so a batch that has room for more need not wait for them. Every item says so,
// because the last may finish first.
static void end_items(window* self) {
  for (Py_ssize_t at = 0; at < self->slots_used && !dfpy_is_forked(self->port); at++) {
    if (self->slots[at].txn != NULL) dfrt_hurry(self->slots[at].txn);
  }
  Py_CLEAR(self->items);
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
    end_items(self);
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
    end_items(self);
    return !PyErr_Occurred();
  }
  return true;
}

typedef struct choice {
  window* window;
  Py_ssize_t at;
} choice;

// Chooses a refused item, or else one that has its answer.
static dflow_code attempt_choice(void* context, double timeout) {
  choice* state = context;
  if ((state->at = first_due(state->window)) != NO_SLOT) return DFLOW_OK;
  uint64_t token;
  size_t count;
  const dflow_code code = dfrt_completions_take(state->window->completions, timeout, &token, 1, &count);
  if (code == DFLOW_OK) state->at = (Py_ssize_t)token;
  return code;
}

// The slot whose result comes next, or NO_SLOT with an exception.
static Py_ssize_t choose(window* self) {
  choice state = {self, first_due(self)};
  if (state.at != NO_SLOT) return state.at;
  dflow_code code;
  if (!dfpy_wait(self->port, attempt_choice, &state, Py_None, &code)) return NO_SLOT;
  if (code != DFLOW_OK) dfpy_port_raise(self->port, code, NULL, NULL);
  return state.at;
}

// The slot stays in the window until it has its answer, so that the feeder counts it.
static PyObject* take(window* self, Py_ssize_t at) {
  dfrt_txn* txn = self->slots[at].txn;
  self->index = self->slots[at].index;
  if (txn == NULL) return dfpy_raise(vacate(self, at).refusal);
  dfrt_answer answer;
  if (!dfpy_await_answer(self->port, txn, &answer)) {
    discard(self, vacate(self, at));
    return NULL;
  }
  dfrt_release_ticket(vacate(self, at).txn);
  return dfpy_answer_to_result(self->port, &answer);
}

// It may be called again after it has raised.
static PyObject* window_next(PyObject* object) {
  window* self = (window*)object;
  self->index = -1;
  if (!(has_feeder(self) ? await_feeder(self) : fill(self)) || self->count == 0) return NULL;
  const Py_ssize_t at = choose(self);
  if (at == NO_SLOT) return NULL;
  PyObject* result = take(self, at);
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
    .tp_members = (PyMemberDef[]){{"failure", T_OBJECT, offsetof(window, failure), READONLY, NULL},
                                  {"index", T_PYSSIZET, offsetof(window, index), READONLY, NULL},
                                  {"has_lost_item", T_BOOL, offsetof(window, has_lost_item), READONLY, NULL},
                                  {0}},
};
