// Arrays and tensor messages: when a buffer is shared, adopted or copied.
#include "array.h"

// Below this, giving up the GIL would cost more than the copy.
#define COPY_WITHOUT_GIL_BYTES (1 << 20)

_Static_assert(sizeof(npy_intp) == sizeof(int64_t), "shapes pass between NumPy and messages as they are");

// The `.base` of every array over a message's buffer. It holds a reference to that buffer.
typedef struct memory {
  PyObject ob_base;
  dfrt_buffer* buffer;
  void* data;
  Py_ssize_t size;
  bool is_writable;
  bool is_unsent;  // from alloc(), and not sent yet
} memory;

static void memory_dealloc(PyObject* self) {
  dfrt_buffer_release(((memory*)self)->buffer);
  Py_TYPE(self)->tp_free(self);
  dfpy_drop_released();
}

// NumPy asks this before it lets an array be made writable.
static int memory_get_buffer(PyObject* self, Py_buffer* view, int flags) {
  const memory* base = (memory*)self;
  return PyBuffer_FillInfo(view, self, base->data, base->size, !base->is_writable, flags);
}

PyTypeObject dfpy_memory_type = {
    DFPY_TYPE("Memory", memory, memory_dealloc),
    .tp_as_buffer = &(PyBufferProcs){.bf_getbuffer = memory_get_buffer},
};

#define DTYPE_NAME(dtype, name, size) name,
static const char* const dtype_names[] = {DFLOW_DTYPES(DTYPE_NAME)};
enum { DTYPE_COUNT = sizeof dtype_names / sizeof *dtype_names };
static PyArray_Descr* descrs[DTYPE_COUNT];
static dflow_dtype dtypes_by_number[NPY_NTYPES_LEGACY];

bool dfpy_init_dtypes(void) {
  for (int dtype = DFLOW_DTYPE_OTHER + 1; dtype < DTYPE_COUNT; dtype++) {
    PyObject* name = PyUnicode_FromString(dtype_names[dtype]);
    const bool is_known = name != NULL && PyArray_DescrConverter(name, &descrs[dtype]);
    Py_XDECREF(name);
    if (!is_known) return false;
    dtypes_by_number[descrs[dtype]->type_num] = (dflow_dtype)dtype;
  }
  dtypes_by_number[NPY_LONGLONG] = DFLOW_INT64;
  dtypes_by_number[NPY_ULONGLONG] = DFLOW_UINT64;
  return true;
}

dflow_dtype dfpy_dtype_of(PyArray_Descr* descr) {
  const bool is_plain = descr->type_num >= 0 && descr->type_num < NPY_NTYPES_LEGACY;
  return is_plain && PyArray_ISNBO(descr->byteorder) ? dtypes_by_number[descr->type_num] : DFLOW_DTYPE_OTHER;
}

dfrt_buffer* dfpy_annex_of(dfrt_pool* pool, PyObject* dtype) {
  PyObject* encoded = PyObject_CallMethod(dfpy_hooks, "encode_dtype", "(O)", dtype);
  dfrt_buffer* annex = encoded != NULL ? dfpy_hold_with(pool, dtype, encoded) : NULL;
  Py_XDECREF(encoded);
  return annex;
}

PyObject* dfpy_descr_of(const dflow_msg* msg) {
  const dfrt_buffer* annex = msg->annex;
  if (annex == NULL) return (PyObject*)descrs[msg->payload.dtype];
  if (annex->owner != NULL) return annex->owner;
  PyObject* dtype =
      PyObject_CallMethod(dfpy_hooks, "decode_dtype", "y#", annex->bytes, (Py_ssize_t)annex->size);
  // The hook caches the dtype for ever, so a borrowed reference is safe.
  Py_XDECREF(dtype);
  return dtype;
}

