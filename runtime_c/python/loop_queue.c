// The Python type LoopQueue.
//
// A task that gets a result often asks for the next at once. If its loop then slept, a worker would have to
// be woken for the GIL, and the loop for the result, which takes many times as long as a quick transaction.
// So after resuming such tasks, the loop hands the GIL over and polls its queue, for as long as any waiter
// spins. It then returns to its other work either way. After a poll that finds nothing, it polls less and
// less often.
#include "loop_queue.h"

// So a slow graph costs its loop about a microsecond of polling for each turn.
#define MOST_TURNS_SKIPPED 63

static void queue_dealloc(PyObject* object) {
  dfpy_loop_queue* self = (dfpy_loop_queue*)object;
  if (self->completions != NULL && !dfpy_is_forked(self->port)) dfrt_completions_destroy(self->completions);
  Py_DECREF(self->port);
  Py_TYPE(object)->tp_free(object);
}

// LoopQueue(port)
static PyObject* queue_new(PyTypeObject* type, PyObject* args, PyObject* Py_UNUSED(kwargs)) {
  dfpy_port* port;
  if (!PyArg_ParseTuple(args, "O!", &dfpy_port_type, &port) || !dfpy_check_process(port)) return NULL;
  dfpy_loop_queue* self = (dfpy_loop_queue*)type->tp_alloc(type, 0);
  if (self == NULL) return NULL;
  self->port = (dfpy_port*)Py_NewRef(port);
  self->completions = dfrt_completions_create(port->run, DFRT_POSTS_IF_CROWDED);
  if (self->completions != NULL) return (PyObject*)self;
  Py_DECREF(self);
  return PyErr_NoMemory();
}

static PyObject* queue_open(dfpy_loop_queue* self, PyObject* Py_UNUSED(nothing)) {
  const int descriptor = dfrt_completions_descriptor(self->completions);
  return descriptor >= 0 ? PyLong_FromLong(descriptor) : PyErr_SetFromErrno(PyExc_OSError);
}

static PyObject* queue_deliver(dfpy_loop_queue* self, PyObject* woken) {
  return dfpy_deliver_from(self->port, self->completions, woken);
}

// Called before the loop resumes the tasks that a delivery has woken.
static PyObject* queue_begin_turn(dfpy_loop_queue* self, PyObject* Py_UNUSED(nothing)) {
  self->has_new_watch = false;
  self->port->is_loop_polling = self->turns_to_skip == 0;
  Py_RETURN_NONE;
}

static bool poll_for_news(dfpy_loop_queue* self) {
  PyThreadState* state = dfpy_release_gil();
  const bool has_news = dfrt_completions_spin(self->completions);
  dfpy_take_gil(state, DFPY_BRIEF_PATIENCE_NS);
  return has_news;
}

// Called once those tasks have suspended or ended.
static PyObject* queue_end_turn(dfpy_loop_queue* self, PyObject* Py_UNUSED(nothing)) {
  self->port->is_loop_polling = false;
  if (self->turns_to_skip > 0) {
    self->turns_to_skip--;
  } else if (self->has_new_watch && !dfpy_is_forked(self->port) && poll_for_news(self)) {
    self->backoff = 0;
  } else {
    dfpy_claim_gil(DFPY_BRIEF_PATIENCE_NS);
    self->turns_to_skip = self->backoff = (unsigned)dfrt_smaller(2 * self->backoff + 1, MOST_TURNS_SKIPPED);
  }
  Py_RETURN_NONE;
}

static PyObject* queue_close(dfpy_loop_queue* self, PyObject* Py_UNUSED(nothing)) {
  if (!dfpy_is_forked(self->port)) dfrt_completions_hand_over(self->completions, self->port->completions);
  Py_RETURN_NONE;
}

PyTypeObject dfpy_loop_queue_type = {
    DFPY_TYPE("LoopQueue", dfpy_loop_queue, queue_dealloc),
    .tp_new = queue_new,
    .tp_methods =
        (PyMethodDef[]){
            DFPY_METHOD("open", queue_open, METH_NOARGS),
            DFPY_METHOD("deliver", queue_deliver, METH_O),
            DFPY_METHOD("begin_turn", queue_begin_turn, METH_NOARGS),
            DFPY_METHOD("end_turn", queue_end_turn, METH_NOARGS),
            DFPY_METHOD("close", queue_close, METH_NOARGS),
            {0},
        },
};
