// Delivery: gives a message to each reader of its stream. room.c decides when a sender must wait.
#include <inttypes.h>
#include <stdio.h>

#include "flow/direct.h"

// When memory is short, an edge holds one large message, so that its sender waits and does not fail.
static bool must_save_memory(const dfrt_edge* edge, const dflow_msg* msg) {
  if (msg->payload.size <= DFRT_INLINE_BYTES || edge->may_give_up) return false;
  // A caller waits for memory itself, and may push several inputs before it pulls their results.
  const bool is_from_caller = edge->stream->domain->origin == NULL;
  const bool may_wait = !is_from_caller || (edge->kind == DFRT_TO_STAGE ? edge->stream->sender != NULL
                                                                        : msg->marks & DFRT_MARK_ITEM);
  return may_wait && dfrt_flow_is_crowded(msg->txn->flow, 0);
}

static void fail_for_buffering(dfrt_activation* activation, const dfrt_edge* edge) {
  char message[200];
  snprintf(message, sizeof message,
           "%zu messages of input %u waited for its other inputs or its turn, and passed the memory_limit of "
           "%" PRIu64 " bytes",
           activation->ports[edge->index].queue.count, edge->index,
           activation->stage->flow->graph->memory_limit);
  activation->has_failed = true;
  dfrt_txn_fail_at(activation->txn, activation->stage, DFLOW_E_MEMORY, message);
}

DFRT_NOINLINE static void deliver_to_stage(dfrt_edge* edge, dflow_msg* msg) {
  dfrt_txn* txn = msg->txn;
  dfrt_stage* reader = edge->reader;
  dfrt_activation* activation = dfrt_activate(reader, txn);
  // df.Align may have given up on this input.
  if (activation == NULL || activation == &dfrt_passed || activation->ports[edge->index].has_ended) {
    edge->dropped += !(msg->marks & DFRT_MARK_EMPTY);
    dfrt_discard(txn->flow, msg);
    return;
  }
  dfrt_gauge* gauge = dfrt_gauge_of(edge, txn);
  dfrt_list* queue = &activation->ports[edge->index].queue;
  dfrt_list_append(queue, msg);
  gauge->load++;
  edge->queued++;
  if (edge->may_give_up) {
    msg->arrived = dfrt_now();
    gauge->data += !(msg->marks & DFRT_MARK_EMPTY);
    dfrt_mark_activation(dfrt_gauge_of(&reader->inputs->edge, txn)->reader);
  }
  const size_t bound = gauge->is_tight ? 1 : edge->capacity;
  if (gauge->load > bound + 1 && !activation->has_failed && !txn->is_cancelled) {
    if (dfrt_waits_elsewhere(edge, txn->gauges, txn)) {
      if (!dfrt_buffer_message(txn->flow, msg)) fail_for_buffering(activation, edge);
    } else if (edge->allowance > 0 && !dfrt_buffer_message(txn->flow, msg)) {
      dfrt_fail_for_cycle(edge);
    }
  }
  if (gauge->load > bound && !gauge->is_over) dfrt_gauge_update(edge, txn);
  dfrt_edge_count(edge, gauge->load > bound ? dfrt_edge_queued(edge) : edge->queued);
  if (queue->count == 1) dfrt_activation_update(activation);
}

// Here the message's domain is done with it. The transaction stays unfinished until the queue proc is, too.
DFRT_NOINLINE static void deliver_to_queue(dfrt_edge* edge, dflow_msg* msg) {
  dfrt_txn* txn = msg->txn;
  dfrt_stage* reader = edge->reader;
  const bool is_end = msg->marks & DFRT_MARK_END;
  dfrt_item_clear(&msg->item);
  if (msg->marks & DFRT_MARK_EMPTY) {
    dfrt_msg_release(msg);
  } else if (reader->own_domain.is_exhausted || txn->is_cancelled) {
    reader->dropped++;
    edge->dropped++;
    dfrt_txn_worsen(txn, DFRT_DROPPED);
    dfrt_msg_release(msg);
  } else {
    dfrt_list_append(&edge->queue, msg);
    txn->holds += is_end;
    if (edge->allowance > 0 && !dfrt_buffer_message(txn->flow, msg)) dfrt_fail_for_cycle(edge);
    dfrt_edge_update(edge);
    if (edge->queue.count == 1) dfrt_mark_stage(reader);
  }
  if (is_end) dfrt_txn_end_once(txn);
}

static dflow_msg* take_out(dfrt_edge* inlet, dflow_msg* msg, dfrt_outcome outcome) {
  dfrt_list_remove(&inlet->queue, dfrt_unbuffer(inlet->reader->flow, msg));
  dfrt_edge_update(inlet);
  if (!(msg->marks & DFRT_MARK_END)) return msg;
  dfrt_txn_release_hold(msg->txn, outcome);
  return msg;
}

