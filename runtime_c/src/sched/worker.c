#include "sched/worker.h"

#include <sched.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

const dfrt_interpreter* dfrt_the_interpreter;
static _Thread_local dfrt_worker* current;

dfrt_worker* dfrt_current_worker(void) { return current; }

static void set_nonblocking(dfrt_worker* worker, bool is_nonblocking) {
  if (worker->role != DFRT_SHARED_WORKER || worker->is_nonblocking == is_nonblocking) return;
  worker->is_nonblocking = is_nonblocking;
  worker->scheduler->nonblocking_count += is_nonblocking ? 1u : -1u;
}

DFRT_NOINLINE void dfrt_worker_wake(dfrt_worker* worker) {
  if (!worker->is_idle) return;
  worker->is_idle = false;
  if (worker->role == DFRT_SHARED_WORKER) dfrt_list_remove(&worker->scheduler->idle_workers, worker);
  set_nonblocking(worker, true);
  worker->scheduler->wakeups++;
  if (worker->descriptor >= 0) eventfd_write(worker->descriptor, 1);
  dfrt_notify(&worker->signal);
}

void dfrt_wake_all_workers(dfrt_scheduler* scheduler) {
  for (dfrt_worker* each = scheduler->threads; each != NULL; each = each->next_thread) dfrt_worker_wake(each);
}

void dfrt_scheduler_stop(dfrt_scheduler* scheduler) {
  scheduler->is_stopping = true;
  dfrt_wake_all_workers(scheduler);
  dfrt_notify(&scheduler->timers->signal);
}

// A worker that is still in the same quick call as at the last tick has blocked, so another must take over.
static void tick(dfrt_timer* timer) {
  dfrt_scheduler* scheduler = DFRT_CONTAINER(dfrt_scheduler, tick, timer);
  for (dfrt_worker* worker = scheduler->threads; worker != NULL; worker = worker->next_thread) {
    if (worker->is_nonblocking && worker->calling != NULL && worker->calls == worker->calls_at_tick) {
      worker->calling->slow_credit = DFRT_SLOW_CREDIT;
      scheduler->nonblocking_in_call_count--;
      set_nonblocking(worker, false);
    }
    worker->calls_at_tick = worker->calls;
  }
  dfrt_ensure_worker(scheduler);
}

void dfrt_ensure_worker(dfrt_scheduler* scheduler) {
  if (scheduler->ready.count == 0 || scheduler->is_stopping) return;
  if (scheduler->nonblocking_count > scheduler->nonblocking_in_call_count) return;
  // If no thread can be started, the present workers will get to it, and meanwhile each tick tries again.
  if ((scheduler->nonblocking_count > 0 || !dfrt_rouse_worker(scheduler)) &&
      !dfrt_timer_is_set(&scheduler->tick))
    dfrt_timer_set(scheduler->timers, &scheduler->tick, dfrt_now() + DFRT_TICK_NS, tick);
}

void dfrt_make_ready(dfrt_scheduler* scheduler, dfrt_runnable* runnable, bool is_urgent) {
  dfrt_runnable_enlist(runnable, &scheduler->ready, is_urgent);
  dfrt_ensure_worker(scheduler);
}

void dfrt_worker_enter_python(dfrt_worker* worker, bool is_quick) {
  dfrt_the_interpreter->enter(is_quick);
  worker->is_in_python = worker->has_been_in_python = true;
}

void dfrt_worker_leave_python(dfrt_worker* worker) {
  if (worker->is_in_python) dfrt_the_interpreter->leave();
  worker->is_in_python = false;
}

void dfrt_worker_begin_call(dfrt_worker* worker, dfrt_runnable* runnable, bool is_quick) {
  dfrt_scheduler* scheduler = worker->scheduler;
  worker->calling = runnable;
  worker->calls++;
  set_nonblocking(worker, is_quick);
  scheduler->nonblocking_in_call_count += worker->is_nonblocking;
  dfrt_ensure_worker(scheduler);
  dfrt_unlock(scheduler->lock);
}

void dfrt_worker_end_call(dfrt_worker* worker) {
  dfrt_acquire(worker->scheduler->lock);
  worker->calling = NULL;
  worker->task = NULL;
  worker->copies = NULL;
  worker->scheduler->nonblocking_in_call_count -= worker->is_nonblocking;
  set_nonblocking(worker, true);
}

bool dfrt_worker_idle(dfrt_worker* worker, int64_t deadline) {
  dfrt_scheduler* scheduler = worker->scheduler;
  set_nonblocking(worker, false);
  worker->is_idle = true;
  worker->idle_core = sched_getcpu();
  dfrt_keep_headers_at_hand(true);
  // The newest is woken first, since it is the likeliest to be still spinning.
  if (worker->role == DFRT_SHARED_WORKER) dfrt_list_prepend(&scheduler->idle_workers, worker);
  if (worker->is_in_python) {
    dfrt_unlock(scheduler->lock);
    dfrt_worker_leave_python(worker);
    dfrt_acquire(scheduler->lock);
  }
  while (worker->is_idle && dfrt_wait(&worker->signal, scheduler->lock, deadline)) continue;
  const bool is_woken = !worker->is_idle;
  worker->is_idle = false;
  return is_woken;
}

