// New code for a node that is serving.
//
// A second team starts beside the first. Once it is ready, the node's stages are gated: each reads to the end
// of the last transaction that any of them has begun, and no further. When their tasks are done, the teams
// change places, so that no transaction meets both.
#include "internal.h"

bool dfrt_stage_is_at_gate(const dfrt_stage* stage) {
  if (stage->txn != NULL || dfrt_stage_expects_trips(stage)) return false;
  for (const dfrt_stage* other = stage->nodes->team->stages; other != NULL; other = other->next_of_node) {
    const uint64_t begun = other->txn != NULL ? other->txn->sequence : other->last_sequence;
    if (other->inputs->edge.stream->order == stage->inputs->edge.stream->order &&
        begun > stage->last_sequence)
      return false;
  }
  return true;
}

void dfrt_team_fail(dfrt_team* team, dfrt_failure* failure) {
  dfrt_run* run = team->nodes->run;
  dfrt_replacement* replacement = &run->replacement;
  if (failure == NULL || run->serving[team->nodes->index] == team) {
    dfrt_run_fail(run, failure);
  } else if (team == replacement->successor && !team->is_dismissed && replacement->failure == NULL) {
    replacement->failure = failure;
    dfrt_team_dismiss(team);
    dfrt_notify(&run->life_signal);
  } else {
    dfrt_failure_release(failure);
  }
}

static void free_closed_teams(dfrt_run* run) {
  for (dfrt_team *team = dfrt_list_first(&run->teams), *next; team != NULL; team = next) {
    next = (dfrt_team*)team->link.next;
    if (!team->is_dismissed || team->live_count > 0) continue;
    dfrt_list_remove(&run->teams, team);
    dfrt_team_free(team);
  }
  dfrt_reap_workers(run);
}

static dflow_code begin(dfrt_run* run, uint32_t index, const dfrt_graph_desc* graph) {
  if (!run->has_started || run->is_stopping) return DFLOW_E_CLOSED;
  dfrt_stage* stages = run->serving[index]->stages;
  for (const dfrt_stage* stage = stages; stage != NULL; stage = stage->next_of_node) {
    if (stage->kind != DFRT_PLAIN) return DFLOW_E_GRAPH_SHAPE;
  }
  dfrt_team* team = run->replacement.successor = dfrt_team_create(run, graph, index, stages);
  if (team == NULL) return DFLOW_E_MEMORY;
  dfrt_list_append(&run->teams, team);
  run->live_nodes += team->count;
  dfrt_team_load(team);
  return DFLOW_OK;
}

dflow_code dfrt_replace_begin(dfrt_run* run, uint32_t index, const dfrt_graph_desc* graph) {
  dfrt_acquire(&run->lock);
  const dflow_code code = begin(run, index, graph);
  dfrt_unlock(&run->lock);
  return code;
}

static void set_gates(dfrt_team* serving, bool is_gated) {
  dfrt_run* run = serving->nodes->run;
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
  DFRT_EACH_REPLICA(node, serving) dfrt_schedule(node);
  dfrt_advance(run);
}

static bool is_drained(const dfrt_team* team) {
  for (const dfrt_stage* stage = team->stages; stage != NULL; stage = stage->next_of_node) {
    if (stage->tasks.count > 0 || !dfrt_stage_is_at_gate(stage)) return false;
  }
  for (uint32_t place = 0; place < team->count; place++) {
    if (team->nodes[place].worker != NULL) return false;
  }
  return true;
}

static void change_places(dfrt_team* predecessor, dfrt_team* successor) {
  dfrt_fusion_end(successor->stages);
  dfrt_restart_timings(&successor->nodes->run->timings[successor->nodes->index]);
  dfrt_team_install(successor);
  dfrt_team_serve(successor);
  dfrt_find_relays(successor->nodes->run);
  DFRT_EACH_REPLICA(node, successor) {
    const dflow_node* former = &predecessor->nodes[node->place];
    node->is_suspended = former->is_suspended;
    node->calls = former->calls;
    node->errors = former->errors;
    node->retries = former->retries;
    node->dropped = former->dropped;
    DFRT_EACH_PROCESSOR(each, node) dfrt_processor_rest(each);
  }
  dfrt_team_dismiss(predecessor);
  set_gates(successor, false);
}

// True when there is nothing left to wait for.
static bool advance(dfrt_run* run) {
  dfrt_replacement* replacement = &run->replacement;
  dfrt_team* successor = replacement->successor;
  dfrt_team* serving = run->serving[successor->nodes->index];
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
    dfrt_team_dismiss(ended.successor);
    set_gates(run->serving[ended.successor->nodes->index], false);
  }
  if (!run->is_stopping) free_closed_teams(run);
  dfrt_unlock(&run->lock);
  return ended.predecessor != NULL;
}

bool dfrt_is_in_use(dfrt_run* run, const dfrt_node_desc* desc) {
  bool is_in_use = false;
  dfrt_acquire(&run->lock);
  DFRT_EACH(dfrt_team, team, &run->teams) is_in_use |= team->nodes->desc == desc;
  dfrt_unlock(&run->lock);
  return is_in_use;
}
