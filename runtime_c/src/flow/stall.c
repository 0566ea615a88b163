// Whether an edge is empty because backpressure has stopped everything above it. Then to wait for it is
// useless to a batch, and for a junction that is itself the cause, it would be to wait for ever.
#include "flow/upward.h"

// The edge that an order's origin is waiting on, or NULL.
static const dfrt_edge* awaited_by_origin(const dfrt_domain* domain) {
  const dfrt_stage* origin = domain->origin;
  if (origin == NULL || domain->waiting.count > 0) return NULL;
  if (domain->cross_join != NULL) {
    const uint32_t input = dfrt_cross_join_missing(domain->cross_join);
    return input != UINT32_MAX ? dfrt_cross_join_edge(domain->cross_join, input) : NULL;
  }
  const dfrt_processor* processor = origin->processors;
  return processor->block == DFRT_FOR_INPUT ? &origin->inputs[processor->blocked_input].edge : NULL;
}

const dfrt_domain* dfrt_stalled_domain(const dfrt_edge* edge) {
  while (edge != NULL && edge->queue.count == 0) {
    const dfrt_domain* domain = edge->stream->domain;
    const dfrt_stage* sender = edge->stream->sender;
    if (sender == NULL) {
      if ((domain->is_exhausted && domain->waiting.count == 0) || !dfrt_domain_has_room(domain))
        return domain;
      edge = awaited_by_origin(domain);
    } else if (sender->held_count > 0 ||
               (sender->is_gated && sender->tasks.count == 0 && dfrt_stage_is_at_gate(sender))) {
      return domain;
    } else {
      const dfrt_input* missing = sender->tasks.count == 0 ? dfrt_join_missing(sender) : NULL;
      edge = missing != NULL ? &missing->edge : NULL;
    }
  }
  return NULL;
}

static bool feeds(const dfrt_domain* above, const dfrt_domain* domain) {
  if (above == domain) return true;
  for (uint32_t input = 0; domain->origin != NULL && input < domain->origin->input_count; input++) {
    const dfrt_edge* edge = domain->cross_join != NULL ? dfrt_cross_join_edge(domain->cross_join, input)
                                                       : &domain->origin->inputs[input].edge;
    if (feeds(above, edge->stream->domain)) return true;
  }
  return false;
}

bool dfrt_is_stalled_behind(const dfrt_edge* awaited, const dfrt_edge* full) {
  if (full->queue.count < full->capacity) return false;
  const dfrt_domain* stalled = dfrt_stalled_domain(awaited);
  return stalled != NULL && feeds(stalled, full->stream->domain);
}
