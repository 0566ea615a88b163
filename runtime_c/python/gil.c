// Passing the GIL between workers and callers without sleeping.
//
// A thread that asks CPython for a held GIL sleeps, and takes about 40 us to wake: ten times a whole
// transaction. So our threads post a claim while they hold it and expect to let go soon, and others spin on
// the claim before they ask. The claim is only advice. Whoever outlasts its patience asks anyway, so a stale
// one costs one short delay.
#include "bridge.h"

// CPython's own switch interval.
#define LONGEST_HOLD_NS 5000000
#define CALLS_BETWEEN_LOOKS 32
// A spinner that others have beaten to the GIL this often joins CPython's own line.
#define MOST_TURNS_LOST 4

static atomic_int claim;
static atomic_uint turns;  // how often our threads have let go of the GIL
static atomic_bool are_workers_barred;

static _Thread_local struct {
  PyThreadState* state;
  bool is_inside;
  unsigned calls;
  int64_t held_since;  // 0 until the clock has been read
} worker;

void dfpy_claim_gil(int patience) { atomic_store_explicit(&claim, patience, memory_order_relaxed); }

PyThreadState* dfpy_release_gil(void) {
  // The GIL is the writers' lock.
  atomic_store_explicit(&turns, atomic_load_explicit(&turns, memory_order_relaxed) + 1, memory_order_relaxed);
  PyThreadState* state = PyEval_SaveThread();
  dfpy_claim_gil(0);
  return state;
}

void dfpy_take_gil(PyThreadState* state, int patience) {
  dfrt_spinner spinner = {0};
  unsigned turn = atomic_load_explicit(&turns, memory_order_relaxed);
  for (int lost = 0;;) {
    // Patience is with one holder, so the time spent on the one before does not count.
    const unsigned present_turn = atomic_load_explicit(&turns, memory_order_relaxed);
    if (present_turn != turn && lost++ < MOST_TURNS_LOST) spinner = (dfrt_spinner){0};
    turn = present_turn;
    int seen = atomic_load_explicit(&claim, memory_order_relaxed);
    // Of two spinners, only one goes for it.
    if (seen == 0 && atomic_compare_exchange_strong(&claim, &seen, DFPY_BRIEF_PATIENCE_NS)) break;
    if (!dfrt_spin(&spinner, seen)) break;
  }
  PyEval_RestoreThread(state);
  dfpy_claim_gil(patience);
}

PyObject* dfpy_bar_workers(PyObject* Py_UNUSED(module), PyObject* Py_UNUSED(nothing)) {
  atomic_store(&are_workers_barred, true);
  Py_RETURN_NONE;
}

void dfpy_leave(void) {
  dfpy_drop_released();
  worker.is_inside = false;
  worker.held_since = 0;
  dfpy_release_gil();
}

// CPython makes a thread give way only while it runs bytecode, and a UDF such as `yield from` a C iterator
// runs none.
static bool has_held_too_long(bool is_quick) {
  if (is_quick && ++worker.calls % CALLS_BETWEEN_LOOKS != 0) return false;
  const int64_t now = dfrt_now();
  if (worker.held_since == 0) worker.held_since = now;
  return now - worker.held_since > LONGEST_HOLD_NS;
}

void dfpy_enter(bool is_quick) {
  if (atomic_load_explicit(&are_workers_barred, memory_order_relaxed)) {
    // The interpreter is exiting, and would end this thread in the middle of whatever it did next.
    if (worker.is_inside) dfpy_release_gil();
    for (;;) pause();
  }
  if (worker.is_inside && has_held_too_long(is_quick)) dfpy_leave();
  const int patience = is_quick ? DFPY_WORKER_PATIENCE_NS : 0;
  if (worker.state == NULL) {
    PyGILState_Ensure();
    worker.state = PyThreadState_Get();
  } else if (!worker.is_inside) {
    dfpy_take_gil(worker.state, patience);
  }
  worker.is_inside = true;
  // Read first: a store would take the cache line from whoever spins on it.
  if (atomic_load_explicit(&claim, memory_order_relaxed) != patience) dfpy_claim_gil(patience);
  dfpy_drop_released();
}

// Lets a pending KeyboardInterrupt be raised in an empty piece of code. PyThreadState_SetAsyncExc(id, NULL)
// would leave CPython 3.11's eval breaker set, and the next thread with a profile or trace function would
// then spin for ever.
void dfpy_discard_interrupt(void) {
  if (PyThreadState_Get()->async_exc == NULL) return;
  // A collection meanwhile would have it raised in some finaliser instead.
  const bool was_collecting = PyGC_Disable();
  // Not PyRun_String(), which notes a KeyboardInterrupt as unhandled, and so changes the program's exit
  // status.
  PyObject* code = Py_CompileString("None", "<dflowc>", Py_eval_input);
  PyObject* globals = code != NULL ? PyDict_New() : NULL;
  if (globals != NULL) Py_XDECREF(PyEval_EvalCode(code, globals, globals));
  Py_XDECREF(globals);
  Py_XDECREF(code);
  PyErr_Clear();
  if (was_collecting) PyGC_Enable();
}

void dfpy_end_thread(void) {
  if (atomic_load(&are_workers_barred)) return;
  PyEval_RestoreThread(worker.state);
  dfpy_discard_interrupt();
  PyGILState_Release(PyGILState_UNLOCKED);
}
