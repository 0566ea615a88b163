// Queues and backpressure. A reader is woken when its queue stops being empty, and a sender when the last of
// its held messages has found room.
#include "internal.h"

static bool has_room(const dfrt_run* run, const dfrt_edge* edge, const dflow_msg* msg) {
  if (edge->reader == NULL) return dfrt_output_has_room(run, edge, msg);
  if (edge->queue.count < edge->capacity) return true;
  // A join that waits for another input must not hold back its oldest transaction: that input may depend on
  // this very sender getting to the end of it.
  return edge->reader->input_count > 1 && msg->txn == dfrt_aligner_oldest(edge->reader) &&
         dfrt_aligner_is_starved(edge->reader);
}

static void deliver(dfrt_run* run, dfrt_edge* edge, dflow_msg* msg) {
  if (edge->reader == NULL) {
    dfrt_output_receive(run, edge, msg);
    return;
  }
  dfrt_list_append(&edge->queue, msg);
  if (edge->queue.count == 1) dfrt_schedule(edge->reader->node);
}

static void send(dfrt_run* run, dfrt_edge* edge, dflow_msg* msg) {
  // Only processors are held up: admission asks for room before it sends.
  if (edge->sender == NULL || (edge->held.count == 0 && has_room(run, edge, msg))) {
    deliver(run, edge, msg);
  } else {
    dfrt_list_append(&edge->held, msg);
    edge->sender->held_count++;
  }
}

void dfrt_stream_send(dfrt_run* run, dfrt_stream* stream, dflow_msg* msg, dfrt_txn* txn) {
  // Any delivery may fail the run, which frees the transaction.
  for (dfrt_edge* edge = stream->edges; edge != NULL && !run->is_stopping; edge = edge->next_edge) {
    if (edge->next_edge == NULL) {
      msg->txn = txn;
      send(run, edge, msg);
      return;
    }
    dflow_msg* clone = dfrt_msg_clone(run->pool, msg);
    if (clone == NULL) {
      dfrt_run_fail_for_memory(run);
      break;
    }
    clone->txn = txn;
    send(run, edge, clone);
  }
  dfrt_msg_release(msg);
}

bool dfrt_stream_has_room(const dfrt_stream* stream) {
  for (const dfrt_edge* edge = stream->edges; edge != NULL; edge = edge->next_edge) {
    if (edge->reader != NULL && edge->queue.count >= edge->capacity) return false;
  }
  return true;
}

bool dfrt_edge_republish(dfrt_run* run, dfrt_edge* edge) {
  bool has_moved = false;
  while (edge->held.count > 0 && has_room(run, edge, dfrt_list_first(&edge->held))) {
    has_moved = true;
    edge->sender->held_count--;
    deliver(run, edge, dfrt_list_pop(&edge->held));
  }
  if (has_moved && edge->sender->held_count == 0 && edge->sender->state == DFRT_REPUBLISH_OUTPUT_DATA) {
    dfrt_processor_rest(edge->sender);
    dfrt_schedule(edge->sender->node);
  }
  return has_moved;
}

dflow_msg* dfrt_edge_pop(dfrt_run* run, dfrt_edge* edge) {
  dflow_msg* msg = dfrt_list_pop(&edge->queue);
  if (edge->held.count > 0) dfrt_edge_republish(run, edge);
  return msg;
}

void dfrt_edge_clear(dfrt_edge* edge) {
  dfrt_msg_release_all(&edge->held);
  // Samples that reached an output can still be pulled.
  if (edge->reader != NULL) dfrt_msg_release_all(&edge->queue);
}
