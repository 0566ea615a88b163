// Moves the flow on after any change, and halts it.
#include "flow/internal.h"
#include "flow/subscription.h"

#define POP(chain, item, next) ((item = (chain).first) != NULL && ((chain).first = item->next, true))

// Comes after publishing, which makes room for the first task alone, and may fail the transaction.
static void tell_subscribers(const dfrt_activation* activation) {
  dfrt_note_opening(activation->first_task);
  if (activation->txn->failure == NULL && !activation->has_failed) return;
  for (const dfrt_task* task = activation->first_task; task != NULL; task = task->next_task)
    dfrt_note_setback(task);
}

static void advance_activation(dfrt_activation* activation) {
  if (activation->txn->is_cancelled && !activation->is_abandoned) dfrt_activation_abandon(activation);
  // It stays dirty meanwhile, so that it is not in the chain when it is freed.
  if (dfrt_publish(activation)) return;
  activation->is_dirty = false;
  if (activation->stage->node->has_loop) tell_subscribers(activation);
  dfrt_activation_update(activation);
}

static void advance_stage(dfrt_stage* stage) {
  dfrt_flow* flow = stage->flow;
  if (stage->cross_join != NULL) dfrt_cross_join_advance(stage);
  if (stage->object != NULL) dfrt_grant_free_replicas(stage->object);
  if (stage->domain != NULL) {
    dfrt_stage_advance(stage);
    const bool looks_at_replicas = flow->graph->overflow != DFRT_BLOCK;
    for (uint32_t input = 0;
         (flow->order != DFRT_ORDER_RUN || looks_at_replicas) && input < stage->input_count; input++) {
      dfrt_edge* edge = &stage->inputs[input].edge;
      if (flow->order != DFRT_ORDER_RUN) {
        dfrt_edge_update(edge);
      } else if (edge->stream->sender == NULL) {
        dfrt_wake_sender(edge, NULL);
      }
    }
  }
  stage->is_dirty = false;
  if (stage->passing.count > 0 || (stage->ready.count > 0 && dfrt_is_batched(stage))) {
    dfrt_edge* obstacle = dfrt_shared_obstacle(stage);
    if (obstacle == NULL && stage->passing.count > 0) dfrt_mark_stage(stage);
    // Its reader may make room before it has noticed that there was none, and would then wake nobody.
    if (obstacle != NULL && !dfrt_is_within_shared(obstacle, 0)) dfrt_edge_set_full(obstacle, true);
  }
  dfrt_stage_note_activity(stage);
  const size_t work =
      stage->ready.count + stage->waiting_count + stage->exceptions.count + stage->running.count;
  if (stage->node->library != NULL && (work > 0 || !stage->is_simple)) dfrt_wake_stage(stage);
}

// What a batch or a deadlock waits for is spread over other stages, so these are looked at once nothing else
// moves.
static void look_at_waits(dfrt_flow* flow) {
  if (flow->is_replacing) dfrt_move_gates(flow);
  for (dfrt_stage* stage = flow->watched; stage != NULL; stage = stage->next_watched) {
    if (stage->cross_join != NULL || stage->kind == DFRT_QUEUE) dfrt_break_deadlock(stage);
    const bool was_starved = stage->is_starved;
    stage->is_starved = dfrt_is_batched(stage) && stage->waiting_count > 0 &&
                        stage->node->batch_timeout != 0 && !dfrt_may_get_more(stage);
    if (stage->is_starved && !was_starved) dfrt_wake_stage(stage);
  }
}

static void check_end(dfrt_flow* flow) {
  if (!flow->input_domains->is_exhausted || flow->live_txns + flow->open_exceptions > flow->cancelled_txns)
    return;
  bool has_finished = flow->live_txns == 0;
  for (const dfrt_domain* domain = flow->domains; domain != NULL && has_finished;
       domain = domain->next_of_flow)
    has_finished = domain->has_ended;
  const bool has_ended = has_finished && flow->abandoned_tasks == 0;
  // A graph that answers has nothing else to wait for than its transactions.
  const bool has_nothing_wanted = has_finished || flow->is_answering;
  if (has_ended == flow->has_ended && has_nothing_wanted == flow->has_nothing_wanted) return;
  flow->has_ended = has_ended;
  flow->has_nothing_wanted = has_nothing_wanted;
  dfrt_notify(&flow->life_signal);
  dfrt_wake_pullers(flow);
}

