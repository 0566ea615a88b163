// Who waits for whom. This tells a batch when it is useless to wait for more, and finds the deadlocks that
// bounded queues cause where domains meet.
//
// Such a deadlock is a cycle: a stage waits for an input, whose sender waits for room, on an edge whose
// reader waits in turn, and so on back to the first stage. It is broken as in a Kahn process network, by
// letting the least loaded full edge on it hold more. What that edge then buffers counts against the memory
// limit.
#include <stdio.h>
#include <string.h>

#include "flow/internal.h"

uint32_t dfrt_awaited_input(const dfrt_stage* stage) {
  uint64_t trans_id;
  if (stage->kind == DFRT_QUEUE) return stage->awaited_input;
  if (stage->awaiting.count > 0) return dfrt_missing_input(dfrt_list_first(&stage->awaiting));
  return stage->cross_join != NULL ? dfrt_cross_join_missing(stage, &trans_id) : DFRT_NO_INPUT;
}

bool dfrt_awaited_id(const dfrt_stage* stage, uint64_t* trans_id) {
  const dfrt_task* task = dfrt_list_first(&stage->waiting);
  const dfrt_activation* first = dfrt_list_first(stage->awaiting.count > 0  ? &stage->awaiting
                                                 : stage->blocked.count > 0 ? &stage->blocked
                                                                            : &stage->ready);
  const dfrt_txn* txn = first != NULL ? first->txn : task != NULL ? task->txn : NULL;
  if (txn == NULL)
    return stage->cross_join != NULL && dfrt_cross_join_missing(stage, trans_id) != DFRT_NO_INPUT;
  *trans_id = txn->meta.trans_id;
  return !txn->is_flush_marker;
}

// Whether a call of the stage is running, or a generator is free to go on.
static bool is_working(const dfrt_stage* stage) {
  DFRT_EACH(dfrt_task, task, &stage->running) {
    if (!task->has_yielded || dfrt_task_may_resume(task)) return true;
  }
  return false;
}

// Generators that wait for room hold their replicas, and a task that needs one replica may need one of those.
static bool has_call_for_a_replica(const dfrt_stage* stage) {
  const size_t waiting = stage->running.count > 0 ? stage->waiting.count : stage->waiting_count;
  return !dfrt_runs_all_it_can(stage) && stage->ready.count + waiting > 0;
}

const dfrt_edge* dfrt_stage_obstacle_among(const dfrt_stage* stage, size_t calls) {
  if (dfrt_is_origin(stage)) {
    const bool may_drop = stage->kind == DFRT_SOURCE && stage->flow->graph->overflow != DFRT_BLOCK;
    return (stage->own_domain.waiting.count > 0 || stage->awaits_room) && !may_drop
               ? dfrt_domain_obstacle(&stage->own_domain)
               : NULL;
  }
  const dfrt_edge* edge = dfrt_shared_obstacle(stage);
  if (edge != NULL) return edge;
  if (stage->flow->order == DFRT_ORDER_RUN) {
    DFRT_EACH_OUTPUT_EDGE(each, stage) {
      if (each->kind == DFRT_TO_STAGE && each->is_full &&
          stage->blocked.count + stage->running.count + stage->waiting_count == 0)
        return each;
    }
    const dfrt_task* waiting = dfrt_list_first(&stage->waiting);
    for (uint32_t place = 0; waiting == NULL && stage->waiting_count > 0; place++)
      waiting = dfrt_list_first(&stage->pinned[place]);
    if (waiting != NULL && (edge = dfrt_own_obstacle(stage, waiting->txn)) != NULL) return edge;
  }
  DFRT_EACH(dfrt_task, task, &stage->running) {
    if (calls-- == 0) break;
    if (task->has_yielded && task->activation != NULL && (edge = dfrt_own_obstacle(stage, task->txn)) != NULL)
      return edge;
  }
  const dfrt_activation* first = dfrt_list_first(&stage->blocked);
  return first != NULL && first->need == DFRT_NEEDS_ROOM ? dfrt_own_obstacle(stage, first->txn) : NULL;
}

