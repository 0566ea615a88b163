// A caller's side of a transaction: asking for one, and taking its answer.
#include <string.h>

#include "local/dispatch.h"
#include "local/inline_call.h"
#include "run/exchange.h"
#include "run/streams.h"

static bool pack_extras(dfrt_pool* pool, const dfrt_request* request, dfrt_buffer** buffer) {
  if (request->user_data_size == 0 && request->attributes_size == 0 && !request->stream_name.is_set)
    return true;
  dfrt_extras head = {.user_data_size = request->user_data_size,
                      .attributes_size = request->attributes_size,
                      .stream = request->stream_name};
  if (head.user_data_size > 0) memcpy(head.user_data, request->user_data, head.user_data_size);
  *buffer = dfrt_extras_create(pool, &head, request->attributes);
  return *buffer != NULL;
}

bool dfrt_is_crowded(dfrt_run* run, uint64_t more_bytes) {
  return dfrt_flow_is_crowded(&run->flow, more_bytes);
}

bool dfrt_input_is_remote(const dfrt_run* run, uint32_t input) { return run->flow.streams[input].is_remote; }

static bool has_open_txns(const dfrt_run* run) {
  for (const dfrt_domain* domain = run->flow.domains; domain != NULL; domain = domain->next_of_flow) {
    if (domain->open.count > 0) return true;
  }
  return false;
}

// Until another thread has pulled, the one that pushes may be the only one that ever will.
static bool is_only_reader(const dfrt_run* run) {
  return run->pulling_threads == 0 ||
         (run->pulling_threads == 1 && pthread_equal(run->first_puller, pthread_self()));
}

static bool has_set_aside_all(const dfrt_flow* flow) { return flow->unread_bytes >= flow->buffering_limit; }

static bool has_open_txns_of(const dfrt_run* run, int64_t stream_id) {
  for (const dfrt_domain* domain = run->flow.domains; domain != NULL; domain = domain->next_of_flow) {
    const dfrt_partition* partition = dfrt_map_find(&domain->partitions, (uint64_t)stream_id);
    if (partition != NULL && partition->open.count > 0) return true;
  }
  return false;
}

// Under "stream", a stalled stream may keep the first half of the memory for ever. So the third quarter is
// for streams that have nothing in flight.
static bool must_await_memory(dfrt_run* run, uint64_t more_bytes, int64_t stream_id) {
  if (!has_open_txns(run) || !dfrt_is_crowded(run, more_bytes)) return false;
  if (run->flow.order != DFRT_ORDER_STREAM || has_open_txns_of(run, stream_id)) return true;
  const dfrt_pool_stats pool = dfrt_pool_read_stats(run->flow.pool);
  return pool.used_bytes + more_bytes > pool.limit - pool.limit / 4;
}

dflow_code dfrt_await_memory(dfrt_run* run, uint64_t more_bytes, int64_t stream_id, bool has_timeout,
                             double timeout) {
  if (run->flow.graph->overflow != DFRT_BLOCK || more_bytes > run->flow.graph->memory_limit ||
      !dfrt_is_crowded(run, more_bytes)) {
    return DFLOW_OK;
  }
  const int64_t deadline = dfrt_deadline_in(timeout);
  dflow_code code = DFLOW_OK;
  dfrt_acquire(&run->flow.lock);
  const bool sets_aside = !has_timeout && is_only_reader(run);
  if (sets_aside) dfrt_begin_wait(&run->flow, DFRT_PUSHER);
  while (code == DFLOW_OK && must_await_memory(run, more_bytes, stream_id) &&
         !(sets_aside && has_set_aside_all(&run->flow))) {
    if (!dfrt_wait(&run->flow.memory_signal, &run->flow.lock, deadline)) code = DFLOW_E_TIMEOUT;
  }
  if (sets_aside) dfrt_end_wait(&run->flow, DFRT_PUSHER);
  dfrt_unlock(&run->flow.lock);
  return code;
}

