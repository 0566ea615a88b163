// How transactions enter a domain, and how a domain ends.
//
// A window goes out in a transaction. When a timeout or the end of the stream triggers one, an empty flush
// marker is sent from the origin, so that every other branch sees it too and no join is left waiting.
#include <string.h>

#include "flow/internal.h"

static dfrt_overflow policy_of(const dfrt_domain* domain) {
  return domain->is_counted ? domain->flow->graph->overflow : DFRT_BLOCK;
}

// ---- Opening

// Gives it its slots, and under "none" its gauges. They come in one block, unless the slots alone fit in it.
static bool lay_out(dfrt_txn* txn) {
  dfrt_domain* domain = txn->domain;
  const size_t gauge_count = domain->flow->order == DFRT_ORDER_NONE ? domain->edge_count : 0;
  txn->slots = txn->own_slots;
  if (gauge_count == 0 && domain->slot_count <= DFRT_OWN_SLOTS) return true;
  const size_t size =
      sizeof(dfrt_link) + domain->slot_count * sizeof(void*) + gauge_count * sizeof(dfrt_gauge);
  void* block = domain->free_blocks.count > 0 ? dfrt_list_pop(&domain->free_blocks) : malloc(size);
  txn->slots = block != NULL ? memset(block, 0, size) : NULL;
  if (block != NULL && gauge_count > 0) txn->gauges = (dfrt_gauge*)(txn->slots + domain->slot_count);
  return block != NULL;
}

bool dfrt_txn_open(dfrt_txn* txn) {
  dfrt_domain* domain = txn->domain;
  dfrt_flow* flow = domain->flow;
  if (!lay_out(txn)) {
    // The halt finds it among the waiting ones.
    dfrt_partition_enqueue(txn, NULL);
    dfrt_flow_fail_for_memory(flow);
    return false;
  }
  txn->phase = DFRT_TXN_OPEN;
  dfrt_list_append(&domain->open, txn);
  dfrt_list_append(&txn->partition->open, &txn->partition_link);
  domain->has_opened = true;
  // It may have taken the last room, which a batch or a deadlock is waiting to hear.
  if (flow->watched != NULL) dfrt_mark_flow(flow);
  txn->sequence = ++flow->last_sequence;
  txn->is_past_limit = flow->unread_bytes > flow->buffering_limit;
  if (txn->is_counted) {
    txn->place_holds = 1;
    txn->partition->places++;
    flow->in_flight++;
  }
  if (domain->window_levels > 0) txn->admitted = dfrt_now();
  dfrt_txn_accept(txn);
  if (flow->tracer != NULL && !txn->is_blank) {
    txn->trace_id = txn->parent_count > 0 ? txn->parents[0]->trace_id : txn->sequence;
    if (txn->parent_count == 0) flow->tracer->admit(txn);
  }
  if (txn->failure != NULL) txn->failure->trans_id = txn->meta.trans_id;
  // One more than will come, so that it cannot end before it is sealed.
  txn->open_count = domain->participants + 1;
  if (domain->objects != NULL) dfrt_request_grants(txn);
  return !flow->is_stopping;
}

static void send(dfrt_txn* txn, uint32_t index, dflow_msg* msg) {
  dfrt_domain* domain = txn->domain;
  // What has crossed from another domain has its metadata and its place among the items already.
  if (txn->parent_count == 0) {
    dfrt_msg_inherit(msg, &txn->meta, txn->extras);
    if (msg->marks & DFRT_MARK_ITEM)
      msg->item = (dfrt_item){dfrt_position_of(msg->meta.data_label), dfrt_stage_scope(domain->origin), NULL};
  }
  domain->streams[index].has_ended = msg->marks & DFRT_MARK_END;
  dfrt_stream_send(&domain->streams[index], msg, txn);
}

