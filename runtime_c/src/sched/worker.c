// Workers, and when to wake one.
//
// A hand-over between threads costs more than a quick call, so one worker carries a message through as many
// quick nodes as it can, and nobody is woken while some worker is "brisk": sure to look at the ready list
// within microseconds. A worker stops being brisk when it begins a call that is known to be slow, and so slow
// nodes overlap, on up to one worker each. The gap is a quick node that suddenly blocks; the control thread's
// tick finds it.
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "internal.h"

static _Thread_local struct {
  const dfrt_run* run;
  dfrt_worker* worker;
  dfrt_replica* replica;  // on the loader
} current;

bool dfrt_is_own_thread(const dfrt_run* run) { return current.run == run; }
dfrt_replica* dfrt_current_node(void) {
  return current.worker != NULL ? current.worker->calling : current.replica;
}
dflow_call* dfrt_current_call(void) { return current.worker != NULL ? current.worker->task : NULL; }
dfrt_worker* dfrt_current_worker(void) { return current.worker; }
void dfrt_set_current_replica(dfrt_replica* replica) { current.replica = replica; }

static void set_nonblocking(dfrt_worker* worker, bool is_nonblocking) {
  if (worker->own_replica != NULL || worker->is_nonblocking == is_nonblocking) return;
  worker->is_nonblocking = is_nonblocking;
  worker->run->nonblocking_count += is_nonblocking ? 1u : -1u;
}

static void wake(dfrt_worker* worker) {
  if (!worker->is_idle) return;
  worker->is_idle = false;
  if (worker->own_replica == NULL) dfrt_list_remove(&worker->run->idle_workers, worker);
  set_nonblocking(worker, true);
  worker->run->stats.wakeups++;
  dfrt_notify(&worker->signal);
}

void dfrt_wake_all_workers(dfrt_run* run) {
  for (dfrt_worker* worker = run->workers; worker != NULL; worker = worker->next_of_run) wake(worker);
}

DFRT_NOINLINE bool dfrt_rouse_worker(dfrt_run* run) {
  if (run->idle_workers.count == 0) return dfrt_start_worker(run, NULL) != NULL;
  wake(dfrt_list_first(&run->idle_workers));
  return true;
}

void dfrt_ensure_worker(dfrt_run* run) {
  if (run->ready.count == 0 || run->is_stopping) return;
  if (run->nonblocking_count > run->nonblocking_in_call_count) return;
  // Without a new thread, the workers that there are will get to it; meanwhile each tick tries again.
  if (run->nonblocking_count > 0 || !dfrt_rouse_worker(run)) dfrt_arm_tick(run);
}

DFRT_NOINLINE static void enqueue(dfrt_replica* replica, bool is_urgent) {
  dfrt_run* run = replica->run;
  if (replica->is_scheduled || replica->worker != NULL || run->is_stopping) return;
  // Unless a task waits to be packed or copied, which only its own worker may take the time for.
  if (replica->is_pipelined && replica->processors->task == NULL) {
    if (!dfrt_processor_has_work(replica->processors)) return;
    replica->is_scheduled = true;
    dfrt_list_append(dfrt_manager_ready(run->manager), replica);
    dfrt_manager_wake(run->manager);
    return;
  }
  if (replica->own_worker != NULL) {
    if (!replica->is_serving) return;
    for (dfrt_processor* each = replica->processors; each != NULL; each = each->next_of_node) {
      if (each->own_worker->is_idle && dfrt_processor_has_work(each)) wake(each->own_worker);
    }
    return;
  }
  if (dfrt_replica_next_processor(replica, NULL) == NULL) return;
  replica->is_scheduled = true;
  (is_urgent ? dfrt_list_prepend : dfrt_list_append)(&run->ready, replica);
  dfrt_ensure_worker(run);
}

// Newest first, so a message goes on while it is in the cache. Full queues keep that from starving a node.
void dfrt_schedule(dfrt_replica* replica) { enqueue(replica, true); }

// A slow node keeps its worker, and the nodes below get another. A quick one follows its message, but first
// works off a backlog that keeps relays from passing it.
void dfrt_schedule_after_step(dfrt_replica* replica) {
  enqueue(replica, replica->slow_credit > 0 || replica->processors->stage->is_called_inline);
}

void dfrt_unschedule(dfrt_replica* replica) {
  dfrt_run* run = replica->run;
  if (replica->is_scheduled)
    dfrt_list_remove(replica->is_pipelined ? dfrt_manager_ready(run->manager) : &run->ready, replica);
  replica->is_scheduled = false;
}

