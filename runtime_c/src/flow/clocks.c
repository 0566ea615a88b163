// How long each stage has worked, or waited for input or room, and how long the flow has had work. Waits are
// read off the coarse clock, which is five times cheaper and whose errors cancel in a sum.
#include "flow/upward.h"

uint32_t dfrt_awaited_input(const dfrt_stage* stage) {
  if (stage->processors->block == DFRT_FOR_INPUT) return stage->processors->blocked_input;
  if (stage->kind != DFRT_PLAIN && stage->kind != DFRT_MERGE) return UINT32_MAX;
  if (stage->cross_join != NULL) return dfrt_cross_join_missing(stage->cross_join);
  const dfrt_input* missing = dfrt_join_missing(stage);
  return missing != NULL && dfrt_join_oldest(stage) != NULL ? (uint32_t)(missing - stage->inputs)
                                                            : UINT32_MAX;
}

// A queue proc that has had more on another input is taken to be joining them.
static bool lags_behind(const dfrt_stage* stage, uint32_t awaited) {
  for (uint32_t input = 0; input < stage->input_count; input++) {
    if (stage->inputs[input].edge.stream->messages > stage->inputs[awaited].edge.stream->messages)
      return true;
  }
  return false;
}

static dfrt_activity activity_of_origin(const dfrt_stage* stage) {
  const dfrt_processor* processor = stage->processors;
  if (processor->block == DFRT_FOR_INPUT)
    return lags_behind(stage, processor->blocked_input) ? DFRT_LACKS_PARTNER : DFRT_LACKS_INPUT;
  const bool is_held = !processor->is_in_code && stage->own_domain.waiting.count > 0 &&
                       (stage->kind == DFRT_QUEUE || stage->flow->graph->overflow == DFRT_BLOCK);
  if (is_held || processor->block == DFRT_FOR_ROOM) return DFRT_LACKS_ROOM;
  return stage->own_domain.is_exhausted ? DFRT_LACKS_INPUT : DFRT_WORKS;
}

static dfrt_activity activity_of(const dfrt_stage* stage) {
  if (dfrt_is_origin(stage)) return activity_of_origin(stage);
  if (stage->held_count > 0) return DFRT_LACKS_ROOM;
  // Tasks that wait for a batch to fill are no work yet.
  const size_t lingering = stage->replicas->desc->batch_size > 0 ? stage->waiting_tasks : 0;
  if (stage->tasks.count > lingering || dfrt_join_missing(stage) == NULL) return DFRT_WORKS;
  return stage->input_count > 1 && dfrt_awaited_input(stage) != UINT32_MAX ? DFRT_LACKS_PARTNER
                                                                           : DFRT_LACKS_INPUT;
}

void dfrt_stage_change_activity(dfrt_stage* stage, dfrt_activity activity, int64_t now) {
  stage->time_spent[stage->activity] += now - stage->since;
  stage->activity = activity;
  stage->since = now;
}

void dfrt_stage_note_activity(dfrt_stage* stage) {
  if (!stage->flow->is_stopping) dfrt_stage_set_activity(stage, activity_of(stage));
}

void dfrt_start_clocks(dfrt_flow* flow) {
  const int64_t now = dfrt_coarse_now();
  flow->started_at = dfrt_now();
  for (dfrt_stage* stage = flow->stages; stage < flow->stages + flow->graph->call_count; stage++) {
    stage->since = now;
    stage->activity = activity_of(stage);
  }
}

void dfrt_note_load(const dfrt_domain* domain) {
  dfrt_flow* flow = domain->flow;
  // A source may make millions a second. The coarse clock lags, and must not turn time back.
  int64_t now = flow->is_stopping        ? flow->stopped_at
                : domain->origin != NULL ? dfrt_coarse_now()
                                         : dfrt_now();
  if (now < flow->load_changed_at) now = flow->load_changed_at;
  if (now < flow->started_at) now = flow->started_at;
  if (flow->live_txns == 0) flow->active_ns += now - flow->load_changed_at;
  if (flow->first_loaded_at == 0) flow->first_loaded_at = now;
  flow->load_changed_at = now;
}
