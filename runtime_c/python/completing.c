// Completes futures, and finds the tasks to wake, from the tokens in a completion queue.
//
// Most futures are only awaited, or read once they are done. Those are completed here with a few stores,
// which the GIL makes atomic. A future becomes shared when any thread first asks for its lock. It is then
// completed through concurrent.futures' own methods, and by the dispatcher, since its loop may be the one
// that waits.
#include "ticket.h"

// This also bounds how long one delivery keeps a loop from its other work.
#define TOKENS_PER_TAKE 256

// The attributes of a future, and two of the values of its `_state`.
static struct {
  PyObject *ticket, *state, *result, *running, *finished;
} names;

// configure_futures(the state of a running future, that of a finished one)
static PyObject* configure_futures(PyObject* Py_UNUSED(module), PyObject* const* args,
                                   Py_ssize_t Py_UNUSED(count)) {
  Py_XSETREF(names.running, Py_NewRef(args[0]));
  Py_XSETREF(names.finished, Py_NewRef(args[1]));
  const bool is_made = (names.ticket = PyUnicode_InternFromString("_ticket")) != NULL &&
                       (names.state = PyUnicode_InternFromString("_state")) != NULL &&
                       (names.result = PyUnicode_InternFromString("_result")) != NULL;
  return is_made ? Py_NewRef(Py_None) : NULL;
}

PyMethodDef dfpy_future_methods[] = {DFPY_METHOD("configure_futures", configure_futures, METH_FASTCALL), {0}};

// ---- Watching

// Python 3.11 makes an object's __dict__ at its first need, which may set off a collection and so let another
// thread run. If that thread sets an attribute meanwhile, the object is corrupted. So a future gets its
// __dict__ while only one thread has it.
static bool make_dict(PyObject* future) {
  PyObject* attributes = PyObject_GenericGetDict(future, NULL);
  Py_XDECREF(attributes);
  return attributes != NULL;
}

// submit_for(values, timeout, meta, future) sets the future's `_ticket`, which is None again once it is done.
PyObject* dfpy_submit_for_future(dfpy_port* port, PyObject* const* args, Py_ssize_t Py_UNUSED(count)) {
  dfpy_ticket* ticket = dfpy_ticket_create(port);
  if (ticket == NULL) return NULL;
  dfrt_request request = {
      .delivery = DFRT_AWAITED, .completions = port->completions, .token = (uintptr_t)ticket};
  if (PyObject_SetAttr(args[3], names.ticket, (PyObject*)ticket) == 0 && make_dict(args[3]))
    ticket->txn = dfpy_submit(port, args, NULL, &request, dfpy_submitter_patience(port));
  if (ticket->txn != NULL) {
    ticket->future = Py_NewRef(args[3]);
    dfpy_note_token(ticket);
  }
  PyObject* result = ticket->txn != NULL ? Py_NewRef(Py_None) : NULL;
  Py_DECREF(ticket);
  return result;
}

// As Ticket.watch(), for the next sample that can be pulled.
PyObject* dfpy_watch_pull(dfpy_port* port, PyObject* const* args, Py_ssize_t Py_UNUSED(count)) {
  dfpy_ticket* ticket = dfpy_check_process(port) ? dfpy_ticket_create(port) : NULL;
  if (ticket == NULL) return NULL;
  ticket->queue = Py_NewRef(args[0]);
  const dflow_code code =
      dfpy_add_waiter(ticket, args[1])
          ? dfrt_watch_pull(port->run, dfpy_queue_for_watch(port, args[0]), (uintptr_t)ticket)
          : DFLOW_E_MEMORY;
  if (code == DFLOW_E_TIMEOUT) dfpy_note_token(ticket);
  Py_DECREF(ticket);
  return code != DFLOW_E_MEMORY ? PyBool_FromLong(code == DFLOW_E_TIMEOUT) : PyErr_NoMemory();
}

// ---- Delivering

// Takes the reference to `value`, which may be NULL.
static bool call_with(PyObject* future, const char* method, PyObject* value) {
  PyObject* nothing = PyObject_CallMethod(future, method, "(N)", value);
  Py_XDECREF(nothing);
  return nothing != NULL;
}

// From here on the future cannot be cancelled. Returns 0 if it has been, and -1 after an exception.
static int begin_completion(dfpy_ticket* ticket) {
  if (!ticket->is_shared) return PyObject_SetAttr(ticket->future, names.state, names.running) == 0 ? 1 : -1;
  PyObject* is_wanted = PyObject_CallMethod(ticket->future, "set_running_or_notify_cancel", NULL);
  const int status = is_wanted != NULL ? is_wanted == Py_True : -1;
  Py_XDECREF(is_wanted);
  return status;
}

static bool complete(dfpy_ticket* ticket) {
  const int status = begin_completion(ticket);
  if (status <= 0) return status == 0;
  PyObject* result = dfpy_ticket_result(ticket);
  if (result == NULL) return call_with(ticket->future, "_fail", dfpy_catch());
  // Reading the result may have run Python, and so let another thread share the future.
  if (ticket->is_shared) return call_with(ticket->future, "set_result", result);
  const bool is_set = PyObject_SetAttr(ticket->future, names.result, result) == 0 &&
                      PyObject_SetAttr(ticket->future, names.state, names.finished) == 0;
  Py_DECREF(result);
  return is_set;
}

// Keeps the first exception of a delivery. A callback's SystemExit must not leave later futures unanswered.
static void put_off_exception(PyObject** first) {
  if (*first == NULL) {
    *first = dfpy_catch();
  } else {
    PyErr_WriteUnraisable(NULL);
  }
}

static void deliver_one(dfpy_ticket* ticket, PyObject* woken, PyObject** exception) {
  PyObject* future = ticket->future;
  if (future != NULL && !complete(ticket)) put_off_exception(exception);
  if (future != NULL && PyObject_SetAttr(future, names.ticket, Py_None) < 0) put_off_exception(exception);
  // Dropping any of these may run Python, and by then a stream's ticket must be ready to be watched again.
  PyObject *waiters = ticket->waiters, *queue = ticket->queue;
  ticket->future = ticket->waiters = ticket->queue = NULL;
  ticket->is_watched = false;
  if (waiters != NULL && PyList_SetSlice(woken, PY_SSIZE_T_MAX, PY_SSIZE_T_MAX, waiters) < 0)
    put_off_exception(exception);
  Py_DECREF(ticket);
  Py_XDECREF(waiters);
  Py_XDECREF(queue);
  Py_XDECREF(future);
}

PyObject* dfpy_deliver_from(dfpy_port* port, dfrt_completions* completions, PyObject* woken) {
  if (!dfpy_check_process(port)) return NULL;
  uint64_t tokens[TOKENS_PER_TAKE];
  size_t count;
  dfrt_completions_take(completions, 0, tokens, TOKENS_PER_TAKE, &count);
  PyObject* exception = NULL;
  for (size_t index = 0; index < count; index++)
    deliver_one((dfpy_ticket*)(uintptr_t)tokens[index], woken, &exception);
  return exception != NULL ? dfpy_raise(exception) : PyBool_FromLong(count == TOKENS_PER_TAKE);
}

PyObject* dfpy_deliver(dfpy_port* port, PyObject* woken) {
  return dfpy_deliver_from(port, port->completions, woken);
}
