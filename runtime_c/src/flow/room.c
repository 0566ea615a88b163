// Backpressure: whether an edge has room, and who is woken when it gets some.
//
// A message is always delivered at once. What waits is its sender's next call, while an edge holds more than
// its bound. There are two bounds. A gauge bounds the transactions that keep their order among themselves.
// The shared bound is for what any of them could be kept waiting by: activations that need only a replica, an
// inlet's queue, and unread samples.
#include "flow/internal.h"
#include "flow/subscription.h"

static size_t bound_of(const dfrt_edge* edge, bool is_tight) {
  return (is_tight ? 1 : edge->capacity) + edge->allowance;
}

static bool is_within(const dfrt_edge* edge, const dfrt_gauge* gauge, size_t coming) {
  // One more than its cache holds is what makes a join give up.
  return (edge->may_give_up ? dfrt_gauge_cached(gauge) : gauge->load + coming) <=
         bound_of(edge, gauge->is_tight);
}

// Whether the transaction will pass the stage as soon as a call that a replica has taken ends.
static bool is_in_last_call(const dfrt_stage* stage, const dfrt_txn* txn) {
  const dfrt_activation* activation = dfrt_activation_at(stage, txn);
  const dfrt_task* task = activation != NULL && activation->is_cut ? activation->first_task : NULL;
  return task != NULL && task->next_task == NULL && task->phase != DFRT_WAITING &&
         dfrt_has_passed(stage, dfrt_predecessor(txn));
}

// Whether the rest of the transaction will come on this stream, whichever of its other senders are held back.
// It will if the stages that have yet to send it feed nothing else, and so cannot be held back themselves.
static bool comes_regardless(const dfrt_stream* stream, const dfrt_txn* txn) {
  const dfrt_stage* sender = stream->sender;
  if (sender == NULL) return !txn->is_merged && txn->domain->entering != txn;
  if (dfrt_has_passed(sender, txn)) return true;
  const bool is_generator = sender->desc->is_generator;
  const bool is_under_way = is_in_last_call(sender, txn);
  if (is_under_way && !is_generator) return true;
  if (sender->edges->next_of_sender != NULL || sender->is_one_of_several || sender->kind == DFRT_WINDOW)
    return false;
  // Unless transactions begin in order, one that waits for ours may keep a generator's replica, or a gate
  // shut.
  const bool waits_for_others = (is_generator && !is_under_way) || txn->sequence > sender->gate;
  if (waits_for_others && sender->flow->order != DFRT_ORDER_RUN) return false;
  for (uint32_t input = 0; input < sender->input_count; input++) {
    if (!comes_regardless(sender->inputs[input].edge.stream, txn)) return false;
  }
  return true;
}

// Whether the inputs that a join lacks are only slow, so that it is safe to hold its other senders back.
static bool has_only_slow_partners(const dfrt_activation* join) {
  for (uint32_t input = 0; input < join->stage->input_count; input++) {
    const dfrt_port* port = &join->ports[input];
    if (!port->has_ended && port->queue.count == 0 &&
        !comes_regardless(join->stage->inputs[input].edge.stream, join->txn))
      return false;
  }
  return true;
}

static const dfrt_activation* head_of(const dfrt_edge* edge, const dfrt_gauge* gauges) {
  return gauges[edge->reader->inputs->edge.number].reader;
}

// What the reader waits for may need this very sender to get to the end of the transaction, as in join(items,
// gather(items)). Under "stream" it may need the sender's replica, which a later transaction's generator can
// be holding.
bool dfrt_waits_elsewhere(const dfrt_edge* edge, const dfrt_gauge* gauges, const dfrt_txn* txn) {
  const dfrt_activation* head = head_of(edge, gauges);
  if (head == NULL) return false;
  const dfrt_order order = edge->reader->flow->order;
  const bool waits_elsewhere = head->need == DFRT_NEEDS_PARTNER
                                   ? !edge->may_give_up
                                   : head->need == DFRT_NEEDS_PERMIT && order != DFRT_ORDER_RUN;
  return waits_elsewhere &&
         (head->txn == txn || (order == DFRT_ORDER_STREAM && edge->stream->is_below_generator));
}

static bool keeps_accepting(const dfrt_edge* edge, const dfrt_gauge* gauges, const dfrt_txn* txn) {
  const dfrt_activation* head = head_of(edge, gauges);
  return dfrt_waits_elsewhere(edge, gauges, txn) &&
         (head->need == DFRT_NEEDS_PERMIT || !has_only_slow_partners(head));
}

bool dfrt_is_in_the_way(const dfrt_txn* txn) {
  const dfrt_flow* flow = txn->flow;
  if (flow->drainers > 0) return true;
  if (flow->order == DFRT_ORDER_RUN) return flow->waiters + flow->pullers + flow->pushers > txn->is_waiter;
  return flow->order == DFRT_ORDER_STREAM && txn->partition->waiters > txn->is_waiter;
}