void dfrt_drain(dfrt_flow* flow) {
  while (flow->has_changes && flow->has_started && !flow->is_stopping) {
    dfrt_activation* activation;
    dfrt_stage* stage;
    dfrt_txn* txn;
    dfrt_domain* domain;
    if (POP(flow->dirty_activations, activation, next_dirty)) {
      advance_activation(activation);
    } else if (POP(flow->ended_txns, txn, next_ended)) {
      dfrt_txn_close(txn);
    } else if (POP(flow->dirty_stages, stage, next_dirty)) {
      advance_stage(stage);
    } else if (POP(flow->dirty_domains, domain, next_dirty)) {
      dfrt_domain_advance(domain);
      domain->is_dirty = false;
    } else {
      flow->has_changes = false;
      if (flow->watched != NULL) look_at_waits(flow);
      if (flow->has_generators && flow->order == DFRT_ORDER_STREAM) dfrt_free_generators(flow);
      check_end(flow);
      if (flow->is_replacing) dfrt_notify(&flow->life_signal);
    }
  }
  flow->now = 0;
}

void dfrt_flow_start(dfrt_flow* flow) {
  flow->has_started = true;
  flow->started_at = dfrt_now();
  DFRT_EACH_STAGE(stage, flow) {
    stage->since = dfrt_flow_now(flow);
    stage->activity = DFRT_LACKS_INPUT;
  }
  dfrt_mark_everything(flow);
  dfrt_mark_flow(flow);
}

static void clear_stage(dfrt_stage* stage) {
  if (stage->cross_join != NULL) dfrt_cross_join_clear(stage);
  for (uint32_t input = 0; input < stage->input_count; input++) {
    dfrt_edge* edge = &stage->inputs[input].edge;
    dfrt_discard_all(stage->flow, &edge->queue);
    edge->queued = 0;
    if (edge->stream != NULL) dfrt_edge_set_full(edge, false);
  }
  while (stage->exceptions.count > 0) dfrt_task_free(dfrt_list_pop(&stage->exceptions));
}

void dfrt_flow_halt(dfrt_flow* flow) {
  flow->is_halted = true;
  dfrt_msg_release_all(&flow->discarded);
  // Nothing is drained any more, so every activation counts as dirty, and none joins the chain while others
  // are freed.
  for (int pass = 0; pass < 2; pass++) {
    for (dfrt_domain* domain = flow->domains; domain != NULL; domain = domain->next_of_flow) {
      DFRT_EACH(dfrt_txn, txn, &domain->open) {
        for (uint32_t slot = 0; slot < domain->stage_count; slot++) {
          dfrt_activation* activation = txn->slots[slot];
          if (activation == NULL || activation == &dfrt_passed) continue;
          activation->is_dirty = true;
          if (pass == 0) continue;
          dfrt_activation_abandon(activation);
          dfrt_activation_free(activation);
        }
      }
    }
  }
  DFRT_EACH_STAGE(stage, flow) clear_stage(stage);
  // Releasing samples looks at a transaction's parents, so it comes before any is freed.
  for (dfrt_domain* domain = flow->domains; domain != NULL; domain = domain->next_of_flow) {
    DFRT_EACH(dfrt_txn, txn, &domain->open) dfrt_output_release(txn);
  }
  while (flow->held_txns.count > 0) dfrt_txn_abort(dfrt_list_first(&flow->held_txns));
  for (dfrt_domain* domain = flow->domains; domain != NULL; domain = domain->next_of_flow) {
    domain->entering = NULL;
    while (domain->open.count > 0) dfrt_txn_abort(dfrt_list_first(&domain->open));
    while (domain->waiting.count > 0) dfrt_txn_abort(dfrt_list_first(&domain->waiting));
  }
  dfrt_notify(&flow->tap.signal);
  dfrt_notify(&flow->memory_signal);
  dfrt_notify(&flow->life_signal);
  dfrt_wake_pullers(flow);
}
