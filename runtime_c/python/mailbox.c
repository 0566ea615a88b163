// Converts message batches to and from Python values, which Ray carries. Python names a mailbox by address.
#include "remote/transport/mailbox.h"

#include "array.h"

static PyObject* content_of(dfrt_buffer* buffer) {
  return buffer->storage == DFRT_VIEW ? dfpy_view_of_buffer(buffer) : Py_NewRef(buffer->owner);
}

static PyObject* oob_payloads_of(const dfrt_message_batch* batch) {
  PyObject* tuples = PyList_New((Py_ssize_t)batch->oob_payloads.count);
  Py_ssize_t index = 0;
  DFRT_EACH(dfrt_oob_payload, each, &batch->oob_payloads) {
    if (tuples == NULL) break;
    PyObject* tuple = Py_BuildValue("KNNI", (unsigned long long)each->key, content_of(each->buffer),
                                    PyBool_FromLong(each->is_for_driver), each->follower);
    PyList_SET_ITEM(tuples, index++, tuple);
    if (tuple == NULL) Py_CLEAR(tuples);
  }
  return tuples;
}

static PyObject* followers_of(const dfrt_message_batch* batch) {
  PyObject* ids = PyList_New(batch->followers.first_free);
  for (uint32_t at = 0; ids != NULL && at < batch->followers.first_free; at++) {
    PyObject* id = PyLong_FromVoidPtr(dfrt_table_get(&batch->followers, at));
    PyList_SET_ITEM(ids, at, id);
    if (id == NULL) Py_CLEAR(ids);
  }
  return ids;
}

// take_message_batch(mailbox, timeout) -> (records, payloads, followers, wants_resending), or None
static PyObject* take_message_batch(PyObject* Py_UNUSED(module), PyObject* args) {
  unsigned long long mailbox;
  double timeout;
  if (!PyArg_ParseTuple(args, "Kd", &mailbox, &timeout)) return NULL;
  dfpy_drop_released();
  dfrt_message_batch batch;
  PyThreadState* state = dfpy_release_gil();
  const bool is_due = dfrt_mailbox_take((dfrt_mailbox*)(uintptr_t)mailbox, timeout, &batch);
  dfpy_take_gil(state, 0);
  if (!is_due) Py_RETURN_NONE;
  const dfrt_pipe* records = &batch.records;
  PyObject* result = records->is_broken
                         ? PyErr_NoMemory()
                         : Py_BuildValue("y#NNN", records->end > 0 ? records->bytes : "",
                                         (Py_ssize_t)records->end, oob_payloads_of(&batch),
                                         followers_of(&batch), PyBool_FromLong(batch.wants_resending));
  dfrt_message_batch_clear(&batch);
  return result;
}

// receive_oob_payload(mailbox, key, owner, size, address). The address is 0 if the bytes are not fetched.
static PyObject* receive_oob_payload(PyObject* Py_UNUSED(module), PyObject* args) {
  unsigned long long place, key, size, address;
  PyObject* owner;
  if (!PyArg_ParseTuple(args, "KKOKK", &place, &key, &owner, &size, &address)) return NULL;
  dfrt_mailbox* mailbox = (dfrt_mailbox*)(uintptr_t)place;
  dfrt_buffer* buffer = dfpy_hold(mailbox->pool, owner);
  if (buffer == NULL) return NULL;
  buffer->storage = address != 0 ? DFRT_FETCHED : DFRT_STORED;
  if (address != 0) buffer->bytes = (void*)(uintptr_t)address;
  buffer->size = size;
  buffer->is_immutable = true;
  return dfrt_mailbox_receive(mailbox, key, buffer) ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

PyMethodDef dfpy_mail_methods[] = {
    DFPY_METHOD("take_message_batch", take_message_batch, METH_VARARGS),
    DFPY_METHOD("receive_oob_payload", receive_oob_payload, METH_VARARGS),
    {0},
};
