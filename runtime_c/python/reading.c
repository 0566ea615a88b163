// Messages to Python values, such that no reader can change what another one sees.
#include "value.h"

typedef struct reader {
  bool is_caller;
  bool reads_once;      // so it may take what nobody else reads
  bool is_shared;       // the message, or a list that it is in, has other readers
  bool must_not_share;  // the value must keep none of the run's buffers alive
  bool wants_tensor;
  const dflow_call* call;
  PyObject* site;  // or NULL
} reader;

static PyObject* read_message(dflow_msg* msg, reader how);

static bool may_take(const dflow_msg* msg, reader how) { return how.reads_once && dfrt_msg_is_private(msg); }

// Whether the value may use the message's own bytes, without a copy.
static bool may_take_bytes(const dflow_msg* msg, reader how) {
  return may_take(msg, how) && (!how.is_caller || dfrt_buffer_exempt(msg->buffer));
}

static PyObject* read_tensor(const dflow_msg* msg, reader how) {
  if (msg->host_kind == DFRT_HOST_TORCH || how.wants_tensor) {
    PyObject* array = dfpy_own_array(msg, may_take_bytes(msg, how));
    return array != NULL ? PyObject_CallMethod(dfpy_hooks, "from_array", "NO", array, dfpy_descr_of(msg))
                         : NULL;
  }
  if (msg->host_kind == DFRT_HOST_SCALAR && msg->payload.rank == 0) {
    PyObject* descr = dfpy_descr_of(msg);
    return descr != NULL ? PyArray_Scalar((void*)msg->payload.data, (PyArray_Descr*)descr, NULL) : NULL;
  }
  if (how.is_caller) return dfpy_own_array(msg, may_take_bytes(msg, how));
  // An executor's own copy of a reused payload counts against no limit.
  const bool is_free_to_keep =
      msg->buffer->storage == DFRT_ON_HEAP && dfrt_buffer_has(msg->buffer, DFRT_BUFFER_EXEMPT);
  const bool needs_copy =
      (how.must_not_share && !is_free_to_keep) || (!dfrt_msg_is_private(msg) && dfpy_may_use_torch());
  return needs_copy ? dfpy_view_of_copy(msg) : dfpy_view(msg);
}

static PyObject* read_list(dflow_msg* msg, reader how) {
  if (!dfrt_msg_own_items(msg)) return dfpy_refuse_memory(msg->pool, msg->buffer->size);
  how.reads_once &= dfrt_msg_has_one_holder(msg);
  how.wants_tensor = false;
  PyObject* list = PyList_New((Py_ssize_t)dfrt_msg_item_count(msg));
  for (Py_ssize_t index = 0; list != NULL && index < PyList_GET_SIZE(list); index++) {
    PyObject* item = read_message(dfrt_msg_item(msg, (size_t)index), how);
    PyList_SET_ITEM(list, index, item);
    if (item == NULL) Py_CLEAR(list);
  }
  return list;
}

static PyObject* read_object(dflow_msg* msg, reader how) {
  // This depends on how many readers the message was sent to, and not on how many still hold it, so that
  // timing does not decide whether an array is writable.
  const bool is_read_only = how.is_shared || !how.reads_once || !dfrt_msg_has_one_holder(msg);
  dfpy_walk walk = {.pool = msg->pool,
                    .purpose = how.is_caller  ? DFPY_TO_KEEP
                               : is_read_only ? DFPY_TO_READ
                                              : DFPY_TO_OWN,
                    .must_not_share = how.must_not_share};
  PyObject* value;
  if (dfrt_msg_is_packed(msg)) {
    value = dfpy_unpack(msg, may_take_bytes(msg, how));
    if (walk.purpose == DFPY_TO_OWN) return value;
  } else if (may_take(msg, how)) {
    value = msg->buffer->owner;
    msg->buffer->owner = Py_NewRef(Py_None);
    // Unless an earlier reader has views of its arrays, it is still as the sender's walk left it.
    if (walk.purpose == DFPY_TO_OWN && !dfrt_buffer_has(msg->buffer, DFRT_BUFFER_SHOWN)) return value;
  } else {
    atomic_fetch_or_explicit(&msg->buffer->flags, DFRT_BUFFER_SHOWN, memory_order_relaxed);
    value = msg->host_kind == DFRT_HOST_SHAPED
                ? PyObject_CallMethod(dfpy_hooks, "clone_on_device", "(O)", msg->buffer->owner)
                : Py_NewRef(msg->buffer->owner);
  }
  if (value != NULL) Py_SETREF(value, dfpy_snapshot(&walk, value, true));
  return value;
}

static PyObject* read_payload(dflow_msg* msg, reader how) {
  switch (msg->payload.type) {
    case DFLOW_MSG_TENSOR:
      return read_tensor(msg, how);
    case DFLOW_MSG_TENSOR_LIST:
      return read_list(msg, how);
    case DFLOW_MSG_NONE:
      Py_RETURN_NONE;
    case DFLOW_MSG_OBJECT:
      return read_object(msg, how);
    default:
      return msg->buffer->storage == DFRT_HOSTED
                 ? Py_NewRef(msg->buffer->owner)
                 : PyBytes_FromStringAndSize(msg->payload.data, (Py_ssize_t)msg->payload.size);
  }
}

PyObject* dfpy_reuse_cache(const dflow_msg* msg) {
  if (msg->reuse->values == NULL) {
    PyObject* copies = PyDict_New();
    msg->reuse->values = copies != NULL ? dfpy_hold(msg->pool, copies) : NULL;
    Py_XDECREF(copies);
  }
  return msg->reuse->values != NULL ? msg->reuse->values->owner : NULL;
}

static PyObject* read_reused(dflow_msg* msg, reader how) {
  PyObject* copies = dfpy_reuse_cache(msg);
  PyObject* value = copies != NULL ? Py_XNewRef(PyDict_GetItemWithError(copies, how.site)) : NULL;
  if (value != NULL || PyErr_Occurred()) return value;
  how.reads_once = false;
  // An executor is not told when the transaction ends, and keeps its copy until a later one replaces it.
  how.must_not_share = dfrt_call_is_remote(how.call);
  value = read_payload(msg, how);
  if (value != NULL && PyDict_SetItem(copies, how.site, value) < 0) Py_CLEAR(value);
  return value;
}

static bool is_free_to_read(const dflow_msg* msg, reader how) {
  return msg->payload.type == DFLOW_MSG_TENSOR && msg->host_kind != DFRT_HOST_TORCH && !how.wants_tensor &&
         !dfpy_may_use_torch();
}

static PyObject* read_message(dflow_msg* msg, reader how) {
  how.is_shared |= msg->is_shared;
  const bool is_kept = msg->reuse != NULL && how.site != NULL && !is_free_to_read(msg, how);
  return is_kept ? read_reused(msg, how) : read_payload(msg, how);
}

PyObject* dfpy_to_value(dflow_msg* msg, bool is_result) {
  return read_message(msg, (reader){.is_caller = is_result, .reads_once = is_result});
}

PyObject* dfpy_to_input(dflow_msg* msg, const dflow_call* call, PyObject* site, bool wants_tensor) {
  return read_message(msg,
                      (reader){.reads_once = true, .wants_tensor = wants_tensor, .call = call, .site = site});
}
