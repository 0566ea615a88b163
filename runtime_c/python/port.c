// Submitting to a run, and waiting for it in a way that Ctrl-C can interrupt.
#include "port.h"

#include "base/tuning.h"
#include "context.h"
#include "failure.h"

// How often a wait takes the GIL back to run signal handlers.
#define SLICE_SECONDS 0.05

bool dfpy_check_process(dfpy_port* port) {
  return !dfpy_is_forked(port) || dfpy_raise(PyObject_CallMethod(port->owner, "forked_error", NULL));
}

void* dfpy_port_raise(dfpy_port* port, dflow_code code, dfrt_failure* failure, const uint64_t* trans_id) {
  if (code == DFLOW_E_CLOSED && failure == NULL) failure = dfrt_run_failure(port->run);
  return dfpy_raise(
      PyObject_CallMethod(port->owner, "error", "sNN", dfrt_code_name(code), dfpy_failure_tuple(failure),
                          trans_id != NULL ? PyLong_FromUnsignedLongLong(*trans_id) : Py_NewRef(Py_None)));
}

static bool attend_to_python(dfpy_port* port, double waited) {
  dfpy_drop_released();
  if (PyErr_CheckSignals() == 0) {
    PyObject* result = PyObject_CallMethod(port->owner, "still_waiting", "d", waited);
    Py_XDECREF(result);
    if (result != NULL) return true;
  }
  PyObject* exception = dfpy_catch();
  PyObject* result = PyObject_CallMethod(port->owner, "interrupted", "(O)", exception);
  if (result != NULL)
    PyErr_Restore(Py_NewRef(Py_TYPE(exception)), Py_NewRef(exception), PyException_GetTraceback(exception));
  Py_XDECREF(result);
  Py_DECREF(exception);
  return false;
}

bool dfpy_wait(dfpy_port* port, dfpy_attempt attempt, void* context, PyObject* limit, dflow_code* code) {
  double timeout;
  if (!dfpy_parse_timeout(port, limit, &timeout) || !dfpy_check_process(port)) return false;
  *code = attempt(context, 0);
  if (*code != DFLOW_E_TIMEOUT || timeout == 0) return true;
  if (dfrt_is_own_thread(port->run)) return dfpy_port_raise(port, DFLOW_E_DEADLOCK, NULL, NULL);

  const int64_t start = dfrt_now();
  for (double waited = 0;;) {
    const bool is_last = timeout > 0 && timeout - waited <= SLICE_SECONDS;
    PyThreadState* state = dfpy_release_gil();
    *code = attempt(context, !is_last ? SLICE_SECONDS : timeout > waited ? timeout - waited : 0);
    // A caller that takes a queue's worth of samples wakes their sender with the first, and soon waits again.
    // Without a claim, that worker would go to sleep on the GIL meanwhile.
    dfpy_take_gil(state, DFPY_BRIEF_PATIENCE_NS);
    if (*code != DFLOW_E_TIMEOUT || is_last) return true;
    if (!attend_to_python(port, 1e-9 * (double)(dfrt_now() - start))) return false;
    waited = 1e-9 * (double)(dfrt_now() - start);
  }
}

bool dfpy_parse_timeout(dfpy_port* port, PyObject* object, double* timeout) {
  *timeout = -1;
  if (object == Py_None) return true;
  *timeout = PyFloat_AsDouble(object);
  if (*timeout >= 0) return true;
  PyErr_Clear();
  return dfpy_raise(PyObject_CallMethod(port->owner, "bad_timeout", "(O)", object));
}

// From an int, or the UTF-8 of a str, whose length the caller has checked.
static bool parse_stream_id(PyObject* stream_id, dfrt_request* request) {
  if (PyBytes_Check(stream_id) && dfrt_stream_name_set(&request->stream_name, PyBytes_AS_STRING(stream_id),
                                                       (size_t)PyBytes_GET_SIZE(stream_id))) {
    request->meta.stream_id = request->stream_name.number;
    return true;
  }
  request->meta.stream_id = PyLong_AsLongLong(stream_id);
  return !PyErr_Occurred();
}

bool dfpy_parse_meta(PyObject* meta, dfrt_request* request) {
  if (meta == Py_None) return true;
  unsigned long long trans_id;
  PyObject* stream_id;
  Py_ssize_t user_data_size, attributes_size;
  if (!PyArg_ParseTuple(meta, "IKOddIy#y#", &request->meta_fields, &trans_id, &stream_id,
                        &request->meta.start_time, &request->meta.end_time, &request->meta.flags,
                        &request->user_data, &user_data_size, &request->attributes, &attributes_size)) {
    return false;
  }
  request->meta.trans_id = trans_id;
  request->user_data_size = (uint32_t)user_data_size;
  request->attributes_size = (uint32_t)attributes_size;
  return parse_stream_id(stream_id, request);
}

