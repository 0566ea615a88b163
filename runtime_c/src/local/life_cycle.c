#include "local/life_cycle.h"

#include "local/dispatch.h"

void dfrt_replica_set_states(dfrt_replica* replica, dfrt_state state) {
  DFRT_EACH_PROCESSOR(each, replica) each->state = state;
}

void dfrt_replica_closed(dfrt_replica* replica) {
  dfrt_flow* flow = replica->flow;
  if (replica->fault.code != DFLOW_OK)
    dfrt_post_failure(flow, DFRT_EVENT_UNSEEN,
                      dfrt_failure_from_fault(&replica->fault, replica->index, DFLOW_OK, "", 0));
  if (--replica->set->live_count > 0) return;
  dfrt_notify(&flow->life_signal);
  dfrt_flow_alert(flow);
}

static void clear_processor(dfrt_processor* processor) {
  dfrt_task* task = processor->task;
  if (task != NULL) dfrt_task_free_with_members(task);
  processor->task = NULL;
  if (processor->state != DFRT_PROC_ERROR) processor->state = DFRT_SCHEDULE_FINISH;
}

void dfrt_replica_retire(dfrt_replica* replica) {
  // After a stop, the halt first takes the tasks away from their transactions, and then calls this again.
  if (replica->flow->is_stopping && !replica->flow->is_halted) return;
  if (replica->is_retired || replica->is_loading || replica->worker != NULL || replica->own_worker_count > 0)
    return;
  replica->is_retired = true;
  dfrt_timer_cancel(&replica->flow->timers, &replica->retry);
  DFRT_EACH_PROCESSOR(each, replica) clear_processor(each);
  if (replica->backend->unload == NULL || !replica->backend->unload(replica)) dfrt_replica_closed(replica);
}

bool dfrt_replica_has_begun_to_close(const dfrt_replica* replica) {
  const dfrt_backend* backend = replica->backend;
  return replica->has_begun_to_close &&
         (backend->has_begun_to_close == NULL || backend->has_begun_to_close(replica));
}

void dfrt_replica_stop(dfrt_replica* replica) {
  dfrt_runnable_withdraw(&replica->runnable);
  if (replica->backend->interrupt != NULL) replica->backend->interrupt(replica);
  dfrt_replica_retire(replica);
}

void dfrt_replica_set_dismiss(dfrt_replica_set* set) {
  if (set->is_dismissed || set->replicas->flow->is_stopping) return;
  set->is_dismissed = true;
  DFRT_EACH_REPLICA(replica, set) {
    replica->is_serving = false;
    dfrt_replica_stop(replica);
  }
  dfrt_wake_all_workers(set->replicas->scheduler);
}

void dfrt_replica_set_fail(dfrt_replica_set* set, dfrt_failure* failure) {
  dfrt_flow* flow = set->replicas->flow;
  if (failure == NULL || set->is_installed) {
    dfrt_flow_fail(flow, failure);
  } else if (!set->is_dismissed && set->failure == NULL) {
    set->failure = failure;
    dfrt_replica_set_dismiss(set);
    dfrt_notify(&flow->life_signal);
  } else {
    dfrt_failure_release(failure);
  }
}

void dfrt_replica_fail_start(dfrt_replica* replica, int32_t status) {
  const dflow_code code = replica->fault.code;
  const bool names_the_cause = code == DFLOW_E_TYPE || code == DFLOW_E_OPTION || code == DFLOW_E_VERSION ||
                               code == DFLOW_E_LOAD || code == DFLOW_E_MEMORY ||
                               code >= DFLOW_E_PLUGIN_MISSING;
  if (code != DFLOW_OK && !names_the_cause) replica->fault.code = DFLOW_E_INIT_FAILED;
  replica->errors++;
  dfrt_replica_set_states(replica, DFRT_PROC_ERROR);
  dfrt_replica_set_fail(replica->set, dfrt_failure_from_fault(&replica->fault, replica->index,
                                                              DFLOW_E_INIT_FAILED, "Init", status));
}

void dfrt_replica_started(dfrt_replica* replica) {
  DFRT_EACH_PROCESSOR(each, replica) dfrt_processor_rest(each);
  if (--replica->set->starting_count > 0) return;
  dfrt_notify(&replica->flow->life_signal);
  // If this was the last set to start, the run begins when the lock is released.
  dfrt_flow_alert(replica->flow);
}