// Takes the references to the descr and the buffer.
static PyObject* wrap_strided(PyArray_Descr* descr, int rank, const int64_t* shape, const npy_intp* strides,
                              dfrt_buffer* buffer, void* data, bool is_writable) {
  memory* base = PyObject_New(memory, &dfpy_memory_type);
  if (base == NULL) {
    Py_DECREF(descr);
    dfrt_buffer_release(buffer);
    return NULL;
  }
  if (buffer->storage == DFRT_SHARED)
    atomic_fetch_or_explicit(&buffer->flags, DFRT_BUFFER_SHOWN, memory_order_relaxed);
  base->buffer = buffer;
  base->data = data;
  base->is_writable = is_writable;
  base->is_unsent = false;
  PyArrayObject* array =
      (PyArrayObject*)PyArray_NewFromDescr(&PyArray_Type, descr, rank, (const npy_intp*)shape, strides, data,
                                           is_writable ? NPY_ARRAY_WRITEABLE : 0, NULL);
  if (array == NULL) {
    Py_DECREF(base);
    return NULL;
  }
  base->size = PyArray_ISONESEGMENT(array) ? PyArray_NBYTES(array) : 0;
  if (PyArray_SetBaseObject(array, (PyObject*)base) < 0) Py_CLEAR(array);
  return (PyObject*)array;
}

static PyObject* wrap(PyArray_Descr* descr, int rank, const int64_t* shape, dfrt_buffer* buffer, void* data,
                      bool is_writable) {
  return wrap_strided(descr, rank, shape, NULL, buffer, data, is_writable);
}

// Another array over the same elements, which the buffer keeps alive. Takes the reference to the buffer.
static PyObject* rewrap(PyArrayObject* array, dfrt_buffer* buffer, bool is_writable) {
  return wrap_strided((PyArray_Descr*)Py_NewRef(PyArray_DESCR(array)), PyArray_NDIM(array),
                      PyArray_DIMS(array), PyArray_STRIDES(array), buffer, PyArray_DATA(array), is_writable);
}

// Gives a view that cannot be made writable. Takes the reference to the array, which may be NULL.
static PyObject* freeze(dfrt_pool* pool, PyObject* array, bool has_other_readers) {
  dfrt_buffer* buffer = array != NULL ? dfpy_hold(pool, array) : NULL;
  // Each reader has its own buffer for the array, so the buffer's count does not see the others.
  if (buffer != NULL) buffer->is_immutable = has_other_readers;
  PyObject* view = buffer != NULL ? rewrap((PyArrayObject*)array, buffer, false) : NULL;
  Py_XDECREF(array);
  return view;
}

static PyObject* wrap_message(const dflow_msg* msg, bool is_writable) {
  PyObject* descr = dfpy_descr_of(msg);
  if (descr == NULL) return NULL;
  // bfloat16, which only torch has, is named by a string.
  if (!PyArray_DescrCheck(descr)) descr = (PyObject*)descrs[DFLOW_UINT16];
  return wrap((PyArray_Descr*)Py_NewRef(descr), msg->payload.rank, msg->shape,
              dfrt_buffer_retain(msg->buffer), (void*)msg->payload.data, is_writable);
}

PyObject* dfpy_view(const dflow_msg* msg) { return wrap_message(msg, false); }

PyObject* dfpy_view_of_copy(const dflow_msg* msg) {
  return freeze(msg->pool, dfpy_own_array(msg, false), false);
}

PyObject* dfpy_own_array(const dflow_msg* msg, bool may_take) {
  if (may_take) return wrap_message(msg, true);
  dfrt_count_copy(msg->pool, NULL, msg->payload.size);
  PyObject* view = dfpy_view(msg);
  if (view != NULL) Py_SETREF(view, PyArray_NewCopy((PyArrayObject*)view, NPY_CORDER));
  return view;
}

PyObject* dfpy_view_of_bytes(dfrt_buffer* buffer, void* data, uint64_t size, bool is_writable) {
  return wrap((PyArray_Descr*)Py_NewRef(descrs[DFLOW_UINT8]), 1, &(int64_t){(int64_t)size},
              dfrt_buffer_retain(buffer), data, is_writable);
}

PyObject* dfpy_view_of_buffer(dfrt_buffer* buffer) {
  return dfpy_view_of_bytes(buffer, buffer->bytes, buffer->size, false);
}

