// A transaction's life. It waits for admission, and is open until every participant of its domain has ended
// it. Then it has its answer, and it finishes once nothing holds it. Its memory goes when its ticket and its
// tasks have gone too.
#include <string.h>

#include "flow/internal.h"

// When the flow has got its only transaction, or finished its last.
static void note_load(dfrt_flow* flow, int64_t now) {
  // The coarse clock lags, and must not turn time back.
  if (now < flow->load_changed_at) now = flow->load_changed_at;
  if (now < flow->started_at) now = flow->started_at;
  if (flow->live_txns == 0) flow->active_ns += now - flow->load_changed_at;
  if (flow->first_loaded_at == 0) flow->first_loaded_at = now;
  flow->load_changed_at = now;
}

// A source may make millions of transactions a second. While they are that quick, only a sample is timed.
static bool is_timed(const dfrt_domain* domain) {
  const dfrt_flow* flow = domain->flow;
  return domain->is_counted && (domain->origin == NULL || flow->last_latency > DFRT_SLOW_CALL_NS ||
                                domain->last_trans_id % DFRT_TIMED_CALL_INTERVAL == 0);
}

dfrt_txn* dfrt_txn_create(dfrt_domain* domain) {
  dfrt_flow* flow = domain->flow;
  dfrt_txn* txn =
      flow->free_txns.count > 0 ? dfrt_list_pop(&flow->free_txns) : dfrt_need(flow, malloc(sizeof *txn));
  if (txn == NULL) return NULL;
  *txn =
      (dfrt_txn){.flow = flow, .domain = domain, .delivery = DFRT_PULLED, .is_counted = domain->is_counted};
  if (is_timed(domain)) txn->born = dfrt_now();
  if (flow->live_txns++ == 0) note_load(flow, txn->born != 0 ? txn->born : dfrt_coarse_now());
  if (flow->live_txns > flow->stats.most_in_flight) flow->stats.most_in_flight = flow->live_txns;
  return txn;
}

// From here on it has an id, and counts as pushed.
void dfrt_txn_accept(dfrt_txn* txn) {
  if (txn->is_accepted) return;
  if (!txn->has_trans_id) txn->meta.trans_id = ++txn->domain->last_trans_id;
  txn->has_trans_id = txn->is_accepted = true;
  txn->flow->stats.pushed += txn->is_counted;
  if (txn->delivery == DFRT_PULLED && txn->has_ticket) dfrt_txn_answer(txn, DFLOW_OK);
}

static void free_if_unused(dfrt_txn* txn) {
  if (txn->phase != DFRT_TXN_FINISHED || txn->pins > 0) return;
  dfrt_flow* flow = txn->flow;
  dfrt_buffer_release(txn->context);
  txn->context = NULL;
  if (txn->has_ticket) return;
  dfrt_discard_all(flow, &txn->messages);
  if (txn->overdue_call != NULL) dfrt_failure_release(txn->overdue_call);
  if (flow->free_txns.count < DFRT_CACHED_TRANSACTIONS) {
    dfrt_list_prepend(&flow->free_txns, txn);
  } else {
    free(txn);
  }
}

void dfrt_txn_unpin(dfrt_txn* txn) {
  txn->pins--;
  free_if_unused(txn);
}

void dfrt_txn_answer(dfrt_txn* txn, dflow_code code) {
  if (txn->is_answered) return;
  txn->is_answered = true;
  txn->code = code;
  dfrt_timer_cancel(&txn->flow->timers, &txn->timeout);
  if (txn->delivery != DFRT_PULLED) dfrt_txn_set_waiter(txn, false);
  if (txn->watch.queue != NULL) dfrt_watch_announce(&txn->watch);
  dfrt_notify(&txn->signal);
}

dfrt_failure* dfrt_txn_take_failure(dfrt_txn* txn) {
  dfrt_failure* failure = txn->failure;
  txn->failure = NULL;
  if (failure != NULL && failure->is_unclaimed) dfrt_list_remove(&txn->flow->unclaimed_failures, failure);
  return failure;
}

