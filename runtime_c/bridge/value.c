// Python values to messages and back, such that each arrives as the type that was sent.
#include "bridge.h"

// A message's host_kind.
enum {
  PLAIN,
  SCALAR,  // a tensor of rank 0 that was a NumPy scalar
  SHAPED,  // an array that cannot be a read-only view: of a subclass, of objects, or torch's
};

void* dfpy_raise(PyObject* exception) {
  if (exception != NULL) {
    PyErr_SetObject((PyObject*)Py_TYPE(exception), exception);
    Py_DECREF(exception);
  }
  return NULL;
}

PyObject* dfpy_catch(void) {
  PyObject *type, *exception, *traceback;
  PyErr_Fetch(&type, &exception, &traceback);
  PyErr_NormalizeException(&type, &exception, &traceback);
  if (traceback != NULL) PyException_SetTraceback(exception, traceback);
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  return exception;
}

void* dfpy_refuse_memory(dfrt_pool* pool, uint64_t size) {
  const dfrt_pool_stats stats = dfrt_pool_read_stats(pool);
  return dfpy_raise(PyObject_CallMethod(dfpy_hooks, "memory_error", "KKK", (unsigned long long)size,
                                        (unsigned long long)stats.used_bytes,
                                        (unsigned long long)stats.limit));
}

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
  dflow_msg* msg = dfpy_array_to_message(pool, (PyArrayObject*)array, false);
  Py_DECREF(array);
  if (msg != NULL) msg->host_kind = SCALAR;
  return msg;
}

// It goes by reference, as a copy that nothing else can write to. Its dtype and shape are for specs.
static dflow_msg* shaped_to_message(dfrt_pool* pool, PyObject* value) {
  PyObject* packed = PyObject_CallMethod(dfpy_hooks, "pack_shaped", "(O)", value);
  if (packed == NULL) return NULL;
  PyObject* dtype = PyTuple_GET_ITEM(packed, 1);
  int64_t shape[DFLOW_MAX_RANK];
  const int rank = PyArray_IntpFromSequence(PyTuple_GET_ITEM(packed, 2), (npy_intp*)shape, DFLOW_MAX_RANK);
  dflow_msg* msg = rank < 0 ? NULL : refer_to(pool, DFLOW_MSG_OBJECT, PyTuple_GET_ITEM(packed, 0));
  if (msg != NULL) {
    msg->host_kind = SHAPED;
    msg->payload.dtype = PyArray_DescrCheck(dtype) ? dfpy_dtype_of((PyArray_Descr*)dtype) : DFLOW_DTYPE_OTHER;
    dfrt_msg_set_shape(msg, rank, shape);
    if ((msg->annex = dfpy_hold(pool, dtype)) == NULL) {
      dfrt_msg_release(msg);
      msg = NULL;
    }
  }
  Py_DECREF(packed);
  return msg;
}

// By name, so that torch need not be imported to be told apart.
static bool is_torch_tensor(PyObject* value) {
  for (const PyTypeObject* type = Py_TYPE(value); type != NULL; type = type->tp_base) {
    if (type->tp_name[0] == 't' && strcmp(type->tp_name, "torch._C.TensorBase") == 0) return true;
  }
  return false;
}

static bool is_number_scalar(PyObject* value) {
  return PyArray_CheckAnyScalarExact(value) &&
         (PyArray_IsScalar(value, Number) || PyArray_IsScalar(value, Bool));
}

dflow_msg* dfpy_to_message(dfrt_pool* pool, PyObject* value, bool is_given) {
  if (PyArray_CheckExact(value) && !PyDataType_REFCHK(PyArray_DESCR((PyArrayObject*)value))) {
    return dfpy_array_to_message(pool, (PyArrayObject*)value, is_given);
  }
  if (value == Py_None) return refer_to(pool, DFLOW_MSG_NONE, value);
  if (PyBytes_CheckExact(value)) return bytes_to_message(pool, value);
  if (PyArray_IsScalar(value, Generic) && is_number_scalar(value)) return scalar_to_message(pool, value);
  if (PyArray_Check(value) || is_torch_tensor(value)) return shaped_to_message(pool, value);
  return refer_to(pool, DFLOW_MSG_OBJECT, value);
}

static PyObject* raw_to_bytes(const dflow_msg* msg) {
  if (msg->buffer->is_immutable) return Py_NewRef(msg->buffer->owner);
  return PyBytes_FromStringAndSize(msg->payload.data, (Py_ssize_t)msg->payload.size);
}

PyObject* dfpy_to_value(const dflow_msg* msg, bool is_result) {
  switch (msg->payload.type) {
    case DFLOW_MSG_TENSOR:
      if (msg->host_kind == SCALAR && msg->payload.rank == 0) {
        return PyArray_Scalar((void*)msg->payload.data, (PyArray_Descr*)dfpy_descr_of(msg), NULL);
      }
      return is_result ? dfpy_own_array(msg) : dfpy_view(msg);
    case DFLOW_MSG_NONE:
      Py_RETURN_NONE;
    case DFLOW_MSG_OBJECT:
      if (msg->host_kind == SHAPED && !dfrt_buffer_is_private(msg->buffer)) {
        return PyObject_CallMethod(dfpy_hooks, "copy_shaped", "(O)", msg->buffer->owner);
      }
      return Py_NewRef(msg->buffer->owner);
    default:
      return raw_to_bytes(msg);
  }
}

PyObject* dfpy_meta_tuple(const dflow_msg* msg) {
  static const dfrt_extras no_extras;
  const dfrt_extras* extras = msg->extras != NULL ? dfrt_msg_extras(msg) : &no_extras;
  const dflow_meta* meta = &msg->meta;
  return Py_BuildValue("Ky#y#ddIL", (unsigned long long)meta->trans_id, extras->user_data,
                       (Py_ssize_t)extras->user_data_size, extras->attributes,
                       (Py_ssize_t)extras->attributes_size, meta->start_time, meta->end_time, meta->flags,
                       (long long)meta->stream_id);
}

PyObject* dfpy_failure_tuple(dfrt_failure* failure) {
  if (failure == NULL) Py_RETURN_NONE;
  PyObject* tuple = Py_BuildValue(
      "sNNyONN", dfrt_code_name(failure->code),
      failure->node != DFRT_NO_NODE ? PyLong_FromUnsignedLong(failure->node) : Py_NewRef(Py_None),
      failure->has_trans_id ? PyLong_FromUnsignedLongLong(failure->trans_id) : Py_NewRef(Py_None),
      failure->message, failure->cause != NULL ? failure->cause->owner : Py_None,
      PyBool_FromLong(failure->is_fatal), PyBool_FromLong(failure->was_noticed));
  dfrt_failure_release(failure);
  dfpy_drop_released();
  return tuple;
}