static bool starves_a_puller(const dfrt_edge* full) {
  const dfrt_flow* flow = full->stream->domain->flow;
  for (const dfrt_edge* other = flow->outputs;
       flow->pullers > 0 && other < flow->outputs + flow->graph->output_count; other++) {
    if (other != full && dfrt_output_is_starved(other)) return true;
  }
  return false;
}

bool dfrt_output_is_in_the_way(const dfrt_edge* output) {
  const dfrt_flow* flow = output->stream->domain->flow;
  return flow->waiters + flow->drainers > 0 || starves_a_puller(output);
}

static bool sets_aside_for_a_pusher(const dfrt_flow* flow) {
  return flow->pushers > 0 && flow->unread_bytes < flow->buffering_limit;
}

DFRT_NOINLINE bool dfrt_outputs_hold_back(const dfrt_domain* domain) {
  const dfrt_flow* flow = domain->flow;
  if (flow->unread_bytes + flow->unread_failures.count == 0) return false;
  // What was waiting when the input closed is what the end waits for, and so are the sources.
  if (!domain->is_counted || flow->is_input_closed || flow->graph->output_count == 0 ||
      (!flow->is_answering && flow->drainers > 0) || sets_aside_for_a_pusher(flow))
    return false;
  for (const dfrt_edge* edge = flow->outputs; edge < flow->outputs + flow->graph->output_count; edge++) {
    // A stage may send one more than the bound before it waits.
    const bool is_over = edge->queue.count + (edge->stream->sender == NULL) >
                         bound_of(edge, edge->is_tight) + (edge->stream->sender != NULL);
    if (is_over && edge->has_set_aside && edge->stream->domain == domain && !starves_a_puller(edge))
      return true;
  }
  return flow->unread_failures.count >= DFRT_MAX_UNREAD_FAILURES;
}

// A cross-domain join passes on the backpressure of the edges that it feeds: one for a merge, and otherwise
// all.
#define EACH_CROSSED_EDGE(each, inlet)                                                                   \
  for (const dfrt_input *                                                                                \
           input = (inlet)->reader->inputs + ((inlet)->reader->kind == DFRT_MERGE ? (inlet)->index : 0), \
          *end = (inlet)->reader->kind == DFRT_MERGE ? input + 1 : input + (inlet)->reader->input_count; \
       input < end && (each = &input->edge) != NULL; input++)

static bool has_room_across(const dfrt_edge* inlet, const dfrt_txn* txn, int64_t stream_id, size_t coming) {
  const dfrt_stage* reader = inlet->reader;
  const dfrt_txn* child =
      reader->kind == DFRT_MERGE && txn != NULL && txn->slots != NULL ? txn->slots[inlet->slot] : NULL;
  const dfrt_gauge* gauges = child != NULL ? child->gauges : dfrt_gauges_for(&reader->own_domain, stream_id);
  const dfrt_edge* edge;
  EACH_CROSSED_EDGE(edge, inlet) {
    if (!is_within(edge, &gauges[edge->number], coming) &&
        !(child != NULL && keeps_accepting(edge, gauges, child)))
      return false;
  }
  return true;
}

DFRT_NOINLINE bool dfrt_weigh_room(const dfrt_edge* edge, const dfrt_gauge* gauges, const dfrt_txn* txn,
                                   size_t coming) {
  const dfrt_gauge* gauge = &gauges[edge->number];
  if (edge->kind == DFRT_TO_STAGE)
    return is_within(edge, gauge, coming) || keeps_accepting(edge, gauges, txn);
  if (edge->kind == DFRT_TO_INLET) {
    return edge->reader->cross_join == NULL ||
           has_room_across(edge, txn,
                           txn->partition != NULL ? (int64_t)txn->partition->entry.key : txn->meta.stream_id,
                           coming);
  }
  if (txn->is_cancelled || txn->delivery == DFRT_AWAITED) return true;
  if (txn->delivery == DFRT_PULLED) return is_within(edge, gauge, coming) || gauge->may_pass;
  return coming > 0 || txn->messages.count <= bound_of(edge, gauge->is_tight) || dfrt_is_in_the_way(txn);
}

size_t dfrt_own_load(const dfrt_edge* edge, const dfrt_txn* txn) {
  if (edge->kind == DFRT_TO_OUTPUT && txn->delivery == DFRT_STREAMED) return txn->messages.count;
  if (edge->kind != DFRT_TO_INLET || edge->reader->cross_join == NULL) return dfrt_gauge_of(edge, txn)->load;
  const dfrt_txn* child = edge->reader->kind == DFRT_MERGE ? txn->slots[edge->slot] : NULL;
  // Nothing is known of what a join across domains holds for one transaction.
  return child != NULL ? dfrt_gauge_of(&edge->reader->inputs[edge->index].edge, child)->load : SIZE_MAX / 2;
}