// Reports a failure that its own caller will never receive. Drops are only counted.
static void disown_failure(dfrt_txn* txn) {
  dfrt_failure* failure = dfrt_txn_take_failure(txn);
  if (failure == NULL || dfrt_is_drop(failure->code) || failure->is_fatal || failure->was_taken) {
    dfrt_failure_release(failure);
  } else {
    dfrt_post_failure(txn->flow, txn->is_excused ? DFRT_EVENT_NOTICE : DFRT_EVENT_UNSEEN, failure);
  }
}

// Adds it to the run's statistics, once.
static void tally(dfrt_txn* txn) {
  dfrt_counts* stats = &txn->flow->stats;
  // A push that was never admitted did not happen, unless it was refused or cancelled. Any other request was
  // accepted.
  const bool is_withdrawn = !txn->is_accepted && txn->delivery == DFRT_PULLED && txn->has_ticket &&
                            txn->code != DFLOW_E_OVERLOADED && txn->code != DFLOW_E_CANCELLED;
  if (txn->is_counted && !is_withdrawn) {
    stats->pushed += !txn->is_accepted;
    ++*(txn->outcome == DFRT_FINISHED  ? &stats->finished
        : txn->outcome == DFRT_DROPPED ? &stats->dropped
                                       : &stats->failed);
  }
  txn->is_counted = false;
}

static void finish(dfrt_txn* txn) {
  dfrt_flow* flow = txn->flow;
  if (txn->phase == DFRT_TXN_HELD) dfrt_list_remove(&flow->held_txns, txn);
  txn->phase = DFRT_TXN_FINISHED;
  if (txn->failure != NULL && txn->delivery == DFRT_PULLED && !flow->is_halted)
    dfrt_output_add_failure(txn, dfrt_txn_take_failure(txn));
  const int64_t now = flow->is_stopping ? flow->stopped_at : txn->born != 0 ? dfrt_now() : 0;
  if (txn->born != 0 && txn->is_counted && txn->outcome != DFRT_DROPPED && !flow->is_stopping)
    dfrt_histogram_add(&flow->latencies, flow->last_latency = now - txn->born, 1);
  tally(txn);
  if (--flow->live_txns == 0) note_load(flow, now != 0 ? now : dfrt_coarse_now());
  flow->cancelled_txns -= txn->is_cancelled;
  flow->streamed_txns -= txn->delivery == DFRT_STREAMED;
  txn->domain->hurried -= txn->is_hurried;
  dfrt_mark_flow(flow);
  if (txn->sequence == 0) dfrt_msg_release_all(&txn->messages);
  dfrt_buffer_release(txn->extras);
  dfrt_txn_set_waiter(txn, false);
  dfrt_partition_leave(txn);
  // A halt finishes each transaction by itself.
  for (uint32_t index = 0; index < txn->parent_count && !flow->is_halted; index++) {
    if (txn->parents[index]->phase == DFRT_TXN_HELD) txn->parents[index]->sequence = txn->sequence;
    dfrt_txn_release_hold(txn->parents[index], txn->outcome);
  }
  free(txn->parents);
  free_if_unused(txn);
}

static void leave_domain(dfrt_txn* txn) {
  dfrt_list_remove(&txn->domain->open, txn);
  dfrt_list_remove(&txn->partition->open, &txn->partition_link);
  dfrt_list* blocks = &txn->domain->free_blocks;
  if (txn->slots != txn->own_slots) {
    blocks->count < DFRT_CACHED_TRANSACTIONS ? dfrt_list_prepend(blocks, txn->slots) : free(txn->slots);
  }
  txn->slots = NULL;
  txn->gauges = NULL;
  txn->phase = DFRT_TXN_NEW;
}

// Then its failure's place is among the results down there. That is not so for an input that is fed alone,
// whose partner may never be pushed.
static bool is_pulled_further_down(const dfrt_txn* txn) {
  return txn->holds > 0 && txn->domain->origin != NULL && !txn->domain->has_outputs;
}