static dflow_code check_request(dfrt_run* run, const dfrt_request* request, size_t input_count) {
  const dfrt_feeding feeding = request->is_alone ? DFRT_FED_ALONE : DFRT_FED_WHOLE;
  if (!run->flow.has_started || run->flow.is_stopping || run->flow.is_input_closed) return DFLOW_E_CLOSED;
  if (input_count != (request->is_alone ? 1 : run->flow.graph->input_count) ||
      run->flow.input_domains->is_exhausted ||
      (request->is_alone && request->input >= run->flow.graph->input_count) ||
      (run->flow.feeding != DFRT_NOT_FED && run->flow.feeding != feeding) ||
      (request->delivery != DFRT_PULLED && (!run->flow.is_answering || request->is_alone))) {
    return DFLOW_E_GRAPH_SHAPE;
  }
  if (run->flow.feeding == feeding) return DFLOW_OK;
  run->flow.feeding = feeding;
  if (request->is_alone) {
    dfrt_wire(&run->flow);
    if (!run->flow.is_stopping) dfrt_find_inline_calls(&run->flow);
  }
  return run->flow.is_stopping ? DFLOW_E_CLOSED : DFLOW_OK;
}

static void fill(dfrt_txn* txn, const dfrt_request* request, dfrt_list* inputs, double now) {
  txn->delivery = request->delivery;
  txn->is_patient = request->is_patient;
  txn->context = dfrt_buffer_retain(request->context);
  txn->has_trans_id = request->meta_fields & DFLOW_META_TRANS_ID;
  txn->meta.start_time = txn->meta.end_time = now;
  dfrt_meta_assign(&txn->meta, request->meta_fields, &request->meta);
  txn->has_ticket = true;
  txn->watch.queue = request->completions;
  txn->watch.token = request->token;
  uint32_t stream = 0;
  DFRT_EACH(dflow_msg, msg, inputs) {
    msg->marks = DFRT_MARK_END | (msg->marks & DFRT_MARK_SKIP ? DFRT_MARK_EMPTY : 0);
    msg->output = stream++;
  }
  txn->messages = *inputs;
  *inputs = (dfrt_list){0};
}

dflow_code dfrt_submit(dfrt_run* run, const dfrt_request* request, dfrt_list* inputs, dfrt_txn** ticket) {
  const double now = dfrt_wall_time();
  dfrt_buffer* extras = NULL;
  dflow_code code = request->user_data_size > DFLOW_MAX_USER_DATA   ? DFLOW_E_OPTION
                    : pack_extras(run->flow.pool, request, &extras) ? DFLOW_OK
                                                                    : DFLOW_E_MEMORY;
  dfrt_acquire(&run->flow.lock);
  if (code == DFLOW_OK) code = check_request(run, request, inputs->count);
  dfrt_domain* domain =
      code == DFLOW_OK ? &run->flow.input_domains[request->is_alone ? request->input : 0] : NULL;
  const int64_t stream_id = request->meta.stream_id;
  if (code == DFLOW_OK &&
      dfrt_is_number_taken(domain, stream_id, request->stream_name.is_set ? &request->stream_name : NULL))
    code = DFLOW_E_OPTION;
  dfrt_txn* txn = code == DFLOW_OK ? dfrt_txn_create(domain) : NULL;
  if (txn != NULL) {
    fill(txn, request, inputs, now);
    txn->extras = extras;
    dfrt_domain_offer(txn);
    dfrt_txn_set_timeout(txn, dfrt_deadline_in(request->timeout));
    dfrt_advance(&run->flow);
    if (run->executors != NULL) run->executors->drive(run);
    *ticket = txn;
  }
  dfrt_unlock(&run->flow.lock);
  if (txn != NULL) return DFLOW_OK;
  dfrt_msg_release_all(inputs);
  dfrt_buffer_release(extras);
  return code != DFLOW_OK ? code : DFLOW_E_CLOSED;
}

static bool has_sample(const dfrt_txn* txn) {
  return txn->delivery == DFRT_STREAMED && txn->sequence != 0 && txn->messages.count > 0;
}

static bool has_news(const dfrt_txn* txn) { return txn->is_answered || has_sample(txn); }

