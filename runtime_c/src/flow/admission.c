// How transactions enter an order, and how it ends.
//
// A window goes out in a transaction. When a timeout or the end of the stream triggers one, an empty
// "carrier" is sent from the origin, so that every other branch sees it too and no join is left waiting.
#include "internal.h"

static dfrt_overflow policy_of(const dfrt_order* order) {
  return order->is_counted ? order->run->graph->overflow : DFRT_BLOCK;
}

// Whatever has been admitted is past dropping. So where the newest must win, the first nodes are kept from
// queueing any.
static bool are_first_readers_idle(const dfrt_stream* stream) {
  for (const dfrt_edge* edge = stream->edges; edge != NULL; edge = edge->next_edge) {
    const dfrt_stage* reader = edge->reader;
    bool is_first = reader != NULL;
    for (uint32_t index = 0; is_first && !edge->leaves_order && index < reader->input_count; index++) {
      is_first = reader->inputs[index].edge.stream->sender == NULL;
    }
    if (is_first && (edge->queue.count > 0 || !(edge->leaves_order || dfrt_stage_is_idle(reader))))
      return false;
  }
  return true;
}

bool dfrt_order_has_room(const dfrt_order* order) {
  const bool keeps_newest = policy_of(order) == DFRT_DROP_OLDEST || policy_of(order) == DFRT_LATEST;
  for (const dfrt_stream* stream = order->streams; stream < order->streams + order->stream_count; stream++) {
    if (!dfrt_stream_has_room(order->run, stream) || (keeps_newest && !are_first_readers_idle(stream)))
      return false;
  }
  return !order->has_trigger || dfrt_stream_has_room(order->run, &order->run->trigger);
}

void dfrt_order_open(dfrt_txn* txn) {
  dfrt_order* order = txn->order;
  dfrt_txn_move(txn, &order->open);
  txn->sequence = ++order->run->last_sequence;
  if (order->window_levels > 0) txn->admitted = dfrt_now();
  dfrt_txn_assign_id(txn);
  if (order->run->trace != NULL && !txn->is_carrier) {
    txn->flow = txn->parent_count > 0 ? txn->parents[0]->flow : txn->sequence;
    if (txn->parent_count == 0) dfrt_trace_admission(txn);
  }
  if (txn->failure != NULL) txn->failure->trans_id = txn->meta.trans_id;
  // One more than will come, so that it cannot finish before it is sealed.
  txn->open_count = order->participants + 1;
  if (txn->delivery == DFRT_PULLED) dfrt_txn_answer(txn, DFLOW_OK);
  order->entering = txn;
}

void dfrt_order_send(dfrt_order* order, uint32_t index, dflow_msg* msg) {
  dfrt_txn* txn = order->entering;
  // What has crossed a junction has its metadata already.
  if (order->junction == NULL) dfrt_msg_inherit(msg, &txn->meta, txn->extras);
  order->streams[index].has_ended = msg->marks & DFRT_MARK_END;
  dfrt_stream_send(order->run, &order->streams[index], msg, txn);
}

static void send_trigger(dfrt_order* order, dfrt_txn* txn, uint32_t end) {
  dfrt_run* run = order->run;
  dflow_msg* trigger = dfrt_need(run, dfrt_msg_create(run->pool, DFLOW_MSG_NONE));
  if (trigger == NULL) return;
  dfrt_msg_inherit(trigger, &txn->meta, txn->extras);
  trigger->marks = end | (txn->is_carrier || txn->failure != NULL ? DFRT_MARK_EMPTY : 0);
  dfrt_stream_send(run, &run->trigger, trigger, txn);
}

void dfrt_order_seal(dfrt_order* order) {
  dfrt_run* run = order->run;
  dfrt_txn* txn = order->entering;
  const uint32_t end = DFRT_MARK_END | (txn->failure != NULL ? DFRT_MARK_FAILED : 0);
  order->entering = NULL;
  for (dfrt_stream* stream = order->streams; stream < order->streams + order->stream_count; stream++) {
    if (!stream->has_ended && !run->is_stopping) dfrt_stream_send_marks(run, stream, end, 0, txn);
    stream->has_ended = false;
  }
  if (order->has_trigger && !run->is_stopping) send_trigger(order, txn, end);
  if (!run->is_stopping) dfrt_txn_end_once(txn);
}

static void admit(dfrt_txn* txn) {
  dfrt_order* order = txn->order;
  const dfrt_run* run = order->run;
  dfrt_list messages = txn->messages;
  txn->messages = (dfrt_list){0};
  if (order->has_dropped_seg && messages.count > 0) {
    order->has_dropped_seg = false;
    DFRT_EACH(dflow_msg, msg, &messages) {
      msg->meta.flags = (msg->own_meta & DFLOW_META_FLAGS ? msg->meta.flags : 0) | DFLOW_FLAG_SEG;
      msg->own_meta |= DFLOW_META_FLAGS;
    }
  }
  dfrt_order_open(txn);
  for (dflow_msg* msg; !run->is_stopping && (msg = dfrt_list_pop(&messages)) != NULL;) {
    dfrt_order_send(order, msg->output, msg);
  }
  dfrt_msg_release_all(&messages);
  if (!run->is_stopping) dfrt_order_seal(order);
}