DFRT_NOINLINE static void route_failure(dfrt_txn* txn) {
  dfrt_failure* failure = txn->failure;
  if (txn->is_cancelled || (txn->delivery == DFRT_PULLED && dfrt_is_drop(failure->code))) {
    disown_failure(txn);
  } else if (txn->delivery == DFRT_PULLED) {
    if (!is_pulled_further_down(txn)) dfrt_output_add_failure(txn, dfrt_txn_take_failure(txn));
  } else if (!dfrt_is_drop(failure->code) && (txn->delivery == DFRT_STREAMED || txn->is_patient)) {
    failure->is_unclaimed = true;
    failure->is_excused = txn->is_patient;
    dfrt_list_append(&txn->flow->unclaimed_failures, failure);
  }
}

DFRT_HOT void dfrt_txn_close(dfrt_txn* txn) {
  dfrt_flow* flow = txn->flow;
  dfrt_domain* domain = txn->domain;
  dfrt_txn* successor = dfrt_successor(txn);
  if (txn->messages.count > 0) dfrt_output_release(txn);
  if (txn->failure != NULL) route_failure(txn);
  leave_domain(txn);
  if (successor != NULL && successor->messages.count > 0 && dfrt_predecessor(successor) == NULL)
    dfrt_output_release(successor);
  dfrt_release_place(txn);
  if (txn->is_merged) dfrt_release_place(txn->parents[0]);
  if (domain->is_exhausted ||
      (!domain->is_counted && domain->open.count + 1 >= flow->default_max_in_flight)) {
    dfrt_mark_domain(domain);
  }
  dfrt_txn_answer(txn, txn->failure != NULL ? txn->failure->code : DFLOW_OK);
  dfrt_notify(&flow->memory_signal);
  const dflow_msg* result = dfrt_list_first(&txn->messages);
  if (result != NULL) flow->hints[txn->sequence % DFRT_HINT_COUNT] = (dfrt_hint){txn, result, result->buffer};
  if (txn->holds > 0) {
    txn->phase = DFRT_TXN_HELD;
    dfrt_list_append(&flow->held_txns, txn);
  } else {
    finish(txn);
  }
}

DFRT_NOINLINE void dfrt_txn_release_hold(dfrt_txn* txn, dfrt_outcome outcome) {
  dfrt_txn_worsen(txn, outcome);
  if (--txn->holds == 0 && txn->phase == DFRT_TXN_HELD) finish(txn);
}

// A push that was never accepted did not happen, and nor did its flags.
static bool has_needed_flags(const dfrt_txn* txn) {
  if (txn->is_accepted && txn->flush_flags != 0 && txn->flow->has_windows) return true;
  return (txn->is_accepted || txn->delivery != DFRT_PULLED) && dfrt_may_end_a_session(txn);
}

// EOS and SEG must reach windows and sessions even if their transaction is dropped, so a blank one takes its
// place in the line.
static void leave_flags_behind(dfrt_txn* txn) {
  dfrt_txn* earlier = DFRT_TXN_IN_PARTITION(txn->partition_link.previous);
  // Calls may pass pushes that are held back, but not the flags of an earlier call.
  const dfrt_delivery delivery = txn->delivery == DFRT_PULLED ? DFRT_PULLED : DFRT_AWAITED;
  dfrt_txn* blank = earlier != NULL && earlier->is_blank && earlier->delivery == delivery
                        ? earlier
                        : dfrt_txn_create(txn->domain);
  if (blank == NULL) return;
  if (blank != earlier) {
    dfrt_partition_join(blank, (int64_t)txn->partition->entry.key);
    blank->is_counted = false;
    blank->delivery = delivery;
    blank->is_blank = blank->is_patient = blank->has_trans_id = true;
    blank->meta = txn->meta;
    blank->extras = dfrt_buffer_retain(txn->extras);
    blank->meta.stream_id = (int64_t)txn->partition->entry.key;
    dfrt_partition_enqueue(blank, txn);
  }
  blank->meta.flags = blank->flush_flags |= txn->flush_flags;
}

static void mark_cancelled(dfrt_txn* txn) {
  txn->is_cancelled = true;
  txn->flow->cancelled_txns++;
  dfrt_txn_worsen(txn, DFRT_DROPPED);
}

