// An object whose procs feed each other, as in slot.get(slow(slot.put(x))), keeps state for one transaction
// between them. So it is granted to one transaction at a time, or to `concurrency` of them.
//
// Every such object is granted in the order of admission. So the oldest transaction holds all that it needs,
// and two cannot each hold an object that the other is waiting for.
#include "flow/internal.h"

#define EACH_STAGE_OF(stage, object)                                                     \
  for (dfrt_stage* stage = (object)->stages; stage != NULL; stage = stage->next_of_node) \
    if (stage->object == (object))

// Follows the outputs of the node's stages down the domain, but not through a window.
static bool feeds_itself(const dfrt_stage* first) {
  dfrt_flow* flow = first->flow;
  const uint64_t visit = ++flow->visit;
  const dfrt_stage* next_own = first;
  for (const dfrt_stage* stage = first; next_own != NULL; stage++) {
    const bool is_own = stage == next_own;
    if (is_own) next_own = stage->next_of_node;
    if (stage->domain != first->domain || stage->kind == DFRT_WINDOW) continue;
    bool is_reached = false;
    for (uint32_t input = 0; input < stage->input_count; input++)
      is_reached |= stage->inputs[input].edge.stream->visit == visit;
    if (is_own && is_reached) return true;
    for (uint32_t output = 0; (is_own || is_reached) && output < stage->desc->output_count; output++)
      stage->outputs[output].visit = visit;
  }
  return false;
}

void dfrt_find_objects(dfrt_domain* domain) {
  const uint64_t visit = ++domain->flow->visit;
  DFRT_EACH_STAGE(first, domain->flow) {
    if (first->domain != domain || first->visit == visit || !first->is_one_of_several ||
        first->node->is_stateless)
      continue;
    dfrt_object* object =
        feeds_itself(first)
            ? dfrt_need(domain->flow,
                        calloc(1, sizeof *object + first->replica_count * sizeof(struct dfrt_line)))
            : NULL;
    for (dfrt_stage* stage = first; stage != NULL; stage = stage->next_of_node) {
      if (stage->domain != domain) continue;
      stage->visit = visit;
      if ((stage->object = object) != NULL) object->stage_count++;
    }
    if (object == NULL) continue;
    object->stages = first;
    object->slot = domain->slot_count++;
    object->next_of_domain = domain->objects;
    domain->objects = object;
  }
}

void dfrt_free_objects(dfrt_domain* domain) {
  for (dfrt_object* object; (object = domain->objects) != NULL; free(object)) {
    domain->objects = object->next_of_domain;
    for (struct dfrt_line* line = object->lines; line < object->lines + object->stages->replica_count;
         line++) {
      while (line->holders.count > 0) free(dfrt_list_pop(&line->holders));
      while (line->waiting.count > 0) free(dfrt_list_pop(&line->waiting));
    }
  }
}

static uint32_t concurrency_of(const dfrt_object* object) {
  return (uint32_t)dfrt_larger(object->stages->node->concurrency, 1);
}

static void grant_next(dfrt_object* object, struct dfrt_line* line) {
  if (line->waiting.count == 0 || line->holders.count >= concurrency_of(object)) return;
  dfrt_grant* grant = dfrt_list_pop(&line->waiting);
  grant->is_held = true;
  dfrt_list_append(&line->holders, grant);
  EACH_STAGE_OF(stage, object) dfrt_mark_activation(dfrt_activation_at(stage, grant->txn));
}

DFRT_NOINLINE void dfrt_request_grants(dfrt_txn* txn) {
  for (dfrt_object* object = txn->domain->objects; object != NULL; object = object->next_of_domain) {
    dfrt_grant* grant = txn->slots[object->slot] = dfrt_need(txn->flow, malloc(sizeof *grant));
    if (grant == NULL) return;
    const uint32_t place = dfrt_place_by_id(object->stages, &txn->meta);
    *grant = (dfrt_grant){
        .txn = txn,
        .place = place != DFRT_ANY_PLACE ? place : (uint32_t)(txn->sequence % object->stages->replica_count),
        .stages_left = object->stage_count};
    dfrt_list_append(&object->lines[grant->place].waiting, grant);
    grant_next(object, &object->lines[grant->place]);
  }
}

DFRT_NOINLINE void dfrt_grant_pass(dfrt_object* object, dfrt_txn* txn) {
  dfrt_grant* grant = txn->slots[object->slot];
  if (--grant->stages_left > 0) return;
  struct dfrt_line* line = &object->lines[grant->place];
  // A cancelled transaction passes without waiting for its grant.
  dfrt_list_remove(grant->is_held ? &line->holders : &line->waiting, grant);
  free(grant);
  grant_next(object, line);
}

bool dfrt_object_lets_more_in(const dfrt_stage* stage) {
  const dfrt_object* object = stage->object;
  for (const struct dfrt_line* line = object->lines; line < object->lines + stage->replica_count; line++) {
    if (line->holders.count < concurrency_of(object)) return true;
    DFRT_EACH(dfrt_grant, grant, &line->holders) {
      const dfrt_activation* activation = grant->txn->slots[stage->slot];
      if (activation == NULL || !activation->is_cut) return true;
    }
  }
  return false;
}
