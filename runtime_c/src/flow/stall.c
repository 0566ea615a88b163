// Whether an edge is empty because backpressure has stopped everything above it. Then to wait for it is
// useless to a batch, and for a junction that is itself the cause, it would be to wait for ever.
#include "internal.h"

// The edge that an order's origin is waiting on, or NULL.
static const dfrt_edge* awaited_by_origin(const dfrt_order* order) {
  const dfrt_stage* origin = order->origin;
  if (origin == NULL || order->waiting.count > 0) return NULL;
  if (order->junction != NULL) {
    const uint32_t input = dfrt_junction_missing(order->junction);
    return input != UINT32_MAX ? dfrt_junction_edge(order->junction, input) : NULL;
  }
  const dfrt_processor* processor = origin->processors;
  return processor->block == DFRT_FOR_INPUT ? &origin->inputs[processor->blocked_input].edge : NULL;
}

const dfrt_order* dfrt_stalled_order(const dfrt_edge* edge) {
  while (edge != NULL && edge->queue.count == 0) {
    const dfrt_order* order = edge->stream->order;
    const dfrt_stage* sender = edge->stream->sender;
    if (sender == NULL) {
      if ((order->is_exhausted && order->waiting.count == 0) || !dfrt_order_has_room(order)) return order;
      edge = awaited_by_origin(order);
    } else if (sender->held_count > 0 ||
               (sender->is_gated && sender->tasks.count == 0 && dfrt_stage_is_at_gate(sender))) {
      return order;
    } else {
      const dfrt_input* missing = sender->tasks.count == 0 ? dfrt_aligner_missing(sender) : NULL;
      edge = missing != NULL ? &missing->edge : NULL;
    }
  }
  return NULL;
}

static bool feeds(const dfrt_order* above, const dfrt_order* order) {
  if (above == order) return true;
  for (uint32_t input = 0; order->origin != NULL && input < order->origin->input_count; input++) {
    const dfrt_edge* edge = order->junction != NULL ? dfrt_junction_edge(order->junction, input)
                                                    : &order->origin->inputs[input].edge;
    if (feeds(above, edge->stream->order)) return true;
  }
  return false;
}

bool dfrt_is_stalled_behind(const dfrt_edge* awaited, const dfrt_edge* full) {
  if (full->queue.count < full->capacity) return false;
  const dfrt_order* stalled = dfrt_stalled_order(awaited);
  return stalled != NULL && feeds(stalled, full->stream->order);
}
