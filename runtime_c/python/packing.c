// Objects as bytes. A packed object is a count, that many sizes, and then that many parts, each on a 64-byte
// boundary: the pickle, and the arrays that were kept out of it.
#include "failure.h"
#include "value.h"

// How many objects is_plain() looks at. This also bounds its recursion, and pickle's.
#define PLAIN_BUDGET 200

static PyObject *dumps, *loads;

bool dfpy_init_packing(void) {
  PyObject* pickle = PyImport_ImportModule("pickle");
  dumps = pickle != NULL ? PyObject_GetAttrString(pickle, "dumps") : NULL;
  loads = dumps != NULL ? PyObject_GetAttrString(pickle, "loads") : NULL;
  Py_XDECREF(pickle);
  return loads != NULL;
}

static uint64_t aligned(uint64_t size) { return (size + 63) / 64 * 64; }

// Each part is a memoryview.
static const Py_buffer* part_of(PyObject* parts, uint64_t index) {
  return PyMemoryView_GET_BUFFER(PyList_GET_ITEM(parts, (Py_ssize_t)index));
}

static bool lay_out(PyObject* parts, dflow_msg* msg) {
  const uint64_t count = (uint64_t)PyList_GET_SIZE(parts);
  uint64_t size = (1 + count) * sizeof count;
  for (uint64_t index = 0; index < count; index++)
    size = aligned(size) + (uint64_t)part_of(parts, index)->len;
  dfrt_buffer* buffer = dfrt_buffer_alloc(msg->pool, size);
  if (buffer == NULL) return dfpy_refuse_memory(msg->pool, size);

  uint64_t* sizes = buffer->bytes;
  *sizes++ = count;
  for (uint64_t index = 0, at = (1 + count) * sizeof count; index < count;
       at = aligned(at) + sizes[index++]) {
    sizes[index] = (uint64_t)part_of(parts, index)->len;
    memcpy((char*)buffer->bytes + aligned(at), part_of(parts, index)->buf, sizes[index]);
  }
  dfrt_count_copy(msg->pool, NULL, size);
  dfrt_buffer_release(msg->buffer);
  msg->buffer = buffer;
  msg->payload.size = size;
  return true;
}

// Whether the value is small and made only of built-in types, so that plain pickle.dumps() will do.
static bool is_plain(PyObject* value, int* budget) {
  if (--*budget < 0) return false;
  if (PyDict_CheckExact(value)) {
    PyObject *key, *item;
    for (Py_ssize_t at = 0; PyDict_Next(value, &at, &key, &item);) {
      if (!is_plain(key, budget) || !is_plain(item, budget)) return false;
    }
    return true;
  }
  if (PyList_CheckExact(value) || PyTuple_CheckExact(value)) {
    for (Py_ssize_t at = 0; at < PySequence_Fast_GET_SIZE(value); at++) {
      if (!is_plain(PySequence_Fast_GET_ITEM(value, at), budget)) return false;
    }
    return true;
  }
  return value == Py_None || PyBool_Check(value) || PyLong_CheckExact(value) || PyFloat_CheckExact(value) ||
         PyUnicode_CheckExact(value) || PyBytes_CheckExact(value);
}

static PyObject* pickle_plainly(PyObject* value) {
  PyObject* bytes = PyObject_CallOneArg(dumps, value);
  PyObject* parts = bytes != NULL ? Py_BuildValue("[N]", PyMemoryView_FromObject(bytes)) : NULL;
  Py_XDECREF(bytes);
  return parts;
}

bool dfpy_pack(PyObject* packer, const char* node, dflow_msg* msg) {
  PyObject* value = msg->buffer->owner;
  PyObject* parts = is_plain(value, &(int){PLAIN_BUDGET})
                        ? pickle_plainly(value)
                        : PyObject_CallMethod(packer, "pack", "Oz", value, node);
  const bool is_packed = parts != NULL && lay_out(parts, msg);
  Py_XDECREF(parts);
  dfpy_drop_released();
  return is_packed;
}

bool dfpy_pack_for_node(dflow_node* node, dflow_msg* msg) {
  return dfpy_pack(dfrt_replica_packer(node), dfrt_replica_params(node)->name, msg) ||
         dfpy_fail(node, DFLOW_E_UDF_FAILED, "bridge");
}

// Each part gets its own `.base`, whose reference count then tells whether it can be sent on without a copy.
static PyObject* split(const dflow_msg* msg, bool is_writable) {
  const uint64_t* sizes = msg->buffer->bytes;
  const uint64_t count = *sizes++;
  PyObject* parts = PyList_New((Py_ssize_t)count);
  for (uint64_t index = 0, at = (1 + count) * sizeof count; parts != NULL && index < count;
       at = aligned(at) + sizes[index++]) {
    PyObject* part =
        dfpy_view_of_bytes(msg->buffer, (char*)msg->buffer->bytes + aligned(at), sizes[index], is_writable);
    PyList_SET_ITEM(parts, (Py_ssize_t)index, part);
    if (part == NULL) Py_CLEAR(parts);
  }
  return parts;
}

PyObject* dfpy_unpack(const dflow_msg* msg, bool may_take) {
  const uint64_t* sizes = msg->buffer->bytes;
  PyObject* value = NULL;
  if (sizes[0] == 1) {
    PyObject* view =
        PyMemoryView_FromMemory((char*)msg->buffer->bytes + aligned(1), (Py_ssize_t)sizes[1], PyBUF_READ);
    if (view != NULL) value = PyObject_CallOneArg(loads, view);
    Py_XDECREF(view);
  } else {
    PyObject* parts = split(msg, may_take);
    if (parts != NULL) value = PyObject_CallMethod(dfpy_hooks, "unpack", "(N)", parts);
  }
  if (value != NULL || !PyErr_ExceptionMatches(PyExc_Exception)) return value;
  return dfpy_raise(PyObject_CallMethod(dfpy_hooks, "unpickling_error", "(N)", dfpy_catch()));
}

dfrt_buffer* dfpy_pack_cause(dflow_node* node, const char* step, const dfrt_buffer* cause) {
  PyObject* bytes =
      PyObject_CallMethod(dfrt_replica_packer(node), "pack_exception", "zO", step, cause->owner);
  if (bytes == NULL) {
    PyErr_WriteUnraisable(cause->owner);
    return NULL;
  }
  dfrt_buffer* packed =
      dfrt_cause_copy(dfrt_replica_pool(node), PyBytes_AS_STRING(bytes), (uint64_t)PyBytes_GET_SIZE(bytes));
  Py_DECREF(bytes);
  return packed;
}
