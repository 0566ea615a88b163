// A run's life: start, end of input, halt, join.
#include <stdlib.h>
#include <unistd.h>

#include "internal.h"

dfrt_tuning dfrt_next_tuning = {DFRT_WATCHDOG_NS, DFRT_SLOW_CALL_NS, DFRT_TRIVIAL_CALL_NS};

dfrt_pool* dfrt_run_pool(const dfrt_run* run) { return run->pool; }
const dfrt_graph_desc* dfrt_run_graph(const dfrt_run* run) { return run->graph; }

uint64_t dfrt_run_capacity(const dfrt_run* run) {
  uint64_t capacity = run->capacity;
  for (const dfrt_node_desc* node = run->graph->nodes; node < run->graph->nodes + run->graph->node_count;
       node++)
    capacity += node->is_cross_host ? node->replicas * DFRT_MAX_REMOTE_CALLS : 0;
  return capacity;
}

bool dfrt_has_use_for_more(dfrt_run* run, uint64_t count) {
  return count < run->capacity + atomic_load_explicit(&run->credit, memory_order_relaxed) &&
         !dfrt_is_crowded(run, 0);
}

dflow_code dfrt_run_create(const dfrt_graph_desc* graph, dfrt_run** created) {
  dfrt_watch_forks();
  dfrt_run* run = calloc(1, sizeof *run);
  if (run == NULL) return DFLOW_E_MEMORY;
  run->graph = graph;
  run->tuning = dfrt_next_tuning;
  run->next_timer = DFRT_NEVER;
  run->tap.is_open = graph->is_tapped;
  run->pid = (uint32_t)getpid();
  run->coarse_margin = 3 * dfrt_coarse_resolution() / 2;
  run->trace = graph->is_traced ? dfrt_trace_create() : NULL;
  const dfrt_cpus cpus = dfrt_usable_cpus("");
  run->core_count = cpus.count;
  dfrt_set_spin_time(cpus.is_rationed && cpus.quota < DFRT_CPUS_TO_SPIN ? DFRT_RATIONED_SPIN_NS
                                                                        : DFRT_SPIN_NS);
  run->pool = dfrt_pool_create(graph->memory_limit);
  run->spare_failure =
      dfrt_failure_create(DFLOW_E_MEMORY, DFRT_NO_NODE, "the system has run out of memory or threads", NULL);
  run->is_in_executor = graph->address.offset != 0;
  if (run->is_in_executor && run->pool != NULL && !graph->nodes->is_cross_host)
    dfrt_pool_borrow_from(run->pool, dfrt_local_executor_lease);
  const bool has_memory =
      run->pool != NULL && run->spare_failure != NULL && graph->is_traced == (run->trace != NULL);
  const dflow_code code = has_memory ? dfrt_graph_build(run) : DFLOW_E_MEMORY;
  if (code != DFLOW_OK) {
    dfrt_run_destroy(run);
    return code;
  }

  dfrt_acquire(&run->lock);
  run->starting_sets = graph->node_count;
  DFRT_EACH(dfrt_replica_set, set, &run->replica_sets) run->live_replicas += set->count;
  // With one worker from the start, a later refusal to make threads can only slow the run down.
  if (!dfrt_start_monitor(run) || (!run->is_in_executor && dfrt_start_worker(run, NULL) == NULL) ||
      (run->manager != NULL && !dfrt_manager_start(run->manager))) {
    dfrt_run_fail_for_memory(run);
  }
  if (graph->node_count == 0 && !run->is_stopping) dfrt_run_begin(run);
  DFRT_EACH(dfrt_replica_set, set, &run->replica_sets) dfrt_replica_set_load(set);
  dfrt_unlock(&run->lock);
  *created = run;
  return DFLOW_OK;
}

void dfrt_run_begin(dfrt_run* run) {
  dfrt_notify(&run->life_signal);
  if (run->is_in_executor) return;
  if (!run->is_stopping) dfrt_wire(run);
  run->has_started = !run->is_stopping;
  if (run->has_started) dfrt_find_chains(run);
  if (run->has_started) dfrt_start_clocks(run);
  DFRT_EACH(dfrt_replica_set, set, &run->replica_sets) dfrt_replica_set_serve(set);
  dfrt_advance(run);
}

static bool has_started(const dfrt_run* run) { return run->has_started; }
static bool has_ended(const dfrt_run* run) { return run->has_ended; }
static bool has_nothing_wanted(const dfrt_run* run) { return run->has_nothing_wanted; }

