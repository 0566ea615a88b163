// How transactions enter an order, and how it ends.
//
// A window goes out in a transaction. When a timeout or the end of the stream triggers one, an empty
// "carrier" is sent from the origin, so that every other branch sees it too and no join is left waiting.
#include "flow/upward.h"

static dfrt_overflow policy_of(const dfrt_domain* domain) {
  return domain->is_counted ? domain->flow->graph->overflow : DFRT_BLOCK;
}

// Whatever has been admitted is past dropping. So where the newest must win, the first nodes are kept from
// queueing any.
static bool are_first_readers_idle(const dfrt_stream* stream) {
  for (const dfrt_edge* edge = stream->edges; edge != NULL; edge = edge->next_edge) {
    const dfrt_stage* reader = edge->reader;
    bool is_first = reader != NULL;
    for (uint32_t index = 0; is_first && !edge->leaves_domain && index < reader->input_count; index++) {
      is_first = reader->inputs[index].edge.stream->sender == NULL;
    }
    if (is_first && (edge->queue.count > 0 || !(edge->leaves_domain || dfrt_stage_is_idle(reader))))
      return false;
  }
  return true;
}

bool dfrt_domain_has_room(const dfrt_domain* domain) {
  const bool keeps_newest = policy_of(domain) == DFRT_DROP_OLDEST || policy_of(domain) == DFRT_LATEST;
  for (const dfrt_stream* stream = domain->streams; stream < domain->streams + domain->stream_count;
       stream++) {
    if (!dfrt_stream_has_room(domain->flow, stream) || (keeps_newest && !are_first_readers_idle(stream)))
      return false;
  }
  return !domain->has_trigger || dfrt_stream_has_room(domain->flow, &domain->flow->trigger);
}

void dfrt_domain_open(dfrt_txn* txn) {
  dfrt_domain* domain = txn->domain;
  dfrt_txn_move(txn, &domain->open);
  txn->sequence = ++domain->flow->last_sequence;
  if (domain->window_levels > 0) txn->admitted = dfrt_now();
  dfrt_txn_assign_id(txn);
  if (domain->flow->tracer != NULL && !txn->is_flush_marker) {
    txn->trace_id = txn->parent_count > 0 ? txn->parents[0]->trace_id : txn->sequence;
    if (txn->parent_count == 0) domain->flow->tracer->admit(txn);
  }
  if (txn->failure != NULL) txn->failure->trans_id = txn->meta.trans_id;
  // One more than will come, so that it cannot finish before it is sealed.
  txn->open_count = domain->participants + 1;
  if (txn->delivery == DFRT_PULLED) dfrt_txn_answer(txn, DFLOW_OK);
  domain->entering = txn;
}

void dfrt_domain_send(dfrt_domain* domain, uint32_t index, dflow_msg* msg) {
  dfrt_txn* txn = domain->entering;
  // What has crossed a junction has its metadata already.
  if (domain->cross_join == NULL) dfrt_msg_inherit(msg, &txn->meta, txn->extras);
  domain->streams[index].has_ended = msg->marks & DFRT_MARK_END;
  dfrt_stream_send(domain->flow, &domain->streams[index], msg, txn);
}

static void send_trigger(dfrt_domain* domain, dfrt_txn* txn, uint32_t end) {
  dfrt_flow* flow = domain->flow;
  dflow_msg* trigger = dfrt_need(flow, dfrt_msg_create(flow->pool, DFLOW_MSG_NONE));
  if (trigger == NULL) return;
  dfrt_msg_inherit(trigger, &txn->meta, txn->extras);
  trigger->marks = end | (txn->is_flush_marker || txn->failure != NULL ? DFRT_MARK_EMPTY : 0);
  dfrt_stream_send(flow, &flow->trigger, trigger, txn);
}

void dfrt_domain_seal(dfrt_domain* domain) {
  dfrt_flow* flow = domain->flow;
  dfrt_txn* txn = domain->entering;
  const uint32_t end = DFRT_MARK_END | (txn->failure != NULL ? DFRT_MARK_FAILED : 0);
  domain->entering = NULL;
  for (dfrt_stream* stream = domain->streams; stream < domain->streams + domain->stream_count; stream++) {
    if (!stream->has_ended) dfrt_stream_send_marks(flow, stream, end, 0, txn);
    stream->has_ended = false;
  }
  if (domain->has_trigger) send_trigger(domain, txn, end);
  dfrt_txn_end_once(txn);
}

static void admit(dfrt_txn* txn) {
  dfrt_domain* domain = txn->domain;
  dfrt_list messages = txn->messages;
  txn->messages = (dfrt_list){0};
  if (domain->has_dropped_seg && messages.count > 0) {
    domain->has_dropped_seg = false;
    DFRT_EACH(dflow_msg, msg, &messages) {
      msg->meta.flags = (msg->own_meta & DFLOW_META_FLAGS ? msg->meta.flags : 0) | DFLOW_FLAG_SEG;
      msg->own_meta |= DFLOW_META_FLAGS;
    }
  }
  dfrt_domain_open(txn);
  for (dflow_msg* msg; (msg = dfrt_list_pop(&messages)) != NULL;) {
    dfrt_domain_send(domain, msg->output, msg);
  }
  dfrt_msg_release_all(&messages);
  dfrt_domain_seal(domain);
}

