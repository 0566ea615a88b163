// The Python type Ticket, and how an answer becomes a result.
#include "ticket.h"

extern PyTypeObject dfpy_ticket_type;

typedef struct awaited {
  dfrt_txn* txn;
  dfrt_answer* answer;
} awaited;

static dflow_code attempt_answer(void* context, double timeout) {
  const awaited* state = context;
  return dfrt_await_answer(state->txn, timeout, state->answer);
}

bool dfpy_await_answer(dfpy_port* port, dfrt_txn* txn, dfrt_answer* answer) {
  dflow_code code;
  return dfpy_wait(port, attempt_answer, &(awaited){txn, answer}, Py_None, &code);
}

static void* raise_answer(dfpy_port* port, dfrt_answer* answer) {
  dfrt_msg_release_all(&answer->results);
  return dfpy_port_raise(port, answer->code, answer->failure,
                         answer->has_trans_id ? &answer->trans_id : NULL);
}

static PyObject* take_value(dfrt_answer* answer) {
  dflow_msg* msg = dfrt_list_pop(&answer->results);
  PyObject* value = dfpy_to_value(msg, true);
  // Released at once, so that the last of several outputs that share a buffer needs no copy.
  dfrt_msg_release(msg);
  return value;
}

static bool add_value(dfpy_port* port, dfrt_answer* answer, PyObject* values) {
  const uint32_t output = ((dflow_msg*)dfrt_list_first(&answer->results))->output;
  PyObject* earlier = PyTuple_GET_ITEM(values, output);
  if (earlier != NULL && PyTuple_GET_ITEM(port->list_outputs, output) != Py_True) {
    return dfpy_raise(PyObject_CallMethod(port->owner, "several_results", "IK", output,
                                          (unsigned long long)answer->trans_id));
  }
  PyObject* value = take_value(answer);
  if (value == NULL) return false;
  if (earlier == NULL) {
    PyTuple_SET_ITEM(values, output, value);
    return true;
  }
  const bool is_added = PyList_Append(earlier, value) == 0;
  Py_DECREF(value);
  return is_added;
}

// One value for each output: a list below a generator, and elsewhere df.SKIP for one that gave none.
static PyObject* take_values(dfpy_port* port, dfrt_answer* answer) {
  const uint32_t count = dfrt_run_graph(port->run)->output_count;
  PyObject* values = PyTuple_New(count);
  for (uint32_t output = 0; values != NULL && output < count; output++) {
    if (PyTuple_GET_ITEM(port->list_outputs, output) != Py_True) continue;
    PyTuple_SET_ITEM(values, output, PyList_New(0));
    if (PyTuple_GET_ITEM(values, output) == NULL) Py_CLEAR(values);
  }
  while (values != NULL && answer->results.count > 0) {
    if (!add_value(port, answer, values)) Py_CLEAR(values);
  }
  dfrt_msg_release_all(&answer->results);
  for (uint32_t output = 0; values != NULL && output < count; output++) {
    if (PyTuple_GET_ITEM(values, output) == NULL) PyTuple_SET_ITEM(values, output, Py_NewRef(dfpy_skip));
  }
  return values;
}

static PyObject* shape_result(const dfpy_port* port, PyObject* values) {
  if (port->returns_tuple) return Py_NewRef(values);
  if (port->keys == Py_None)
    return Py_NewRef(PyTuple_GET_SIZE(values) > 0 ? PyTuple_GET_ITEM(values, 0) : Py_None);
  PyObject* result = PyDict_New();
  for (Py_ssize_t index = 0; result != NULL && index < PyTuple_GET_SIZE(values); index++) {
    if (PyDict_SetItem(result, PyTuple_GET_ITEM(port->keys, index), PyTuple_GET_ITEM(values, index)) < 0) {
      Py_CLEAR(result);
    }
  }
  return result;
}

