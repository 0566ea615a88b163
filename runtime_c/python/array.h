// NumPy arrays as messages (array.c), and snapshots of the containers that hold them (snapshot.c).
// `is_given` always means that the caller's one reference is about to be dropped, so no copy may be needed.
#pragma once

#include "bridge.h"

// What a snapshot is for. This decides only what becomes of the arrays inside the value.
typedef enum dfpy_purpose {
  DFPY_TO_SEND,     // a message: an array that something else can write to is copied
  DFPY_TO_OWN,      // a message's only reader: as for DFPY_TO_SEND
  DFPY_TO_READ,     // one of several readers: arrays are shared, and read-only
  DFPY_TO_KEEP,     // the run's caller: arrays are writable, and do not count against the memory limit
  DFPY_TO_MEASURE,  // counting bytes: arrays are left as they are
  DFPY_TO_EXEMPT,   // arrays are left as they are, but stop counting against the memory limit
} dfpy_purpose;

typedef struct dfpy_walk {
  dfrt_pool* pool;
  dfpy_purpose purpose;
  bool must_not_share;
  uint64_t bytes;  // that the snapshot keeps alive, and that are not counted elsewhere
  uint64_t copied_bytes;
} dfpy_walk;

// A value whose plain data nothing else can change. Parts that only a given reference leads to are reused.
PyObject* dfpy_snapshot(dfpy_walk* walk, PyObject* value, bool is_given);
// What stands for an array inside a snapshot.
PyObject* dfpy_snapshot_array(dfpy_walk* walk, PyArrayObject* array, bool is_given);

bool dfpy_init_dtypes(void);
dflow_dtype dfpy_dtype_of(PyArray_Descr* descr);
// A message's annex: the buffer that describes a dtype (or its name) which dflow_dtype cannot express.
dfrt_buffer* dfpy_annex_of(dfrt_pool* pool, PyObject* dtype);
// Borrowed: the dtype of a tensor or of a shaped object.
PyObject* dfpy_descr_of(const dflow_msg* msg);
PyObject* dfpy_alloc_array(dfrt_pool* pool, PyObject* shape, PyObject* dtype);
// `owner` may be NULL. Otherwise it has the array's memory, which nothing else can write to while it lives.
dflow_msg* dfpy_array_to_message(dfrt_pool* pool, PyArrayObject* array, bool is_given, PyObject* owner);
// Read-only arrays: over the message's buffer, and over a copy of it.
PyObject* dfpy_view(const dflow_msg* msg);
PyObject* dfpy_view_of_copy(const dflow_msg* msg);
// A writable array: over the message's own buffer if `may_take`, and else a copy.
PyObject* dfpy_own_array(const dflow_msg* msg, bool may_take);
PyObject* dfpy_view_of_bytes(dfrt_buffer* buffer, void* data, uint64_t size, bool is_writable);
// A read-only array of all the buffer's bytes.
PyObject* dfpy_view_of_buffer(dfrt_buffer* buffer);
// A writable array over the message, whose buffer is copied first if it is shared. Raw bytes show as uint8.
PyObject* dfpy_mutable_view(dflow_msg* msg);
// torch writes to an array even if it is read-only, so where it may be used, readers share no arrays.
bool dfpy_may_use_torch(void);
// Adds `change` to the number of call sites whose code may import torch later.
void dfpy_expect_torch(long change);

// Whether it is an array that a buffer can hold.
static inline bool dfpy_is_plain_array(PyObject* value) {
  return PyArray_CheckExact(value) && !PyDataType_REFCHK(PyArray_DESCR((PyArrayObject*)value));
}
