// The messages that a run records for a dump, as Python values.
#include "port.h"

// How long a message may wait to be written.
#define SECONDS_BETWEEN_TAKES 0.05

static bool is_in_an_executor(const dflow_msg* msg) {
  for (size_t index = 0; msg->payload.type == DFLOW_MSG_TENSOR_LIST && index < dfrt_msg_item_count(msg);
       index++) {
    if (is_in_an_executor(dfrt_msg_item(msg, index))) return true;
  }
  return msg->buffer != NULL && msg->buffer->storage == DFRT_REMOTE_REF;
}

// (stream, sequence, marks, meta, value, why there is no value or None)
static PyObject* to_tuple(dflow_msg* msg) {
  PyObject *value = NULL, *problem = NULL;
  if (msg->marks & DFRT_MARK_EMPTY) {
    value = Py_NewRef(dfpy_skip);
  } else if (is_in_an_executor(msg)) {
    problem = PyUnicode_FromString("it stayed in the executor of its group");
  } else if ((value = dfpy_to_value(msg, false)) == NULL) {
    problem = dfpy_catch();
  }
  return Py_BuildValue("IKINNN", msg->output, (unsigned long long)msg->sequence, msg->marks,
                       dfpy_meta_tuple(msg), value != NULL ? value : Py_NewRef(Py_None),
                       value == NULL ? problem : Py_NewRef(Py_None));
}

PyObject* dfpy_take_tapped(dfpy_port* port, PyObject* Py_UNUSED(nothing)) {
  dfpy_drop_released();
  dfrt_list messages;
  PyThreadState* state = dfpy_release_gil();
  const dflow_code code = dfrt_tap_take(port->run, SECONDS_BETWEEN_TAKES, &messages);
  dfpy_take_gil(state, 0);
  if (code != DFLOW_OK) Py_RETURN_NONE;
  PyObject* tuples = PyList_New((Py_ssize_t)messages.count);
  for (Py_ssize_t index = 0; tuples != NULL && messages.count > 0; index++) {
    dflow_msg* msg = dfrt_list_pop(&messages);
    PyObject* tuple = to_tuple(msg);
    dfrt_msg_release(msg);
    PyList_SET_ITEM(tuples, index, tuple);
    if (tuple == NULL) Py_CLEAR(tuples);
  }
  dfrt_msg_release_all(&messages);
  return tuples;
}
