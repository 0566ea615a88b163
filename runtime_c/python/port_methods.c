// The Python type Port. These are native methods and not cffi calls, since they are made once for each
// message and handle Python objects.
#include "base/tuning.h"
#include "failure.h"
#include "port.h"

static void port_dealloc(PyObject* self) {
  dfpy_port* port = (dfpy_port*)self;
  if (port->completions != NULL && !dfpy_is_forked(port)) dfrt_completions_destroy(port->completions);
  Py_XDECREF(port->owner);
  Py_XDECREF(port->keys);
  Py_XDECREF(port->list_outputs);
  Py_TYPE(self)->tp_free(self);
  dfpy_drop_released();
}

// Port(owner, address of the run, returns_tuple, keys, list_outputs)
static PyObject* port_new(PyTypeObject* type, PyObject* args, PyObject* Py_UNUSED(kwargs)) {
  PyObject *owner, *keys, *list_outputs;
  unsigned long long address;
  int returns_tuple;
  if (!PyArg_ParseTuple(args, "OKpOO!", &owner, &address, &returns_tuple, &keys, &PyTuple_Type,
                        &list_outputs))
    return NULL;
  dfpy_port* port = (dfpy_port*)type->tp_alloc(type, 0);
  if (port == NULL) return NULL;
  port->run = (dfrt_run*)(uintptr_t)address;
  port->fork_count = dfrt_fork_count;
  port->owner = Py_NewRef(owner);
  port->keys = Py_NewRef(keys);
  port->list_outputs = Py_NewRef(list_outputs);
  port->returns_tuple = returns_tuple;
  port->completions = dfrt_completions_create(port->run, DFRT_ALWAYS_POSTS);
  if (port->completions != NULL) return (PyObject*)port;
  Py_DECREF(port);
  return PyErr_NoMemory();
}

static bool submit_and_await(dfpy_port* port, PyObject* const* args, dfrt_request* request,
                             dfrt_answer* answer) {
  const int patience = request->delivery == DFRT_PULLED ? DFPY_BRIEF_PATIENCE_NS : DFPY_CALLER_PATIENCE_NS;
  dfrt_txn* txn = dfpy_submit(port, args, NULL, request, patience);
  if (txn == NULL) return false;
  const bool is_answered = dfpy_await_answer(port, txn, answer);
  dfrt_release_ticket(txn);
  return is_answered;
}

static PyObject* port_call(dfpy_port* port, PyObject* const* args, Py_ssize_t Py_UNUSED(count)) {
  dfrt_answer answer;
  if (!submit_and_await(port, args, &(dfrt_request){.delivery = DFRT_AWAITED}, &answer)) return NULL;
  return dfpy_answer_to_result(port, &answer);
}

typedef struct demand {
  dfrt_run* run;
  uint64_t bytes;
  bool has_timeout;
  int64_t stream_id;
} demand;

static dflow_code attempt_memory(void* context, double timeout) {
  const demand* wanted = context;
  return dfrt_await_memory(wanted->run, wanted->bytes, wanted->stream_id, wanted->has_timeout, timeout);
}

// The bytes that pushing these values would add. A container is walked only when memory is short, and a small
// one counts as nothing: it may be what an earlier transaction needs in order to finish.
static bool measure(PyObject* values, demand* wanted) {
  for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(values); index++) {
    PyObject* value = PyTuple_GET_ITEM(values, index);
    if (PyArray_CheckExact(value)) {
      wanted->bytes += (uint64_t)PyArray_NBYTES((PyArrayObject*)value);
    } else if (dfrt_is_crowded(wanted->run, 0)) {
      dfpy_walk walk = {.pool = dfrt_run_pool(wanted->run), .purpose = DFPY_TO_MEASURE};
      PyObject* snapshot = dfpy_snapshot(&walk, value, false);
      if (snapshot == NULL) return false;
      Py_DECREF(snapshot);
      if (walk.bytes > DFRT_INLINE_BYTES) wanted->bytes += walk.bytes;
    }
  }
  return true;
}

