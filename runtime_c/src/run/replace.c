// New code for a node that is serving.
//
// A second team starts beside the first. Once it is ready, the node's stages are gated: each reads to the end
// of the last transaction that any of them has begun, and no further. When their tasks are done, the teams
// change places, so that no transaction meets both.
#include "internal.h"

bool dfrt_stage_is_at_gate(const dfrt_stage* stage) {
  if (stage->txn != NULL || dfrt_stage_expects_forwarded_calls(stage)) return false;
  for (const dfrt_stage* other = stage->replicas->set->stages; other != NULL; other = other->next_of_node) {
    const uint64_t begun = other->txn != NULL ? other->txn->sequence : other->last_sequence;
    if (other->inputs->edge.stream->domain == stage->inputs->edge.stream->domain &&
        begun > stage->last_sequence)
      return false;
  }
  return true;
}

void dfrt_replica_set_fail(dfrt_replica_set* set, dfrt_failure* failure) {
  dfrt_run* run = set->replicas->run;
  dfrt_replacement* replacement = &run->replacement;
  if (failure == NULL || run->serving[set->replicas->index] == set) {
    dfrt_run_fail(run, failure);
  } else if (set == replacement->successor && !set->is_dismissed && replacement->failure == NULL) {
    replacement->failure = failure;
    dfrt_replica_set_dismiss(set);
    dfrt_notify(&run->life_signal);
  } else {
    dfrt_failure_release(failure);
  }
}

static void free_closed_sets(dfrt_run* run) {
  for (dfrt_replica_set *set = dfrt_list_first(&run->replica_sets), *next; set != NULL; set = next) {
    next = (dfrt_replica_set*)set->link.next;
    if (!set->is_dismissed || set->live_count > 0) continue;
    dfrt_list_remove(&run->replica_sets, set);
    dfrt_replica_set_free(set);
  }
  dfrt_reap_workers(run);
}

static dflow_code begin(dfrt_run* run, uint32_t index, const dfrt_graph_desc* graph) {
  if (!run->has_started || run->is_stopping) return DFLOW_E_CLOSED;
  dfrt_stage* stages = run->serving[index]->stages;
  for (const dfrt_stage* stage = stages; stage != NULL; stage = stage->next_of_node) {
    if (stage->kind != DFRT_PLAIN) return DFLOW_E_GRAPH_SHAPE;
  }
  dfrt_replica_set* set = run->replacement.successor = dfrt_replica_set_create(run, graph, index, stages);
  if (set == NULL) return DFLOW_E_MEMORY;
  dfrt_list_append(&run->replica_sets, set);
  run->live_replicas += set->count;
  dfrt_replica_set_load(set);
  return DFLOW_OK;
}

dflow_code dfrt_replace_begin(dfrt_run* run, uint32_t index, const dfrt_graph_desc* graph) {
  dfrt_acquire(&run->lock);
  const dflow_code code = begin(run, index, graph);
  dfrt_unlock(&run->lock);
  return code;
}

static void set_gates(dfrt_replica_set* serving, bool is_gated) {
  dfrt_run* run = serving->replicas->run;
  if (serving->stages->is_gated == is_gated) return;
  for (dfrt_stage* stage = serving->stages; stage != NULL; stage = stage->next_of_node)
    stage->is_gated = is_gated;
  dfrt_chain_close(serving->stages);
  // Samples that nobody pulls must not keep a transaction from its end.
  if (is_gated) {
    dfrt_add_waiter_behind(run);
  } else {
    run->waiters_behind--;
  }
  DFRT_EACH_REPLICA(replica, serving) dfrt_schedule(replica);
  dfrt_advance(run);
}

static bool is_drained(const dfrt_replica_set* set) {
  for (const dfrt_stage* stage = set->stages; stage != NULL; stage = stage->next_of_node) {
    if (stage->tasks.count > 0 || !dfrt_stage_is_at_gate(stage)) return false;
  }
  for (uint32_t place = 0; place < set->count; place++) {
    if (set->replicas[place].worker != NULL) return false;
  }
  return true;
}

static void change_places(dfrt_replica_set* predecessor, dfrt_replica_set* successor) {
  dfrt_fusion_end(successor->stages);
  dfrt_restart_timings(&successor->replicas->run->timings[successor->replicas->index]);
  dfrt_replica_set_install(successor);
  dfrt_replica_set_serve(successor);
  dfrt_find_inline_calls(successor->replicas->run);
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
  set_gates(serving, successor->starting_count == 0 && replacement->failure == NULL);
  if (serving->stages->is_gated && !run->is_stopping && is_drained(serving)) {
    change_places(replacement->predecessor = serving, successor);
    return serving->live_count == 0;
  }
  return replacement->failure != NULL;
}

dflow_code dfrt_await_replacement(dfrt_run* run, double timeout, dfrt_failure** failure) {
  const int64_t deadline = dfrt_deadline_in(timeout);
  dflow_code code = DFLOW_OK;
  dfrt_acquire(&run->lock);
  while (code == DFLOW_OK && (run->is_stopping || !advance(run))) {
    if (run->is_stopping) {
      code = DFLOW_E_CLOSED;
    } else if (!dfrt_wait(&run->life_signal, &run->lock, deadline)) {
      code = DFLOW_E_TIMEOUT;
    }
  }
  *failure = code == DFLOW_OK ? dfrt_failure_retain(run->replacement.failure) : NULL;
  dfrt_unlock(&run->lock);
  return *failure != NULL ? (*failure)->code : code;
}

bool dfrt_replace_end(dfrt_run* run) {
  dfrt_acquire(&run->lock);
  const dfrt_replacement ended = run->replacement;
  run->replacement = (dfrt_replacement){0};
  dfrt_failure_release(ended.failure);
  if (ended.successor != NULL && ended.predecessor == NULL && !run->is_stopping) {
    dfrt_replica_set_dismiss(ended.successor);
    set_gates(run->serving[ended.successor->replicas->index], false);
  }
  if (!run->is_stopping) free_closed_sets(run);
  dfrt_unlock(&run->lock);
  return ended.predecessor != NULL;
}

bool dfrt_is_in_use(dfrt_run* run, const dfrt_node_desc* desc) {
  bool is_in_use = false;
  dfrt_acquire(&run->lock);
  DFRT_EACH(dfrt_replica_set, set, &run->replica_sets) is_in_use |= set->replicas->desc == desc;
  dfrt_unlock(&run->lock);
  return is_in_use;
}
