// A run's life: start, end of input, halt, join.
#include "run/life_cycle.h"

#include <stdlib.h>

#include "base/resources.h"
#include "local/dispatch.h"
#include "local/inline_call.h"
#include "local/life_cycle.h"
#include "local/loop_backend.h"
#include "local/threads.h"
#include "run/events.h"
#include "run/exchange.h"
#include "run/graph.h"
#include "run/replica_set.h"
#include "run/watchdog.h"
#include "sched/monitor.h"

dfrt_pool* dfrt_run_pool(const dfrt_run* run) { return run->flow.pool; }
const dfrt_graph_desc* dfrt_run_graph(const dfrt_run* run) { return run->flow.graph; }

uint64_t dfrt_run_capacity(const dfrt_run* run) {
  uint64_t capacity = run->flow.capacity;
  for (const dfrt_node_desc* node = run->flow.graph->nodes;
       node < run->flow.graph->nodes + run->flow.graph->node_count; node++)
    capacity += node->is_cross_host ? node->replicas * DFRT_MAX_REMOTE_CALLS : 0;
  return capacity;
}

bool dfrt_has_use_for_more(dfrt_run* run, uint64_t count) {
  return count < run->flow.capacity + atomic_load_explicit(&run->credit, memory_order_relaxed) &&
         !dfrt_flow_is_crowded(&run->flow, 0);
}

bool dfrt_is_own_thread(const dfrt_run* run) {
  const dfrt_worker* worker = dfrt_current_worker();
  return worker != NULL && worker->scheduler == &run->scheduler;
}

static bool has_started_all(const dfrt_run* run) {
  DFRT_EACH(dfrt_replica_set, set, &run->replica_sets) {
    if (set->starting_count > 0) return false;
  }
  return true;
}

static void begin(dfrt_run* run) {
  dfrt_flow* flow = &run->flow;
  run->has_begun = true;
  dfrt_notify(&flow->life_signal);
  // An executor's run takes its calls from the driver, so its own flow stays empty.
  if (flow->is_in_executor) return;
  dfrt_wire(flow);
  if (flow->is_stopping) return;
  dfrt_find_inline_calls(flow);
  if (run->executors != NULL) run->executors->wired(run);
  DFRT_EACH(dfrt_replica_set, set, &run->replica_sets) dfrt_replica_set_serve(set);
  dfrt_flow_start(flow);
}

// The one place where a run begins or halts. It comes just before the lock is released, when no caller up the
// stack is in the middle of changing a queue or a transaction.
static void do_deferred_work(dfrt_lock* lock) {
  dfrt_flow* flow = DFRT_CONTAINER(dfrt_flow, lock, lock);
  dfrt_run* run = dfrt_run_of(flow);
  if (flow->has_changes || flow->woken_stages.first != NULL) dfrt_advance(flow);
  if (!flow->needs_attention) return;
  flow->needs_attention = false;
  if (!run->has_begun && !flow->is_stopping && has_started_all(run)) begin(run);
  if (flow->has_unwanted_calls) {
    flow->has_unwanted_calls = false;
    if (run->executors != NULL) run->executors->revoke(run);
  }
  if (flow->is_stopping && !flow->is_halted) {
    dfrt_flow_halt(flow);
    DFRT_EVERY_REPLICA(replica, run) dfrt_replica_stop(replica);
    dfrt_scheduler_stop(&run->scheduler);
  }
  if (flow->is_halted && run->executors != NULL) run->executors->closing(run);
}

dfrt_run* dfrt_run_allocate(void) {
  dfrt_watch_forks();
  dfrt_run* run = calloc(1, sizeof *run);
  if (run == NULL) return NULL;
  const dfrt_cpus cpus = dfrt_usable_cpus("");
  dfrt_set_spin_time(cpus.is_rationed && cpus.quota < DFRT_CPUS_TO_SPIN ? DFRT_RATIONED_SPIN_NS
                                                                        : DFRT_SPIN_NS);
  dfrt_flow* flow = &run->flow;
  flow->lock.do_deferred_work = do_deferred_work;
  run->scheduler = (dfrt_scheduler){.lock = &flow->lock,
                                    .timers = &flow->timers,
                                    .exit_signal = &flow->life_signal,
                                    .tuning = dfrt_next_tuning,
                                    .core_count = cpus.count};
  run->local_backend = &dfrt_thread_backend;
  run->loop_backend = &dfrt_loop_backend;
  return run;
}

void dfrt_run_start(dfrt_run* run) {
  dfrt_flow* flow = &run->flow;
  dfrt_acquire(&flow->lock);
  dfrt_start_watchdog(run);
  // With one worker from the start, a later refusal to make threads can only slow the run down.
  if (!dfrt_start_monitor(&run->scheduler) ||
      (!flow->is_in_executor && !dfrt_rouse_worker(&run->scheduler)) ||
      (run->executors != NULL && !run->executors->start(run))) {
    dfrt_flow_fail_for_memory(flow);
  }
  DFRT_EVERY_REPLICA(replica, run) dfrt_replica_load(replica);
  // A graph with no node begins at once.
  dfrt_flow_alert(flow);
  dfrt_unlock(&flow->lock);
}

static bool has_started(const dfrt_run* run) { return run->flow.has_started; }
static bool has_ended(const dfrt_run* run) { return run->flow.has_ended; }
static bool has_nothing_wanted(const dfrt_run* run) { return run->flow.has_nothing_wanted; }

