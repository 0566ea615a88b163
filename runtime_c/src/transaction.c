// A transaction's life: it waits for admission, is open until every processor and output has ended it, and
// gives its ticket one answer on the way. It is freed when both the run and the ticket are done with it.
#include <stdlib.h>
#include <string.h>

#include "internal.h"

static void recycle_if_unused(dfrt_txn* txn) {
  if (txn->is_in_run || txn->has_ticket) return;
  dfrt_run* run = txn->run;
  if (run->free_txns.count < DFRT_CACHED_TRANSACTIONS) {
    dfrt_list_prepend(&run->free_txns, txn);
  } else {
    free(txn);
  }
}

static void answer(dfrt_txn* txn, dflow_code code) {
  dfrt_run* run = txn->run;
  if (txn->is_answered) return;
  txn->is_answered = true;
  txn->code = code;
  txn->deadline = DFRT_NEVER;
  if (txn->delivery != DFRT_PULLED) run->waiters_behind--;
  if (txn->delivery == DFRT_ANNOUNCED && txn->has_ticket) {
    txn->is_announced = true;
    dfrt_post_event(run, &txn->event);
  }
  dfrt_notify(&txn->signal);
}

static void leave_run(dfrt_txn* txn) {
  dfrt_list_remove(txn->sequence != 0 ? &txn->run->open : &txn->run->waiting, txn);
  if (txn->sequence != 0 && txn->is_cancelled) txn->run->open_cancelled--;
  dfrt_msg_release_all(&txn->inputs);
  dfrt_buffer_release(txn->extras);
  txn->is_in_run = false;
  recycle_if_unused(txn);
}

static bool is_drop(const dfrt_failure* failure) { return failure->code == DFLOW_E_SUSPENDED; }

// For a failure that its own caller will never receive. Drops are only counted.
static void disown_failure(dfrt_txn* txn) {
  dfrt_failure* failure = txn->failure;
  txn->failure = NULL;
  if (failure == NULL || is_drop(failure) || failure->is_fatal) {
    dfrt_failure_release(failure);
  } else {
    dfrt_post_failure(txn->run, txn->is_excused ? DFRT_EVENT_NOTICE : DFRT_EVENT_UNSEEN, failure);
  }
}

static void finish(dfrt_txn* txn) {
  dfrt_run* run = txn->run;
  dfrt_failure* failure = txn->failure;
  if (failure != NULL && !is_drop(failure)) {
    run->stats.failed++;
  } else if (failure != NULL || txn->is_cancelled) {
    run->stats.dropped++;
  } else {
    run->stats.finished++;
  }

  if (txn->is_cancelled || (txn->delivery == DFRT_PULLED && failure != NULL && is_drop(failure))) {
    disown_failure(txn);
  } else if (txn->delivery == DFRT_PULLED && failure != NULL) {
    txn->failure = NULL;
    dfrt_output_receive_failure(run, failure);
  }
  answer(txn, failure != NULL && txn->failure != NULL ? failure->code : DFLOW_OK);
  leave_run(txn);
  dfrt_notify(&run->pull_signal);
  dfrt_run_check_end(run);
}

void dfrt_txn_end_once(dfrt_txn* txn) {
  if (--txn->open_count == 0) finish(txn);
}

void dfrt_txn_fail(dfrt_txn* txn, dfrt_failure* failure) {
  failure->sequence = txn->sequence;
  dfrt_failure* earlier = txn->failure;
  if (earlier == NULL) {
    txn->failure = failure;
    return;
  }
  const bool replaces =
      is_drop(earlier) != is_drop(failure) ? is_drop(earlier) : failure->node < earlier->node;
  dfrt_failure* loser = replaces ? earlier : failure;
  if (replaces) txn->failure = failure;
  if (is_drop(loser)) {
    dfrt_failure_release(loser);
  } else {
    dfrt_post_failure(txn->run, DFRT_EVENT_NOTICE, loser);
  }
}

static bool has_room(const dfrt_run* run) {
  for (uint32_t index = 0; index < run->graph->input_count; index++) {
    if (!dfrt_stream_has_room(&run->streams[index])) return false;
  }
  return dfrt_stream_has_room(&run->trigger);
}

static void enter(dfrt_txn* txn, dfrt_stream* stream, dflow_msg* msg) {
  dfrt_msg_inherit(msg, &txn->meta, txn->extras);
  msg->marks = DFRT_MARK_END | (msg->marks & DFRT_MARK_EMPTY);
  dfrt_stream_send(txn->run, stream, msg, txn);
}