static void seal(dfrt_txn* txn) {
  dfrt_domain* domain = txn->domain;
  dfrt_flow* flow = domain->flow;
  const uint32_t end = DFRT_MARK_END | (txn->failure != NULL ? DFRT_MARK_FAILED : 0);
  for (dfrt_stream* stream = domain->streams; stream < domain->streams + domain->stream_count; stream++) {
    // A flush marker may come while another transaction is entering.
    if (txn->is_flush_marker || !stream->has_ended) dfrt_stream_send_marks(stream, end, NULL, txn);
    stream->has_ended &= txn->is_flush_marker;
  }
  dflow_msg* trigger =
      domain->has_trigger ? dfrt_need(flow, dfrt_msg_create(flow->pool, DFLOW_MSG_NONE)) : NULL;
  if (trigger != NULL) {
    dfrt_msg_inherit(trigger, &txn->meta, txn->extras);
    trigger->marks = end | (txn->is_blank || txn->failure != NULL ? DFRT_MARK_EMPTY : 0);
    dfrt_stream_send(&flow->trigger, trigger, txn);
  }
  dfrt_txn_end_once(txn);
}

static dfrt_txn* open_marker(dfrt_domain* domain, int64_t stream_id) {
  dfrt_txn* txn = dfrt_txn_create(domain);
  if (txn == NULL) return NULL;
  txn->is_counted = false;
  txn->is_blank = txn->is_flush_marker = txn->has_trans_id = true;
  txn->meta.stream_id = stream_id;
  if (dfrt_partition_join(txn, stream_id)) return dfrt_txn_open(txn) ? txn : NULL;
  dfrt_txn_abort(txn);
  return NULL;
}

void dfrt_send_flush_marker(dfrt_domain* domain, int64_t stream_id, uint32_t flags) {
  dfrt_txn* txn = open_marker(domain, stream_id);
  if (txn == NULL) return;
  txn->meta.flags = flags;
  seal(txn);
}

DFRT_NOINLINE void dfrt_back_up_flags(const dfrt_txn* txn) {
  if (dfrt_needs_flags(txn->domain, txn->flush_flags))
    dfrt_send_flush_marker(txn->domain, (int64_t)txn->partition->entry.key, txn->flush_flags);
}

void dfrt_txn_admit(dfrt_txn* txn) {
  dfrt_domain* domain = txn->domain;
  if (domain->has_dropped_seg && txn->messages.count > 0) {
    domain->has_dropped_seg = false;
    DFRT_EACH(dflow_msg, msg, &txn->messages) {
      msg->meta.flags = (msg->own_meta & DFLOW_META_FLAGS ? msg->meta.flags : 0) | DFLOW_FLAG_SEG;
      msg->own_meta |= DFLOW_META_FLAGS;
    }
  }
  dfrt_list messages = txn->messages;
  txn->messages = (dfrt_list){0};
  if (!dfrt_txn_open(txn)) {
    dfrt_discard_all(domain->flow, &messages);
    return;
  }
  for (dflow_msg* msg; (msg = dfrt_list_pop(&messages)) != NULL;) send(txn, msg->output, msg);
  seal(txn);
  dfrt_back_up_flags(txn);
}

// A source may give its messages a stream and flags of their own.
static bool join_partition(dfrt_txn* txn) {
  int64_t stream_id = txn->meta.stream_id;
  txn->flush_flags = txn->meta.flags;
  DFRT_EACH(dflow_msg, msg, &txn->messages) {
    if (msg->own_meta & DFLOW_META_STREAM_ID) stream_id = msg->meta.stream_id;
    if (msg->own_meta & DFLOW_META_FLAGS) txn->flush_flags |= msg->meta.flags;
  }
  if (dfrt_partition_join(txn, stream_id)) return true;
  dfrt_txn_abort(txn);
  return false;
}

void dfrt_domain_open(dfrt_txn* txn) {
  if (!join_partition(txn) || !dfrt_txn_open(txn)) return;
  txn->domain->entering = txn;
  dfrt_back_up_flags(txn);
}

void dfrt_domain_send(dfrt_domain* domain, uint32_t stream, dflow_msg* msg) {
  send(domain->entering, stream, msg);
}

void dfrt_domain_seal(dfrt_domain* domain) {
  seal(domain->entering);
  domain->entering = NULL;
}

// ---- Room

// Whatever has been admitted is past dropping. So where the newest must win, the first stages are kept from
// queueing any.
static bool would_queue(const dfrt_edge* edge, const dfrt_txn* txn, bool is_shared) {
  const dfrt_stage* reader = edge->reader;
  if (edge->kind != DFRT_TO_STAGE || !dfrt_newest_wins(edge->stream->domain)) return false;
  for (uint32_t input = 0; input < reader->input_count; input++) {
    if (reader->inputs[input].edge.stream->sender != NULL) return false;
  }
  const bool is_ordered = reader->flow->order == DFRT_ORDER_RUN;
  if (!is_shared) return dfrt_gauge_of(edge, txn)->load > 0 || (is_ordered && reader->blocked.count > 0);
  const size_t waiting = is_ordered ? reader->waiting_count : reader->waiting.count;
  return reader->ready.count + reader->passing.count > 0 || dfrt_runs_all_it_can(reader) ||
         waiting >= dfrt_larger(reader->node->batch_size, 1);
}

