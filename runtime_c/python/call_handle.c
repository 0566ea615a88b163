// The object through which a df.Context asks about its call, from any thread and at any time.
#include "calling.h"
#include "local/cancellation.h"

typedef struct call_handle {
  PyObject ob_base;
  dfrt_call_handle* handle;
} call_handle;

static void dealloc(call_handle* self) {
  dfrt_call_handle_release(self->handle);
  PyObject_Free(self);
}

static PyObject* is_cancelled(call_handle* self, PyObject* Py_UNUSED(nothing)) {
  return PyBool_FromLong(dfrt_handle_is_cancelled(self->handle));
}

// time.monotonic() reads the same clock as dfrt_now().
static PyObject* deadline(call_handle* self, PyObject* Py_UNUSED(nothing)) {
  const int64_t time = dfrt_handle_deadline(self->handle);
  return time != DFRT_NEVER ? PyFloat_FromDouble((double)time / 1e9) : Py_NewRef(Py_None);
}

static PyObject* cancel_earlier(call_handle* self, PyObject* member) {
  const uint32_t index = member == Py_None ? UINT32_MAX : (uint32_t)PyLong_AsUnsignedLong(member);
  return PyErr_Occurred() ? NULL : PyBool_FromLong(dfrt_handle_cancel_earlier(self->handle, index));
}

// A context may be copied or sent to another process, where it belongs to no call.
static PyObject* reduce(PyObject* Py_UNUSED(self), PyObject* Py_UNUSED(nothing)) {
  return Py_BuildValue("O()", Py_TYPE(Py_None));
}

PyTypeObject dfpy_call_handle_type = {
    DFPY_TYPE("CallHandle", call_handle, (destructor)dealloc),
    .tp_methods =
        (PyMethodDef[]){
            DFPY_METHOD("is_cancelled", is_cancelled, METH_NOARGS),
            DFPY_METHOD("deadline", deadline, METH_NOARGS),
            DFPY_METHOD("cancel_earlier", cancel_earlier, METH_O),
            DFPY_METHOD("__reduce__", reduce, METH_NOARGS),
            {0},
        },
};

// Gives the handle of the call that this thread is in, or None.
static PyObject* current_handle(PyObject* Py_UNUSED(module), PyObject* Py_UNUSED(nothing)) {
  dflow_call* call = dfpy_current_call();
  if (call == NULL) Py_RETURN_NONE;
  dfrt_call_handle* handle = dfrt_call_handle_of(call);
  if (handle == NULL) return PyErr_NoMemory();
  call_handle* self = PyObject_New(call_handle, &dfpy_call_handle_type);
  if (self != NULL) {
    self->handle = handle;
  } else {
    dfrt_call_handle_release(handle);
  }
  return (PyObject*)self;
}

PyMethodDef dfpy_call_handle_methods[] = {
    DFPY_METHOD("current_handle", current_handle, METH_NOARGS),
    {0},
};