static void serve_own_replica(dfrt_worker* worker) {
  dfrt_replica* replica = worker->owner;
  const dfrt_backend* backend = replica->backend;
  const bool is_first = replica->own_worker == worker;
  const bool is_open = is_first && backend->open(replica, worker);
  if (backend->serve != NULL && dfrt_replica_is_wanted(replica)) backend->serve(worker);
  for (;;) {
    dfrt_finish_deferred_work(&replica->flow->lock);
    if (!dfrt_replica_is_wanted(replica)) break;
    if (!replica->runnable.step(&replica->runnable, worker)) dfrt_worker_idle(worker, DFRT_NEVER);
  }
  while (is_first && replica->own_worker_count > 1) dfrt_worker_idle(worker, DFRT_NEVER);
  if (is_open) {
    replica->has_begun_to_close = true;
    backend->close(replica, worker);
  }
  replica->own_worker_count--;
  if (!is_first) dfrt_worker_wake(replica->own_worker);
  dfrt_replica_retire(replica);
}

dfrt_worker* dfrt_replica_start_worker(dfrt_replica* replica) {
  dfrt_worker* worker = dfrt_start_thread(replica->scheduler, DFRT_OWN_WORKER, serve_own_replica, replica);
  if (worker == NULL) return NULL;
  worker->lane = replica->own_worker_count++;
  if (replica->own_worker == NULL) replica->own_worker = worker;
  return worker;
}

// Only its library knows that a C++ proc takes queues.
static bool settle_kinds(dfrt_replica* replica) {
  const dfrt_node_desc* desc = replica->desc;
  DFRT_EACH_PROCESSOR(each, replica) {
    const bool takes_queues = each->proc != NULL && each->proc->takes_queues;
    if (takes_queues && replica->flow->has_started) {
      dfrt_replica_failf(replica, DFLOW_E_OPTION, "%s takes queues, so it cannot replace other code",
                         each->desc->proc);
      return false;
    }
    if (takes_queues && replica->flow->order == DFRT_ORDER_NONE) {
      dfrt_replica_failf(replica, DFLOW_E_OPTION,
                         "%s takes queues, so it needs an order\nhint: use order=\"stream\" or \"run\"",
                         each->desc->proc);
      return false;
    }
    if (takes_queues && desc->call_timeout > 0) {
      dfrt_replica_failf(replica, DFLOW_E_OPTION,
                         "%s takes queues, so it can have no call_timeout\n"
                         "hint: move the work that may hang into a node of its own",
                         each->desc->proc);
      return false;
    }
    if (takes_queues) each->stage->kind = DFRT_QUEUE;
    if (dfrt_is_origin(each->stage) &&
        (desc->replicas > 1 || desc->batch_size > 0 || desc->align_max_cache > 0)) {
      dfrt_replica_failf(replica, DFLOW_E_OPTION,
                         "%s is a source or takes queues, so it can have no replicas, batch or align",
                         each->desc->proc);
      return false;
    }
  }
  return true;
}

// A queue proc waits inside its call. The first does so on the replica's own worker, which runs the plain
// procs meanwhile. One thread cannot wait in two calls, so each further queue proc has a thread to itself.
static bool start_own_workers(dfrt_replica* replica) {
  bool needs_one = replica->factory->attach != NULL || replica->backend->needs_own_worker, is_taken = false;
  DFRT_EACH_PROCESSOR(each, replica) { needs_one |= each->stage->kind == DFRT_QUEUE; }
  if (needs_one && replica->own_worker == NULL && dfrt_replica_start_worker(replica) == NULL) return false;
  DFRT_EACH_PROCESSOR(each, replica) {
    const bool takes_queues = each->stage->kind == DFRT_QUEUE;
    each->own_worker = takes_queues && is_taken ? dfrt_replica_start_worker(replica) : replica->own_worker;
    if (needs_one && each->own_worker == NULL) return false;
    is_taken |= takes_queues;
  }
  return true;
}

bool dfrt_replica_settle(dfrt_replica* replica) {
  if (settle_kinds(replica) && dfrt_replica_is_wanted(replica) && !start_own_workers(replica))
    dfrt_replica_fail(replica, DFLOW_E_MEMORY, "the system has no thread for it", NULL);
  const bool is_settled = replica->fault.code == DFLOW_OK;
  if (!is_settled) dfrt_replica_fail_start(replica, DFLOW_STATUS_FAILED);
  return is_settled;
}

void dfrt_replica_load(dfrt_replica* replica) {
  if (dfrt_replica_is_wanted(replica) && !replica->backend->load(replica))
    dfrt_flow_fail_for_memory(replica->flow);
}