static void admit(dfrt_txn* txn) {
  dfrt_run* run = txn->run;
  dfrt_list_remove(&run->waiting, txn);
  dfrt_list_append(&run->open, txn);
  txn->sequence = ++run->last_sequence;
  if (!(txn->meta_fields & DFLOW_META_TRANS_ID)) txn->meta.trans_id = ++run->last_trans_id;
  run->stats.pushed++;
  // One more than will come, so that it cannot finish under our hands.
  txn->open_count = run->graph->call_count + run->graph->output_count + 1;
  if (txn->delivery == DFRT_PULLED) answer(txn, DFLOW_OK);

  // Sending may fail the run, which frees the transaction.
  for (uint32_t index = 0; index < run->graph->input_count && !run->is_stopping; index++) {
    enter(txn, &run->streams[index], dfrt_list_pop(&txn->inputs));
  }
  if (run->trigger.edges != NULL && !run->is_stopping) {
    dflow_msg* trigger = dfrt_msg_create(run->pool, DFLOW_MSG_NONE);
    if (trigger != NULL) {
      enter(txn, &run->trigger, trigger);
    } else {
      dfrt_run_fail_for_memory(run);
    }
  }
  if (!run->is_stopping) dfrt_txn_end_once(txn);
}

void dfrt_admit_waiting(dfrt_run* run) {
  while (run->waiting.count > 0 && has_room(run)) {
    dfrt_txn* txn = dfrt_list_first(&run->waiting);
    if (txn->delivery == DFRT_PULLED && dfrt_outputs_hold_back_push(run)) {
      // There is one waiting push for each pushing thread, so this is short.
      while (txn != NULL && txn->delivery == DFRT_PULLED) txn = (dfrt_txn*)txn->link.next;
    }
    if (txn == NULL) return;
    admit(txn);
  }
}

// A push that was never admitted did not happen. Any other request was accepted, and is accounted for.
static void count_unadmitted(dfrt_txn* txn, uint64_t* outcome) {
  if (txn->delivery == DFRT_PULLED) return;
  txn->run->stats.pushed++;
  (*outcome)++;
}

static void give_up(dfrt_txn* txn, dflow_code code) {
  dfrt_run* run = txn->run;
  if (txn->is_answered) return;
  txn->is_cancelled = true;
  if (txn->delivery != DFRT_STREAMED) dfrt_msg_release_all(&txn->results);
  answer(txn, code);
  if (txn->sequence == 0) {
    count_unadmitted(txn, &run->stats.dropped);
    leave_run(txn);
  } else {
    run->open_cancelled++;
  }
  dfrt_run_check_end(run);
}

static void expire(dfrt_run* run, dfrt_list* txns, int64_t now) {
  for (dfrt_txn *txn = dfrt_list_first(txns), *next; txn != NULL; txn = next) {
    next = (dfrt_txn*)txn->link.next;
    if (txn->deadline <= now) {
      give_up(txn, DFLOW_E_TIMEOUT);
    } else if (txn->deadline != DFRT_NEVER) {
      // No sooner than a tick, so that a thousand deadlines in a row cost one pass and not a thousand.
      dfrt_arm_timer(run, txn->deadline > now + DFRT_TICK_NS ? txn->deadline : now + DFRT_TICK_NS);
    }
  }
}

void dfrt_expire_txns(dfrt_run* run, int64_t now) {
  expire(run, &run->open, now);
  expire(run, &run->waiting, now);
}

void dfrt_abort_txns(dfrt_run* run) {
  dfrt_txn* txn;
  while ((txn = dfrt_list_first(run->open.count > 0 ? &run->open : &run->waiting)) != NULL) {
    const bool has_failed = run->failure != NULL || (txn->failure != NULL && !is_drop(txn->failure));
    uint64_t* outcome = has_failed ? &run->stats.failed : &run->stats.dropped;
    if (txn->sequence != 0) {
      (*outcome)++;
    } else {
      count_unadmitted(txn, outcome);
    }
    disown_failure(txn);
    if (!txn->is_answered) {
      if (txn->delivery != DFRT_STREAMED) dfrt_msg_release_all(&txn->results);
      txn->failure = dfrt_failure_retain(run->failure);
      answer(txn, run->failure != NULL ? run->failure->code : DFLOW_E_CLOSED);
    }
    leave_run(txn);
  }
}

static bool pack_extras(dfrt_pool* pool, const dfrt_request* request, dfrt_buffer** buffer) {
  if (request->user_data_size == 0 && request->attributes_size == 0) return true;
  *buffer = dfrt_buffer_alloc(pool, sizeof(dfrt_extras) + request->attributes_size);
  if (*buffer == NULL) return false;
  dfrt_extras* extras = dfrt_buffer_bytes(*buffer);
  extras->user_data_size = request->user_data_size;
  extras->attributes_size = request->attributes_size;
  if (extras->user_data_size > 0) memcpy(extras->user_data, request->user_data, extras->user_data_size);
  if (extras->attributes_size > 0) memcpy(extras->attributes, request->attributes, extras->attributes_size);
  return true;
}