PyObject* dfpy_mutable_view(dflow_msg* msg) {
  void* data = dfrt_msg_mutable_data(msg);
  if (data == NULL) return dfpy_refuse_memory(msg->pool, msg->payload.size);
  return msg->payload.type == DFLOW_MSG_TENSOR
             ? wrap_message(msg, true)
             : dfpy_view_of_bytes(msg->buffer, data, msg->payload.size, true);
}

PyObject* dfpy_alloc_array(dfrt_pool* pool, PyObject* shape, PyObject* dtype) {
  // Python checks the arguments, and gives (dtype, shape, bytes).
  PyObject* layout = PyObject_CallMethod(dfpy_hooks, "array_layout", "OO", shape, dtype);
  if (layout == NULL) return NULL;
  PyObject* array = NULL;
  int64_t sizes[DFLOW_MAX_RANK];
  const int rank = PyArray_IntpFromSequence(PyTuple_GET_ITEM(layout, 1), (npy_intp*)sizes, DFLOW_MAX_RANK);
  const uint64_t size = PyLong_AsUnsignedLongLong(PyTuple_GET_ITEM(layout, 2));
  if (!PyErr_Occurred()) {
    dfrt_buffer* buffer = dfrt_buffer_alloc(pool, size);
    array = buffer == NULL ? dfpy_refuse_memory(pool, size)
                           : wrap((PyArray_Descr*)Py_NewRef(PyTuple_GET_ITEM(layout, 0)), rank, sizes, buffer,
                                  dfrt_buffer_bytes(buffer), true);
  }
  if (array != NULL) ((memory*)PyArray_BASE((PyArrayObject*)array))->is_unsent = true;
  Py_DECREF(layout);
  return array;
}

// How many call sites of open runs may import torch.
static long torch_expectations;

void dfpy_expect_torch(long change) { torch_expectations += change; }

bool dfpy_may_use_torch(void) {
  static PyObject* name;
  if (torch_expectations > 0) return true;
  if (name == NULL && (name = PyUnicode_InternFromString("torch")) == NULL) {
    PyErr_Clear();
    return true;
  }
  const PyObject* module = PyDict_GetItem(PyImport_GetModuleDict(), name);
  return module != NULL && module != Py_None;
}

static bool is_only_ours(PyObject* object) {
  return Py_REFCNT(object) == 1 &&
         (!PyArray_Check(object) || ((PyArrayObject_fields*)object)->weakreflist == NULL);
}

// Follows the array's bases to the array that owns the data, or to whatever else does. `is_exclusive` stays
// true if nothing but the caller leads to any of them: `scratch[:2]` has one reference too, but its base has
// more.
static PyObject* find_root(PyArrayObject* array, bool* is_exclusive) {
  PyObject* link = (PyObject*)array;
  for (;;) {
    *is_exclusive = *is_exclusive && is_only_ours(link);
    PyObject* base = PyArray_CheckExact(link) ? PyArray_BASE((PyArrayObject*)link) : NULL;
    if (base == NULL) return link;
    link = base;
  }
}

// The buffer whose bytes the root shows, or NULL.
static dfrt_buffer* buffer_of(PyObject* root) {
  return Py_IS_TYPE(root, &dfpy_memory_type) ? ((memory*)root)->buffer : NULL;
}

static bool owns_its_data(PyObject* root) {
  return PyArray_CheckExact(root) && PyArray_CHKFLAGS((PyArrayObject*)root, NPY_ARRAY_OWNDATA);
}

// Whether the array is a read-only view of a buffer. A view of an alloc() array from before its send is not.
static bool is_frozen(PyArrayObject* array, PyObject* root) {
  return buffer_of(root) != NULL && !((memory*)root)->is_writable && !PyArray_ISWRITEABLE(array);
}

// An array from alloc() is sent without a copy, and so becomes read-only to a sender who still has it.
static void seal_allocated(PyArrayObject* array, PyObject* root) {
  if (buffer_of(root) == NULL || !((memory*)root)->is_unsent || PyArray_BASE(array) != root) return;
  PyArray_CLEARFLAGS(array, NPY_ARRAY_WRITEABLE);
  ((memory*)root)->is_writable = ((memory*)root)->is_unsent = false;
  // With torch a copy is sent after all, so this buffer stops counting against the memory limit.
  if (dfpy_may_use_torch()) dfrt_buffer_exempt(buffer_of(root));
}

