// The graph's outputs. A result goes to its transaction's ticket, or waits in its output's queue to be
// pulled.
//
// Those queues push back like any other, unless a caller is waiting for something behind them. Then they
// grow, up to the memory limit: that caller would otherwise wait for a pull that it alone might make.
#include <inttypes.h>
#include <stdio.h>

#include "internal.h"

static bool is_sample(const dflow_msg* msg) {
  return msg->txn->delivery == DFRT_PULLED && !(msg->marks & DFRT_MARK_EMPTY);
}

static uint64_t weight_of(const dflow_msg* msg) { return sizeof *msg + msg->payload.size; }

// A sample must not pass an open transaction of its order, which may yet fail.
static bool can_be_pulled(const dfrt_edge* edge) {
  const dflow_msg* sample = dfrt_list_first(&edge->queue);
  const dfrt_txn* open = sample != NULL ? dfrt_list_first(&edge->stream->domain->open) : NULL;
  return sample != NULL && (open == NULL || sample->sequence <= open->sequence);
}

static bool starves_a_puller(const dfrt_run* run, const dfrt_edge* full) {
  for (const dfrt_edge* other = run->outputs; other < run->outputs + run->graph->output_count; other++) {
    if (other != full && other->pullers > 0 && !can_be_pulled(other)) return true;
  }
  return false;
}

bool dfrt_output_has_room(const dfrt_run* run, const dfrt_edge* edge, const dflow_msg* msg) {
  // A caller who waits for this very message has nothing in the way.
  if (run->waiters_behind > (msg != NULL && msg->txn->is_awaited)) return true;
  if (msg == NULL || is_sample(msg))
    return edge->queue.count < dfrt_edge_capacity(edge) || starves_a_puller(run, edge);
  const dfrt_txn* txn = msg->txn;
  return (msg->marks & DFRT_MARK_EMPTY) || txn->is_cancelled ||
         txn->messages.count < dfrt_edge_capacity(edge) || run->puller_count > 0;
}

bool dfrt_outputs_hold_back(const dfrt_domain* domain) {
  const dfrt_run* run = domain->run;
  // What was waiting when the input closed is what the end waits for.
  if (!domain->is_counted || run->is_input_closed || run->graph->output_count == 0) return false;
  // And a caller who waits for the end waits for the sources.
  if (!run->is_answering && run->waiters_behind > 0) return false;
  for (const dfrt_edge* edge = run->outputs; edge < run->outputs + run->graph->output_count; edge++) {
    const bool is_over = edge->queue.count + (edge->stream->sender == NULL) > dfrt_edge_capacity(edge);
    if (is_over && edge->stream->domain == domain && !starves_a_puller(run, edge)) return true;
  }
  return run->unread_failures.count >= DFRT_MAX_UNREAD_FAILURES;
}

// False if the run has failed.
static bool check_set_aside(dfrt_run* run, const dfrt_edge* edge, size_t count, uint64_t bytes) {
  if (count <= edge->capacity || bytes <= run->graph->memory_limit) return true;
  char message[160];
  snprintf(message, sizeof message,
           "%zu unread samples of output %u were set aside, and passed the memory_limit of %" PRIu64 " bytes",
           count, edge->output, run->graph->memory_limit);
  dfrt_run_fail(run, dfrt_failure_create(DFLOW_E_MEMORY, DFRT_NO_NODE, message, NULL));
  return false;
}

void dfrt_output_receive(dfrt_run* run, dfrt_edge* edge, dflow_msg* msg) {
  dfrt_txn* txn = msg->txn;
  const bool is_end = msg->marks & DFRT_MARK_END;
  msg->output = edge->output;
  msg->sequence = txn->sequence;
  if (is_sample(msg)) {
    dfrt_list_append(&edge->queue, msg);
    run->unread_bytes += weight_of(msg);
    dfrt_notify(&run->pull_signal);
    if (!check_set_aside(run, edge, edge->queue.count, run->unread_bytes)) return;
  } else if ((msg->marks & DFRT_MARK_EMPTY) || txn->is_cancelled) {
    dfrt_msg_release(msg);
  } else {
    dfrt_list_append(&txn->messages, msg);
    if (txn->delivery == DFRT_STREAMED) dfrt_notify(&txn->signal);
    // Their buffers are the pool's to limit.
    if (!check_set_aside(run, edge, txn->messages.count, txn->messages.count * sizeof *msg)) return;
  }
  if (is_end) dfrt_txn_end_once(txn);
}

