// A ticket is a caller's claim on one transaction's answer. Dropping it cancels an unfinished transaction.
#pragma once

#include "port.h"

typedef struct dfpy_ticket {
  PyObject ob_base;
  dfpy_port* port;
  dfrt_txn* txn;  // NULL in the ticket of a task that waits to pull
  // The rest belongs to watching.c and completing.c. While the ticket `is_watched`, its address is a token
  // that a completion queue has or will get, and that token holds a reference to it.
  bool is_watched;
  bool is_shared;     // threads may be using the future's lock, waiters or callbacks
  PyObject* future;   // to be completed, or NULL
  PyObject* waiters;  // a list of what its tasks wait on, or NULL
  PyObject* queue;    // the LoopQueue that the token goes to, or NULL
} dfpy_ticket;

dfpy_ticket* dfpy_ticket_create(dfpy_port* port);
// Waits for the result. It may be called only once.
PyObject* dfpy_ticket_result(dfpy_ticket* ticket);

// watching.c. A `queue` is a LoopQueue, or None for the dispatcher's.
dfrt_completions* dfpy_queue_for_watch(dfpy_port* port, PyObject* queue);
bool dfpy_add_waiter(dfpy_ticket* ticket, PyObject* waiter);
void dfpy_note_token(dfpy_ticket* ticket);
// The methods Ticket.watch() and Ticket.share().
PyObject* dfpy_watch_ticket(dfpy_ticket* ticket, PyObject* const* args, Py_ssize_t count);
PyObject* dfpy_share_ticket(dfpy_ticket* ticket, PyObject* nothing);