static dflow_code await(dfrt_run* run, bool (*is_reached)(const dfrt_run*), double timeout) {
  const int64_t deadline = dfrt_deadline_in(timeout);
  while (!is_reached(run)) {
    if (run->is_stopping) return DFLOW_E_CLOSED;
    if (!dfrt_wait(&run->life_signal, &run->lock, deadline)) return DFLOW_E_TIMEOUT;
  }
  return DFLOW_OK;
}

dflow_code dfrt_await_start(dfrt_run* run, double timeout) {
  dfrt_acquire(&run->lock);
  const dflow_code code = await(run, has_started, timeout);
  dfrt_unlock(&run->lock);
  return code;
}

static dflow_code await_behind_samples(dfrt_run* run, bool (*is_reached)(const dfrt_run*), double timeout) {
  dfrt_acquire(&run->lock);
  // Until the input is closed, unread samples are not what keeps the end away.
  const bool is_behind = run->is_input_closed || run->input_domains->is_exhausted;
  if (is_behind) dfrt_add_waiter_behind(run);
  dfrt_advance(run);
  const dflow_code code = await(run, is_reached, timeout);
  if (is_behind) run->waiters_behind--;
  dfrt_unlock(&run->lock);
  return code;
}

dflow_code dfrt_await_end(dfrt_run* run, double timeout) {
  return await_behind_samples(run, has_ended, timeout);
}

dflow_code dfrt_await_wanted(dfrt_run* run, double timeout) {
  return await_behind_samples(run, has_nothing_wanted, timeout);
}

static void check_end(dfrt_run* run) {
  if (!run->input_domains->is_exhausted || run->live_txns + run->open_exceptions > run->cancelled_txns)
    return;
  bool has_ended = run->live_txns == 0;
  for (const dfrt_domain* domain = run->domains; domain != NULL; domain = domain->next_of_run)
    has_ended &= domain->has_ended;
  // Only a graph that answers has cancelled transactions, and nothing else to wait for.
  const bool has_nothing_wanted = has_ended || run->is_answering;
  if (has_ended == run->has_ended && has_nothing_wanted == run->has_nothing_wanted) return;
  run->has_ended = has_ended;
  run->has_nothing_wanted = has_nothing_wanted;
  dfrt_notify(&run->life_signal);
  dfrt_notify(&run->pull_signal);
}

DFRT_NOINLINE void dfrt_advance(dfrt_run* run) {
  if (!run->has_started || run->is_stopping) return;
  if (dfrt_run_is_simple(run) && run->domains->waiting.count == 0) return;
  for (bool has_moved = true; has_moved;) {
    has_moved = false;
    for (dfrt_domain* domain = run->domains; domain != NULL; domain = domain->next_of_run) {
      has_moved |= dfrt_domain_advance(domain);
      if (run->is_stopping) return;
    }
  }
  for (dfrt_stage* stage = run->watched; stage != NULL; stage = stage->next_watched) {
    for (uint32_t place = 0; place < stage->replica_count; place++) dfrt_schedule(&stage->replicas[place]);
  }
  if (run->replacement.successor != NULL) dfrt_notify(&run->life_signal);
  check_end(run);
}

void dfrt_run_close_input(dfrt_run* run) {
  dfrt_acquire(&run->lock);
  run->is_input_closed = run->input_domains->is_exhausted = true;
  for (uint32_t index = 0; index < run->graph->input_count; index++)
    run->input_domains[index].is_exhausted = true;
  dfrt_advance(run);
  dfrt_unlock(&run->lock);
}

void dfrt_run_suspend(dfrt_run* run, uint32_t index, bool is_suspended) {
  dfrt_acquire(&run->lock);
  DFRT_EACH_REPLICA(replica, run->serving[index]) {
    replica->is_suspended = is_suspended;
    for (dfrt_processor* each = replica->processors; each != NULL; each = each->next_of_node) {
      if (each->state == DFRT_READY || each->state == DFRT_SUSPEND) dfrt_processor_rest(each);
      if (is_suspended) dfrt_chain_close(each->stage);
    }
  }
  dfrt_pipeline_revoke(run);
  dfrt_unlock(&run->lock);
}