// The first entry edge that has no room for the transaction: by the shared bounds, or else by its own gauges.
static const dfrt_edge* entry_obstacle(const dfrt_domain* domain, const dfrt_txn* txn, bool is_shared) {
  for (const dfrt_edge* edge = domain->edges; edge != NULL; edge = edge->next_of_sender) {
    if (!(is_shared ? dfrt_edge_has_shared_room(edge, 1) : dfrt_edge_has_room(edge, txn->gauges, txn, 1)) ||
        would_queue(edge, txn, is_shared))
      return edge;
  }
  return NULL;
}

static uint64_t free_places(const dfrt_domain* domain) {
  const dfrt_flow* flow = domain->flow;
  const uint64_t limit = domain->is_counted && flow->graph->max_in_flight > 0 ? flow->graph->max_in_flight
                                                                              : flow->default_max_in_flight;
  const uint64_t taken = domain->is_counted ? flow->in_flight : domain->open.count;
  return limit > taken ? limit - taken : 0;
}

// Under "stream", a stream takes a place only while it holds fewer than are free, so that stalled ones leave
// room for others.
static bool has_place(const dfrt_domain* domain, const dfrt_partition* partition) {
  return free_places(domain) >
         (domain->flow->order == DFRT_ORDER_STREAM && partition != NULL ? partition->places : 0);
}

static dfrt_txn next_of_stream(const dfrt_domain* domain, int64_t stream_id) {
  return (dfrt_txn){.flow = domain->flow,
                    .gauges = dfrt_gauges_for(domain, stream_id),
                    .delivery = DFRT_PULLED,
                    .meta.stream_id = stream_id};
}

DFRT_NOINLINE bool dfrt_domain_has_room(const dfrt_domain* domain, int64_t stream_id) {
  const dfrt_txn next = next_of_stream(domain, stream_id);
  return domain->waiting.count == 0 && has_place(domain, NULL) &&
         entry_obstacle(domain, &next, true) == NULL && entry_obstacle(domain, &next, false) == NULL;
}

const dfrt_edge* dfrt_domain_obstacle(const dfrt_domain* domain) {
  const dfrt_edge* edge = entry_obstacle(domain, NULL, true);
  if (edge != NULL) return edge;
  if (domain->waiting.count > 0) return entry_obstacle(domain, dfrt_list_first(&domain->waiting), false);
  const dfrt_stage* origin = domain->origin;
  const int64_t last = domain->recent != NULL ? (int64_t)domain->recent->entry.key : 0;
  const dfrt_txn next =
      next_of_stream(domain, origin != NULL && origin->awaits_room ? origin->next_stream_id : last);
  return entry_obstacle(domain, &next, false);
}

bool dfrt_admission_is_blocked(const dfrt_domain* domain) {
  if (domain->is_exhausted || domain->hurried > 0 || free_places(domain) == 0) return true;
  // Under "stream", one stream's wait does not keep the others out.
  const bool has_others =
      domain->flow->order == DFRT_ORDER_STREAM && domain->partitions.count > 1 && domain->origin == NULL;
  return has_others ? entry_obstacle(domain, NULL, true) != NULL
                    : domain->waiting.count > 0 || dfrt_domain_obstacle(domain) != NULL;
}

// ---- Waiting

static bool is_held_back(const dfrt_txn* txn) {
  return txn->delivery == DFRT_PULLED && dfrt_outputs_hold_back(txn->domain);
}

static dfrt_txn* next_in_line(dfrt_domain* domain) {
  dfrt_txn* txn = dfrt_list_first(&domain->waiting);
  // A caller who waits for its result passes the pushes. Few of those wait: one for each thread, or a queue's
  // worth.
  if (is_held_back(txn) && entry_obstacle(domain, txn, false) == NULL) {
    while (txn != NULL && txn->delivery == DFRT_PULLED) txn = (dfrt_txn*)txn->link.next;
  }
  return txn != NULL && entry_obstacle(domain, txn, false) == NULL ? txn : NULL;
}