static dflow_code accept(dfrt_run* run, const dfrt_txn* prepared, dfrt_txn** ticket) {
  if (run->is_stopping || run->is_input_closed) return DFLOW_E_CLOSED;
  dfrt_txn* txn = run->free_txns.count > 0 ? dfrt_list_pop(&run->free_txns) : malloc(sizeof *txn);
  if (txn == NULL) return DFLOW_E_MEMORY;
  *txn = *prepared;
  *ticket = txn;
  dfrt_list_append(&run->waiting, txn);
  if (txn->delivery != DFRT_PULLED) dfrt_add_waiter_behind(run);
  dfrt_admit_waiting(run);
  if (txn->deadline != DFRT_NEVER && txn->deadline <= dfrt_now()) give_up(txn, DFLOW_E_TIMEOUT);
  dfrt_arm_timer(run, txn->deadline);
  return DFLOW_OK;
}

dflow_code dfrt_submit(dfrt_run* run, const dfrt_request* request, dfrt_list* inputs, dfrt_txn** ticket) {
  const double now = dfrt_wall_time();
  dfrt_txn txn = {
      .run = run,
      .delivery = request->delivery,
      .meta_fields = request->meta_fields,
      .meta = {.start_time = now, .end_time = now},
      .inputs = *inputs,
      .deadline = dfrt_deadline_in(request->timeout),
      .is_in_run = true,
      .has_ticket = true,
      .event = {.kind = DFRT_EVENT_ANSWER, .token = request->token},
  };
  *inputs = (dfrt_list){0};
  dfrt_meta_assign(&txn.meta, request->meta_fields, &request->meta);

  dflow_code code = DFLOW_OK;
  if (txn.inputs.count != run->graph->input_count) {
    code = DFLOW_E_GRAPH_SHAPE;
  } else if (request->user_data_size > DFLOW_MAX_USER_DATA) {
    code = DFLOW_E_OPTION;
  } else if (!pack_extras(run->pool, request, &txn.extras)) {
    code = DFLOW_E_MEMORY;
  } else {
    dfrt_acquire(&run->lock);
    code = accept(run, &txn, ticket);
    dfrt_unlock(&run->lock);
  }
  if (code != DFLOW_OK) {
    dfrt_msg_release_all(&txn.inputs);
    dfrt_buffer_release(txn.extras);
  }
  return code;
}

static bool has_news(const dfrt_txn* txn) {
  return txn->is_answered || (txn->delivery == DFRT_STREAMED && txn->results.count > 0);
}

static void take_answer(dfrt_txn* txn, dfrt_answer* taken) {
  *taken = (dfrt_answer){
      .has_trans_id = txn->sequence != 0 || (txn->meta_fields & DFLOW_META_TRANS_ID),
      .trans_id = txn->meta.trans_id,
  };
  if (txn->delivery == DFRT_STREAMED && txn->results.count > 0) {
    dfrt_list_append(&taken->results, dfrt_list_pop(&txn->results));
    return;
  }
  taken->code = txn->code;
  taken->results = txn->results;
  txn->results = (dfrt_list){0};
  // While it is in the run, a failure is not part of its answer.
  if (!txn->is_in_run) {
    taken->failure = txn->failure;
    txn->failure = NULL;
  }
}

dflow_code dfrt_await_answer(dfrt_txn* txn, double timeout, dfrt_answer* taken) {
  dfrt_run* run = txn->run;
  dfrt_acquire(&run->lock);
  if (!has_news(txn) && timeout != 0) {
    const int64_t deadline = dfrt_deadline_in(timeout);
    while (!has_news(txn) && dfrt_wait(&txn->signal, &run->lock, deadline)) continue;
  }
  const bool is_ready = has_news(txn);
  if (is_ready) take_answer(txn, taken);
  dfrt_unlock(&run->lock);
  return is_ready ? DFLOW_OK : DFLOW_E_TIMEOUT;
}

void dfrt_cancel(dfrt_txn* txn, bool is_excused) {
  dfrt_acquire(&txn->run->lock);
  txn->is_excused = is_excused;
  give_up(txn, DFLOW_E_DROPPED);
  dfrt_unlock(&txn->run->lock);
}

void dfrt_release_ticket(dfrt_txn* txn) {
  dfrt_run* run = txn->run;
  dfrt_acquire(&run->lock);
  give_up(txn, DFLOW_E_DROPPED);
  if (txn->is_announced) dfrt_list_remove(&run->events, &txn->event);
  if (!txn->is_in_run) disown_failure(txn);
  dfrt_msg_release_all(&txn->results);
  txn->has_ticket = false;
  recycle_if_unused(txn);
  dfrt_unlock(&run->lock);
}