void dfrt_run_halt(dfrt_run* run) {
  if (run->is_stopping) return;
  run->is_stopping = true;
  run->stopped_at = dfrt_now();
  run->coarse_stopped_at = dfrt_coarse_now();
  dfrt_pipeline_revoke(run);
  run->ready = (dfrt_list){0};
  for (dfrt_stage* stage = run->stages; stage < run->stages + run->graph->call_count; stage++) {
    for (uint32_t input = 0; input < stage->input_count; input++) dfrt_edge_clear(&stage->inputs[input].edge);
    DFRT_EACH(dfrt_task, task, &stage->tasks) task->is_excused = task->txn != NULL && task->txn->is_excused;
    if (stage->cross_join != NULL) dfrt_cross_join_clear(stage->cross_join);
  }
  for (uint32_t index = 0; index < run->graph->output_count; index++) dfrt_edge_clear(&run->outputs[index]);
  dfrt_abort_txns(run);
  DFRT_EVERY_REPLICA(replica, run) {
    if (replica->channel != NULL) dfrt_channel_interrupt(replica->channel);
    dfrt_replica_retire(replica);
  }
  if (run->manager != NULL) dfrt_manager_wake(run->manager);
  dfrt_wake_all_workers(run);
  dfrt_notify(&run->monitor_signal);
  dfrt_notify(&run->tap.signal);
  dfrt_notify(&run->memory_signal);
  dfrt_notify(&run->life_signal);
  dfrt_notify(&run->pull_signal);
}

DFRT_NOINLINE void dfrt_run_fail(dfrt_run* run, dfrt_failure* failure) {
  if (run->is_stopping) {
    if (failure != NULL) dfrt_post_failure(run, DFRT_EVENT_UNSEEN, failure);
    return;
  }
  run->failure = failure != NULL ? failure : dfrt_failure_retain(run->spare_failure);
  run->failure->is_fatal = true;
  dfrt_run_halt(run);
}

dfrt_failure* dfrt_run_failure(dfrt_run* run) {
  dfrt_acquire(&run->lock);
  dfrt_failure* failure = dfrt_failure_retain(run->failure);
  dfrt_unlock(&run->lock);
  return failure;
}

void dfrt_run_stop(dfrt_run* run) {
  dfrt_acquire(&run->lock);
  dfrt_run_halt(run);
  dfrt_unlock(&run->lock);
}

// The threads need the lock no more, or are to be left alone, so it is safe to hold it here.
static void let_threads_go(dfrt_run* run, int (*let_go)(pthread_t)) {
  if (run->is_over) return;
  run->is_over = true;
  for (dfrt_worker* worker = run->workers; worker != NULL; worker = worker->next_of_run)
    let_go(worker->thread);
  if (run->has_monitor_thread) let_go(run->monitor_thread);
  if (run->manager != NULL) dfrt_manager_end(run->manager, let_go);
  dfrt_pool_trim(run->pool, true);
  dfrt_notify(&run->event_signal);
  if (run->trace != NULL) dfrt_trace_wake(run->trace);
}

static int join_thread(pthread_t thread) { return pthread_join(thread, NULL); }
static bool is_joinable(const dfrt_run* run) { return run->live_replicas + run->live_threads == 0; }

bool dfrt_run_join(dfrt_run* run, double timeout) {
  const int64_t deadline = dfrt_deadline_in(timeout);
  dfrt_acquire(&run->lock);
  while (!is_joinable(run) && dfrt_wait(&run->life_signal, &run->lock, deadline)) continue;
  const bool is_joined = is_joinable(run);
  if (is_joined) let_threads_go(run, join_thread);
  dfrt_unlock(&run->lock);
  return is_joined;
}

void dfrt_run_abandon(dfrt_run* run) {
  dfrt_acquire(&run->lock);
  let_threads_go(run, pthread_detach);
  dfrt_unlock(&run->lock);
  dfrt_loader_abandon(run);
}

void dfrt_run_destroy(dfrt_run* run) {
  dfrt_discard_events(run);
  dfrt_msg_release_all(&run->tap.messages);
  while (run->unread_failures.count > 0) dfrt_failure_release(dfrt_list_pop(&run->unread_failures));
  while (run->free_txns.count > 0) free(dfrt_list_pop(&run->free_txns));
  while (run->workers != NULL) {
    dfrt_worker* next = run->workers->next_of_run;
    free(run->workers);
    run->workers = next;
  }
  dfrt_graph_free(run);
  dfrt_failure_release(run->failure);
  dfrt_failure_release(run->replacement.failure);
  dfrt_failure_release(run->spare_failure);
  if (run->pool != NULL) dfrt_pool_release(run->pool);
  free(run->trace);
  free(run);
}