// A caller on another core has written them, and each line of theirs would stall us for as long as a quick
// call takes.
static void prefetch_followers(const dfrt_txn* txn) {
  const dfrt_txn* next = (const dfrt_txn*)txn->link.next;
  if (next == NULL) return;
  dfrt_prefetch(next->messages.head, DFRT_MSG_HOT_BYTES);
  dfrt_prefetch(next->link.next, sizeof *next);
}

static bool admit_waiting(dfrt_order* order) {
  bool has_admitted = false;
  while (order->waiting.count > 0 && order->entering == NULL && dfrt_order_has_room(order)) {
    dfrt_txn* txn = dfrt_list_first(&order->waiting);
    if (txn->delivery == DFRT_PULLED && dfrt_outputs_hold_back(order)) {
      // Few pushes wait: one for each pushing thread, or a queue's worth.
      while (txn != NULL && txn->delivery == DFRT_PULLED) txn = (dfrt_txn*)txn->link.next;
    }
    if (txn == NULL) break;
    prefetch_followers(txn);
    admit(txn);
    has_admitted = true;
  }
  if (has_admitted && order->waiting.count > 0) order->waiting_since = dfrt_coarse_now();
  return has_admitted;
}

// The transaction that must make way for the newest, which may be the newest itself; or NULL.
static dfrt_txn* choose_victim(dfrt_order* order, dfrt_txn* newest) {
  if (policy_of(order) == DFRT_DROP_NEWEST) return newest;
  const bool is_over = order->waiting.count > order->run->graph->output_depth;
  DFRT_EACH(dfrt_txn, txn, &order->waiting) {
    if (txn == newest || txn->is_patient) continue;
    if (policy_of(order) == DFRT_DROP_OLDEST) return is_over ? txn : NULL;
    if (txn->meta.stream_id == newest->meta.stream_id) return txn;
  }
  return NULL;
}

void dfrt_order_offer(dfrt_order* order) {
  dfrt_txn* newest = (dfrt_txn*)order->waiting.tail;
  const bool may_drop = policy_of(order) != DFRT_BLOCK;
  if (may_drop) {
    // It is accepted here and now, whatever becomes of it.
    dfrt_txn_assign_id(newest);
    if (newest->delivery == DFRT_PULLED) dfrt_txn_answer(newest, DFLOW_OK);
  }
  admit_waiting(order);
  if (order->waiting.count == 1 && order->waiting.tail == &newest->link)
    order->waiting_since = dfrt_coarse_now();
  if (!may_drop || order->waiting.tail != &newest->link || newest->is_patient) return;
  dfrt_txn* victim = choose_victim(order, newest);
  if (victim == NULL) return;
  // A source's mark of a gap must not be lost with the frame that has it.
  DFRT_EACH(dflow_msg, msg, &victim->messages) {
    order->has_dropped_seg |=
        order->origin != NULL && (msg->own_meta & DFLOW_META_FLAGS) && (msg->meta.flags & DFLOW_FLAG_SEG);
  }
  if (policy_of(order) == DFRT_LATEST) {
    // It takes over its stream's turn.
    dfrt_list_remove(&order->waiting, newest);
    dfrt_list_insert_before(&order->waiting, victim, newest);
  }
  dfrt_txn_give_up(victim, DFLOW_E_DROPPED);
}

static void send_carrier(dfrt_order* order, bool is_closing) {
  dfrt_txn* txn = dfrt_txn_create(order);
  if (txn == NULL) return;
  txn->is_counted = false;
  txn->is_carrier = txn->has_trans_id = true;
  txn->is_closing = is_closing;
  admit(txn);
}

// Each carrier lets every window of one level give one more. A level is done when a carrier comes through
// empty; only then have the windows below it seen all that they will.
static void close_further(dfrt_order* order) {
  if (order->is_flushing && !order->has_flushed) order->closing_level++;
  order->has_flushed = false;
  order->is_flushing = order->closing_level < order->window_levels;
  if (order->is_flushing) {
    send_carrier(order, true);
  } else {
    order->has_ended = true;
  }
}

bool dfrt_order_advance(dfrt_order* order) {
  if (order->has_ended) return false;
  bool has_moved = admit_waiting(order);
  if (order->junction != NULL) has_moved |= dfrt_junction_advance(order->junction);
  if (order->entering != NULL || order->run->is_stopping) return has_moved;
  if (order->is_exhausted && order->waiting.count + order->open.count == 0) {
    close_further(order);
    return true;
  }
  if (!order->wants_carrier) return has_moved;
  order->wants_carrier = false;
  send_carrier(order, false);
  return true;
}