// push(values, timeout, meta, the index of an input that is fed alone or None) gives the id, or None if the
// timeout passed.
static PyObject* port_push(dfpy_port* port, PyObject* const* args, Py_ssize_t Py_UNUSED(count)) {
  demand wanted = {.run = port->run, .has_timeout = args[1] != Py_None};
  double timeout;
  dflow_code code = DFLOW_OK;
  if (!dfpy_check_process(port) || !dfpy_parse_timeout(port, args[1], &timeout) || !measure(args[0], &wanted))
    return NULL;
  dfrt_request request = {.delivery = DFRT_PULLED, .is_alone = args[3] != Py_None};
  if (wanted.bytes > 0 && dfrt_is_crowded(port->run, wanted.bytes)) {
    if (!dfpy_parse_meta(args[2], &request)) return NULL;
    wanted.stream_id = request.meta.stream_id;
    if (!dfpy_wait(port, attempt_memory, &wanted, args[1], &code)) return NULL;
    if (code != DFLOW_OK) Py_RETURN_NONE;
  }

  if (request.is_alone) request.input = (uint32_t)PyLong_AsLong(args[3]);
  dfrt_answer answer;
  if (!submit_and_await(port, args, &request, &answer)) return NULL;
  if (answer.code == DFLOW_OK) return PyLong_FromUnsignedLongLong(answer.trans_id);
  if (answer.code == DFLOW_E_TIMEOUT) Py_RETURN_NONE;
  if (answer.code == DFLOW_E_MEMORY && answer.failure == NULL)
    return dfpy_raise(PyObject_CallMethod(port->owner, "unread_samples_error", NULL));
  return dfpy_port_raise(port, answer.code, answer.failure, NULL);
}

// What a wait for a sample or for a replacement needs, and gives.
typedef struct waiting {
  dfrt_run* run;
  uint32_t output;
  dflow_msg* sample;
  dfrt_failure* failure;
} waiting;

static dflow_code attempt_pull(void* context, double timeout) {
  waiting* state = context;
  return dfrt_pull(state->run, state->output, timeout, &state->sample, &state->failure);
}

static bool check_pull(dfpy_port* port, dflow_code code, dfrt_failure* failure) {
  return (code == DFLOW_OK && failure == NULL) ||
         dfpy_port_raise(port, failure != NULL ? failure->code : code, failure, NULL);
}

// Leaves NULL in `sample` once the stream has ended.
static bool pull_message(dfpy_port* port, PyObject* output, PyObject* timeout, dflow_msg** sample) {
  waiting state = {.run = port->run, .output = DFRT_ANY_OUTPUT};
  if (output != Py_None) state.output = (uint32_t)PyLong_AsLong(output);
  dflow_code code;
  if (!dfpy_wait(port, attempt_pull, &state, timeout, &code)) return false;
  *sample = state.sample;
  return check_pull(port, code, state.failure);
}

// pull(output index or None, timeout)
static PyObject* port_pull(dfpy_port* port, PyObject* const* args, Py_ssize_t Py_UNUSED(count)) {
  dflow_msg* msg = NULL;
  if (!pull_message(port, args[0], args[1], &msg)) return NULL;
  return msg != NULL ? dfpy_to_sample(port, msg) : Py_NewRef(Py_None);
}

// As pull(None, 0), but gives False where that would raise a timeout.
static PyObject* port_try_pull(dfpy_port* port, PyObject* Py_UNUSED(nothing)) {
  if (!dfpy_check_process(port)) return NULL;
  waiting state = {.run = port->run, .output = DFRT_ANY_OUTPUT};
  const dflow_code code = attempt_pull(&state, 0);
  if (code == DFLOW_E_TIMEOUT) Py_RETURN_FALSE;
  if (!check_pull(port, code, state.failure)) return NULL;
  return state.sample != NULL ? dfpy_to_sample(port, state.sample) : Py_NewRef(Py_None);
}

static PyObject* port_end_watches(dfpy_port* port, PyObject* Py_UNUSED(nothing)) {
  if (!dfpy_is_forked(port)) dfrt_end_pull_watches(port->run);
  Py_RETURN_NONE;
}

