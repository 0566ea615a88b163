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
        first->node->is_stateless || first->sessions != NULL)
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
    while (object->waiting.count > 0) free(dfrt_list_pop(&object->waiting));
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

static dfrt_list* line_of(dfrt_object* object, const dfrt_grant* grant) {
  if (grant->place == DFRT_ANY_PLACE) return &object->waiting;
  return grant->is_held ? &object->lines[grant->place].holders : &object->lines[grant->place].waiting;
}

// Lets the transaction in at this replica, unless that is full.
static bool give(dfrt_object* object, dfrt_grant* grant, uint32_t place) {
  if (grant == NULL || object->lines[place].holders.count >= concurrency_of(object)) return false;
  dfrt_list_remove(line_of(object, grant), grant);
  grant->place = place;
  grant->is_held = true;
  dfrt_list_append(line_of(object, grant), grant);
  EACH_STAGE_OF(stage, object) dfrt_mark_activation(dfrt_activation_at(stage, grant->txn));
  return true;
}

DFRT_NOINLINE void dfrt_grant_free_replicas(dfrt_object* object) {
  const dfrt_stage* first = object->stages;
  for (dfrt_grant* grant; (grant = dfrt_list_first(&object->waiting)) != NULL;) {
    for (uint32_t place = 0; place < first->replica_count; place++)
      first->backlogs[place] = object->lines[place].holders.count;
    // A cancelled transaction has given its grant back, but its call may keep the replica for ever.
    EACH_STAGE_OF(stage, object) {
      DFRT_EACH(dfrt_task, call, &stage->running) {
        DFRT_EACH_SERVED(task, call) {
          if (task->is_abandoned && task->place != DFRT_ANY_PLACE) first->backlogs[task->place] = UINT64_MAX;
        }
      }
    }
    const uint32_t place = dfrt_least_backlog(first, grant->txn);
    if (first->backlogs[place] == UINT64_MAX || !give(object, grant, place)) return;
  }
}

static void grant_next(dfrt_object* object, uint32_t place) {
  if (place != DFRT_ANY_PLACE) give(object, dfrt_list_first(&object->lines[place].waiting), place);
  dfrt_grant_free_replicas(object);
}

DFRT_NOINLINE void dfrt_request_grants(dfrt_txn* txn) {
  for (dfrt_object* object = txn->domain->objects; object != NULL; object = object->next_of_domain) {
    dfrt_grant* grant = txn->slots[object->slot] = dfrt_need(txn->flow, malloc(sizeof *grant));
    if (grant == NULL) return;
    *grant = (dfrt_grant){.txn = txn,
                          .place = dfrt_place_by_id(object->stages, &txn->meta),
                          .stages_left = object->stage_count};
    dfrt_list_append(line_of(object, grant), grant);
    grant_next(object, grant->place);
  }
}

DFRT_NOINLINE void dfrt_grant_pass(dfrt_object* object, dfrt_txn* txn) {
  dfrt_grant* grant = txn->slots[object->slot];
  if (--grant->stages_left > 0) return;
  const uint32_t place = grant->place;
  // A cancelled transaction passes without waiting for its grant.
  dfrt_list_remove(line_of(object, grant), grant);
  free(grant);
  grant_next(object, place);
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
