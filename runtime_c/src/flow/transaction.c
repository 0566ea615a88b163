// A transaction's life. It waits for admission, and is open until every participant of its order has ended
// it. Then it has its answer, and it finishes once no other order holds it. It is freed when the run and its
// ticket are both done.
#include <stdlib.h>

#include "flow/upward.h"

dfrt_txn* dfrt_txn_create(dfrt_domain* domain) {
  dfrt_flow* flow = domain->flow;
  dfrt_txn* txn =
      flow->free_txns.count > 0 ? dfrt_list_pop(&flow->free_txns) : dfrt_need(flow, malloc(sizeof *txn));
  if (txn == NULL) return NULL;
  *txn = (dfrt_txn){.list = &domain->waiting,
                    .flow = flow,
                    .domain = domain,
                    .delivery = DFRT_PULLED,
                    .is_counted = domain->is_counted};
  dfrt_list_append(&domain->waiting, txn);
  if (flow->live_txns++ == 0) dfrt_note_load(txn->domain);
  if (flow->live_txns > flow->stats.most_in_flight) flow->stats.most_in_flight = flow->live_txns;
  return txn;
}

void dfrt_txn_move(dfrt_txn* txn, dfrt_list* list) {
  dfrt_list_remove(txn->list, txn);
  txn->list = list;
  if (list != NULL) dfrt_list_append(list, txn);
}

// From here on it counts as pushed.
void dfrt_txn_assign_id(dfrt_txn* txn) {
  if (!txn->has_trans_id) txn->meta.trans_id = ++txn->domain->last_trans_id;
  txn->has_trans_id = true;
  txn->flow->stats.pushed += txn->is_counted && !txn->is_accepted;
  txn->is_accepted = true;
}

static void recycle_if_unused(dfrt_txn* txn) {
  if (txn->list != NULL || txn->has_ticket) return;
  dfrt_flow* flow = txn->flow;
  dfrt_msg_release_all(&txn->messages);
  if (flow->free_txns.count < DFRT_CACHED_TRANSACTIONS) {
    dfrt_list_prepend(&flow->free_txns, txn);
  } else {
    free(txn);
  }
}

void dfrt_txn_answer(dfrt_txn* txn, dflow_code code) {
  dfrt_flow* flow = txn->flow;
  if (txn->is_answered) return;
  txn->is_answered = true;
  txn->code = code;
  dfrt_timer_cancel(&flow->timers, &txn->timeout);
  if (txn->delivery == DFRT_AWAITED) flow->waiters_behind--;
  if (txn->completions != NULL && txn->has_ticket) dfrt_completions_add(txn);
  dfrt_notify(&txn->signal);
}

dfrt_failure* dfrt_txn_take_failure(dfrt_txn* txn) {
  dfrt_failure* failure = txn->failure;
  txn->failure = NULL;
  if (failure != NULL && failure->is_unclaimed) dfrt_list_remove(&txn->flow->unclaimed_failures, failure);
  return failure;
}

// For a failure that its own caller will never receive. Drops are only counted.
static void disown_failure(dfrt_txn* txn) {
  dfrt_failure* failure = dfrt_txn_take_failure(txn);
  if (failure == NULL || dfrt_is_drop(failure->code) || failure->is_fatal || failure->was_taken) {
    dfrt_failure_release(failure);
  } else {
    dfrt_post_failure(txn->flow, txn->is_excused ? DFRT_EVENT_NOTICE : DFRT_EVENT_UNSEEN, failure);
  }
}

static void worsen(dfrt_txn* txn, dfrt_outcome outcome) {
  if (outcome > txn->outcome) txn->outcome = outcome;
}

static void queue_failure(dfrt_txn* txn) {
  dfrt_failure* failure = dfrt_txn_take_failure(txn);
  failure->sequence = txn->sequence;
  dfrt_output_receive_failure(txn->flow, failure);
}

// Then its failure's place is among the results down there. Not for an input fed alone, whose partner may
// never be pushed.
static bool is_pulled_further_down(const dfrt_txn* txn) {
  return txn->holds > 0 && txn->domain->origin != NULL && !txn->domain->has_outputs;
}

static void finish(dfrt_txn* txn) {
  dfrt_flow* flow = txn->flow;
  if (txn->failure != NULL && txn->delivery == DFRT_PULLED && !flow->is_halted) queue_failure(txn);
  // A push that was never admitted did not happen. Any other request was accepted, and is accounted for.
  const bool is_withdrawn = !txn->is_accepted && txn->delivery == DFRT_PULLED && txn->has_ticket;
  if (txn->is_counted && !is_withdrawn) {
    flow->stats.pushed += !txn->is_accepted;
    uint64_t* const counters[] = {&flow->stats.finished, &flow->stats.dropped, &flow->stats.failed};
    ++*counters[txn->outcome];
  }
  if (--flow->live_txns == 0) dfrt_note_load(txn->domain);
  flow->cancelled_txns -= txn->is_cancelled;
  if (txn->sequence == 0) dfrt_msg_release_all(&txn->messages);
  dfrt_buffer_release(txn->extras);
  dfrt_buffer_release(txn->context);
  dfrt_txn_move(txn, NULL);
  // A halted run finishes each by itself.
  for (uint32_t index = 0; index < txn->parent_count && !flow->is_halted; index++) {
    if (txn->parents[index]->open_count == 0) txn->parents[index]->sequence = txn->sequence;
    dfrt_txn_release_hold(txn->parents[index], txn->outcome);
  }
  free(txn->parents);
  recycle_if_unused(txn);
}