// One replica is enough: before it begins its call, it finds another for whatever is left.
void dfrt_schedule_stage(dfrt_stage* stage) {
  if (stage->replica_count == 1) {
    dfrt_schedule(stage->replicas);
    return;
  }
  // In turn, so that light loads too are spread.
  for (uint32_t turn = 1; turn <= stage->replica_count; turn++) {
    const uint32_t place = (stage->last_replica + turn) % stage->replica_count;
    if (stage->replicas[place].worker != NULL || !dfrt_processor_has_work(&stage->processors[place]))
      continue;
    dfrt_schedule(&stage->replicas[place]);
    return;
  }
}

void dfrt_schedule_other_replicas(const dfrt_replica* replica) {
  if (replica->set->count == 1) return;
  DFRT_EACH_PROCESSOR(each, replica) dfrt_schedule_stage(each->stage);
}

void dfrt_demote_blocked_workers(dfrt_run* run) {
  for (dfrt_worker* worker = run->workers; worker != NULL; worker = worker->next_of_run) {
    if (worker->is_nonblocking && worker->calling != NULL && worker->calls == worker->calls_at_tick) {
      worker->calling->slow_credit = DFRT_SLOW_CREDIT;
      run->nonblocking_in_call_count--;
      set_nonblocking(worker, false);
    }
    worker->calls_at_tick = worker->calls;
  }
}

void dfrt_worker_enter_python(dfrt_worker* worker, bool is_quick) {
  dfrt_get_interpreter()->enter(is_quick);
  worker->is_in_python = worker->has_been_in_python = true;
}

void dfrt_worker_leave_python(dfrt_worker* worker) {
  if (worker->is_in_python) dfrt_get_interpreter()->leave();
  worker->is_in_python = false;
}

void dfrt_worker_note_call(dfrt_worker* worker, bool is_quick) {
  worker->calls++;
  set_nonblocking(worker, is_quick);
  if (worker->is_nonblocking) worker->run->nonblocking_in_call_count++;
  dfrt_ensure_worker(worker->run);
}

void dfrt_worker_begin_call(dfrt_worker* worker, dfrt_replica* replica, dfrt_task* task, bool is_quick) {
  worker->calling = replica;
  worker->task = task;
  dfrt_worker_note_call(worker, is_quick);
  dfrt_unlock(&worker->run->lock);

  if (replica->factory->is_python) {
    dfrt_worker_enter_python(worker, is_quick);
  } else if (!replica->is_pipelined) {
    dfrt_worker_leave_python(worker);
  }
}

void dfrt_worker_end_call(dfrt_worker* worker) {
  dfrt_acquire(&worker->run->lock);
  worker->calling = NULL;
  worker->task = NULL;
  if (worker->is_nonblocking) worker->run->nonblocking_in_call_count--;
  set_nonblocking(worker, true);
}

// A node of the worker's present language comes first, so that the GIL changes hands once for a queue of
// messages and not twice for each. But not for ever: a source always has more.
static dfrt_replica* take_ready_replica(const dfrt_worker* worker) {
  dfrt_list* ready = &worker->run->ready;
  dfrt_replica* chosen = dfrt_list_first(ready);
  int looks = DFRT_READY_LOOKAHEAD;
  DFRT_EACH(dfrt_replica, replica, ready) {
    if (looks-- == 0) break;
    if (replica->factory->is_python == worker->is_in_python || ++replica->lost_turns > DFRT_MAX_LOST_TURNS) {
      chosen = replica;
      break;
    }
  }
  if (chosen == NULL) return NULL;
  dfrt_list_remove(ready, chosen);
  chosen->lost_turns = 0;
  return chosen;
}

void dfrt_worker_step(dfrt_worker* worker, dfrt_processor* processor) {
  processor->replica->worker = worker;
  dfrt_replica* replica = dfrt_processor_step(processor, worker)->replica;
  replica->worker = NULL;
  dfrt_schedule_after_step(replica);
  if (!worker->run->is_stopping) return;
  dfrt_replica_retire(replica);
  if (replica->own_worker_count > 1) dfrt_wake_all_workers(worker->run);
}

// False if the deadline passed.
static bool idle(dfrt_worker* worker, int64_t deadline) {
  dfrt_run* run = worker->run;
  set_nonblocking(worker, false);
  worker->is_idle = true;
  // Newest first: it is the likeliest to be still spinning.
  if (worker->own_replica == NULL) dfrt_list_prepend(&run->idle_workers, worker);
  if (worker->is_in_python) {
    dfrt_unlock(&run->lock);
    dfrt_worker_leave_python(worker);
    dfrt_acquire(&run->lock);
  }
  while (worker->is_idle && dfrt_wait(&worker->signal, &run->lock, deadline)) continue;
  const bool is_woken = !worker->is_idle;
  worker->is_idle = false;
  return is_woken;
}

static dfrt_processor* next_of_own_replica(const dfrt_worker* worker) {
  const dfrt_replica* replica = worker->own_replica;
  return replica->worker == NULL && !worker->run->is_stopping ? dfrt_replica_next_processor(replica, worker)
                                                              : NULL;
}