DFRT_NOINLINE void dfrt_txn_give_up(dfrt_txn* txn, dflow_code code) {
  dfrt_flow* flow = txn->flow;
  if (txn->is_cancelled || txn->phase > DFRT_TXN_OPEN) return;
  mark_cancelled(txn);
  dfrt_txn_answer(txn, code);
  if (txn->phase != DFRT_TXN_OPEN) {
    if (txn->phase == DFRT_TXN_WAITING) {
      if (has_needed_flags(txn)) leave_flags_behind(txn);
      dfrt_partition_dequeue(txn);
      dfrt_partition_offer_turn(txn->partition);
      dfrt_mark_domain(txn->domain);
    }
    disown_failure(txn);
    finish(txn);
    return;
  }
  dfrt_output_release(txn);
  if (txn->delivery == DFRT_AWAITED) dfrt_msg_release_all(&txn->messages);
  tally(txn);
  while (txn->place_holds > 0) dfrt_release_place(txn);
  dfrt_txn_wake_stages(txn);
  dfrt_flow_revoke(flow);
}

// A transaction that crossed into another domain counts once, and so does one that is made from several.
static bool is_told_by_parent(const dfrt_txn* txn) {
  for (uint32_t index = 0; index < txn->parent_count; index++) {
    if (txn->parents[index]->is_cancelled) return true;
  }
  return false;
}

bool dfrt_txn_cancel(dfrt_txn* txn) {
  if (txn->is_blank || txn->is_cancelled) return false;
  const bool counts = !is_told_by_parent(txn);
  if (txn->phase == DFRT_TXN_HELD) {
    mark_cancelled(txn);
    tally(txn);
  } else {
    dfrt_txn_give_up(txn, DFLOW_E_CANCELLED);
  }
  return counts;
}

void dfrt_txn_hurry(dfrt_txn* txn) {
  if (txn->is_hurried || txn->phase == DFRT_TXN_FINISHED) return;
  txn->is_hurried = true;
  txn->domain->hurried++;
  dfrt_mark_flow(txn->flow);
}

void dfrt_txn_drop_ticket(dfrt_txn* txn) {
  dfrt_watch_withdraw(&txn->watch);
  txn->watch.queue = NULL;
  if (txn->phase == DFRT_TXN_FINISHED) disown_failure(txn);
  txn->has_ticket = false;
  free_if_unused(txn);
}

static void time_out(dfrt_timer* timer) {
  dfrt_txn_give_up(DFRT_CONTAINER(dfrt_txn, timeout, timer), DFLOW_E_TIMEOUT);
}

void dfrt_txn_set_timeout(dfrt_txn* txn, int64_t deadline) {
  if (deadline == DFRT_NEVER || txn->is_answered) return;
  if (deadline <= dfrt_now()) {
    dfrt_txn_give_up(txn, DFLOW_E_TIMEOUT);
  } else {
    dfrt_timer_set(&txn->flow->timers, &txn->timeout, deadline, time_out);
  }
}

DFRT_NOINLINE void dfrt_txn_abort(dfrt_txn* txn) {
  dfrt_flow* flow = txn->flow;
  if (txn->phase == DFRT_TXN_WAITING) dfrt_partition_dequeue(txn);
  if (txn->phase == DFRT_TXN_OPEN) {
    // Samples that reached an output can still be pulled.
    dfrt_output_release(txn);
    leave_domain(txn);
  }
  while (txn->place_holds > 0) dfrt_release_place(txn);
  dfrt_txn_worsen(txn, flow->failure != NULL ? DFRT_FAILED : DFRT_DROPPED);
  disown_failure(txn);
  if (!txn->is_answered && txn->has_ticket) {
    if (txn->delivery != DFRT_STREAMED) dfrt_msg_release_all(&txn->messages);
    txn->failure = dfrt_failure_retain(flow->failure);
    dfrt_txn_answer(txn, flow->failure != NULL ? flow->failure->code : DFLOW_E_CLOSED);
  }
  finish(txn);
}