static size_t shared_bound(const dfrt_edge* edge) {
  const bool is_cache = edge->kind == DFRT_TO_INLET && edge->reader->kind == DFRT_PLAIN;
  // What has been admitted is past dropping, so where the newest must win, only one waits for a queue proc.
  const bool holds_one = edge->kind == DFRT_TO_INLET && edge->reader->kind == DFRT_QUEUE &&
                         edge->stream->sender == NULL && dfrt_newest_wins(edge->stream->domain);
  if (!is_cache || edge->is_tight) return bound_of(edge, edge->is_tight || holds_one);
  // A source can be paused, but a caller may well push all of one input before it begins with the other.
  const dfrt_stage* origin = edge->stream->domain->origin;
  return dfrt_larger(edge->capacity, origin != NULL && origin->kind == DFRT_SOURCE ? 0 : DFRT_JOIN_CACHE) +
         edge->capacity + edge->allowance;
}

bool dfrt_is_within_shared(const dfrt_edge* edge, size_t coming) {
  if (edge->kind == DFRT_TO_STAGE ? edge->reader->flow->order == DFRT_ORDER_RUN : edge->may_give_up)
    return true;
  return dfrt_shared_load(edge) + coming <= shared_bound(edge);
}

DFRT_NOINLINE bool dfrt_weigh_shared_room(const dfrt_edge* edge, size_t coming) {
  if (!dfrt_is_within_shared(edge, coming)) {
    return edge->kind == DFRT_TO_OUTPUT &&
           (dfrt_output_is_in_the_way(edge) || sets_aside_for_a_pusher(edge->stream->domain->flow));
  }
  if (edge->kind != DFRT_TO_INLET || edge->reader->cross_join == NULL ||
      edge->reader->flow->order == DFRT_ORDER_RUN)
    return true;
  const dfrt_edge* crossed;
  EACH_CROSSED_EDGE(crossed, edge) {
    if (!dfrt_is_within_shared(crossed, coming)) return false;
  }
  // What a merge makes is bounded already, since its parents keep their places.
  return edge->reader->kind == DFRT_MERGE ||
         edge->reader->own_domain.open.count < edge->reader->flow->default_max_in_flight;
}

static void wake_waiters(const dfrt_gauge* gauge) {
  dfrt_mark_activation(gauge->sender);
  for (const dfrt_subscription* subscription; (subscription = dfrt_list_first(&gauge->paused)) != NULL;)
    dfrt_note_opening(subscription->task);
}

// `partition` and `gauges` are NULL for the shared bound.
static void wake(const dfrt_edge* edge, dfrt_partition* partition, const dfrt_gauge* gauges,
                 const dfrt_txn* txn) {
  dfrt_domain* domain = edge->stream->domain;
  dfrt_stage* origin = domain->origin;
  if (edge->stream->sender != NULL) {
    if (gauges != NULL) wake_waiters(&gauges[edge->number]);
    dfrt_mark_stage(edge->stream->sender);
  } else if (origin != NULL && origin->cross_join != NULL) {
    const dfrt_txn* parent =
        txn != NULL && txn->is_merged && txn->parents[0]->phase == DFRT_TXN_OPEN ? txn->parents[0] : NULL;
    for (const dfrt_edge* inlet = origin->inlets; inlet < origin->inlets + origin->input_count; inlet++) {
      if (origin->kind == DFRT_MERGE && inlet->index != edge->index) continue;
      const dfrt_domain* above = inlet->stream->domain;
      const int64_t stream_id = partition != NULL ? (int64_t)partition->entry.key : 0;
      if (parent != NULL && parent->domain == above) {
        wake(inlet, parent->partition, parent->gauges, parent);
      } else {
        wake(inlet, partition != NULL ? dfrt_partition_find(above, stream_id) : NULL,
             gauges != NULL ? dfrt_gauges_for(above, stream_id) : NULL, NULL);
      }
    }
  } else {
    if (partition != NULL) dfrt_partition_offer_turn(partition);
    if (domain->waiting.count > 0) dfrt_mark_domain(domain);
    if (origin != NULL && origin->awaits_room) dfrt_mark_stage(origin);
    // Admission may now be waiting for another edge, and that one may be on a cycle.
    if (domain->flow->watched != NULL) dfrt_mark_flow(domain->flow);
  }
}

DFRT_NOINLINE void dfrt_wake_sender(const dfrt_edge* edge, const dfrt_txn* txn) {
  wake(edge, txn != NULL ? txn->partition : NULL, txn != NULL ? txn->gauges : NULL, txn);
}

