// The flow as a whole: moving it on, and stopping it.
#include "flow/upward.h"

bool dfrt_flow_is_crowded(const dfrt_flow* flow, uint64_t more_bytes) {
  const dfrt_pool_stats pool = dfrt_pool_read_stats(flow->pool);
  return pool.used_bytes + more_bytes > pool.limit / 2;
}

static void check_end(dfrt_flow* flow) {
  if (!flow->input_domains->is_exhausted || flow->live_txns + flow->open_exceptions > flow->cancelled_txns)
    return;
  bool has_ended = flow->live_txns == 0;
  for (const dfrt_domain* domain = flow->domains; domain != NULL; domain = domain->next_of_run)
    has_ended &= domain->has_ended;
  // Only a graph that answers has cancelled transactions, and nothing else to wait for.
  const bool has_nothing_wanted = has_ended || flow->is_answering;
  if (has_ended == flow->has_ended && has_nothing_wanted == flow->has_nothing_wanted) return;
  flow->has_ended = has_ended;
  flow->has_nothing_wanted = has_nothing_wanted;
  dfrt_notify(&flow->life_signal);
  dfrt_notify(&flow->pull_signal);
}

DFRT_NOINLINE void dfrt_advance(dfrt_flow* flow) {
  if (!flow->has_started || flow->is_stopping) return;
  if (dfrt_flow_is_simple(flow) && flow->domains->waiting.count == 0) return;
  for (bool has_moved = true; has_moved;) {
    has_moved = false;
    for (dfrt_domain* domain = flow->domains; domain != NULL; domain = domain->next_of_run) {
      has_moved |= dfrt_domain_advance(domain);
      if (flow->is_stopping) return;
    }
  }
  for (dfrt_stage* stage = flow->watched; stage != NULL; stage = stage->next_watched) {
    for (uint32_t place = 0; place < stage->replica_count; place++) dfrt_schedule(&stage->replicas[place]);
  }
  if (flow->is_replacing) dfrt_notify(&flow->life_signal);
  check_end(flow);
}

void dfrt_flow_stop(dfrt_flow* flow) {
  if (flow->is_stopping) return;
  flow->is_stopping = true;
  flow->stopped_at = dfrt_now();
  flow->coarse_stopped_at = dfrt_coarse_now();
  dfrt_flow_revoke(flow);
}

DFRT_NOINLINE void dfrt_flow_fail(dfrt_flow* flow, dfrt_failure* failure) {
  if (flow->is_stopping) {
    if (failure != NULL) dfrt_post_failure(flow, DFRT_EVENT_UNSEEN, failure);
    return;
  }
  flow->failure = failure != NULL ? failure : dfrt_failure_retain(flow->spare_failure);
  flow->failure->is_fatal = true;
  dfrt_flow_stop(flow);
}

void dfrt_flow_halt(dfrt_flow* flow) {
  flow->is_halted = true;
  DFRT_EACH_STAGE(stage, flow) {
    for (uint32_t input = 0; input < stage->input_count; input++) dfrt_edge_clear(&stage->inputs[input].edge);
    DFRT_EACH(dfrt_task, task, &stage->tasks) task->is_excused = task->txn != NULL && task->txn->is_excused;
    if (stage->cross_join != NULL) dfrt_cross_join_clear(stage->cross_join);
  }
  for (uint32_t index = 0; index < flow->graph->output_count; index++) dfrt_edge_clear(&flow->outputs[index]);
  dfrt_abort_txns(flow);
  dfrt_notify(&flow->tap.signal);
  dfrt_notify(&flow->memory_signal);
  dfrt_notify(&flow->life_signal);
  dfrt_notify(&flow->pull_signal);
}
