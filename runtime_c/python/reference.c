// References to Python objects that the runtime holds.
//
// The runtime releases them under its lock, or without the GIL, where no finaliser may run. So they are
// queued, and dropped by the next thread that has the GIL and not the lock.
#include "bridge.h"

static _Atomic(dfrt_buffer*) released;

static void queue_for_drop(dfrt_buffer* buffer) {
  // The memory stops counting at once, since a sender that waits for it is woken before the drop.
  dfrt_buffer_discharge(buffer);
  buffer->next = atomic_load_explicit(&released, memory_order_relaxed);
  // Release: the thread that takes the queue must see `next`.
  while (!atomic_compare_exchange_weak_explicit(&released, &buffer->next, buffer, memory_order_release,
                                                memory_order_relaxed)) {
  }
}

dfrt_buffer* dfpy_hold(dfrt_pool* pool, PyObject* object) {
  dfrt_buffer* buffer = dfrt_buffer_foreign(pool, DFRT_HOSTED, object, queue_for_drop);
  if (buffer == NULL) return (dfrt_buffer*)PyErr_NoMemory();
  Py_INCREF(object);
  return buffer;
}

dfrt_buffer* dfpy_hold_with(dfrt_pool* pool, PyObject* object, PyObject* bytes) {
  const uint64_t size = (uint64_t)PyBytes_GET_SIZE(bytes);
  dfrt_buffer* buffer = dfrt_buffer_alloc_local(pool, size);
  if (buffer == NULL) return dfpy_refuse_memory(pool, size);
  memcpy(buffer->bytes, PyBytes_AS_STRING(bytes), size);
  buffer->owner = Py_NewRef(object);
  buffer->drop = queue_for_drop;
  return buffer;
}

void dfpy_charge(dfrt_buffer* buffer, uint64_t size) {
  // A library's own memory, such as a decoder's frames, is bounded by that library.
  if (buffer->storage == DFRT_HOSTED && buffer->drop == queue_for_drop) dfrt_buffer_charge(buffer, size);
}

void dfpy_drop_released(void) {
  while (atomic_load_explicit(&released, memory_order_relaxed) != NULL) {
    dfrt_buffer* buffer = atomic_exchange_explicit(&released, NULL, memory_order_acquire);
    while (buffer != NULL) {
      dfrt_buffer* next = buffer->next;
      PyObject* object = buffer->owner;
      dfrt_buffer_recycle(buffer);
      Py_DECREF(object);
      buffer = next;
    }
  }
}
