// A transaction's life. It waits for admission, and is open until every participant of its order has ended
// it. Then it has its answer, and it finishes once no other order holds it. It is freed when the run and its
// ticket are both done.
#include <stdlib.h>

#include "internal.h"

dfrt_txn* dfrt_txn_create(dfrt_domain* domain) {
  dfrt_run* run = domain->run;
  dfrt_txn* txn =
      run->free_txns.count > 0 ? dfrt_list_pop(&run->free_txns) : dfrt_need(run, malloc(sizeof *txn));
  if (txn == NULL) return NULL;
  *txn = (dfrt_txn){.list = &domain->waiting,
                    .run = run,
                    .domain = domain,
                    .delivery = DFRT_PULLED,
                    .is_counted = domain->is_counted,
                    .deadline = DFRT_NEVER};
  dfrt_list_append(&domain->waiting, txn);
  if (run->live_txns++ == 0) dfrt_note_load(txn->domain);
  if (run->live_txns > run->stats.most_in_flight) run->stats.most_in_flight = run->live_txns;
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
  txn->run->stats.pushed += txn->is_counted && !txn->is_accepted;
  txn->is_accepted = true;
}

static void recycle_if_unused(dfrt_txn* txn) {
  if (txn->list != NULL || txn->has_ticket) return;
  dfrt_run* run = txn->run;
  dfrt_msg_release_all(&txn->messages);
  if (run->free_txns.count < DFRT_CACHED_TRANSACTIONS) {
    dfrt_list_prepend(&run->free_txns, txn);
  } else {
    free(txn);
  }
}

void dfrt_txn_answer(dfrt_txn* txn, dflow_code code) {
  dfrt_run* run = txn->run;
  if (txn->is_answered) return;
  txn->is_answered = true;
  txn->code = code;
  txn->deadline = DFRT_NEVER;
  if (txn->delivery == DFRT_AWAITED || txn->delivery == DFRT_ANNOUNCED) run->waiters_behind--;
  if (txn->delivery == DFRT_ANNOUNCED && txn->has_ticket) {
    txn->is_announced = true;
    dfrt_post_event(run, &txn->event);
  }
  dfrt_notify(&txn->signal);
}

dfrt_failure* dfrt_txn_take_failure(dfrt_txn* txn) {
  dfrt_failure* failure = txn->failure;
  txn->failure = NULL;
  if (failure != NULL && failure->is_unclaimed) dfrt_list_remove(&txn->run->unclaimed_failures, failure);
  return failure;
}

// For a failure that its own caller will never receive. Drops are only counted.
static void disown_failure(dfrt_txn* txn) {
  dfrt_failure* failure = dfrt_txn_take_failure(txn);
  if (failure == NULL || dfrt_is_drop(failure->code) || failure->is_fatal || failure->was_taken) {
    dfrt_failure_release(failure);
  } else {
    dfrt_post_failure(txn->run, txn->is_excused ? DFRT_EVENT_NOTICE : DFRT_EVENT_UNSEEN, failure);
  }
}

static void worsen(dfrt_txn* txn, dfrt_outcome outcome) {
  if (outcome > txn->outcome) txn->outcome = outcome;
}

static void queue_failure(dfrt_txn* txn) {
  dfrt_failure* failure = dfrt_txn_take_failure(txn);
  failure->sequence = txn->sequence;
  dfrt_output_receive_failure(txn->run, failure);
}

// Then its failure's place is among the results down there. Not for an input fed alone, whose partner may
// never be pushed.
static bool is_pulled_further_down(const dfrt_txn* txn) {
  return txn->holds > 0 && txn->domain->origin != NULL && !txn->domain->has_outputs;
}

static void finish(dfrt_txn* txn) {
  dfrt_run* run = txn->run;
  if (txn->failure != NULL && txn->delivery == DFRT_PULLED && !run->is_stopping) queue_failure(txn);
  // A push that was never admitted did not happen. Any other request was accepted, and is accounted for.
  const bool is_withdrawn = !txn->is_accepted && txn->delivery == DFRT_PULLED && txn->has_ticket;
  if (txn->is_counted && !is_withdrawn) {
    run->stats.pushed += !txn->is_accepted;
    uint64_t* const counters[] = {&run->stats.finished, &run->stats.dropped, &run->stats.failed};
    ++*counters[txn->outcome];
  }
  if (--run->live_txns == 0) dfrt_note_load(txn->domain);
  run->cancelled_txns -= txn->is_cancelled;
  if (txn->sequence == 0) dfrt_msg_release_all(&txn->messages);
  dfrt_buffer_release(txn->extras);
  dfrt_buffer_release(txn->context);
  dfrt_txn_move(txn, NULL);
  // A halted run finishes each by itself.
  for (uint32_t index = 0; index < txn->parent_count && !run->is_stopping; index++) {
    if (txn->parents[index]->open_count == 0) txn->parents[index]->sequence = txn->sequence;
    dfrt_txn_release_hold(txn->parents[index], txn->outcome);
  }
  free(txn->parents);
  recycle_if_unused(txn);
}