// A slice keeps the whole of its base alive.
static uint64_t bytes_kept_by(PyArrayObject* array, PyObject* root) {
  return (uint64_t)PyArray_NBYTES(PyArray_Check(root) ? (PyArrayObject*)root : array);
}

static PyObject* copy_array(dfpy_walk* walk, PyArrayObject* array) {
  const uint64_t size = (uint64_t)PyArray_NBYTES(array);
  walk->copied_bytes += size;
  if (walk->purpose == DFPY_TO_SEND && walk->copied_bytes > dfrt_pool_read_stats(walk->pool).limit)
    return dfpy_refuse_beyond_limit(walk->pool, walk->copied_bytes);
  walk->bytes += size;
  dfrt_count_copy(walk->pool, NULL, size);
  return PyArray_NewCopy(array, NPY_ANYORDER);
}

static PyObject* array_to_keep(dfpy_walk* walk, PyArrayObject* array, PyObject* root, bool is_exclusive) {
  dfrt_buffer* buffer = buffer_of(root);
  if (is_exclusive && PyArray_ISWRITEABLE(array) && (buffer == NULL || dfrt_buffer_exempt(buffer)))
    return Py_NewRef(array);
  if (is_exclusive && buffer != NULL && PyArray_ISONESEGMENT(array) && dfrt_buffer_is_private(buffer) &&
      dfrt_buffer_exempt(buffer))
    return rewrap(array, dfrt_buffer_retain(buffer), true);
  return copy_array(walk, array);
}

PyObject* dfpy_snapshot_array(dfpy_walk* walk, PyArrayObject* array, bool is_given) {
  bool is_exclusive = is_given;
  PyObject* root = find_root(array, &is_exclusive);
  dfrt_buffer* buffer = buffer_of(root);
  if (walk->purpose == DFPY_TO_EXEMPT && buffer != NULL) dfrt_buffer_exempt(buffer);
  if (walk->purpose >= DFPY_TO_MEASURE) {
    walk->bytes += (uint64_t)PyArray_NBYTES(array);
    return Py_NewRef(array);
  }
  is_exclusive = is_exclusive && (buffer != NULL || owns_its_data(root));
  if (walk->purpose == DFPY_TO_KEEP) return array_to_keep(walk, array, root, is_exclusive);

  const bool may_share = !walk->must_not_share && !dfpy_may_use_torch();
  if (walk->purpose == DFPY_TO_SEND && !is_given) seal_allocated(array, root);
  if (walk->purpose == DFPY_TO_READ && !is_frozen(array, root) && (is_exclusive || may_share))
    return freeze(walk->pool, Py_NewRef(array), !is_exclusive);
  if (!is_exclusive && !(may_share && is_frozen(array, root))) {
    PyObject* copy = copy_array(walk, array);
    return walk->purpose == DFPY_TO_READ ? freeze(walk->pool, copy, false) : copy;
  }
  if (buffer == NULL || !dfrt_buffer_is_counted(buffer)) walk->bytes += bytes_kept_by(array, root);
  // Even a read-only array can be given another shape or dtype in place.
  return is_exclusive ? Py_NewRef(array) : rewrap(array, dfrt_buffer_retain(buffer), false);
}

// Leaves the buffer NULL if something could still write to the array, which must then be copied.
static bool adopt(dfrt_pool* pool, PyArrayObject* array, bool is_given, dfrt_buffer** buffer) {
  if (!PyArray_IS_C_CONTIGUOUS(array) || !PyArray_ISALIGNED(array)) return true;
  bool is_exclusive = is_given;
  PyObject* root = find_root(array, &is_exclusive);
  if (Py_IS_TYPE(root, &dfpy_memory_type)) {
    if (!is_given) seal_allocated(array, root);
    if (is_exclusive || (is_frozen(array, root) && !dfpy_may_use_torch()))
      *buffer = dfrt_buffer_retain(buffer_of(root));
  } else if (is_exclusive && owns_its_data(root) && (*buffer = dfpy_hold(pool, root)) == NULL) {
    return false;
  }
  if (*buffer != NULL) dfpy_charge(*buffer, bytes_kept_by(array, root));
  return true;
}