static void unpark(dfrt_timer* parking) {
  dfrt_partition_offer_turn(DFRT_CONTAINER(dfrt_partition, parking, parking));
}

// Streams take turns. One that cannot be admitted leaves the line until what it waits for has changed, so
// that a turn costs the same however many are stalled.
static dfrt_txn* next_by_stream(dfrt_domain* domain) {
  for (size_t held_back = 0;;) {
    dfrt_timers_fire_one(&domain->parked, (int64_t)dfrt_smaller(free_places(domain), INT64_MAX) - 1);
    if (domain->turns.count <= held_back) return NULL;
    dfrt_partition* partition = DFRT_CONTAINER(dfrt_partition, link, domain->turns.head);
    dfrt_txn* txn = DFRT_TXN_IN_PARTITION(partition->waiting.head);
    if (is_held_back(txn) && entry_obstacle(domain, txn, false) == NULL) {
      while (txn != NULL && txn->delivery == DFRT_PULLED)
        txn = DFRT_TXN_IN_PARTITION(txn->partition_link.next);
    }
    dfrt_partition_end_turn(partition);
    if (txn == NULL) {
      dfrt_partition_take_turn(partition);
      held_back++;
      // Only a caller who waits for its result could pass.
      if (domain->flow->waiters + domain->flow->streamed_txns == 0) return NULL;
    } else if (!has_place(domain, partition)) {
      dfrt_timer_set(&domain->parked, &partition->parking, (int64_t)partition->places, unpark);
    } else if (entry_obstacle(domain, txn, false) == NULL) {
      dfrt_partition_take_turn(partition);
      return txn;
    }
  }
}

// Domains that wait for a place get one in turn.
static void set_capped(dfrt_domain* domain, bool is_capped) {
  if (is_capped == domain->is_capped) return;
  domain->is_capped = is_capped;
  (is_capped ? dfrt_list_append : dfrt_list_remove)(&domain->flow->capped_domains, domain);
}

DFRT_NOINLINE static void admit_waiting(dfrt_domain* domain) {
  dfrt_flow* flow = domain->flow;
  while (domain->waiting.count > 0 && !flow->is_stopping && free_places(domain) > 0 &&
         entry_obstacle(domain, NULL, true) == NULL) {
    dfrt_txn* txn = flow->order == DFRT_ORDER_STREAM ? next_by_stream(domain) : next_in_line(domain);
    if (txn == NULL) break;
    // A caller on another core has written the next ones, and each of their cache lines would stall us as
    // long as a quick call.
    const dfrt_txn* next = (const dfrt_txn*)txn->link.next;
    if (next != NULL) {
      dfrt_prefetch(next->messages.head, DFRT_MSG_HOT_BYTES);
      dfrt_prefetch(next->link.next, sizeof *next);
      domain->waiting_since = dfrt_flow_now(flow);
    }
    dfrt_partition_dequeue(txn);
    dfrt_txn_admit(txn);
    set_capped(domain, false);
  }
  set_capped(domain, domain->is_counted && domain->waiting.count > 0 &&
                         (free_places(domain) == 0 || domain->parked.earliest != NULL));
}

// The transaction that must make way for the newest, which may be the newest itself; or NULL.
static dfrt_txn* choose_victim(dfrt_txn* newest) {
  const dfrt_domain* domain = newest->domain;
  if (policy_of(domain) == DFRT_DROP_NEWEST || newest->is_blank) return newest;
  const bool is_by_stream = policy_of(domain) == DFRT_LATEST || domain->flow->order == DFRT_ORDER_STREAM;
  const dfrt_list* line = is_by_stream ? &newest->partition->waiting : &domain->waiting;
  if (policy_of(domain) == DFRT_DROP_OLDEST && line->count <= domain->flow->graph->output_depth) return NULL;
  for (dfrt_link* link = line->head; link != NULL; link = link->next) {
    dfrt_txn* txn = is_by_stream ? DFRT_TXN_IN_PARTITION(link) : (dfrt_txn*)link;
    if (txn != newest && !txn->is_patient) return txn;
  }
  return NULL;
}