static dflow_code await(dfrt_run* run, bool (*is_reached)(const dfrt_run*), double timeout) {
  const int64_t deadline = dfrt_deadline_in(timeout);
  while (!is_reached(run)) {
    if (run->flow.is_stopping) return DFLOW_E_CLOSED;
    if (!dfrt_wait(&run->flow.life_signal, &run->flow.lock, deadline)) return DFLOW_E_TIMEOUT;
  }
  return DFLOW_OK;
}

dflow_code dfrt_await_start(dfrt_run* run, double timeout) {
  dfrt_acquire(&run->flow.lock);
  const dflow_code code = await(run, has_started, timeout);
  dfrt_unlock(&run->flow.lock);
  return code;
}

static dflow_code await_behind_samples(dfrt_run* run, bool (*is_reached)(const dfrt_run*), double timeout) {
  dfrt_acquire(&run->flow.lock);
  // Waiting for the end lifts backpressure from unread samples, but only once no more input can come.
  const bool is_behind = run->flow.is_input_closed || run->flow.input_domains->is_exhausted;
  if (is_behind) dfrt_begin_wait(&run->flow, DFRT_DRAINER);
  const dflow_code code = await(run, is_reached, timeout);
  if (is_behind) dfrt_end_wait(&run->flow, DFRT_DRAINER);
  dfrt_unlock(&run->flow.lock);
  return code;
}

dflow_code dfrt_await_end(dfrt_run* run, double timeout) {
  return await_behind_samples(run, has_ended, timeout);
}

dflow_code dfrt_await_wanted(dfrt_run* run, double timeout) {
  return await_behind_samples(run, has_nothing_wanted, timeout);
}

void dfrt_run_close_input(dfrt_run* run) {
  dfrt_acquire(&run->flow.lock);
  if (run->flow.has_started) dfrt_flow_close_input(&run->flow);
  // A source in an executor may have credit for more steps.
  dfrt_flow_revoke(&run->flow);
  dfrt_unlock(&run->flow.lock);
}

void dfrt_run_suspend(dfrt_run* run, uint32_t index, bool is_suspended) {
  dfrt_acquire(&run->flow.lock);
  DFRT_EACH_REPLICA(replica, run->serving[index]) {
    replica->is_suspended = is_suspended;
    for (dfrt_processor* each = replica->processors; each != NULL; each = each->next_of_node) {
      if (each->state == DFRT_READY || each->state == DFRT_SUSPEND) dfrt_processor_rest(each);
      if (is_suspended && run->executors != NULL) run->executors->stop_forwarding(each->stage);
    }
  }
  dfrt_flow_revoke(&run->flow);
  dfrt_unlock(&run->flow.lock);
}

dfrt_failure* dfrt_run_failure(dfrt_run* run) {
  dfrt_acquire(&run->flow.lock);
  dfrt_failure* failure = dfrt_failure_retain(run->flow.failure);
  dfrt_unlock(&run->flow.lock);
  return failure;
}

void dfrt_run_stop(dfrt_run* run) {
  dfrt_acquire(&run->flow.lock);
  dfrt_flow_stop(&run->flow);
  dfrt_unlock(&run->flow.lock);
}

// Joins or detaches every thread. Holding the lock is safe here: a thread that is joined has already let go
// of it.
static void let_threads_go(dfrt_run* run, int (*let_go)(pthread_t)) {
  if (run->flow.is_over) return;
  run->flow.is_over = true;
  for (dfrt_worker* each = run->scheduler.threads; each != NULL; each = each->next_thread)
    let_go(each->thread);
  if (run->executors != NULL) run->executors->closing(run);
  dfrt_pool_trim(run->flow.pool, true);
  dfrt_notify(&run->flow.event_signal);
  DFRT_EACH(dfrt_completions, queue, &run->completion_queues) dfrt_notify(&queue->signal);
  if (run->flow.tracer != NULL) dfrt_notify(&run->flow.tracer->signal);
}

static int join_thread(pthread_t thread) { return pthread_join(thread, NULL); }
static bool is_joinable(const dfrt_run* run) {
  return run->scheduler.live_threads == 0 && !dfrt_has_live_replicas(run);
}

bool dfrt_run_join(dfrt_run* run, double timeout) {
  const int64_t deadline = dfrt_deadline_in(timeout);
  dfrt_acquire(&run->flow.lock);
  while (!is_joinable(run) && dfrt_wait(&run->flow.life_signal, &run->flow.lock, deadline)) continue;
  const bool is_joined = is_joinable(run);
  if (is_joined) let_threads_go(run, join_thread);
  dfrt_unlock(&run->flow.lock);
  return is_joined;
}

void dfrt_run_abandon(dfrt_run* run) {
  dfrt_acquire(&run->flow.lock);
  let_threads_go(run, pthread_detach);
  dfrt_unlock(&run->flow.lock);
  dfrt_loader_abandon(&run->flow);
}

void dfrt_run_destroy(dfrt_run* run) {
  dfrt_discard_events(run);
  for (dfrt_worker* each; (each = run->scheduler.threads) != NULL; free(each))
    run->scheduler.threads = each->next_thread;
  dfrt_graph_free(run);
  if (run->executors != NULL) run->executors->free(run);
  dfrt_flow_free(&run->flow);
  free(run);
}