static bool copy_into(dflow_msg* msg, PyArrayObject* array) {
  void* data = (void*)msg->payload.data;
  const size_t size = msg->payload.size;
  if (!PyArray_IS_C_CONTIGUOUS(array)) {
    PyObject* target = wrap_message(msg, true);
    const bool is_copied = target != NULL && PyArray_CopyInto((PyArrayObject*)target, array) == 0;
    Py_XDECREF(target);
    return is_copied;
  }
  PyThreadState* state = size >= COPY_WITHOUT_GIL_BYTES ? dfpy_release_gil() : NULL;
  memcpy(data, PyArray_DATA(array), size);
  if (state != NULL) dfpy_take_gil(state, 0);
  return true;
}

static bool adopt_from(dfrt_pool* pool, PyArrayObject* array, PyObject* owner, dfrt_buffer** buffer) {
  if (!PyArray_IS_C_CONTIGUOUS(array) || !PyArray_ISALIGNED(array)) return true;
  PyObject* root = PyArray_CheckExact(owner) ? find_root((PyArrayObject*)owner, &(bool){false}) : owner;
  *buffer = Py_IS_TYPE(root, &dfpy_memory_type) ? dfrt_buffer_retain(((memory*)root)->buffer)
                                                : dfpy_hold(pool, root);
  if (*buffer != NULL) dfpy_charge(*buffer, bytes_kept_by(array, root));
  return *buffer != NULL;
}

static bool fill(dflow_msg* msg, PyArrayObject* array, bool is_given, PyObject* owner) {
  PyArray_Descr* descr = PyArray_DESCR(array);
  msg->payload.dtype = dfpy_dtype_of(descr);
  msg->payload.size = (uint64_t)PyArray_NBYTES(array);
  dfrt_msg_set_shape(msg, PyArray_NDIM(array), (const int64_t*)PyArray_DIMS(array));
  // An unpickled array has a descr of its own, even for a plain dtype.
  const bool is_plain = msg->payload.dtype != DFLOW_DTYPE_OTHER &&
                        descr->type_num == descrs[msg->payload.dtype]->type_num &&
                        PyDataType_METADATA(descr) == NULL;
  if (!is_plain && (msg->annex = dfpy_annex_of(msg->pool, (PyObject*)descr)) == NULL) return false;
  if (!(owner != NULL ? adopt_from(msg->pool, array, owner, &msg->buffer)
                      : adopt(msg->pool, array, is_given, &msg->buffer)))
    return false;
  if (msg->buffer != NULL) {
    msg->payload.data = PyArray_DATA(array);
    return true;
  }
  msg->buffer = dfrt_buffer_alloc(msg->pool, msg->payload.size);
  if (msg->buffer == NULL) return dfpy_refuse_memory(msg->pool, msg->payload.size);
  msg->payload.data = dfrt_buffer_bytes(msg->buffer);
  if (PyArray_NDIM(array) > 0) dfrt_count_copy(msg->pool, NULL, msg->payload.size);
  return copy_into(msg, array);
}

dflow_msg* dfpy_array_to_message(dfrt_pool* pool, PyArrayObject* array, bool is_given, PyObject* owner) {
  if (PyArray_NDIM(array) > DFLOW_MAX_RANK) {
    return dfpy_raise(PyObject_CallMethod(dfpy_hooks, "rank_error", "i", PyArray_NDIM(array)));
  }
  dflow_msg* msg = dfrt_msg_create(pool, DFLOW_MSG_TENSOR);
  if (msg == NULL) return (dflow_msg*)PyErr_NoMemory();
  if (fill(msg, array, is_given, owner)) return msg;
  dfrt_msg_release(msg);
  return NULL;
}