static void take_answer(dfrt_txn* txn, dfrt_answer* taken) {
  *taken = (dfrt_answer){.has_trans_id = txn->has_trans_id, .trans_id = txn->meta.trans_id};
  if (has_sample(txn)) {
    dfrt_list_append(&taken->results, dfrt_txn_take_result(txn));
    return;
  }
  taken->code = txn->code;
  if (txn->is_patient) {
    // map() will come for those behind it next.
    const dfrt_hint* hint = &txn->flow->hints[(txn->sequence + 2) % DFRT_HINT_COUNT];
    dfrt_prefetch(hint->txn, sizeof *txn);
    dfrt_prefetch(hint->result, DFRT_MSG_HOT_BYTES);
    dfrt_prefetch(hint->buffer, sizeof(dfrt_buffer));
  }
  // A push is answered while it is still in the run, and what it holds then is no part of the answer.
  if (txn->phase == DFRT_TXN_FINISHED) {
    taken->results = txn->messages;
    taken->failure = dfrt_txn_take_failure(txn);
    txn->messages = (dfrt_list){0};
  }
  if (txn->overdue_call != NULL && taken->failure == NULL)
    taken->failure = dfrt_failure_retain(txn->overdue_call);
}

static void wait_for_news(dfrt_run* run, dfrt_txn* txn, int64_t deadline) {
  dfrt_flow* flow = &run->flow;
  // Unlike the others, a streamed transaction holds its sender back while nobody is reading it.
  const bool is_streamed = txn->delivery == DFRT_STREAMED;
  const bool sets_aside =
      txn->delivery == DFRT_PULLED && !dfrt_timer_is_set(&txn->timeout) && is_only_reader(run);
  if (is_streamed) dfrt_txn_set_waiter(txn, true);
  if (sets_aside) dfrt_begin_wait(flow, DFRT_PUSHER);
  while (!has_news(txn) &&
         (run->executors != NULL ? dfrt_wait_for_process : dfrt_wait)(&txn->signal, &flow->lock, deadline))
    continue;
  if (is_streamed) dfrt_txn_set_waiter(txn, false);
  if (!sets_aside) return;
  dfrt_end_wait(flow, DFRT_PUSHER);
  // Nobody else is going to make room.
  if (!txn->is_answered && has_set_aside_all(flow) && is_only_reader(run))
    dfrt_txn_give_up(txn, DFLOW_E_MEMORY);
}

dflow_code dfrt_await_answer(dfrt_txn* txn, double timeout, dfrt_answer* taken) {
  dfrt_run* run = dfrt_run_of(txn->flow);
  dfrt_acquire(&run->flow.lock);
  if (!has_news(txn) && timeout != 0) {
    wait_for_news(run, txn, dfrt_deadline_in(timeout));
  }
  const bool is_ready = has_news(txn);
  if (is_ready) take_answer(txn, taken);
  dfrt_unlock(&run->flow.lock);
  return is_ready ? DFLOW_OK : DFLOW_E_TIMEOUT;
}

bool dfrt_has_news(dfrt_txn* txn) {
  dfrt_acquire(&txn->flow->lock);
  const bool is_ready = has_news(txn);
  dfrt_unlock(&txn->flow->lock);
  return is_ready;
}

bool dfrt_watch_stream(dfrt_txn* txn, dfrt_completions* queue, uint64_t token) {
  dfrt_acquire(&txn->flow->lock);
  const bool must_wait = !has_news(txn);
  if (must_wait) {
    txn->watch = (dfrt_watch){.queue = queue, .token = token};
    dfrt_txn_set_waiter(txn, true);
  }
  dfrt_unlock(&txn->flow->lock);
  return must_wait;
}

static void cancel(dfrt_txn* txn) {
  if (!txn->is_answered) dfrt_txn_give_up(txn, DFLOW_E_DROPPED);
}

void dfrt_hurry(dfrt_txn* txn) {
  dfrt_acquire(&txn->flow->lock);
  dfrt_txn_hurry(txn);
  dfrt_unlock(&txn->flow->lock);
}

void dfrt_cancel(dfrt_txn* txn, bool is_excused) {
  dfrt_acquire(&txn->flow->lock);
  txn->is_excused = is_excused;
  cancel(txn);
  dfrt_unlock(&txn->flow->lock);
}

void dfrt_release_ticket(dfrt_txn* txn) {
  dfrt_run* run = dfrt_run_of(txn->flow);
  dfrt_acquire(&run->flow.lock);
  cancel(txn);
  dfrt_txn_drop_ticket(txn);
  dfrt_unlock(&run->flow.lock);
}
