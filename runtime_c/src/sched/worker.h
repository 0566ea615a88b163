// A run's threads, and the ready list that its shared workers take their work from.
//
// Handing work to another thread costs more than a quick call. So one worker carries a message through as
// many quick nodes as it can, and nobody is woken while some worker is non-blocking: sure to look at the
// ready list within microseconds. A worker stops being so when it begins a call that is known to be slow, and
// so slow nodes overlap. If a quick node suddenly blocks, a timer notices within two ticks.
//
// Every function expects the run's lock, unless it says otherwise.
#pragma once

#include <pthread.h>

#include "base/timer.h"
#include "base/tuning.h"
#include "memory/pool.h"
#include "sched/interpreter.h"

typedef struct dfrt_worker dfrt_worker;

// Something that a worker can run.
typedef struct dfrt_runnable {
  dfrt_link link;
  dfrt_list* list;  // the ready list that it is in, or NULL
  // Does one piece of its work, and may release the lock meanwhile. False if it had none for this worker.
  bool (*step)(struct dfrt_runnable* runnable, dfrt_worker* worker);
  bool is_python;
  bool is_trivial;       // its last timed call took less than handing the lock to another core does
  uint32_t slow_credit;  // it counts as slow until this many more timed calls were quick
  uint32_t lost_turns;   // how often it was passed over for a runnable of the other language
} dfrt_runnable;

typedef struct dfrt_scheduler {
  dfrt_lock* lock;
  dfrt_timers* timers;
  dfrt_signal* exit_signal;  // notified when the last thread has ended
  dfrt_tuning tuning;
  uint32_t core_count;
  bool is_stopping;

  dfrt_list ready;
  dfrt_list spare_work;  // runnables that are worth a worker only if it has nothing else to do
  dfrt_list idle_workers;
  dfrt_worker* threads;
  uint32_t live_threads;
  uint32_t nonblocking_count;
  uint32_t nonblocking_in_call_count;  // those that could turn out to block
  dfrt_timer tick;

  uint64_t started_workers;
  uint64_t wakeups;
  uint64_t helped_pieces;
} dfrt_scheduler;

typedef enum dfrt_thread_role {
  DFRT_SHARED_WORKER,  // runs whatever is ready
  DFRT_OWN_WORKER,     // runs only its `owner`
  DFRT_SERVICE,        // runs no user code
} dfrt_thread_role;

struct dfrt_worker {
  dfrt_link link;  // while it is an idle shared worker
  dfrt_worker* next_thread;
  dfrt_scheduler* scheduler;
  dfrt_thread_role role;
  void (*body)(dfrt_worker* worker);
  void* owner;
  uint32_t lane;  // which of its owner's workers it is
  pthread_t thread;
  uint32_t tid;
  int idle_core;  // the core on which it last went idle
  dfrt_signal signal;
  int descriptor;  // an eventfd that wakes it in place of the signal, while it runs an event loop; else -1

  // Of the call that it is in, or NULL.
  dfrt_runnable* calling;
  dflow_call* task;
  dfrt_copies* copies;
  int64_t now;  // by the coarse clock, when it last entered or left user code

  bool has_ended;
  bool is_idle;
  bool is_nonblocking;
  bool is_in_python;
  bool has_been_in_python;
  uint64_t calls;
  uint64_t calls_at_tick;
};

// The process's interpreter, or NULL. It is set once, before any run is made.
extern const dfrt_interpreter* dfrt_the_interpreter;
// The run's thread that is calling, or NULL. No lock.
dfrt_worker* dfrt_current_worker(void);

// Starts a thread that runs `body` with the lock held. Returns NULL if the system has no thread.
dfrt_worker* dfrt_start_thread(dfrt_scheduler* scheduler, dfrt_thread_role role, void (*body)(dfrt_worker*),
                               void* owner);
// Joins and frees the threads that have ended.
void dfrt_reap_threads(dfrt_scheduler* scheduler);
// Wakes every thread, and has the shared workers and the monitor end.
void dfrt_scheduler_stop(dfrt_scheduler* scheduler);

// Puts a runnable on the ready list, at the front if it is urgent, and sees that a worker will come for it.
void dfrt_make_ready(dfrt_scheduler* scheduler, dfrt_runnable* runnable, bool is_urgent);
static inline void dfrt_runnable_enlist(dfrt_runnable* runnable, dfrt_list* list, bool at_front) {
  runnable->list = list;
  dfrt_list_insert_before(list, at_front ? list->head : NULL, runnable);
}
static inline void dfrt_runnable_withdraw(dfrt_runnable* runnable) {
  if (runnable->list != NULL) dfrt_list_remove(runnable->list, runnable);
  runnable->list = NULL;
}
// Wakes or starts a shared worker, if something is ready and no worker is about to look.
void dfrt_ensure_worker(dfrt_scheduler* scheduler);
// Wakes an idle shared worker, or starts one. False if the system has no thread.
bool dfrt_rouse_worker(dfrt_scheduler* scheduler);
void dfrt_worker_wake(dfrt_worker* worker);
void dfrt_wake_all_workers(dfrt_scheduler* scheduler);
// Leaves the interpreter and waits to be woken. False if the deadline passed first.
bool dfrt_worker_idle(dfrt_worker* worker, int64_t deadline);

// Around user code: the first releases the lock, and the second takes it again.
void dfrt_worker_begin_call(dfrt_worker* worker, dfrt_runnable* runnable, bool is_quick);
void dfrt_worker_end_call(dfrt_worker* worker);
// Without the lock. A worker stays in the interpreter from call to call, until it leaves.
void dfrt_worker_enter_python(dfrt_worker* worker, bool is_quick);
void dfrt_worker_leave_python(dfrt_worker* worker);