const dfrt_edge* dfrt_stage_obstacle(const dfrt_stage* stage) {
  return dfrt_stage_obstacle_among(stage, SIZE_MAX);
}

// ---- Whether more can come

static bool may_deliver(const dfrt_edge* edge, uint64_t visit);

static bool may_receive(const dfrt_stage* stage, uint64_t visit) {
  const dfrt_activation* blocked = dfrt_list_first(&stage->blocked);
  if (stage->object != NULL && !dfrt_object_lets_more_in(stage)) return false;
  if (stage->flow->order == DFRT_ORDER_RUN && blocked != NULL) return false;
  const uint32_t missing =
      stage->awaiting.count > 0 ? dfrt_missing_input(dfrt_list_first(&stage->awaiting)) : 0;
  if (stage->cross_join != NULL && stage->awaiting.count > 0)
    return may_deliver(&stage->inlets[missing], visit);
  return missing == DFRT_NO_INPUT || may_deliver(&stage->inputs[missing].edge, visit);
}

static bool may_enter(dfrt_domain* domain, uint64_t visit) {
  const dfrt_stage* origin = domain->origin;
  if (domain->visit == visit || domain->entering != NULL) return domain->entering != NULL;
  domain->visit = visit;
  if (dfrt_admission_is_blocked(domain)) return false;
  if (origin == NULL || origin->kind == DFRT_SOURCE) return true;
  const uint32_t awaited = dfrt_awaited_input(origin);
  if (origin->kind == DFRT_QUEUE)
    return awaited == DFRT_NO_INPUT || origin->inputs[awaited].edge.queue.count > 0 ||
           may_deliver(&origin->inputs[awaited].edge, visit);
  for (uint32_t input = 0; input < origin->input_count; input++) {
    if ((awaited == DFRT_NO_INPUT || awaited == input) && may_deliver(&origin->inlets[input], visit))
      return true;
  }
  return false;
}

static bool may_deliver(const dfrt_edge* edge, uint64_t visit) {
  dfrt_stage* sender = edge->stream->sender;
  if (sender == NULL) return may_enter(edge->stream->domain, visit);
  if (sender->visit == visit) return false;
  sender->visit = visit;
  if (is_working(sender)) return true;
  if (dfrt_shared_obstacle(sender) != NULL || dfrt_runs_all_it_can(sender)) return false;
  if (sender->flow->order == DFRT_ORDER_RUN && dfrt_stage_obstacle(sender) != NULL) return false;
  return has_call_for_a_replica(sender) || may_receive(sender, visit);
}

bool dfrt_may_get_more(dfrt_stage* stage) {
  return stage->gate == DFRT_OPEN_GATE && dfrt_batch_has_space(stage) &&
         may_receive(stage, ++stage->flow->visit);
}

// ---- Deadlocks

typedef struct search {
  const dfrt_stage* start;
  uint64_t visit;
  dfrt_edge* least_loaded;  // of the full edges on the cycle that may grow
  char names[1024];         // of the stages on it, from the last back to the first
} search;

static bool from_empty(search* self, const dfrt_edge* edge);
static bool from_full(search* self, const dfrt_edge* edge);
static bool from_admission(search* self, const dfrt_domain* domain);
static bool from_held_up(search* self, const dfrt_domain* domain);

static size_t load_of(const dfrt_edge* edge) { return edge->queue.count + edge->unmatched + edge->queued; }

// Each of these three kinds of stage can take more of an input than its bound, while it waits for another.
static dfrt_edge* growable_edge(const dfrt_stage* stage, uint32_t input) {
  if (stage->kind == DFRT_QUEUE || (stage->kind == DFRT_MERGE && stage->cross_join != NULL))
    return &stage->inputs[input].edge;
  return stage->cross_join != NULL ? &stage->inlets[input] : NULL;
}

// A transaction that is yet to be admitted needs one free place, so an edge can hold it back without being
// over its bound.
static bool is_holding_back(const dfrt_edge* edge) {
  if (edge->kind == DFRT_TO_INLET) return !dfrt_is_within_shared(edge, edge->stream->sender == NULL);
  return edge->reader->awaiting.count > 0 &&
         edge->queued >= (edge->is_tight ? 1 : edge->capacity) + edge->allowance;
}