// A caller on another core has written them, and each line of theirs would stall us for as long as a quick
// call takes.
static void prefetch_followers(const dfrt_txn* txn) {
  const dfrt_txn* next = (const dfrt_txn*)txn->link.next;
  if (next == NULL) return;
  dfrt_prefetch(next->messages.head, DFRT_MSG_HOT_BYTES);
  dfrt_prefetch(next->link.next, sizeof *next);
}

static bool admit_waiting(dfrt_domain* domain) {
  bool has_admitted = false;
  while (domain->waiting.count > 0 && domain->entering == NULL && dfrt_domain_has_room(domain)) {
    dfrt_txn* txn = dfrt_list_first(&domain->waiting);
    if (txn->delivery == DFRT_PULLED && dfrt_outputs_hold_back(domain)) {
      // Few pushes wait: one for each pushing thread, or a queue's worth.
      while (txn != NULL && txn->delivery == DFRT_PULLED) txn = (dfrt_txn*)txn->link.next;
    }
    if (txn == NULL) break;
    prefetch_followers(txn);
    admit(txn);
    has_admitted = true;
  }
  if (has_admitted && domain->waiting.count > 0) domain->waiting_since = dfrt_coarse_now();
  return has_admitted;
}

// The transaction that must make way for the newest, which may be the newest itself; or NULL.
static dfrt_txn* choose_victim(dfrt_domain* domain, dfrt_txn* newest) {
  if (policy_of(domain) == DFRT_DROP_NEWEST) return newest;
  const bool is_over = domain->waiting.count > domain->flow->graph->output_depth;
  DFRT_EACH(dfrt_txn, txn, &domain->waiting) {
    if (txn == newest || txn->is_patient) continue;
    if (policy_of(domain) == DFRT_DROP_OLDEST) return is_over ? txn : NULL;
    if (txn->meta.stream_id == newest->meta.stream_id) return txn;
  }
  return NULL;
}

void dfrt_domain_offer(dfrt_domain* domain) {
  dfrt_txn* newest = (dfrt_txn*)domain->waiting.tail;
  const bool may_drop = policy_of(domain) != DFRT_BLOCK;
  if (may_drop) {
    // It is accepted here and now, whatever becomes of it.
    dfrt_txn_assign_id(newest);
    if (newest->delivery == DFRT_PULLED) dfrt_txn_answer(newest, DFLOW_OK);
  }
  admit_waiting(domain);
  if (domain->waiting.count == 1 && domain->waiting.tail == &newest->link)
    domain->waiting_since = dfrt_coarse_now();
  if (!may_drop || domain->waiting.tail != &newest->link || newest->is_patient) return;
  dfrt_txn* victim = choose_victim(domain, newest);
  if (victim == NULL) return;
  // A source's mark of a gap must not be lost with the frame that has it.
  DFRT_EACH(dflow_msg, msg, &victim->messages) {
    domain->has_dropped_seg |=
        domain->origin != NULL && (msg->own_meta & DFLOW_META_FLAGS) && (msg->meta.flags & DFLOW_FLAG_SEG);
  }
  if (policy_of(domain) == DFRT_LATEST) {
    // It takes over its stream's turn.
    dfrt_list_remove(&domain->waiting, newest);
    dfrt_list_insert_before(&domain->waiting, victim, newest);
  }
  dfrt_txn_give_up(victim, DFLOW_E_DROPPED);
}

static void send_flush_marker(dfrt_domain* domain, bool is_closing) {
  dfrt_txn* txn = dfrt_txn_create(domain);
  if (txn == NULL) return;
  txn->is_counted = false;
  txn->is_flush_marker = txn->has_trans_id = true;
  txn->is_closing = is_closing;
  admit(txn);
}

// Each carrier lets every window of one level give one more. A level is done when a carrier comes through
// empty; only then have the windows below it seen all that they will.
static void close_further(dfrt_domain* domain) {
  if (domain->is_flushing && !domain->has_flushed) domain->closing_level++;
  domain->has_flushed = false;
  domain->is_flushing = domain->closing_level < domain->window_levels;
  if (domain->is_flushing) {
    send_flush_marker(domain, true);
  } else {
    domain->has_ended = true;
  }
}

bool dfrt_domain_advance(dfrt_domain* domain) {
  if (domain->has_ended) return false;
  bool has_moved = admit_waiting(domain);
  if (domain->cross_join != NULL) has_moved |= dfrt_cross_join_advance(domain->cross_join);
  if (domain->entering != NULL || domain->flow->is_stopping) return has_moved;
  if (domain->is_exhausted && domain->waiting.count + domain->open.count == 0) {
    close_further(domain);
    return true;
  }
  if (!domain->wants_marker) return has_moved;
  domain->wants_marker = false;
  send_flush_marker(domain, false);
  return true;
}
