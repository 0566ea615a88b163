// Queues and backpressure. A reader is woken when its queue stops being empty, and a sender when the last of
// its held messages has found room.
#include "flow/upward.h"

static bool has_room(const dfrt_flow* flow, const dfrt_edge* edge, const dflow_msg* msg) {
  const dfrt_stage* reader = edge->reader;
  if (reader == NULL) return dfrt_output_has_room(flow, edge, msg);
  if (edge->queue.count < dfrt_edge_capacity(edge)) return true;
  if (edge->leaves_domain || reader->input_count == 1 || dfrt_join_missing(reader) == NULL) return false;
  // One more than its cache holds is what makes an aligner give up.
  if (reader->replicas->desc->align_max_cache > 0 && dfrt_edge_cached(edge) <= edge->capacity) return true;
  // A join that waits for another input must not hold back its oldest transaction: that input may depend on
  // this very sender getting to the end of it.
  return msg != NULL && msg->txn == dfrt_join_oldest(reader);
}

// Here the message's order is done with it. The transaction stays unfinished until the reader is, too.
static void deliver_across(dfrt_edge* edge, dflow_msg* msg) {
  dfrt_txn* txn = msg->txn;
  const bool is_end = msg->marks & DFRT_MARK_END;
  const bool is_for_queue = edge->reader->kind == DFRT_QUEUE;
  if (is_for_queue && (msg->marks & DFRT_MARK_EMPTY)) {
    dfrt_msg_release(msg);
  } else if (is_for_queue && edge->reader->own_domain.is_exhausted) {
    edge->reader->replicas->dropped++;
    edge->dropped++;
    if (txn->outcome < DFRT_DROPPED) txn->outcome = DFRT_DROPPED;
    dfrt_msg_release(msg);
  } else {
    dfrt_list_append(&edge->queue, msg);
    txn->holds += is_end;
    if (is_for_queue && edge->reader->activity == DFRT_LACKS_INPUT) dfrt_stage_note_activity(edge->reader);
  }
  if (is_end) dfrt_txn_end_once(txn);
}

static void count_arrival(dfrt_edge* edge, uint64_t queued) {
  edge->arrivals++;
  edge->queued_sum += queued;
  if (queued > edge->most_queued) edge->most_queued = queued;
}

static void deliver(dfrt_flow* flow, dfrt_edge* edge, dflow_msg* msg) {
  dfrt_stage* reader = edge->reader;
  // A result that goes to its caller is in no queue.
  count_arrival(edge, edge->queue.count + (reader != NULL || msg->txn->delivery == DFRT_PULLED));
  if (reader == NULL) {
    dfrt_output_receive(flow, edge, msg);
  } else if (edge->leaves_domain) {
    deliver_across(edge, msg);
  } else {
    const bool is_aligned = reader->replicas->desc->align_max_cache > 0;
    if (is_aligned) msg->arrived = dfrt_now();
    edge->data_count += is_aligned && !(msg->marks & DFRT_MARK_EMPTY);
    dfrt_list_append(&edge->queue, msg);
    if (is_aligned) dfrt_stage_arm_timers(reader);
    if (edge->queue.count == 1 && reader->activity != DFRT_WORKS) dfrt_stage_note_activity(reader);
    if (edge->queue.count == 1 || is_aligned) dfrt_schedule_stage(reader);
  }
}

// When memory is short, a queue of large messages holds one, so that their sender waits and does not fail.
static bool must_save_memory(dfrt_flow* flow, const dfrt_edge* edge, const dflow_msg* msg) {
  if (msg->payload.size <= DFRT_INLINE_BYTES || edge->leaves_domain) return false;
  // A caller waits for memory itself, and may push several inputs before it pulls their results.
  const bool is_from_caller = edge->stream->domain->origin == NULL;
  const bool may_wait = edge->reader == NULL ? !is_from_caller || (msg->marks & DFRT_MARK_ITEM)
                                             : (!is_from_caller || edge->stream->sender != NULL) &&
                                                   edge->reader->replicas->desc->align_max_cache == 0;
  return may_wait && dfrt_flow_is_crowded(flow, 0);
}

static void send(dfrt_flow* flow, dfrt_edge* edge, dflow_msg* msg) {
  dfrt_stage* sender = edge->stream->sender;
  if (edge->held.count == 0) edge->is_tight = must_save_memory(flow, edge, msg);
  if (edge->skipped_txns > 0) {
    if (msg->marks & DFRT_MARK_END) edge->skipped_txns--;
    edge->dropped += !(msg->marks & DFRT_MARK_EMPTY);
    dfrt_msg_release(msg);
  } else if (sender == NULL || (edge->held.count == 0 && has_room(flow, edge, msg))) {
    // Only stages are held up: an order asks for room before it sends.
    deliver(flow, edge, msg);
  } else {
    if (edge->held.count == 0) edge->held_since = dfrt_coarse_now();
    dfrt_list_append(&edge->held, msg);
    sender->held_count++;
  }
}

