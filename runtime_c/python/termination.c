// Holds a termination signal back until the open runs have closed their nodes.
//
// Python's own handlers will not do: only the main thread can install one, it runs only when that thread runs
// bytecode, and the program would see it in signal.getsignal(). This handler just notes the signal, and each
// run's ending thread polls for it. It is installed only over the default action, and a handler that the
// program installs later simply replaces it.
#include "bridge.h"

#include <signal.h>
#include <stdlib.h>
#include <time.h>

// If no ending thread polls for this long, say because a UDF never lets go of the GIL, the signal takes
// effect.
#define BACKSTOP_SECONDS 8

static const int signals[] = {SIGTERM, SIGHUP, SIGINT};
#define SIGNAL_COUNT (sizeof signals / sizeof *signals)

static atomic_int pending;
// The process that the timers belong to. A forked child has the handler, but none of the runs.
static pid_t owner;
// A timer for each signal, which sends that signal again after BACKSTOP_SECONDS.
static timer_t backstops[SIGNAL_COUNT];

static pid_t failed_process;
static int failed_status;

static void take_effect(int number) {
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, number);
  signal(number, SIG_DFL);
  pthread_sigmask(SIG_UNBLOCK, &only, NULL);
  raise(number);
  // The first process of a container is immune to default actions.
  _exit(128 + number);
}

static void restart_backstop(int number) {
  const struct itimerspec delay = {.it_value.tv_sec = BACKSTOP_SECONDS};
  for (size_t index = 0; index < SIGNAL_COUNT; index++) {
    if (signals[index] == number) timer_settime(backstops[index], 0, &delay, NULL);
  }
}

// A repeated signal does not cut the closing short, since a hang-up or `timeout` sends it twice.
static void note_signal(int number, siginfo_t* info, void* Py_UNUSED(context)) {
  if (getpid() != owner || info->si_code == SI_TIMER) take_effect(number);
  int none = 0;
  if (atomic_compare_exchange_strong(&pending, &none, number)) restart_backstop(number);
}

// The caller holds the GIL, so signal.signal() cannot come between the look and the change.
static void replace_default_actions(void) {
  const struct sigaction ours = {.sa_sigaction = note_signal, .sa_flags = SA_SIGINFO | SA_RESTART};
  for (size_t index = 0; index < SIGNAL_COUNT; index++) {
    struct sigaction present;
    sigaction(signals[index], NULL, &present);
    if (present.sa_handler == SIG_DFL) sigaction(signals[index], &ours, NULL);
  }
}

static PyObject* defer_termination(PyObject* Py_UNUSED(module), PyObject* Py_UNUSED(nothing)) {
  if (owner != getpid()) {
    for (size_t index = 0; index < SIGNAL_COUNT; index++) {
      struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = signals[index]};
      if (timer_create(CLOCK_MONOTONIC, &event, &backstops[index]) != 0)
        return PyErr_SetFromErrno(PyExc_OSError);
    }
    atomic_store(&pending, 0);
    owner = getpid();
  }
  replace_default_actions();
  Py_RETURN_NONE;
}

static int pending_signal(void) { return owner == getpid() ? atomic_load(&pending) : 0; }

// Does not return if a signal was held back.
static PyObject* resume_termination(PyObject* Py_UNUSED(module), PyObject* Py_UNUSED(nothing)) {
  for (size_t index = 0; index < SIGNAL_COUNT; index++) {
    struct sigaction present;
    sigaction(signals[index], NULL, &present);
    if (present.sa_sigaction == note_signal) signal(signals[index], SIG_DFL);
  }
  if (pending_signal() != 0) take_effect(pending_signal());
  Py_RETURN_NONE;
}

// The signal that is held back, or 0.
static PyObject* termination_signal(PyObject* Py_UNUSED(module), PyObject* Py_UNUSED(nothing)) {
  return PyLong_FromLong(pending_signal());
}

// termination_signal() for a thread that closes a run. Each poll shows progress, so it restarts the backstop.
static PyObject* poll_termination(PyObject* Py_UNUSED(module), PyObject* Py_UNUSED(nothing)) {
  // A library that had a handler for a while, such as asyncio, puts back the default action and not ours.
  replace_default_actions();
  const int number = pending_signal();
  restart_backstop(number);
  return PyLong_FromLong(number);
}

// glibc lets an exit handler call exit(), and then runs the remaining handlers.
static void replace_success(int status, void* Py_UNUSED(argument)) {
  if (status == 0 && failed_process == getpid()) exit(failed_status);
}

// The process is to exit with this status in place of 0. Python gives an exit hook no way to say so.
static PyObject* fail_at_exit(PyObject* Py_UNUSED(module), PyObject* status) {
  if (failed_process == 0) on_exit(replace_success, NULL);
  failed_process = getpid();
  failed_status = (int)PyLong_AsLong(status);
  Py_RETURN_NONE;
}

PyMethodDef dfpy_termination_methods[] = {
    DFPY_METHOD("defer_termination", defer_termination, METH_NOARGS),
    DFPY_METHOD("resume_termination", resume_termination, METH_NOARGS),
    DFPY_METHOD("termination_signal", termination_signal, METH_NOARGS),
    DFPY_METHOD("poll_termination", poll_termination, METH_NOARGS),
    DFPY_METHOD("fail_at_exit", fail_at_exit, METH_O),
    {0},
};
