// A port is a Python caller's handle on a run. port.c submits and waits, and ticket.c takes the answers.
#pragma once

#include "run/completion.h"
#include "value.h"

typedef struct dfpy_port {
  PyObject ob_base;
  dfrt_run* run;
  dfrt_completions* completions;  // for the event dispatcher; see completing.c
  unsigned fork_count;
  PyObject* owner;         // keeps the run alive, and makes the exceptions for its errors
  PyObject* keys;          // of a graph that returns a dict, or None
  PyObject* list_outputs;  // for each output, whether its result is a list
  bool returns_tuple;
  bool is_loop_polling;  // an event loop will give up the GIL as soon as its tasks wait; see loop_queue.c
} dfpy_port;

// For a caller that submits without waiting.
static inline int dfpy_submitter_patience(const dfpy_port* port) {
  return port->is_loop_polling ? DFPY_CALLER_PATIENCE_NS : DFPY_BRIEF_PATIENCE_NS;
}

extern PyTypeObject dfpy_port_type;

// A forked child has none of the run's threads, and must not touch its locks.
static inline bool dfpy_is_forked(const dfpy_port* port) { return port->fork_count != dfrt_fork_count; }
// Raises in a forked child.
bool dfpy_check_process(dfpy_port* port);
// Raises the error for the failure, which it releases, or else for the code. Returns NULL.
void* dfpy_port_raise(dfpy_port* port, dflow_code code, dfrt_failure* failure, const uint64_t* trans_id);

typedef dflow_code (*dfpy_attempt)(void* context, double timeout);
// Repeats the attempt without the GIL until it does not time out, or `timeout` (seconds, or None) passes, and
// leaves its code. False if a signal handler raised, or the wait could never end.
bool dfpy_wait(dfpy_port* port, dfpy_attempt attempt, void* context, PyObject* timeout, dflow_code* code);
bool dfpy_parse_timeout(dfpy_port* port, PyObject* object, double* timeout);
// `args` are a tuple of values, a timeout and the packed metadata. `context` is a snapshot, or NULL to take
// one.
dfrt_txn* dfpy_submit(dfpy_port* port, PyObject* const* args, PyObject* context, dfrt_request* request,
                      int patience);
// From None, or (fields, trans_id, stream_id, start_time, end_time, flags, user_data, attributes).
bool dfpy_parse_meta(PyObject* meta, dfrt_request* request);

// The method Port.stream().
PyObject* dfpy_submit_for_samples(dfpy_port* port, PyObject* const* args, Py_ssize_t count);
bool dfpy_await_answer(dfpy_port* port, dfrt_txn* txn, dfrt_answer* answer);
// Takes what the answer holds, and gives the result in the graph's shape, or raises its failure.
PyObject* dfpy_answer_to_result(dfpy_port* port, dfrt_answer* answer);

// completing.c: the methods Port.submit_for(), Port.deliver() and Port.watch().
PyObject* dfpy_submit_for_future(dfpy_port* port, PyObject* const* args, Py_ssize_t count);
PyObject* dfpy_deliver(dfpy_port* port, PyObject* woken);
PyObject* dfpy_watch_pull(dfpy_port* port, PyObject* const* args, Py_ssize_t count);
// Handles the queue's oldest tokens, adds their waiters to the list `woken`, and says whether more may be
// left. It never waits.
PyObject* dfpy_deliver_from(dfpy_port* port, dfrt_completions* completions, PyObject* woken);

// sample.c: releases the message, and gives a df.Sample.
PyObject* dfpy_to_sample(const dfpy_port* port, dflow_msg* msg);

// tap.c: the method Port.take_tapped().
PyObject* dfpy_take_tapped(dfpy_port* port, PyObject* nothing);