static void count(dfrt_stream* stream, const dflow_msg* msg) {
  stream->messages++;
  // What a fused chain passes on is not what this edge stands for.
  if ((stream->is_fused = msg->host_kind == DFRT_HOST_FUSED)) return;
  stream->bytes += msg->payload.size;
  stream->type = msg->payload.type;
  stream->dtype = msg->payload.dtype;
  stream->rank = msg->payload.rank;
  for (int32_t axis = 0; axis < stream->rank; axis++) stream->shape[axis] = msg->shape[axis];
}

void dfrt_edge_count_passage(dfrt_edge* edge, const dflow_msg* msg) {
  count(edge->stream, msg);
  count_arrival(edge, 1);
}

DFRT_NOINLINE void dfrt_stream_send(dfrt_flow* flow, dfrt_stream* stream, dflow_msg* msg, dfrt_txn* txn) {
  if (!(msg->marks & DFRT_MARK_EMPTY)) count(stream, msg);
  if (flow->tap.is_open) dfrt_tap_copy(flow, stream, msg, txn);
  for (dfrt_edge* edge = stream->edges; edge != NULL; edge = edge->next_edge) {
    if (edge->next_edge == NULL) {
      msg->txn = txn;
      send(flow, edge, msg);
      return;
    }
    msg->is_shared = true;
    dflow_msg* clone = dfrt_need(flow, dfrt_msg_clone(flow->pool, msg));
    if (clone == NULL) break;
    clone->txn = txn;
    send(flow, edge, clone);
  }
  dfrt_msg_release(msg);
}

void dfrt_stream_send_marks(dfrt_flow* flow, dfrt_stream* stream, uint32_t marks, uint32_t label,
                            dfrt_txn* txn) {
  const bool is_read = stream->edges != NULL || flow->tap.is_open;
  dflow_msg* msg = is_read ? dfrt_need(flow, dfrt_msg_create(flow->pool, DFLOW_MSG_NONE)) : NULL;
  if (msg == NULL) return;
  msg->marks = marks | DFRT_MARK_EMPTY;
  msg->meta.data_label = label;
  dfrt_stream_send(flow, stream, msg, txn);
}

bool dfrt_stream_has_room(const dfrt_flow* flow, const dfrt_stream* stream) {
  for (const dfrt_edge* edge = stream->edges; edge != NULL; edge = edge->next_edge) {
    if (!has_room(flow, edge, NULL)) return false;
  }
  return true;
}

bool dfrt_edge_republish(dfrt_flow* flow, dfrt_edge* edge) {
  bool has_moved = false;
  while (edge->held.count > 0 && has_room(flow, edge, dfrt_list_first(&edge->held))) {
    has_moved = true;
    edge->stream->sender->held_count--;
    deliver(flow, edge, dfrt_list_pop(&edge->held));
  }
  if (has_moved) {
    const int64_t now = dfrt_coarse_now();
    edge->held_ns += now - edge->held_since;
    edge->held_since = now;
  }
  dfrt_stage* sender = has_moved ? edge->stream->sender : NULL;
  for (uint32_t place = 0; sender != NULL && sender->held_count == 0 && place < sender->replica_count;
       place++) {
    dfrt_processor* processor = &sender->processors[place];
    if (processor->state == DFRT_REPUBLISH_OUTPUT_DATA) dfrt_processor_rest(processor);
    dfrt_schedule(processor->replica);
  }
  return has_moved;
}

dflow_msg* dfrt_edge_pop(dfrt_flow* flow, dfrt_edge* edge) {
  dflow_msg* msg = dfrt_list_pop(&edge->queue);
  if (edge->data_count > 0 && !(msg->marks & DFRT_MARK_EMPTY)) edge->data_count--;
  const dflow_msg* next = dfrt_list_first(&edge->queue);
  if (next != NULL) {
    dfrt_prefetch(next->buffer, sizeof(dfrt_buffer));
    dfrt_prefetch(next->txn, sizeof(dfrt_txn));
    dfrt_prefetch(next->link.next, DFRT_MSG_HOT_BYTES);
  }
  if (edge->held.count > 0) dfrt_edge_republish(flow, edge);
  return msg;
}

void dfrt_edge_clear(dfrt_edge* edge) {
  if (edge->held.count > 0) edge->held_ns += dfrt_coarse_now() - edge->held_since;
  dfrt_msg_release_all(&edge->held);
  // Samples that reached an output can still be pulled.
  if (edge->reader != NULL) dfrt_msg_release_all(&edge->queue);
}