DFRT_NOINLINE void dfrt_txn_end_once(dfrt_txn* txn) {
  if (--txn->open_count > 0) return;
  dfrt_run* run = txn->run;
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
    dfrt_list_append(&run->unclaimed_failures, failure);
  }
  dfrt_txn_answer(txn, txn->failure != NULL ? txn->failure->code : DFLOW_OK);
  dfrt_notify(&run->memory_signal);
  // Samples may have waited for it. Waking a puller for nothing would cost the workers their lock.
  if (txn->domain->has_outputs) dfrt_notify(&run->pull_signal);
  const dflow_msg* result = dfrt_list_first(&txn->messages);
  if (result != NULL) run->hints[txn->sequence % DFRT_HINT_COUNT] = (dfrt_hint){txn, result, result->buffer};
  if (txn->holds > 0) {
    dfrt_txn_move(txn, &run->held_txns);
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
    dfrt_post_failure(txn->run, DFRT_EVENT_NOTICE, loser);
  } else {
    dfrt_failure_release(loser);
  }
}

void dfrt_txn_give_up(dfrt_txn* txn, dflow_code code) {
  dfrt_run* run = txn->run;
  txn->is_cancelled = true;
  run->cancelled_txns++;
  worsen(txn, DFRT_DROPPED);
  if (txn->delivery != DFRT_STREAMED) dfrt_msg_release_all(&txn->messages);
  dfrt_txn_answer(txn, code);
  if (txn->sequence == 0) {
    finish(txn);
    return;
  }
  dfrt_pipeline_revoke(run);
  if (txn->delivery == DFRT_STREAMED) dfrt_republish_outputs(run);
}

void dfrt_txn_drop_ticket(dfrt_txn* txn) {
  if (txn->is_announced) dfrt_list_remove(&txn->run->events, &txn->event);
  if (txn->list == NULL) disown_failure(txn);
  txn->has_ticket = false;
  recycle_if_unused(txn);
}

// Giving one up may let others finish, so each is looked for anew.
static dfrt_txn* find_expired(dfrt_run* run, dfrt_txn* from, int64_t now) {
  for (dfrt_txn* txn = from; txn != NULL; txn = (dfrt_txn*)txn->link.next) {
    if (txn->deadline <= now) return txn;
    // No sooner than a tick, so that a thousand deadlines in a row cost one pass and not a thousand.
    dfrt_arm_timer(run, txn->deadline > now + DFRT_TICK_NS ? txn->deadline : now + DFRT_TICK_NS);
  }
  return NULL;
}

void dfrt_expire_txns(dfrt_run* run, int64_t now) {
  for (dfrt_domain* domain = run->domains; domain != NULL; domain = domain->next_of_run) {
    for (dfrt_txn* txn; (txn = find_expired(run, dfrt_list_first(&domain->open), now)) != NULL;) {
      dfrt_txn_give_up(txn, DFLOW_E_TIMEOUT);
    }
    for (dfrt_txn *txn, *next = dfrt_list_first(&domain->waiting);
         (txn = find_expired(run, next, now)) != NULL;) {
      next = (dfrt_txn*)txn->link.next;
      dfrt_txn_give_up(txn, DFLOW_E_TIMEOUT);
    }
  }
}

static void abort_all(dfrt_run* run, dfrt_list* txns) {
  for (dfrt_txn* txn; (txn = dfrt_list_first(txns)) != NULL;) {
    worsen(txn, run->failure != NULL ? DFRT_FAILED : DFRT_DROPPED);
    disown_failure(txn);
    if (!txn->is_answered && txn->has_ticket) {
      if (txn->delivery != DFRT_STREAMED) dfrt_msg_release_all(&txn->messages);
      txn->failure = dfrt_failure_retain(run->failure);
      dfrt_txn_answer(txn, run->failure != NULL ? run->failure->code : DFLOW_E_CLOSED);
    }
    finish(txn);
  }
}

void dfrt_abort_txns(dfrt_run* run) {
  abort_all(run, &run->held_txns);
  for (dfrt_domain* domain = run->domains; domain != NULL; domain = domain->next_of_run) {
    domain->entering = NULL;
    abort_all(run, &domain->open);
    abort_all(run, &domain->waiting);
  }
}
