// Python values to messages, such that each arrives as the type that was sent. The way back is in reading.c.
#include "value.h"

static dflow_msg* refer_to(dfrt_pool* pool, int32_t type, PyObject* value) {
  dflow_msg* msg = dfrt_msg_create(pool, type);
  if (msg == NULL) return (dflow_msg*)PyErr_NoMemory();
  if (value == Py_None || (msg->buffer = dfpy_hold(pool, value)) != NULL) return msg;
  dfrt_msg_release(msg);
  return NULL;
}

static dflow_msg* bytes_to_message(dfrt_pool* pool, PyObject* bytes) {
  dflow_msg* msg = refer_to(pool, DFLOW_MSG_RAW, bytes);
  if (msg == NULL) return NULL;
  msg->buffer->is_immutable = true;
  msg->payload.data = PyBytes_AS_STRING(bytes);
  msg->payload.size = (uint64_t)PyBytes_GET_SIZE(bytes);
  return msg;
}

static dflow_msg* scalar_to_message(dfrt_pool* pool, PyObject* scalar) {
  PyObject* array = PyArray_FromScalar(scalar, NULL);
  if (array == NULL) return NULL;
  dflow_msg* msg = dfpy_array_to_message(pool, (PyArrayObject*)array, false, NULL);
  Py_DECREF(array);
  if (msg != NULL) msg->host_kind = DFRT_HOST_SCALAR;
  return msg;
}

static dflow_msg* object_to_message(dfrt_pool* pool, PyObject* value, unsigned sending) {
  if (sending & DFPY_PICKLED) return refer_to(pool, DFLOW_MSG_OBJECT, value);
  dfpy_walk walk = {.pool = pool, .purpose = DFPY_TO_SEND};
  PyObject* snapshot = dfpy_snapshot(&walk, value, sending & DFPY_GIVEN);
  dflow_msg* msg = snapshot != NULL ? refer_to(pool, DFLOW_MSG_OBJECT, snapshot) : NULL;
  Py_XDECREF(snapshot);
  if (msg != NULL) dfrt_buffer_charge(msg->buffer, msg->payload.size = walk.bytes);
  return msg;
}

// Gives the message an annex that describes `dtype`. If it cannot, it releases the message and gives NULL.
static dflow_msg* with_annex(dflow_msg* msg, PyObject* dtype) {
  if ((msg->annex = dfpy_annex_of(msg->pool, dtype)) != NULL) return msg;
  dfrt_msg_release(msg);
  return NULL;
}

// An array subclass or an unusual tensor travels as an object, with its dtype and shape beside it for specs.
static dflow_msg* shaped_to_message(dfrt_pool* pool, PyObject* value, unsigned sending) {
  PyObject* packed = PyObject_CallMethod(dfpy_hooks, "checked_layout", "(O)", value);
  if (packed == NULL) return NULL;
  PyObject* dtype = PyTuple_GET_ITEM(packed, 0);
  int64_t shape[DFLOW_MAX_RANK];
  const int rank = PyArray_IntpFromSequence(PyTuple_GET_ITEM(packed, 1), (npy_intp*)shape, DFLOW_MAX_RANK);
  dflow_msg* msg = rank < 0 ? NULL : object_to_message(pool, value, sending);
  if (msg != NULL) {
    msg->host_kind = DFRT_HOST_SHAPED;
    msg->payload.dtype = PyArray_DescrCheck(dtype) ? dfpy_dtype_of((PyArray_Descr*)dtype) : DFLOW_DTYPE_OTHER;
    dfrt_msg_set_shape(msg, rank, shape);
    msg = with_annex(msg, dtype);
  }
  Py_DECREF(packed);
  return msg;
}

// Compares names, so that torch need not be imported.
static bool is_torch_tensor(PyObject* value) {
  for (const PyTypeObject* type = Py_TYPE(value); type != NULL; type = type->tp_base) {
    if (type->tp_name[0] == 't' && strcmp(type->tp_name, "torch._C.TensorBase") == 0) return true;
  }
  return false;
}

// A snapshot leaves a tensor on an accelerator as it is, but one that is sent by itself is copied.
static dflow_msg* odd_tensor_to_message(dfrt_pool* pool, PyObject* tensor, unsigned sending, bool is_own) {
  if (is_own || (sending & DFPY_PICKLED)) return shaped_to_message(pool, tensor, sending);
  PyObject* copy = PyObject_CallMethod(dfpy_hooks, "clone_on_device", "(O)", tensor);
  dflow_msg* msg = copy != NULL ? shaped_to_message(pool, copy, 0) : NULL;
  Py_XDECREF(copy);
  return msg;
}

