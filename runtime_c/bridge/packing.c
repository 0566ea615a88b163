// Objects as bytes. A packed object is a count, that many sizes, and then that many parts, each on a 64-byte
// boundary: the pickle, and the arrays that were kept out of it.
#include "bridge.h"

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
  dfrt_buffer_release(msg->buffer);
  msg->buffer = buffer;
  msg->payload.size = size;
  return true;
}

bool dfpy_pack(PyObject* packer, const char* node, dflow_msg* msg) {
  PyObject* parts = PyObject_CallMethod(packer, "pack", "Oz", msg->buffer->owner, node);
  const bool is_packed = parts != NULL && lay_out(parts, msg);
  Py_XDECREF(parts);
  dfpy_drop_released();
  return is_packed;
}

bool dfpy_pack_for_node(dflow_node* node, dflow_msg* msg) {
  return dfpy_pack(dfrt_node_packer(node), dfrt_node_params(node)->name, msg) ||
         dfpy_fail(node, DFLOW_E_UDF_FAILED, "bridge");
}

static PyObject* split(const dflow_msg* msg, PyObject* whole) {
  const uint64_t* sizes = msg->buffer->bytes;
  const uint64_t count = *sizes++;
  PyObject* parts = PyList_New((Py_ssize_t)count);
  for (uint64_t index = 0, at = (1 + count) * sizeof count; parts != NULL && index < count;
       at = aligned(at) + sizes[index++]) {
    PyObject* part =
        PySequence_GetSlice(whole, (Py_ssize_t)aligned(at), (Py_ssize_t)(aligned(at) + sizes[index]));
    PyList_SET_ITEM(parts, (Py_ssize_t)index, part);
    if (part == NULL) Py_CLEAR(parts);
  }
  return parts;
}

PyObject* dfpy_unpack(const dflow_msg* msg) {
  PyObject* whole = dfpy_packed_bytes(msg);
  PyObject* parts = whole != NULL ? split(msg, whole) : NULL;
  Py_XDECREF(whole);
  return parts != NULL ? PyObject_CallMethod(dfpy_hooks, "unpack", "(N)", parts) : NULL;
}

dfrt_buffer* dfpy_pack_cause(dflow_node* node, const char* step, const dfrt_buffer* cause) {
  PyObject* bytes = PyObject_CallMethod(dfrt_node_packer(node), "pack_exception", "zO", step, cause->owner);
  if (bytes == NULL) {
    PyErr_WriteUnraisable(cause->owner);
    return NULL;
  }
  dfrt_buffer* packed =
      dfrt_cause_copy(dfrt_node_pool(node), PyBytes_AS_STRING(bytes), (uint64_t)PyBytes_GET_SIZE(bytes));
  Py_DECREF(bytes);
  return packed;
}
