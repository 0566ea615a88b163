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
  dflow_node* node;  // on the loader
} current;

bool dfrt_is_own_thread(const dfrt_run* run) { return current.run == run; }
dflow_node* dfrt_current_node(void) {
  return current.worker != NULL ? current.worker->calling : current.node;
}
dflow_call* dfrt_current_call(void) { return current.worker != NULL ? current.worker->task : NULL; }
dfrt_worker* dfrt_current_worker(void) { return current.worker; }
void dfrt_set_current_node(dflow_node* node) { current.node = node; }

static void set_brisk(dfrt_worker* worker, bool is_brisk) {
  if (worker->own_node != NULL || worker->is_brisk == is_brisk) return;
  worker->is_brisk = is_brisk;
  worker->run->brisk_count += is_brisk ? 1u : -1u;
}

static void wake(dfrt_worker* worker) {
  if (!worker->is_idle) return;
  worker->is_idle = false;
  if (worker->own_node == NULL) dfrt_list_remove(&worker->run->idle_workers, worker);
  set_brisk(worker, true);
  worker->run->stats.wakeups++;
  dfrt_notify(&worker->signal);
}

void dfrt_wake_all_workers(dfrt_run* run) {
  for (dfrt_worker* worker = run->workers; worker != NULL; worker = worker->next_of_run) wake(worker);
}

DFRT_APART bool dfrt_rouse_worker(dfrt_run* run) {
  if (run->idle_workers.count == 0) return dfrt_start_worker(run, NULL) != NULL;
  wake(dfrt_list_first(&run->idle_workers));
  return true;
}

void dfrt_ensure_worker(dfrt_run* run) {
  if (run->ready.count == 0 || run->is_stopping) return;
  if (run->brisk_count > run->brisk_in_call_count) return;
  // Without a new thread, the workers that there are will get to it; meanwhile each tick tries again.
  if (run->brisk_count > 0 || !dfrt_rouse_worker(run)) dfrt_arm_tick(run);
}

DFRT_APART static void enqueue(dflow_node* node, bool is_urgent) {
  dfrt_run* run = node->run;
  if (node->is_scheduled || node->worker != NULL || run->is_stopping) return;
  // Unless a task waits to be packed or copied, which only its own worker may take the time for.
  if (node->is_pipelined && node->processors->task == NULL) {
    if (!dfrt_processor_has_work(node->processors)) return;
    node->is_scheduled = true;
    dfrt_list_append(dfrt_hub_ready(run->hub), node);
    dfrt_hub_wake(run->hub);
    return;
  }
  if (node->own_worker != NULL) {
    if (!node->is_serving) return;
    for (dfrt_processor* each = node->processors; each != NULL; each = each->next_of_node) {
      if (each->own_worker->is_idle && dfrt_processor_has_work(each)) wake(each->own_worker);
    }
    return;
  }
  if (dfrt_node_next_processor(node, NULL) == NULL) return;
  node->is_scheduled = true;
  (is_urgent ? dfrt_list_prepend : dfrt_list_append)(&run->ready, node);
  dfrt_ensure_worker(run);
}

// Newest first, so a message goes on while it is in the cache. Full queues keep that from starving a node.
void dfrt_schedule(dflow_node* node) { enqueue(node, true); }

// A slow node keeps its worker, and the nodes below get another. A quick one follows its message, but first
// works off a backlog that keeps relays from passing it.
void dfrt_schedule_after_step(dflow_node* node) {
  enqueue(node, node->slow_credit > 0 || node->processors->stage->is_relayed_to);
}

void dfrt_unschedule(dflow_node* node) {
  dfrt_run* run = node->run;
  if (node->is_scheduled) dfrt_list_remove(node->is_pipelined ? dfrt_hub_ready(run->hub) : &run->ready, node);
  node->is_scheduled = false;
}