PyObject* dfpy_answer_to_result(dfpy_port* port, dfrt_answer* answer) {
  if (answer->code != DFLOW_OK) return raise_answer(port, answer);
  dfpy_drop_released();
  PyObject* result = take_values(port, answer);
  if (result != NULL) Py_SETREF(result, shape_result(port, result));
  dfpy_drop_released();
  return result;
}

dfpy_ticket* dfpy_ticket_create(dfpy_port* port) {
  dfpy_ticket* self = (dfpy_ticket*)PyType_GenericAlloc(&dfpy_ticket_type, 0);
  if (self != NULL) self->port = (dfpy_port*)Py_NewRef(port);
  return self;
}

// stream(values, timeout, meta) gives the ticket of a transaction whose samples are taken one by one.
PyObject* dfpy_submit_for_samples(dfpy_port* port, PyObject* const* args, Py_ssize_t Py_UNUSED(count)) {
  dfpy_ticket* self = dfpy_ticket_create(port);
  if (self == NULL) return NULL;
  self->txn = dfpy_submit(port, args, NULL, &(dfrt_request){.delivery = DFRT_STREAMED},
                          dfpy_submitter_patience(port));
  if (self->txn == NULL) Py_CLEAR(self);
  return (PyObject*)self;
}

static void ticket_dealloc(PyObject* object) {
  dfpy_ticket* self = (dfpy_ticket*)object;
  if (self->txn != NULL && !dfpy_is_forked(self->port)) dfrt_release_ticket(self->txn);
  Py_XDECREF(self->waiters);
  Py_XDECREF(self->queue);
  Py_DECREF(self->port);
  Py_TYPE(object)->tp_free(object);
}

PyObject* dfpy_ticket_result(dfpy_ticket* self) {
  dfrt_answer answer;
  if (!dfpy_await_answer(self->port, self->txn, &answer)) return NULL;
  return dfpy_answer_to_result(self->port, &answer);
}

// Waits for the next sample of a streamed transaction. None after the last.
static PyObject* ticket_next_sample(dfpy_ticket* self, PyObject* Py_UNUSED(nothing)) {
  dfrt_answer answer;
  if (!dfpy_await_answer(self->port, self->txn, &answer)) return NULL;
  if (answer.results.count > 0) return dfpy_to_sample(self->port, dfrt_list_pop(&answer.results));
  return answer.code == DFLOW_OK ? Py_NewRef(Py_None) : raise_answer(self->port, &answer);
}

static PyObject* ticket_has_news(dfpy_ticket* self, PyObject* Py_UNUSED(nothing)) {
  // In a forked child, the news is the error that next_sample() raises.
  return PyBool_FromLong(dfpy_is_forked(self->port) || dfrt_has_news(self->txn));
}

static PyObject* ticket_cancel(dfpy_ticket* self, PyObject* is_excused) {
  if (!dfpy_is_forked(self->port)) dfrt_cancel(self->txn, is_excused == Py_True);
  Py_RETURN_NONE;
}

static PyObject* ticket_hurry(dfpy_ticket* self, PyObject* Py_UNUSED(nothing)) {
  if (!dfpy_is_forked(self->port)) dfrt_hurry(self->txn);
  Py_RETURN_NONE;
}

PyTypeObject dfpy_ticket_type = {
    DFPY_TYPE("Ticket", dfpy_ticket, ticket_dealloc),
    .tp_methods =
        (PyMethodDef[]){
            DFPY_METHOD("watch", dfpy_watch_ticket, METH_FASTCALL),
            DFPY_METHOD("share", dfpy_share_ticket, METH_NOARGS),
            DFPY_METHOD("has_news", ticket_has_news, METH_NOARGS),
            DFPY_METHOD("next_sample", ticket_next_sample, METH_NOARGS),
            DFPY_METHOD("cancel", ticket_cancel, METH_O),
            DFPY_METHOD("hurry", ticket_hurry, METH_NOARGS),
            {0},
        },
};
