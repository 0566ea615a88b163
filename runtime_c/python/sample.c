// Makes a df.Sample from a message. The dataclass's own __init__ would cost more than three nodes do, so this
// writes its slots directly.
#include "port.h"

#include <structmember.h>

// In the order of the dataclass's fields.
enum {
  VALUE,
  OUTPUT,
  TRANS_ID,
  USER_DATA,
  ATTRIBUTES,
  START_TIME,
  END_TIME,
  FLAGS,
  STREAM_ID,
  DATA_LABEL,
  ROUTE_LABEL,
  FIELD_COUNT
};

static PyTypeObject* sample_type;
static Py_ssize_t offsets[FIELD_COUNT];
static PyObject* flags;              // a tuple of every df.Flag, by its bits
static PyObject* decode_attributes;  // from bytes to a dict

// configure_samples(df.Sample, the descriptors of its slots, flags, decode_attributes)
static PyObject* configure_samples(PyObject* Py_UNUSED(module), PyObject* const* args,
                                   Py_ssize_t Py_UNUSED(count)) {
  if (PyList_GET_SIZE(args[1]) != FIELD_COUNT)
    return PyErr_Format(PyExc_TypeError, "the bridge fills %d fields of a sample", FIELD_COUNT);
  for (int field = 0; field < FIELD_COUNT; field++)
    offsets[field] = ((PyMemberDescrObject*)PyList_GET_ITEM(args[1], field))->d_member->offset;
  Py_XSETREF(sample_type, (PyTypeObject*)Py_NewRef(args[0]));
  Py_XSETREF(flags, Py_NewRef(args[2]));
  Py_XSETREF(decode_attributes, Py_NewRef(args[3]));
  Py_RETURN_NONE;
}

// Takes the reference to `value`. False if that is NULL.
static bool set(PyObject* sample, int field, PyObject* value) {
  *(PyObject**)((char*)sample + offsets[field]) = value;
  return value != NULL;
}

static PyObject* attributes_of(const dfrt_extras* extras) {
  if (extras->attributes_size == 0) return PyDict_New();
  return PyObject_CallFunction(decode_attributes, "y#", extras->attributes,
                               (Py_ssize_t)extras->attributes_size);
}

static bool fill(PyObject* sample, const dfpy_port* port, dflow_msg* msg) {
  const dfrt_extras* extras = dfrt_msg_extras(msg);
  const dflow_meta* meta = &msg->meta;
  return set(sample, VALUE, dfpy_to_value(msg, true)) &&
         set(sample, OUTPUT,
             port->keys != Py_None ? Py_NewRef(PyTuple_GET_ITEM(port->keys, msg->output))
                                   : PyLong_FromUnsignedLong(msg->output)) &&
         set(sample, TRANS_ID, PyLong_FromUnsignedLongLong(meta->trans_id)) &&
         set(sample, USER_DATA,
             PyBytes_FromStringAndSize((const char*)extras->user_data, extras->user_data_size)) &&
         set(sample, ATTRIBUTES, attributes_of(extras)) &&
         set(sample, START_TIME, PyFloat_FromDouble(meta->start_time)) &&
         set(sample, END_TIME, PyFloat_FromDouble(meta->end_time)) &&
         set(sample, FLAGS,
             Py_NewRef(PyTuple_GET_ITEM(flags, meta->flags % (uint32_t)PyTuple_GET_SIZE(flags)))) &&
         set(sample, STREAM_ID, dfpy_stream_id(msg)) &&
         set(sample, DATA_LABEL, PyLong_FromUnsignedLong(meta->data_label)) &&
         set(sample, ROUTE_LABEL, PyLong_FromUnsignedLong(meta->route_label));
}

PyObject* dfpy_to_sample(const dfpy_port* port, dflow_msg* msg) {
  dfpy_drop_released();
  PyObject* sample = sample_type->tp_alloc(sample_type, 0);
  if (sample != NULL && !fill(sample, port, msg)) Py_CLEAR(sample);
  dfrt_msg_release(msg);
  dfpy_drop_released();
  return sample;
}

PyMethodDef dfpy_sample_methods[] = {DFPY_METHOD("configure_samples", configure_samples, METH_FASTCALL), {0}};