// One replica is enough: before it begins its call, it finds another for whatever is left.
void dfrt_schedule_stage(dfrt_stage* stage) {
  if (stage->replica_count == 1) {
    dfrt_schedule(stage->nodes);
    return;
  }
  // In turn, so that light loads too are spread.
  for (uint32_t turn = 1; turn <= stage->replica_count; turn++) {
    const uint32_t replica = (stage->last_replica + turn) % stage->replica_count;
    if (stage->nodes[replica].worker != NULL || !dfrt_processor_has_work(&stage->processors[replica]))
      continue;
    dfrt_schedule(&stage->nodes[replica]);
    return;
  }
}

void dfrt_schedule_other_replicas(const dflow_node* node) {
  if (node->team->count == 1) return;
  DFRT_EACH_PROCESSOR(each, node) dfrt_schedule_stage(each->stage);
}

void dfrt_demote_blocked_workers(dfrt_run* run) {
  for (dfrt_worker* worker = run->workers; worker != NULL; worker = worker->next_of_run) {
    if (worker->is_brisk && worker->calling != NULL && worker->calls == worker->calls_at_tick) {
      worker->calling->slow_credit = DFRT_SLOW_CREDIT;
      run->brisk_in_call_count--;
      set_brisk(worker, false);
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
  set_brisk(worker, is_quick);
  if (worker->is_brisk) worker->run->brisk_in_call_count++;
  dfrt_ensure_worker(worker->run);
}

void dfrt_worker_begin_call(dfrt_worker* worker, dflow_node* node, dfrt_task* task, bool is_quick) {
  worker->calling = node;
  worker->task = task;
  dfrt_worker_note_call(worker, is_quick);
  dfrt_unlock(&worker->run->lock);

  if (node->factory->is_python) {
    dfrt_worker_enter_python(worker, is_quick);
  } else if (!node->is_pipelined) {
    dfrt_worker_leave_python(worker);
  }
}

void dfrt_worker_end_call(dfrt_worker* worker) {
  dfrt_acquire(&worker->run->lock);
  worker->calling = NULL;
  worker->task = NULL;
  if (worker->is_brisk) worker->run->brisk_in_call_count--;
  set_brisk(worker, true);
}

// A node of the worker's present language comes first, so that the GIL changes hands once for a queue of
// messages and not twice for each. But not for ever: a source always has more.
static dflow_node* take_ready_node(const dfrt_worker* worker) {
  dfrt_list* ready = &worker->run->ready;
  dflow_node* chosen = dfrt_list_first(ready);
  int looks = DFRT_READY_LOOKAHEAD;
  DFRT_EACH(dflow_node, node, ready) {
    if (looks-- == 0) break;
    if (node->factory->is_python == worker->is_in_python || ++node->lost_turns > DFRT_MAX_LOST_TURNS) {
      chosen = node;
      break;
    }
  }
  if (chosen == NULL) return NULL;
  dfrt_list_remove(ready, chosen);
  chosen->lost_turns = 0;
  return chosen;
}

void dfrt_worker_step(dfrt_worker* worker, dfrt_processor* processor) {
  processor->node->worker = worker;
  dflow_node* node = dfrt_processor_step(processor, worker)->node;
  node->worker = NULL;
  dfrt_schedule_after_step(node);
  if (!worker->run->is_stopping) return;
  dfrt_node_retire(node);
  if (node->own_worker_count > 1) dfrt_wake_all_workers(worker->run);
}

// False if the deadline passed.
static bool idle(dfrt_worker* worker, int64_t deadline) {
  dfrt_run* run = worker->run;
  set_brisk(worker, false);
  worker->is_idle = true;
  // Newest first: it is the likeliest to be still spinning.
  if (worker->own_node == NULL) dfrt_list_prepend(&run->idle_workers, worker);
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

static dfrt_processor* next_of_own_node(const dfrt_worker* worker) {
  const dflow_node* node = worker->own_node;
  return node->worker == NULL && !worker->run->is_stopping ? dfrt_node_next_processor(node, worker) : NULL;
}

void dfrt_worker_block(dfrt_worker* worker, dfrt_processor* blocked, int64_t deadline) {
  dflow_node* node = blocked->node;
  node->worker = NULL;
  blocked->state = DFRT_READY;
  enqueue(node, true);
  while (node->worker != NULL || !(worker->run->is_stopping || dfrt_processor_has_work(blocked))) {
    dfrt_processor* other = next_of_own_node(worker);
    if (other != NULL) dfrt_worker_step(worker, other);
    if (other != NULL ? dfrt_now() >= deadline : !idle(worker, deadline)) {
      // Now it waits only to have the node back.
      blocked->block = DFRT_FOR_NODE;
      deadline = DFRT_NEVER;
    }
  }
  node->worker = worker;
  blocked->state = DFRT_CALL_FLOW_FUNC;
}

// Two workers that both make trivial calls spend their time on the lock, and are slower than one.
static bool is_in_the_way(const dfrt_worker* worker) {
  const dfrt_run* run = worker->run;
  if (run->brisk_count < 2 || run->ready.count == 0 || run->splits.count > 0) return false;
  const dflow_node* node = dfrt_list_first(&run->ready);
  return node->slow_credit == 0 && node->is_trivial;
}

static void serve_any_node(dfrt_worker* worker) {
  while (!worker->run->is_stopping) {
    if (is_in_the_way(worker)) {
      set_brisk(worker, false);
      dfrt_ensure_worker(worker->run);
      idle(worker, DFRT_NEVER);
      continue;
    }
    dflow_node* node = take_ready_node(worker);
    if (node == NULL && worker->run->splits.count > 0) {
      set_brisk(worker, false);
      dfrt_help(worker);
      set_brisk(worker, true);
      continue;
    }
    if (node == NULL) {
      idle(worker, DFRT_NEVER);
      continue;
    }
    node->is_scheduled = false;
    dfrt_processor* processor = dfrt_node_next_processor(node, NULL);
    if (processor != NULL) dfrt_worker_step(worker, processor);
  }
}

static void serve_own_node(dfrt_worker* worker) {
  dfrt_run* run = worker->run;
  dflow_node* node = worker->own_node;
  const bool is_first = node->own_worker == worker;
  const bool is_attached = is_first && dfrt_node_attach(node, worker);
  if (run->is_guest && dfrt_node_is_wanted(node)) dfrt_guest_serve(worker);
  while (dfrt_node_is_wanted(node)) {
    dfrt_processor* processor = next_of_own_node(worker);
    if (processor != NULL) {
      dfrt_worker_step(worker, processor);
    } else {
      idle(worker, DFRT_NEVER);
    }
  }
  while (is_first && node->own_worker_count > 1) idle(worker, DFRT_NEVER);
  if (is_attached) dfrt_node_detach(node, worker);
  node->own_worker_count--;
  if (!is_first) wake(node->own_worker);
  dfrt_node_retire(node);
}

static void* work(void* argument) {
  dfrt_worker* worker = argument;
  dfrt_run* run = worker->run;
  pthread_setname_np(pthread_self(), "dflow-worker");
  current.run = run;
  current.worker = worker;
  worker->tid = (uint32_t)syscall(SYS_gettid);

  dfrt_acquire(&run->lock);
  (worker->own_node != NULL ? serve_own_node : serve_any_node)(worker);
  dfrt_unlock(&run->lock);

  dfrt_worker_leave_python(worker);
  if (worker->has_been_in_python) dfrt_get_interpreter()->end_thread();

  dfrt_acquire(&run->lock);
  worker->has_ended = true;
  if (--run->live_threads == 0) dfrt_notify(&run->life_signal);
  dfrt_unlock(&run->lock);
  return NULL;
}

dfrt_worker* dfrt_start_worker(dfrt_run* run, dflow_node* own_node) {
  dfrt_worker* worker = calloc(1, sizeof *worker);
  if (worker == NULL) return NULL;
  worker->run = run;
  worker->own_node = own_node;
  if (pthread_create(&worker->thread, NULL, work, worker) != 0) {
    free(worker);
    return NULL;
  }
  worker->next_of_run = run->workers;
  run->workers = worker;
  run->live_threads++;
  run->stats.workers++;
  if (own_node != NULL) worker->lane = own_node->own_worker_count++;
  set_brisk(worker, true);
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