dflow_msg* dfrt_inlet_take(dfrt_edge* inlet, dfrt_outcome outcome) {
  dflow_msg* msg = dfrt_list_first(&inlet->queue);
  if (msg->marks & DFRT_MARK_END) inlet->reader->last_trace_id = msg->txn->trace_id;
  return take_out(inlet, msg, outcome);
}

uint64_t dfrt_cancel_unread(dfrt_edge* inlet, int64_t stream_id) {
  uint64_t count = 0;
  for (dflow_msg *msg = dfrt_list_first(&inlet->queue), *next; msg != NULL; msg = next) {
    next = (dflow_msg*)msg->link.next;
    if (msg->meta.stream_id != stream_id) continue;
    if (msg->marks & DFRT_MARK_END) count += dfrt_txn_cancel(msg->txn);
    inlet->dropped++;
    inlet->reader->dropped++;
    dfrt_msg_release(take_out(inlet, msg, DFRT_DROPPED));
    dfrt_mark_stage(inlet->reader);
  }
  return count;
}

static void deliver(dfrt_edge* edge, dflow_msg* msg, dfrt_txn* txn) {
  msg->txn = txn;
  dfrt_gauge* gauge = dfrt_gauge_of(edge, txn);
  const bool is_tight = must_save_memory(edge, msg);
  if (is_tight != gauge->is_tight || is_tight != edge->is_tight) {
    gauge->is_tight = edge->is_tight = is_tight;
    // Samples that were set aside keep pushes out by this bound too.
    if (edge->has_set_aside) dfrt_mark_domain(txn->domain);
    dfrt_wake_sender(edge, txn);
    if (edge->kind != DFRT_TO_INLET) dfrt_gauge_update(edge, txn);
    if (edge->kind != DFRT_TO_STAGE || txn->flow->order != DFRT_ORDER_RUN) dfrt_edge_update(edge);
  }
  if (edge->kind == DFRT_TO_STAGE) {
    if (!dfrt_hand_over(edge, msg)) deliver_to_stage(edge, msg);
    return;
  }
  // A result that goes to its caller is in no queue.
  const bool is_queued = edge->kind == DFRT_TO_INLET || txn->delivery == DFRT_PULLED;
  dfrt_edge_count(edge, dfrt_edge_queued(edge) + (is_queued && edge->queue.count < edge->capacity));
  if (edge->kind == DFRT_TO_OUTPUT) {
    dfrt_output_receive(edge, msg);
  } else if (edge->reader->cross_join == NULL) {
    deliver_to_queue(edge, msg);
  } else {
    dfrt_list_append(&edge->queue, msg);
    dfrt_mark_stage(edge->reader);
  }
}

DFRT_NOINLINE DFRT_HOT void dfrt_stream_send(dfrt_stream* stream, dflow_msg* msg, dfrt_txn* txn) {
  dfrt_flow* flow = txn->flow;
  const bool is_empty = msg->marks & DFRT_MARK_EMPTY;
  if (!is_empty) dfrt_stream_count(stream, msg);
  if (flow->tap.is_open &&
      !(is_empty && (msg->marks & DFRT_MARK_ITEM) && dfrt_is_childless(msg->item.position)))
    dfrt_tap_copy(flow, stream, msg, txn);
  DFRT_EACH_EDGE(edge, stream) {
    if (edge->next_edge == NULL) {
      deliver(edge, msg, txn);
      return;
    }
    msg->is_shared = true;
    dflow_msg* clone = dfrt_need(flow, dfrt_msg_clone(flow->pool, msg));
    if (clone == NULL) break;
    clone->item = dfrt_item_copy(&msg->item);
    deliver(edge, clone, txn);
  }
  dfrt_msg_release(msg);
}

DFRT_NOINLINE void dfrt_stream_send_marks(dfrt_stream* stream, uint32_t marks, const dfrt_item* item,
                                          dfrt_txn* txn) {
  dfrt_flow* flow = txn->flow;
  dflow_msg* msg = stream->edges != NULL || flow->tap.is_open
                       ? dfrt_need(flow, dfrt_msg_create(flow->pool, DFLOW_MSG_NONE))
                       : NULL;
  if (msg == NULL) return;
  msg->marks = marks | DFRT_MARK_EMPTY;
  if (item != NULL) {
    msg->item = dfrt_item_copy(item);
    msg->meta.data_label = dfrt_label_at(item->position);
  }
  dfrt_stream_send(stream, msg, txn);
}