void dfrt_worker_block(dfrt_worker* worker, dfrt_processor* blocked, int64_t deadline) {
  dfrt_replica* replica = blocked->replica;
  replica->worker = NULL;
  blocked->state = DFRT_READY;
  enqueue(replica, true);
  while (replica->worker != NULL || !(worker->run->is_stopping || dfrt_processor_has_work(blocked))) {
    dfrt_processor* other = next_of_own_replica(worker);
    if (other != NULL) dfrt_worker_step(worker, other);
    if (other != NULL ? dfrt_now() >= deadline : !idle(worker, deadline)) {
      // Now it waits only to have the node back.
      blocked->block = DFRT_FOR_REPLICA;
      deadline = DFRT_NEVER;
    }
  }
  replica->worker = worker;
  blocked->state = DFRT_CALL_FLOW_FUNC;
}

// Two workers that both make trivial calls spend their time on the lock, and are slower than one.
static bool is_in_the_way(const dfrt_worker* worker) {
  const dfrt_run* run = worker->run;
  if (run->nonblocking_count < 2 || run->ready.count == 0 || run->splits.count > 0) return false;
  const dfrt_replica* replica = dfrt_list_first(&run->ready);
  return replica->slow_credit == 0 && replica->is_trivial;
}

static void serve_any_replica(dfrt_worker* worker) {
  while (!worker->run->is_stopping) {
    if (is_in_the_way(worker)) {
      set_nonblocking(worker, false);
      dfrt_ensure_worker(worker->run);
      idle(worker, DFRT_NEVER);
      continue;
    }
    dfrt_replica* replica = take_ready_replica(worker);
    if (replica == NULL && worker->run->splits.count > 0) {
      set_nonblocking(worker, false);
      dfrt_help(worker);
      set_nonblocking(worker, true);
      continue;
    }
    if (replica == NULL) {
      idle(worker, DFRT_NEVER);
      continue;
    }
    replica->is_scheduled = false;
    dfrt_processor* processor = dfrt_replica_next_processor(replica, NULL);
    if (processor != NULL) dfrt_worker_step(worker, processor);
  }
}

static void serve_own_replica(dfrt_worker* worker) {
  dfrt_run* run = worker->run;
  dfrt_replica* replica = worker->own_replica;
  const bool is_first = replica->own_worker == worker;
  const bool is_attached = is_first && dfrt_replica_attach(replica, worker);
  if (run->is_in_executor && dfrt_replica_is_wanted(replica)) dfrt_hosted_serve(worker);
  while (dfrt_replica_is_wanted(replica)) {
    dfrt_processor* processor = next_of_own_replica(worker);
    if (processor != NULL) {
      dfrt_worker_step(worker, processor);
    } else {
      idle(worker, DFRT_NEVER);
    }
  }
  while (is_first && replica->own_worker_count > 1) idle(worker, DFRT_NEVER);
  if (is_attached) dfrt_replica_detach(replica, worker);
  replica->own_worker_count--;
  if (!is_first) wake(replica->own_worker);
  dfrt_replica_retire(replica);
}

static void* work(void* argument) {
  dfrt_worker* worker = argument;
  dfrt_run* run = worker->run;
  pthread_setname_np(pthread_self(), "dflow-worker");
  current.run = run;
  current.worker = worker;
  worker->tid = (uint32_t)syscall(SYS_gettid);

  dfrt_acquire(&run->lock);
  (worker->own_replica != NULL ? serve_own_replica : serve_any_replica)(worker);
  dfrt_unlock(&run->lock);

  dfrt_worker_leave_python(worker);
  if (worker->has_been_in_python) dfrt_get_interpreter()->end_thread();

  dfrt_acquire(&run->lock);
  worker->has_ended = true;
  if (--run->live_threads == 0) dfrt_notify(&run->life_signal);
  dfrt_unlock(&run->lock);
  return NULL;
}

dfrt_worker* dfrt_start_worker(dfrt_run* run, dfrt_replica* own_replica) {
  dfrt_worker* worker = calloc(1, sizeof *worker);
  if (worker == NULL) return NULL;
  worker->run = run;
  worker->own_replica = own_replica;
  if (pthread_create(&worker->thread, NULL, work, worker) != 0) {
    free(worker);
    return NULL;
  }
  worker->next_of_run = run->workers;
  run->workers = worker;
  run->live_threads++;
  run->stats.workers++;
  if (own_replica != NULL) worker->lane = own_replica->own_worker_count++;
  set_nonblocking(worker, true);
  return worker;
}

void dfrt_reap_workers(dfrt_run* run) {
  for (dfrt_worker** link = &run->workers; !run->is_over && *link != NULL;) {
    dfrt_worker* worker = *link;
    if (worker->has_ended) {
      *link = worker->next_of_run;
      pthread_join(worker->thread, NULL);
      free(worker);
    } else {
      link = &worker->next_of_run;
    }
  }
}