void dfrt_wake_held_senders(const dfrt_activation* reader) {
  for (uint32_t input = 0; reader != NULL && input < reader->stage->input_count; input++) {
    const dfrt_edge* edge = &reader->stage->inputs[input].edge;
    if (dfrt_gauge_of(edge, reader->txn)->is_over) dfrt_wake_sender(edge, reader->txn);
  }
}

void dfrt_wake_blocked(const dfrt_stage* stage) {
  DFRT_EACH(dfrt_activation, activation, &stage->blocked) dfrt_mark_activation(activation);
  if (!stage->node->has_loop || !stage->desc->is_generator) return;
  DFRT_EACH(dfrt_task, task, &stage->running) dfrt_note_opening(task);
}

void dfrt_wake_all_senders(const dfrt_edge* edge) {
  const dfrt_stage *sender = edge->stream->sender, *origin = edge->stream->domain->origin;
  dfrt_wake_sender(edge, NULL);
  if (sender != NULL) {
    dfrt_wake_blocked(sender);
  } else if (origin != NULL && origin->cross_join != NULL) {
    for (uint32_t input = 0; input < origin->input_count; input++)
      dfrt_wake_all_senders(&origin->inlets[input]);
  } else if (edge->stream->domain->flow->order == DFRT_ORDER_STREAM) {
    DFRT_EACH(dfrt_txn, txn, &edge->stream->domain->waiting) dfrt_partition_offer_turn(txn->partition);
  }
}

// One that is next to be cut is owed no wake-up: whether it still has room is asked at the cut.
static void mark_waiting_activations(const dfrt_txn* txn) {
  DFRT_EACH_STAGE(stage, txn->flow) {
    dfrt_activation* activation = stage->domain == txn->domain ? dfrt_activation_at(stage, txn) : NULL;
    if (activation != NULL && activation->need != DFRT_NEEDS_REPLICA &&
        activation->need != DFRT_NEEDS_NOTHING)
      dfrt_mark_activation(activation);
  }
}

void dfrt_mark_everything(dfrt_flow* flow) {
  DFRT_EACH_STAGE(stage, flow) {
    dfrt_mark_stage(stage);
    DFRT_EACH(dfrt_task, task, &stage->running) dfrt_note_opening(task);
  }
  for (dfrt_domain* domain = flow->domains; domain != NULL; domain = domain->next_of_flow) {
    dfrt_mark_domain(domain);
    DFRT_EACH(dfrt_txn, txn, &domain->open) mark_waiting_activations(txn);
    if (flow->order != DFRT_ORDER_STREAM) continue;
    DFRT_EACH(dfrt_txn, txn, &domain->waiting) dfrt_partition_offer_turn(txn->partition);
  }
}

void dfrt_edge_set_full(dfrt_edge* edge, bool is_full) {
  if (is_full == edge->is_full) return;
  const int64_t now = dfrt_flow_now(edge->stream->domain->flow);
  if (!is_full) edge->full_ns += now - edge->full_since;
  edge->full_since = now;
  edge->is_full = is_full;
}

DFRT_NOINLINE void dfrt_gauge_update(dfrt_edge* edge, const dfrt_txn* txn) {
  dfrt_gauge* gauge = dfrt_gauge_of(edge, txn);
  if (gauge->is_over || edge->stream->sender == NULL) dfrt_wake_sender(edge, txn);
  if (edge->allowance > 0 && edge->queued == 0) edge->allowance = 0;
  gauge->is_over = !is_within(edge, gauge, 0);
  if (edge->kind == DFRT_TO_STAGE && txn->flow->order == DFRT_ORDER_RUN)
    dfrt_edge_set_full(edge, gauge->is_over);
}

DFRT_NOINLINE void dfrt_edge_update(dfrt_edge* edge) {
  if (edge->kind == DFRT_TO_INLET && edge->allowance > 0 && dfrt_shared_load(edge) == 0) edge->allowance = 0;
  const bool is_full = !dfrt_is_within_shared(edge, 0);
  if (!is_full && (edge->is_full || edge->stream->sender == NULL)) dfrt_wake_sender(edge, NULL);
  dfrt_edge_set_full(edge, is_full);
}

size_t dfrt_edge_queued(const dfrt_edge* edge) {
  const size_t count = edge->kind == DFRT_TO_STAGE ? edge->queued : edge->queue.count;
  const dfrt_flow* flow = edge->stream->domain->flow;
  const bool is_exempt =
      flow->buffered_bytes > 0 ||
      (edge->kind == DFRT_TO_STAGE ? flow->order != DFRT_ORDER_RUN
                                   : edge->kind == DFRT_TO_OUTPUT && count > edge->capacity + 1);
  return is_exempt ? count : dfrt_smaller(count, edge->capacity);
}