DFRT_NOINLINE static void make_way(dfrt_txn* newest) {
  dfrt_domain* domain = newest->domain;
  dfrt_txn* victim = choose_victim(newest);
  if (victim == NULL) return;
  // A source's mark of a gap must not be lost with the frame that has it.
  domain->has_dropped_seg |= domain->origin != NULL && (victim->flush_flags & DFLOW_FLAG_SEG);
  if (policy_of(domain) == DFRT_LATEST && newest->partition_link.previous == &victim->partition_link) {
    // The newest takes over its stream's turn.
    dfrt_list_remove(&domain->waiting, newest);
    dfrt_list_insert_before(&domain->waiting, victim->link.next, newest);
  }
  dfrt_txn_give_up(victim, DFLOW_E_DROPPED);
}

DFRT_HOT void dfrt_domain_offer(dfrt_txn* txn) {
  dfrt_domain* domain = txn->domain;
  dfrt_flow* flow = domain->flow;
  flow->streamed_txns += txn->delivery == DFRT_STREAMED;
  if (!join_partition(txn)) return;
  if (txn->delivery != DFRT_STREAMED && txn->has_ticket) dfrt_txn_set_waiter(txn, true);
  if (domain->waiting.count == 0 && has_place(domain, txn->partition) && !is_held_back(txn) &&
      entry_obstacle(domain, NULL, true) == NULL && entry_obstacle(domain, txn, false) == NULL) {
    dfrt_txn_admit(txn);
    return;
  }
  const bool may_drop = policy_of(domain) != DFRT_BLOCK;
  // Under a policy that drops, it is accepted here and now, whatever becomes of it.
  if (may_drop) dfrt_txn_accept(txn);
  dfrt_partition_enqueue(txn, NULL);
  dfrt_partition_offer_turn(txn->partition);
  if (domain->origin != NULL) dfrt_mark_stage(domain->origin);
  if (txn->is_patient) return;
  admit_waiting(domain);
  if (txn->phase != DFRT_TXN_WAITING) return;
  const bool is_a_call = txn->has_ticket && !txn->is_answered;
  txn->pins++;
  if (may_drop) make_way(txn);
  if (is_a_call && flow->graph->limits_waiting &&
      domain->waiting.count - domain->patient_count > flow->graph->max_waiting)
    dfrt_txn_give_up(txn, DFLOW_E_OVERLOADED);
  dfrt_txn_unpin(txn);
}

// ---- Ending

// Each marker lets every window of one level give one more. A level is done when a marker comes through
// empty, and only then have the windows below it seen all that they will.
static void close_further(dfrt_domain* domain) {
  if (domain->is_flushing && !domain->has_flushed) domain->closing_level++;
  domain->has_flushed = false;
  domain->is_flushing = domain->closing_level < domain->window_levels;
  dfrt_txn* marker = domain->is_flushing ? open_marker(domain, 0) : NULL;
  if (marker != NULL) {
    marker->is_closing = true;
    seal(marker);
    return;
  }
  domain->has_ended = true;
  for (dfrt_stage* stage = domain->flow->watched; stage != NULL; stage = stage->next_watched)
    dfrt_mark_stage(stage);
}

void dfrt_domain_advance(dfrt_domain* domain) {
  if (!domain->has_ended) admit_waiting(domain);
  while (domain->idle_sessions.count > 0 && !domain->flow->is_stopping) {
    dfrt_send_flush_marker(domain, (int64_t)dfrt_sessions_pop(&domain->idle_sessions)->entry.key, 0);
    // A marker is small, so it may have loosened a tight edge. The domain is dirty still, and so cannot be
    // marked for that.
    if (!domain->has_ended) admit_waiting(domain);
  }
  if (domain->has_ended) return;
  if (domain->is_exhausted && domain->waiting.count + domain->open.count == 0) close_further(domain);
  if (domain->is_counted || domain->streams->edges == NULL) return;
  // A queue proc or a cross-domain join may have been waiting for the domain to hold fewer transactions.
  dfrt_wake_sender(domain->streams->edges, NULL);
}

void dfrt_flow_close_input(dfrt_flow* flow) {
  flow->is_input_closed = true;
  for (dfrt_domain* domain = flow->domains; domain != NULL; domain = domain->next_of_flow) {
    domain->is_exhausted |= domain->origin == NULL;
    dfrt_mark_domain(domain);
    if (domain->origin != NULL) dfrt_mark_stage(domain->origin);
  }
}