void dfrt_output_receive_failure(dfrt_run* run, dfrt_failure* failure) {
  if (run->graph->output_count == 0) {
    // Nobody has a reason to pull, so it is told at once, and holds nothing up.
    const bool is_kept = run->unread_failures.count < DFRT_MAX_UNREAD_FAILURES;
    dfrt_post_failure(run, is_kept ? DFRT_EVENT_NOTICE : DFRT_EVENT_UNSEEN, failure);
    if (!is_kept) return;
    dfrt_failure_retain(failure);
  }
  // Another order's may have been admitted later and ended sooner.
  dfrt_link* later = NULL;
  for (dfrt_link* link = run->unread_failures.tail; link != NULL; link = link->previous) {
    if (((dfrt_failure*)link)->sequence < failure->sequence) break;
    later = link;
  }
  dfrt_list_insert_before(&run->unread_failures, later, failure);
  dfrt_notify(&run->pull_signal);
}

void dfrt_republish_outputs(dfrt_run* run) {
  for (uint32_t index = 0; index < run->graph->output_count; index++) {
    if (run->outputs[index].held.count > 0) dfrt_edge_republish(run, &run->outputs[index]);
  }
}

void dfrt_add_waiter_behind(dfrt_run* run) {
  run->waiters_behind++;
  dfrt_republish_outputs(run);
}

static bool take_next(dfrt_run* run, uint32_t output, dflow_msg** sample, dfrt_failure** failure) {
  dfrt_edge* oldest = NULL;
  uint64_t sequence = UINT64_MAX;
  for (dfrt_edge* edge = run->outputs; edge < run->outputs + run->graph->output_count; edge++) {
    const dflow_msg* head = dfrt_list_first(&edge->queue);
    if ((output == DFRT_ANY_OUTPUT || output == edge->output) && can_be_pulled(edge) &&
        head->sequence < sequence) {
      oldest = edge;
      sequence = head->sequence;
    }
  }
  const dfrt_failure* failed = dfrt_list_first(&run->unread_failures);
  if (failed != NULL && failed->sequence < sequence) {
    *failure = dfrt_list_pop(&run->unread_failures);
  } else if (oldest != NULL) {
    run->unread_bytes -= weight_of(dfrt_list_first(&oldest->queue));
    *sample = dfrt_edge_pop(run, oldest);
  } else {
    return false;
  }
  dfrt_advance(run);
  return true;
}

static dflow_code await_next(dfrt_run* run, uint32_t output, int64_t deadline, dflow_msg** sample,
                             dfrt_failure** failure) {
  for (;;) {
    dfrt_republish_outputs(run);
    dfrt_advance(run);
    if (take_next(run, output, sample, failure) || run->has_ended) return DFLOW_OK;
    if (run->is_stopping) return DFLOW_E_CLOSED;
    if (!dfrt_wait(&run->pull_signal, &run->lock, deadline)) return DFLOW_E_TIMEOUT;
  }
}

dflow_code dfrt_pull(dfrt_run* run, uint32_t output, double timeout, dflow_msg** sample,
                     dfrt_failure** failure) {
  *sample = NULL;
  *failure = NULL;
  dflow_code code = DFLOW_OK;
  dfrt_acquire(&run->lock);
  if (!take_next(run, output, sample, failure)) {
    run->puller_count++;
    if (output != DFRT_ANY_OUTPUT) run->outputs[output].pullers++;
    code = await_next(run, output, dfrt_deadline_in(timeout), sample, failure);
    if (output != DFRT_ANY_OUTPUT) run->outputs[output].pullers--;
    run->puller_count--;
  }
  dfrt_unlock(&run->lock);
  return code;
}

dfrt_failure* dfrt_take_unread_failure(dfrt_run* run) {
  dfrt_acquire(&run->lock);
  dfrt_failure* failure = dfrt_list_pop(&run->unread_failures);
  if (failure == NULL && (failure = dfrt_failure_retain(dfrt_list_pop(&run->unclaimed_failures))) != NULL) {
    failure->is_unclaimed = false;
    failure->was_taken = true;
  }
  dfrt_advance(run);
  dfrt_unlock(&run->lock);
  return failure;
}
