// Which completion queue gets a ticket's token, and which tasks wait for it.
//
// The port's own queue is emptied by the event dispatcher. Each event loop has a LoopQueue, and a ticket
// moves there when a task awaits it, so that the answer reaches the loop through no other thread.
#include "loop_queue.h"
#include "ticket.h"

// The GIL has been held since the runtime got the token, so nobody can have taken it yet.
void dfpy_note_token(dfpy_ticket* ticket) {
  ticket->is_watched = true;
  Py_INCREF(ticket);
}

dfrt_completions* dfpy_queue_for_watch(dfpy_port* port, PyObject* queue) {
  if (queue == Py_None) return port->completions;
  ((dfpy_loop_queue*)queue)->has_new_watch = true;
  return ((dfpy_loop_queue*)queue)->completions;
}

static void move_to(dfpy_ticket* ticket, PyObject* queue) {
  if (dfrt_completions_adopt(dfpy_queue_for_watch(ticket->port, queue), ticket->txn))
    Py_XSETREF(ticket->queue, Py_NewRef(queue));
}

bool dfpy_add_waiter(dfpy_ticket* ticket, PyObject* waiter) {
  if (ticket->waiters == NULL) {
    // Making a list may collect garbage, and so let another thread make one first.
    PyObject* waiters = PyList_New(0);
    if (waiters == NULL) return false;
    ticket->waiters != NULL ? Py_DECREF(waiters) : (void)(ticket->waiters = waiters);
  }
  return PyList_Append(ticket->waiters, waiter) == 0;
}

// watch(LoopQueue or None, waiter) has a delivery give back the waiter once the ticket's future is done, or
// its stream has news. False if that is so already.
PyObject* dfpy_watch_ticket(dfpy_ticket* ticket, PyObject* const* args, Py_ssize_t Py_UNUSED(count)) {
  if (!dfpy_check_process(ticket->port) || !dfpy_add_waiter(ticket, args[1])) return NULL;
  if (ticket->is_watched) {
    // The tasks may be on several loops, and none of those may depend on another.
    const bool is_alone = !ticket->is_shared && PyList_GET_SIZE(ticket->waiters) == 1;
    move_to(ticket, is_alone ? args[0] : Py_None);
  } else if (dfrt_watch_stream(ticket->txn, dfpy_queue_for_watch(ticket->port, args[0]), (uintptr_t)ticket)) {
    dfpy_note_token(ticket);
    ticket->queue = Py_NewRef(args[0]);
  } else {
    Py_CLEAR(ticket->waiters);
    Py_RETURN_FALSE;
  }
  Py_RETURN_TRUE;
}

PyObject* dfpy_share_ticket(dfpy_ticket* ticket, PyObject* Py_UNUSED(nothing)) {
  ticket->is_shared = true;
  if (ticket->queue != NULL && !dfpy_is_forked(ticket->port)) move_to(ticket, Py_None);
  Py_RETURN_NONE;
}