// Refuses an object whose snapshot passes the memory limit, as the pool would refuse an array. push() and
// map() are exempt, since they have waited for memory.
static bool has_room(dfrt_pool* pool, const dflow_msg* msg, const dfrt_request* request) {
  if (msg->payload.size <= DFRT_INLINE_BYTES || request->delivery == DFRT_PULLED || request->is_patient)
    return true;
  const dfrt_pool_stats stats = dfrt_pool_read_stats(pool);
  if (stats.used_bytes <= stats.limit || msg->payload.size > stats.limit) return true;
  dfrt_buffer_discharge(msg->buffer);
  return dfpy_refuse_beyond_limit(pool, msg->payload.size);
}

static dflow_msg* to_input(dfpy_port* port, uint32_t input, PyObject* value, const dfrt_request* request) {
  dfrt_pool* pool = dfrt_run_pool(port->run);
  const bool is_remote = dfrt_input_is_remote(port->run, input);
  dflow_msg* msg = dfpy_to_message(pool, value, is_remote ? DFPY_PICKLED : 0);
  // Pickled here, while this thread has the GIL, and not on another that would have to fight for it.
  if (msg == NULL || msg->payload.type != DFLOW_MSG_OBJECT ||
      (is_remote ? dfpy_pack(dfrt_run_graph(port->run)->packer, NULL, msg) : has_room(pool, msg, request))) {
    return msg;
  }
  dfrt_msg_release(msg);
  return NULL;
}

static bool pack_inputs(dfpy_port* port, PyObject* values, const dfrt_request* request, dfrt_list* inputs) {
  for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(values); index++) {
    PyObject* value = PyTuple_GET_ITEM(values, index);
    dflow_msg* msg =
        to_input(port, request->input + (uint32_t)index, value == dfpy_skip ? Py_None : value, request);
    if (msg == NULL) {
      dfrt_msg_release_all(inputs);
      return false;
    }
    if (value == dfpy_skip) msg->marks = DFRT_MARK_SKIP;
    dfrt_list_append(inputs, msg);
  }
  return true;
}

// A transaction without a context of its own gets the graph's, which will do if both are empty.
static bool hold_context(dfpy_port* port, PyObject* snapshot, dfrt_buffer** held) {
  PyObject* context = snapshot != NULL ? Py_NewRef(snapshot) : dfpy_snapshot_context();
  if (context == NULL) return false;
  const bool is_needed =
      !dfpy_context_is_empty(context) || !dfpy_context_is_empty(dfrt_run_graph(port->run)->context);
  *held = is_needed ? dfpy_hold(dfrt_run_pool(port->run), context) : NULL;
  Py_DECREF(context);
  return !is_needed || *held != NULL;
}

dfrt_txn* dfpy_submit(dfpy_port* port, PyObject* const* args, PyObject* context, dfrt_request* request,
                      int patience) {
  if (!dfpy_check_process(port) || !dfpy_parse_timeout(port, args[1], &request->timeout) ||
      !dfpy_parse_meta(args[2], request)) {
    return NULL;
  }
  if (PyTuple_GET_SIZE(args[0]) != (request->is_alone ? 1 : dfrt_run_graph(port->run)->input_count)) {
    return dfpy_raise(PyObject_CallMethod(port->owner, "wrong_input_count", "n", PyTuple_GET_SIZE(args[0])));
  }
  dfpy_drop_released();
  dfrt_list inputs = {0};
  if (!pack_inputs(port, args[0], request, &inputs)) return NULL;
  if (!hold_context(port, context, &request->context)) {
    dfrt_msg_release_all(&inputs);
    return NULL;
  }
  dfpy_claim_gil(patience);
  dfrt_txn* txn;
  const dflow_code code = dfrt_submit(port->run, request, &inputs, &txn);
  dfrt_buffer_release(request->context);
  if (code == DFLOW_E_OPTION)
    return dfpy_raise(
        PyObject_CallMethod(port->owner, "stream_clash_error", "L", (long long)request->meta.stream_id));
  return code == DFLOW_OK ? txn : dfpy_port_raise(port, code, NULL, NULL);
}