// Gives (the sequence number of its transaction, the next sample), or None. Unlike an id, that never repeats.
static PyObject* port_pull_numbered(dfpy_port* port, PyObject* Py_UNUSED(nothing)) {
  dflow_msg* msg = NULL;
  if (!pull_message(port, Py_None, Py_None, &msg)) return NULL;
  if (msg == NULL) Py_RETURN_NONE;
  const unsigned long long sequence = msg->sequence;
  return Py_BuildValue("KN", sequence, dfpy_to_sample(port, msg));
}

static PyObject* await_run(dfpy_port* port, dfpy_attempt attempt, PyObject* timeout) {
  dflow_code code;
  if (!dfpy_wait(port, attempt, port->run, timeout, &code)) return NULL;
  return code == DFLOW_OK ? Py_NewRef(Py_None) : dfpy_port_raise(port, code, NULL, NULL);
}

static dflow_code attempt_start(void* run, double timeout) { return dfrt_await_start(run, timeout); }
static dflow_code attempt_end(void* run, double timeout) { return dfrt_await_end(run, timeout); }
static dflow_code attempt_wanted(void* run, double timeout) { return dfrt_await_wanted(run, timeout); }

// Waits for every transaction that was not cancelled, or for the run to stop. False if the timeout passed.
static PyObject* port_await_wanted(dfpy_port* port, PyObject* timeout) {
  dflow_code code;
  if (!dfpy_wait(port, attempt_wanted, port->run, timeout, &code)) return NULL;
  return PyBool_FromLong(code != DFLOW_E_TIMEOUT);
}

static PyObject* port_await_start(dfpy_port* port, PyObject* Py_UNUSED(nothing)) {
  return await_run(port, attempt_start, Py_None);
}

static PyObject* port_await_end(dfpy_port* port, PyObject* timeout) {
  return await_run(port, attempt_end, timeout);
}

static dflow_code attempt_replacement(void* context, double timeout) {
  waiting* state = context;
  return dfrt_await_replacement(state->run, timeout, &state->failure);
}

static PyObject* port_await_replacement(dfpy_port* port, PyObject* Py_UNUSED(nothing)) {
  waiting state = {.run = port->run};
  dflow_code code;
  if (!dfpy_wait(port, attempt_replacement, &state, Py_None, &code)) return NULL;
  return code == DFLOW_OK ? Py_NewRef(Py_None) : dfpy_port_raise(port, code, state.failure, NULL);
}

static PyObject* port_alloc(dfpy_port* port, PyObject* const* args, Py_ssize_t Py_UNUSED(count)) {
  return dfpy_check_process(port) ? dfpy_alloc_array(dfrt_run_pool(port->run), args[0], args[1]) : NULL;
}

static PyObject* port_failure(dfpy_port* port, PyObject* Py_UNUSED(nothing)) {
  return dfpy_check_process(port) ? dfpy_failure_tuple(dfrt_run_failure(port->run)) : NULL;
}

static PyObject* port_take_unread_failure(dfpy_port* port, PyObject* Py_UNUSED(nothing)) {
  return dfpy_check_process(port) ? dfpy_failure_tuple(dfrt_take_unread_failure(port->run)) : NULL;
}