// Notes a stage on the way back from a cycle that was found.
DFRT_NOINLINE static bool found(search* self, const dfrt_stage* stage) {
  for (uint32_t input = 0; input < stage->input_count; input++) {
    dfrt_edge* edge = growable_edge(stage, input);
    if (edge != NULL && is_holding_back(edge) &&
        (self->least_loaded == NULL || load_of(edge) < load_of(self->least_loaded)))
      self->least_loaded = edge;
  }
  char later[sizeof self->names];
  memcpy(later, self->names, sizeof later);
  snprintf(self->names, sizeof self->names, "%.100s%s%.900s", stage->node->name,
           *later != 0 ? " waits for " : "", later);
  return true;
}

// Follows what a cross-domain join is waiting for, before it has made a transaction of it.
static bool from_inlets(search* self, dfrt_stage* stage) {
  if (stage->own_domain.visit == self->visit) return false;
  stage->own_domain.visit = self->visit;
  const uint32_t awaited = dfrt_awaited_input(stage);
  for (uint32_t input = 0; input < stage->input_count; input++) {
    if ((awaited == DFRT_NO_INPUT || awaited == input) && from_empty(self, &stage->inlets[input]))
      return found(self, stage);
  }
  return false;
}

static bool from_stage(search* self, dfrt_stage* stage) {
  if (stage->visit == self->visit) return false;
  stage->visit = self->visit;
  const dfrt_edge* obstacle = dfrt_stage_obstacle(stage);
  if (obstacle != NULL) return !is_working(stage) && from_full(self, obstacle) && found(self, stage);
  if (stage->kind == DFRT_SOURCE || (stage->kind == DFRT_QUEUE && stage->awaited_input == DFRT_NO_INPUT)) {
    return stage->own_domain.waiting.count > 0 && from_admission(self, &stage->own_domain) &&
           found(self, stage);
  }
  if (stage->running.count + stage->ready.count + stage->waiting_count > 0) return false;
  const dfrt_activation* blocked = dfrt_list_first(&stage->blocked);
  // An object or a gate opens once other transactions have passed the node.
  if (blocked != NULL && blocked->need == DFRT_NEEDS_PERMIT && from_held_up(self, NULL))
    return found(self, stage);
  if (stage->cross_join != NULL) return from_empty(self, &stage->inputs->edge);
  const uint32_t awaited = dfrt_awaited_input(stage);
  const dfrt_edge* input = &stage->inputs[awaited != DFRT_NO_INPUT ? awaited : 0].edge;
  return input->queue.count == 0 && from_empty(self, input) && found(self, stage);
}

static bool from_full(search* self, const dfrt_edge* edge) {
  dfrt_stage* reader = edge->reader;
  // Samples that are not yet in their output's queue wait for an earlier transaction to end.
  if (reader == NULL) return dfrt_edge_has_shared_room(edge, 0) && from_held_up(self, edge->stream->domain);
  const bool is_growable = edge->kind == DFRT_TO_INLET && is_holding_back(growable_edge(reader, edge->index));
  if (is_growable && reader == self->start) return found(self, reader);
  return is_growable && reader->cross_join != NULL && reader->kind != DFRT_MERGE &&
                 reader->inlets[edge->index].unmatched > 0
             ? from_inlets(self, reader)
             : from_stage(self, reader);
}

// Follows the stages that lack room: those of this domain, or for NULL, of any.
static bool from_held_up(search* self, const dfrt_domain* domain) {
  DFRT_EACH_STAGE(stage, self->start->flow) {
    if (stage->domain != NULL && (domain == NULL || stage->domain == domain) &&
        dfrt_stage_obstacle(stage) != NULL && from_stage(self, stage))
      return true;
  }
  return false;
}

// Transactions that are held up inside the flow may be keeping all the places.
static bool from_admission(search* self, const dfrt_domain* domain) {
  const dfrt_edge* obstacle = dfrt_domain_obstacle(domain);
  if (obstacle != NULL) return from_full(self, obstacle);
  return domain->waiting.count > 0 && from_held_up(self, NULL);
}