// Prefers the worker's present language, so that the GIL changes hands once for a queue of messages and not
// twice for each. A runnable is passed over only so often, since a source always has more work.
static dfrt_runnable* choose_ready(const dfrt_worker* worker) {
  const dfrt_list* ready = &worker->scheduler->ready;
  int looks = DFRT_READY_LOOKAHEAD;
  DFRT_EACH(dfrt_runnable, each, ready) {
    if (looks-- == 0) break;
    if (each->is_python == worker->is_in_python || ++each->lost_turns > DFRT_MAX_LOST_TURNS) return each;
  }
  return dfrt_list_first(ready);
}

// Two workers that both make trivial calls spend their time on the lock, and are slower than one.
static bool is_in_the_way(const dfrt_scheduler* scheduler) {
  if (scheduler->nonblocking_count < 2 || scheduler->ready.count == 0 || scheduler->spare_work.count > 0)
    return false;
  const dfrt_runnable* next = dfrt_list_first(&scheduler->ready);
  return next->slow_credit == 0 && next->is_trivial;
}

static void serve_ready_list(dfrt_worker* worker) {
  dfrt_scheduler* scheduler = worker->scheduler;
  while (!scheduler->is_stopping) {
    dfrt_runnable* runnable;
    if (is_in_the_way(scheduler)) {
      set_nonblocking(worker, false);
      dfrt_ensure_worker(scheduler);
      dfrt_worker_idle(worker, DFRT_NEVER);
    } else if ((runnable = choose_ready(worker)) != NULL) {
      dfrt_runnable_withdraw(runnable);
      runnable->lost_turns = 0;
      runnable->step(runnable, worker);
    } else if ((runnable = dfrt_list_first(&scheduler->spare_work)) != NULL) {
      set_nonblocking(worker, false);
      runnable->step(runnable, worker);
      set_nonblocking(worker, true);
    } else {
      dfrt_worker_idle(worker, DFRT_NEVER);
    }
    dfrt_finish_deferred_work(scheduler->lock);
  }
}

DFRT_NOINLINE bool dfrt_rouse_worker(dfrt_scheduler* scheduler) {
  if (scheduler->idle_workers.count == 0)
    return dfrt_start_thread(scheduler, DFRT_SHARED_WORKER, serve_ready_list, NULL) != NULL;
  dfrt_worker_wake(dfrt_list_first(&scheduler->idle_workers));
  return true;
}

static void* thread_main(void* argument) {
  dfrt_worker* worker = current = argument;
  dfrt_scheduler* scheduler = worker->scheduler;
  if (worker->role != DFRT_SERVICE) pthread_setname_np(pthread_self(), "dflow-worker");
  worker->tid = (uint32_t)syscall(SYS_gettid);
  dfrt_count_thread_copies_in(&worker->copies);
  dfrt_keep_headers_at_hand(worker->role != DFRT_SERVICE);

  dfrt_acquire(scheduler->lock);
  worker->body(worker);
  dfrt_unlock(scheduler->lock);
  dfrt_keep_headers_at_hand(false);

  dfrt_worker_leave_python(worker);
  if (worker->has_been_in_python) dfrt_the_interpreter->end_thread();

  dfrt_acquire(scheduler->lock);
  worker->has_ended = true;
  if (--scheduler->live_threads == 0) dfrt_notify(scheduler->exit_signal);
  dfrt_unlock(scheduler->lock);
  return NULL;
}

dfrt_worker* dfrt_start_thread(dfrt_scheduler* scheduler, dfrt_thread_role role, void (*body)(dfrt_worker*),
                               void* owner) {
  dfrt_worker* worker = malloc(sizeof *worker);
  if (worker == NULL) return NULL;
  *worker = (dfrt_worker){.next_thread = scheduler->threads,
                          .scheduler = scheduler,
                          .role = role,
                          .body = body,
                          .owner = owner,
                          .descriptor = -1};
  if (pthread_create(&worker->thread, NULL, thread_main, worker) != 0) {
    free(worker);
    return NULL;
  }
  scheduler->threads = worker;
  scheduler->live_threads++;
  scheduler->started_workers += role != DFRT_SERVICE;
  set_nonblocking(worker, true);
  return worker;
}

void dfrt_reap_threads(dfrt_scheduler* scheduler) {
  for (dfrt_worker** link = &scheduler->threads; *link != NULL;) {
    dfrt_worker* worker = *link;
    if (worker->has_ended) {
      *link = worker->next_thread;
      pthread_join(worker->thread, NULL);
      free(worker);
    } else {
      link = &worker->next_thread;
    }
  }
}