DFRT_NOINLINE void dfrt_txn_end_once(dfrt_txn* txn) {
  // A run that has failed may have lost one of its messages, so the halt answers it instead.
  if (--txn->open_count > 0 || txn->flow->is_stopping) return;
  dfrt_flow* flow = txn->flow;
  dfrt_failure* failure = txn->failure;
  if (failure != NULL &&
      (txn->is_cancelled || (txn->delivery == DFRT_PULLED && dfrt_is_drop(failure->code)))) {
    disown_failure(txn);
  } else if (failure != NULL && txn->delivery == DFRT_PULLED) {
    if (!is_pulled_further_down(txn)) queue_failure(txn);
  } else if (failure != NULL && !dfrt_is_drop(failure->code) &&
             (txn->delivery == DFRT_STREAMED || txn->is_patient)) {
    failure->is_unclaimed = true;
    failure->is_excused = txn->is_patient;
    dfrt_list_append(&flow->unclaimed_failures, failure);
  }
  dfrt_txn_answer(txn, txn->failure != NULL ? txn->failure->code : DFLOW_OK);
  dfrt_notify(&flow->memory_signal);
  // Samples may have waited for it. Waking a puller for nothing would cost the workers their lock.
  if (txn->domain->has_outputs) dfrt_notify(&flow->pull_signal);
  const dflow_msg* result = dfrt_list_first(&txn->messages);
  if (result != NULL) flow->hints[txn->sequence % DFRT_HINT_COUNT] = (dfrt_hint){txn, result, result->buffer};
  if (txn->holds > 0) {
    dfrt_txn_move(txn, &flow->held_txns);
  } else {
    finish(txn);
  }
}

void dfrt_txn_release_hold(dfrt_txn* txn, dfrt_outcome outcome) {
  worsen(txn, outcome);
  if (--txn->holds == 0 && txn->open_count == 0) finish(txn);
}

static bool comes_before(const dfrt_failure* first, const dfrt_failure* second) {
  if (dfrt_is_drop(first->code) != dfrt_is_drop(second->code)) return dfrt_is_drop(second->code);
  return first->node != second->node ? first->node < second->node : first->label < second->label;
}

void dfrt_txn_fail(dfrt_txn* txn, dfrt_failure* failure) {
  worsen(txn, dfrt_is_drop(failure->code) ? DFRT_DROPPED : DFRT_FAILED);
  dfrt_failure* loser = txn->failure;
  if (loser == NULL || comes_before(failure, loser)) {
    txn->failure = failure;
  } else {
    loser = failure;
  }
  if (loser != NULL && !dfrt_is_drop(loser->code)) {
    dfrt_post_failure(txn->flow, DFRT_EVENT_NOTICE, loser);
  } else {
    dfrt_failure_release(loser);
  }
}

void dfrt_txn_give_up(dfrt_txn* txn, dflow_code code) {
  dfrt_flow* flow = txn->flow;
  txn->is_cancelled = true;
  flow->cancelled_txns++;
  worsen(txn, DFRT_DROPPED);
  if (txn->delivery != DFRT_STREAMED) dfrt_msg_release_all(&txn->messages);
  dfrt_txn_answer(txn, code);
  if (txn->sequence == 0) {
    finish(txn);
    return;
  }
  dfrt_flow_revoke(flow);
  if (txn->delivery == DFRT_STREAMED) dfrt_republish_outputs(flow);
}

void dfrt_txn_drop_ticket(dfrt_txn* txn) {
  if (txn->is_announced) dfrt_completions_remove(txn);
  if (txn->list == NULL) disown_failure(txn);
  txn->has_ticket = false;
  recycle_if_unused(txn);
}

static void time_out(dfrt_timer* timer) {
  dfrt_txn* txn = DFRT_CONTAINER(dfrt_txn, timeout, timer);
  dfrt_flow* flow = txn->flow;
  dfrt_txn_give_up(txn, DFLOW_E_TIMEOUT);
  dfrt_advance(flow);
}

void dfrt_txn_set_timeout(dfrt_txn* txn, int64_t deadline) {
  if (deadline == DFRT_NEVER || txn->is_answered) return;
  if (deadline <= dfrt_now()) {
    dfrt_txn_give_up(txn, DFLOW_E_TIMEOUT);
  } else {
    dfrt_timer_set(&txn->flow->timers, &txn->timeout, deadline, time_out);
  }
}

static void abort_all(dfrt_flow* flow, dfrt_list* txns) {
  for (dfrt_txn* txn; (txn = dfrt_list_first(txns)) != NULL;) {
    worsen(txn, flow->failure != NULL ? DFRT_FAILED : DFRT_DROPPED);
    disown_failure(txn);
    if (!txn->is_answered && txn->has_ticket) {
      if (txn->delivery != DFRT_STREAMED) dfrt_msg_release_all(&txn->messages);
      txn->failure = dfrt_failure_retain(flow->failure);
      dfrt_txn_answer(txn, flow->failure != NULL ? flow->failure->code : DFLOW_E_CLOSED);
    }
    finish(txn);
  }
}

void dfrt_abort_txns(dfrt_flow* flow) {
  abort_all(flow, &flow->held_txns);
  for (dfrt_domain* domain = flow->domains; domain != NULL; domain = domain->next_of_run) {
    domain->entering = NULL;
    abort_all(flow, &domain->open);
    abort_all(flow, &domain->waiting);
  }
}
