// New code for a node that is serving.
//
// A second replica set starts beside the first. Once it is ready, the node's stages are gated: each reads to
// the end of the last transaction that any of them has begun, and no further. When their tasks are done, the
// sets change places, so that no transaction meets both.
#include "local/dispatch.h"
#include "local/fusion.h"
#include "local/inline_call.h"
#include "local/life_cycle.h"
#include "run/exchange.h"
#include "run/replica_set.h"

static void free_closed_sets(dfrt_run* run) {
  for (dfrt_replica_set *set = dfrt_list_first(&run->replica_sets), *next; set != NULL; set = next) {
    next = (dfrt_replica_set*)set->link.next;
    if (!set->is_dismissed || set->live_count > 0) continue;
    dfrt_list_remove(&run->replica_sets, set);
    dfrt_replica_set_free(set);
  }
  dfrt_reap_threads(&run->scheduler);
}

static dflow_code begin(dfrt_run* run, uint32_t index, const dfrt_graph_desc* graph) {
  if (!run->flow.has_started || run->flow.is_stopping) return DFLOW_E_CLOSED;
  dfrt_stage* stages = run->serving[index]->stages;
  for (const dfrt_stage* stage = stages; stage != NULL; stage = stage->next_of_node) {
    if (stage->kind != DFRT_PLAIN) return DFLOW_E_GRAPH_SHAPE;
  }
  dfrt_replica_set* set = run->replacement.successor = dfrt_replica_set_create(run, graph, index, stages);
  if (set == NULL) return DFLOW_E_MEMORY;
  dfrt_list_append(&run->replica_sets, set);
  run->flow.is_replacing = true;
  DFRT_EACH_REPLICA(replica, set) dfrt_replica_load(replica);
  return DFLOW_OK;
}

dflow_code dfrt_replace_begin(dfrt_run* run, uint32_t index, const dfrt_graph_desc* graph) {
  dfrt_acquire(&run->flow.lock);
  const dflow_code code = begin(run, index, graph);
  dfrt_unlock(&run->flow.lock);
  return code;
}

static bool is_gated(const dfrt_replica_set* set) { return set->stages->gate != DFRT_OPEN_GATE; }

static void set_gates(dfrt_replica_set* serving, bool is_closed) {
  dfrt_run* run = dfrt_run_of(serving->replicas->flow);
  if (is_gated(serving) == is_closed) return;
  dfrt_set_gates(serving->stages, is_closed);
  if (run->executors != NULL) run->executors->stop_forwarding(serving->stages);
  // Lift the backpressure of unread samples, which could keep a transaction from passing the node.
  (is_closed ? dfrt_begin_wait : dfrt_end_wait)(&run->flow, DFRT_DRAINER);
}

static bool is_drained(const dfrt_replica_set* set) {
  for (const dfrt_stage* stage = set->stages; stage != NULL; stage = stage->next_of_node) {
    if (!dfrt_stage_is_drained(stage)) return false;
  }
  for (uint32_t place = 0; place < set->count; place++) {
    if (set->replicas[place].worker != NULL) return false;
  }
  return true;
}

static void change_places(dfrt_replica_set* predecessor, dfrt_replica_set* successor) {
  dfrt_fusion_end(successor->stages);
  if (successor->stages->sessions != NULL) dfrt_sessions_forget(successor->stages);
  dfrt_restart_timings(successor->replicas->timings);
  dfrt_replica_set_install(successor);
  dfrt_replica_set_serve(successor);
  dfrt_find_inline_calls(successor->replicas->flow);
  DFRT_EACH_REPLICA(replica, successor) {
    const dfrt_replica* former = &predecessor->replicas[replica->place];
    replica->is_suspended = former->is_suspended;
    replica->calls = former->calls;
    replica->errors = former->errors;
    replica->retries = former->retries;
    replica->dropped = former->dropped;
    DFRT_EACH_PROCESSOR(each, replica) dfrt_processor_rest(each);
  }
  dfrt_replica_set_dismiss(predecessor);
  set_gates(successor, false);
}

// True when there is nothing left to wait for.
static bool advance(dfrt_run* run) {
  dfrt_replacement* replacement = &run->replacement;
  dfrt_replica_set* successor = replacement->successor;
  dfrt_replica_set* serving = run->serving[successor->replicas->index];
  if (replacement->predecessor != NULL) return replacement->predecessor->live_count == 0;
  set_gates(serving, successor->starting_count == 0 && successor->failure == NULL);
  if (is_gated(serving) && !run->flow.is_stopping && is_drained(serving)) {
    change_places(replacement->predecessor = serving, successor);
    return serving->live_count == 0;
  }
  return successor->failure != NULL;
}

dflow_code dfrt_await_replacement(dfrt_run* run, double timeout, dfrt_failure** failure) {
  const int64_t deadline = dfrt_deadline_in(timeout);
  dflow_code code = DFLOW_OK;
  dfrt_acquire(&run->flow.lock);
  while (code == DFLOW_OK && (run->flow.is_stopping || !advance(run))) {
    if (run->flow.is_stopping) {
      code = DFLOW_E_CLOSED;
    } else if (!dfrt_wait(&run->flow.life_signal, &run->flow.lock, deadline)) {
      code = DFLOW_E_TIMEOUT;
    }
  }
  *failure = code == DFLOW_OK ? dfrt_failure_retain(run->replacement.successor->failure) : NULL;
  dfrt_unlock(&run->flow.lock);
  return *failure != NULL ? (*failure)->code : code;
}

bool dfrt_replace_end(dfrt_run* run) {
  dfrt_acquire(&run->flow.lock);
  const dfrt_replacement ended = run->replacement;
  run->replacement = (dfrt_replacement){0};
  run->flow.is_replacing = false;
  if (ended.successor != NULL && ended.predecessor == NULL && !run->flow.is_stopping) {
    dfrt_replica_set_dismiss(ended.successor);
    set_gates(run->serving[ended.successor->replicas->index], false);
  }
  if (!run->flow.is_stopping) free_closed_sets(run);
  dfrt_unlock(&run->flow.lock);
  return ended.predecessor != NULL;
}

bool dfrt_is_in_use(dfrt_run* run, const dfrt_node_desc* desc) {
  bool is_in_use = false;
  dfrt_acquire(&run->flow.lock);
  DFRT_EACH(dfrt_replica_set, set, &run->replica_sets) is_in_use |= set->replicas->desc == desc;
  dfrt_unlock(&run->flow.lock);
  return is_in_use;
}