// Gives (kind, details), or None once the run is over.
static PyObject* port_next_event(dfpy_port* port, PyObject* Py_UNUSED(nothing)) {
  // In a graph of C++ nodes, no other thread would drop the Python references that they release.
  const double seconds_between_drops = 0.25;
  dfrt_event event;
  dflow_code code = dfrt_next_event(port->run, 0, &event);
  while (code == DFLOW_E_TIMEOUT) {
    dfpy_drop_released();
    PyThreadState* state = dfpy_release_gil();
    code = dfrt_next_event(port->run, seconds_between_drops, &event);
    dfpy_take_gil(state, 0);
  }
  // Once the run is over, no other thread may come to drop what it released last.
  if (code != DFLOW_OK) dfpy_drop_released();
  if (code != DFLOW_OK) Py_RETURN_NONE;
  switch (event.kind) {
    case DFRT_EVENT_COMPLETIONS:
      return Py_BuildValue("sN", "completions", PyBool_FromLong(dfrt_is_crowded(port->run, 0)));
    case DFRT_EVENT_LOG: {
      PyObject* line = Py_BuildValue("s(Iiy)", "log", event.node, event.level, event.text);
      free(event.text);
      return line;
    }
    case DFRT_EVENT_RETRY:
      return Py_BuildValue("sN", "retry", dfpy_failure_tuple(event.failure));
    case DFRT_EVENT_STALL:
      return Py_BuildValue("sO", "stall", Py_None);
    case DFRT_EVENT_BARRIER:
      return Py_BuildValue("sK", "barrier", (unsigned long long)event.token);
    default:
      return Py_BuildValue("sN", event.kind == DFRT_EVENT_UNSEEN ? "unseen" : "notice",
                           dfpy_failure_tuple(event.failure));
  }
}

// Raises KeyboardInterrupt in every UDF that is running Python, but for those that are closing. The GIL keeps
// each in its call meanwhile.
static PyObject* port_interrupt_udfs(dfpy_port* port, PyObject* Py_UNUSED(nothing)) {
  for (uint32_t node = 0; node < dfrt_run_graph(port->run)->node_count; node++) {
    const uint32_t replicas = dfrt_run_graph(port->run)->nodes[node].replicas;
    for (uint32_t replica = 0; replica < replicas; replica++) {
      const uint64_t thread = dfrt_busy_python_thread(port->run, node, replica);
      if (thread != 0 && !dfrt_has_begun_to_close(port->run, node, replica))
        PyThreadState_SetAsyncExc((unsigned long)thread, PyExc_KeyboardInterrupt);
    }
  }
  // A UDF that is blocked for good would leave the eval breaker set; see dfpy_discard_interrupt(). Taking one
  // here clears it, and CPython sets it again for each UDF that gets the GIL back.
  PyThreadState_SetAsyncExc(PyThread_get_thread_ident(), PyExc_KeyboardInterrupt);
  dfpy_discard_interrupt();
  Py_RETURN_NONE;
}

PyTypeObject dfpy_port_type = {
    DFPY_TYPE("Port", dfpy_port, port_dealloc),
    .tp_new = port_new,
    .tp_methods =
        (PyMethodDef[]){
            DFPY_METHOD("call", port_call, METH_FASTCALL),
            DFPY_METHOD("push", port_push, METH_FASTCALL),
            DFPY_METHOD("stream", dfpy_submit_for_samples, METH_FASTCALL),
            DFPY_METHOD("submit_for", dfpy_submit_for_future, METH_FASTCALL),
            DFPY_METHOD("deliver", dfpy_deliver, METH_O),
            DFPY_METHOD("watch", dfpy_watch_pull, METH_FASTCALL),
            DFPY_METHOD("end_watches", port_end_watches, METH_NOARGS),
            DFPY_METHOD("try_pull", port_try_pull, METH_NOARGS),
            DFPY_METHOD("pull", port_pull, METH_FASTCALL),
            DFPY_METHOD("pull_numbered", port_pull_numbered, METH_NOARGS),
            DFPY_METHOD("alloc", port_alloc, METH_FASTCALL),
            DFPY_METHOD("await_start", port_await_start, METH_NOARGS),
            DFPY_METHOD("await_wanted", port_await_wanted, METH_O),
            DFPY_METHOD("await_end", port_await_end, METH_O),
            DFPY_METHOD("await_replacement", port_await_replacement, METH_NOARGS),
            DFPY_METHOD("failure", port_failure, METH_NOARGS),
            DFPY_METHOD("take_unread_failure", port_take_unread_failure, METH_NOARGS),
            DFPY_METHOD("next_event", port_next_event, METH_NOARGS),
            DFPY_METHOD("take_tapped", dfpy_take_tapped, METH_NOARGS),
            DFPY_METHOD("interrupt_udfs", port_interrupt_udfs, METH_NOARGS),
            {0},
        },
};