static dflow_msg* torch_to_message(dfrt_pool* pool, PyObject* tensor, unsigned sending) {
  // (array, owner, dtype), each of which may be None.
  PyObject* parts = PyObject_CallMethod(dfpy_hooks, "to_array", "Oi", tensor,
                                        (sending & DFPY_GIVEN) && Py_REFCNT(tensor) == 1);
  if (parts == NULL) return NULL;
  PyObject *array = PyTuple_GET_ITEM(parts, 0), *owner = PyTuple_GET_ITEM(parts, 1),
           *dtype = PyTuple_GET_ITEM(parts, 2);
  dflow_msg* msg = array == Py_None ? odd_tensor_to_message(pool, tensor, sending, owner != Py_None)
                                    : dfpy_array_to_message(pool, (PyArrayObject*)array, false,
                                                            owner != Py_None ? owner : NULL);
  if (msg != NULL && array != Py_None) msg->host_kind = DFRT_HOST_TORCH;
  if (msg != NULL && dtype != Py_None) {
    msg->payload.dtype = DFLOW_DTYPE_OTHER;
    msg = with_annex(msg, dtype);
  }
  Py_DECREF(parts);
  return msg;
}

static bool is_number_scalar(PyObject* value) {
  return PyArray_CheckAnyScalarExact(value) &&
         (PyArray_IsScalar(value, Number) || PyArray_IsScalar(value, Bool));
}

dflow_msg* dfpy_to_message(dfrt_pool* pool, PyObject* value, unsigned sending) {
  if (dfpy_is_plain_array(value))
    return dfpy_array_to_message(pool, (PyArrayObject*)value, sending & DFPY_GIVEN, NULL);
  if (value == Py_None) return refer_to(pool, DFLOW_MSG_NONE, value);
  if (PyBytes_CheckExact(value)) return bytes_to_message(pool, value);
  if (PyArray_IsScalar(value, Generic) && is_number_scalar(value)) return scalar_to_message(pool, value);
  if (PyArray_Check(value)) return shaped_to_message(pool, value, sending);
  if (is_torch_tensor(value)) return torch_to_message(pool, value, sending);
  return object_to_message(pool, value, sending);
}

static dflow_msg* items_to_message(dfrt_pool* pool, PyObject* sequence, unsigned sending) {
  const bool is_ours = (sending & DFPY_GIVEN) && Py_REFCNT(sequence) == 1;
  // A tuple, since another thread could change a list meanwhile.
  PyObject* items = PySequence_Tuple(sequence);
  if (items == NULL) return NULL;
  if (is_ours && PyList_CheckExact(sequence)) PyList_SetSlice(sequence, 0, PY_SSIZE_T_MAX, NULL);
  dflow_msg* list = dfrt_msg_create_list(pool, (size_t)PyTuple_GET_SIZE(items));
  if (list == NULL) dfpy_refuse_memory(pool, sizeof(void*) * (size_t)PyTuple_GET_SIZE(items));
  for (Py_ssize_t index = 0; list != NULL && index < PyTuple_GET_SIZE(items); index++) {
    PyObject* item = PyTuple_GET_ITEM(items, index);
    dflow_msg* msg =
        dfpy_to_message(pool, item == dfpy_skip ? Py_None : item, is_ours ? sending : sending & DFPY_PICKLED);
    if (msg == NULL) {
      dfrt_msg_release(list);
      list = NULL;
    } else {
      msg->marks = item == dfpy_skip ? DFRT_MARK_SKIP : 0;
      dfrt_msg_set_item(list, (size_t)index, msg);
    }
  }
  Py_DECREF(items);
  return list;
}

dflow_msg* dfpy_batch_to_message(dfrt_pool* pool, PyObject* value, unsigned sending) {
  if (PyList_Check(value) || PyTuple_Check(value)) return items_to_message(pool, value, sending);
  dflow_msg* whole = dfpy_to_message(pool, value, sending);
  if (whole == NULL || whole->host_kind != DFRT_HOST_SHAPED || whole->payload.rank == 0) return whole;
  // A shaped object goes as a list of its rows, which keeps the whole's dtype and shape for the spec.
  dflow_msg* rows = items_to_message(pool, value, sending & DFPY_PICKLED);
  if (rows != NULL) {
    rows->payload.dtype = whole->payload.dtype;
    rows->annex = dfrt_buffer_retain(whole->annex);
    dfrt_msg_set_shape(rows, whole->payload.rank, whole->shape);
  }
  dfrt_msg_release(whole);
  return rows;
}

PyObject* dfpy_stream_id(const dflow_msg* msg) {
  const dfrt_stream_name* name = dfrt_msg_stream_name(msg);
  // C++ may have set bytes that are not UTF-8. The escapes keep two such names different.
  return name != NULL ? PyUnicode_DecodeUTF8(name->text, name->size, "surrogateescape")
                      : PyLong_FromLongLong(msg->meta.stream_id);
}

PyObject* dfpy_meta_tuple(const dflow_msg* msg) {
  const dfrt_extras* extras = dfrt_msg_extras(msg);
  const dflow_meta* meta = &msg->meta;
  return Py_BuildValue("Ky#y#ddINII", (unsigned long long)meta->trans_id, extras->user_data,
                       (Py_ssize_t)extras->user_data_size, extras->attributes,
                       (Py_ssize_t)extras->attributes_size, meta->start_time, meta->end_time, meta->flags,
                       dfpy_stream_id(msg), meta->data_label, meta->route_label);
}