static bool from_empty(search* self, const dfrt_edge* edge) {
  const dfrt_domain* domain = edge->stream->domain;
  if (edge->stream->sender != NULL) return from_stage(self, edge->stream->sender);
  if (domain->has_ended) return false;
  // An input ends only when every transaction of its domain has.
  if (domain->is_exhausted && from_held_up(self, domain)) return true;
  if (domain->origin == NULL) return from_admission(self, domain);
  return domain->origin->cross_join != NULL ? from_inlets(self, domain->origin)
                                            : from_stage(self, domain->origin);
}

void dfrt_break_deadlock(dfrt_stage* stage) {
  bool is_full = false;
  for (uint32_t input = 0; input < stage->input_count; input++)
    is_full |= is_holding_back(growable_edge(stage, input));
  if (!is_full || dfrt_awaited_input(stage) == DFRT_NO_INPUT) return;
  search self = {.start = stage, .visit = ++stage->flow->visit};
  if (!(stage->cross_join != NULL ? from_inlets : from_stage)(&self, stage) || self.least_loaded == NULL)
    return;

  dfrt_edge* edge = self.least_loaded;
  edge->allowance += edge->is_tight ? 1 : edge->capacity;
  free(edge->cycle);
  edge->cycle = strdup(self.names);
  const dfrt_edge* inlet = edge->kind == DFRT_TO_INLET ? edge : &edge->reader->inlets[edge->index];
  if (edge == inlet) dfrt_edge_update(edge);
  dfrt_wake_all_senders(inlet);
  dfrt_mark_stage(edge->reader);
}

// ---- Samples that hold a generator back

typedef struct held_output {
  const dfrt_edge* edge;
  const dfrt_txn* txn;
} held_output;

// False if the transaction waits for room that a caller or another domain may make.
static bool note_obstacle(held_output* held, const dfrt_stage* stage, const dfrt_txn* txn) {
  const dfrt_edge* edge = dfrt_own_obstacle(stage, txn);
  if (edge == NULL || edge->kind == DFRT_TO_STAGE) return true;
  if (edge->stream->is_below_generator) *held = (held_output){edge, txn};
  return edge->kind == DFRT_TO_OUTPUT && txn->delivery == DFRT_PULLED;
}

// What can be told without looking at each of the stage's generators, of which there may be thousands.
static bool is_plainly_not_stuck(const dfrt_stage* stage) {
  const dfrt_edge* shared = dfrt_shared_obstacle(stage);
  return (stage->running.count > 0 && !stage->desc->is_generator) ||
         (shared != NULL ? shared->kind != DFRT_TO_STAGE : has_call_for_a_replica(stage));
}

// For any other stage: whether it can do nothing until another stage does.
static bool is_stuck(held_output* held, const dfrt_stage* stage) {
  if (is_working(stage)) return false;
  DFRT_EACH(dfrt_task, task, &stage->running) {
    if (!note_obstacle(held, stage, task->txn)) return false;
  }
  DFRT_EACH(dfrt_activation, activation, &stage->blocked) {
    if (activation->need == DFRT_NEEDS_ROOM && !note_obstacle(held, stage, activation->txn)) return false;
  }
  return true;
}

DFRT_NOINLINE void dfrt_free_generators(dfrt_flow* flow) {
  DFRT_EACH_STAGE(stage, flow) {
    if (!dfrt_is_origin(stage) && is_plainly_not_stuck(stage)) return;
  }
  bool is_in_demand = false;
  DFRT_EACH_STAGE(stage, flow) {
    is_in_demand |= stage->desc->is_generator && stage->ready.count + stage->waiting_count > 0 &&
                    !has_call_for_a_replica(stage) && !is_working(stage);
  }
  held_output held = {0};
  DFRT_EACH_STAGE(stage, flow) {
    if (!is_in_demand || (!dfrt_is_origin(stage) && !is_stuck(&held, stage))) return;
  }
  if (held.edge == NULL) return;
  dfrt_gauge_of(held.edge, held.txn)->may_pass = true;
  dfrt_wake_sender(held.edge, held.txn);
}
