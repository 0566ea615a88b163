// How long each stage has worked, or waited for input or room. Waits are read off the coarse clock, which is
// five times cheaper than the precise one, and whose errors cancel in a sum.
#include "flow/internal.h"

// A queue proc that has had more on another input is taken to be joining them.
static bool lags_behind(const dfrt_stage* stage, uint32_t awaited) {
  for (uint32_t input = 0; input < stage->input_count; input++) {
    if (stage->inputs[input].edge.stream->messages > stage->inputs[awaited].edge.stream->messages)
      return true;
  }
  return false;
}

static dfrt_activity activity_of_origin(const dfrt_stage* stage) {
  if (stage->awaited_input != DFRT_NO_INPUT)
    return lags_behind(stage, stage->awaited_input) ? DFRT_LACKS_PARTNER : DFRT_LACKS_INPUT;
  const bool may_drop = stage->kind == DFRT_SOURCE && stage->flow->graph->overflow != DFRT_BLOCK;
  if (stage->awaits_room || (stage->own_domain.waiting.count > 0 && !may_drop)) return DFRT_LACKS_ROOM;
  return stage->own_domain.is_exhausted ? DFRT_LACKS_INPUT : DFRT_WORKS;
}

static dfrt_activity activity_of(const dfrt_stage* stage) {
  if (dfrt_is_origin(stage)) return activity_of_origin(stage);
  if (stage->running.count > 0 && !stage->desc->is_generator) return DFRT_WORKS;
  // Tasks that wait for a batch to fill are no work yet.
  const bool has_work =
      stage->running.count + stage->ready.count + (dfrt_is_batched(stage) ? 0 : stage->waiting_count) > 0;
  // This runs after every change, and an event loop may have thousands of calls, so its oldest stand for all.
  const size_t calls = stage->node->has_loop ? stage->replica_count : SIZE_MAX;
  if (dfrt_stage_obstacle_among(stage, calls) != NULL &&
      (!has_work || stage->running.count > 0 || stage->flow->order == DFRT_ORDER_RUN ||
       dfrt_shared_obstacle(stage) != NULL))
    return DFRT_LACKS_ROOM;
  if (has_work) return DFRT_WORKS;
  return stage->input_count > 1 && dfrt_awaited_input(stage) != DFRT_NO_INPUT ? DFRT_LACKS_PARTNER
                                                                              : DFRT_LACKS_INPUT;
}

void dfrt_stage_note_activity(dfrt_stage* stage) {
  const dfrt_activity activity = activity_of(stage);
  if (activity != stage->activity) dfrt_stage_set_activity(stage, activity, dfrt_flow_now(stage->flow));
}
