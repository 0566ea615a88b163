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

// A sample must not pass an open transaction, which may yet fail.
static bool can_be_pulled(const dfrt_run* run, const dflow_msg* sample) {
  const dfrt_txn* open = dfrt_list_first(&run->open);
  return sample != NULL && (open == NULL || sample->sequence <= open->sequence);
}

static bool starves_a_puller(const dfrt_run* run, const dfrt_edge* full) {
  for (const dfrt_edge* other = run->outputs; other < run->outputs + run->graph->output_count; other++) {
    if (other != full && other->pullers > 0 && !can_be_pulled(run, dfrt_list_first(&other->queue)))
      return true;
  }
  return false;
}

bool dfrt_output_has_room(const dfrt_run* run, const dfrt_edge* edge, const dflow_msg* msg) {
  return edge->queue.count < edge->capacity || run->waiters_behind > 0 || !is_sample(msg) ||
         starves_a_puller(run, edge);
}

bool dfrt_outputs_hold_back_push(const dfrt_run* run) {
  // Pushes that were waiting when the input closed are what the end waits for.
  if (run->is_input_closed || run->graph->output_count == 0) return false;
  for (const dfrt_edge* edge = run->outputs; edge < run->outputs + run->graph->output_count; edge++) {
    // Samples that were set aside; or a full output that an input feeds directly, with no sender to hold up.
    const bool is_over = edge->queue.count + (edge->sender == NULL) > edge->capacity;
    if (is_over && !starves_a_puller(run, edge)) return true;
  }
  return run->unread_failures.count >= DFRT_MAX_UNREAD_FAILURES;
}

static void fail_for_unread_samples(dfrt_run* run, const dfrt_edge* edge) {
  char message[160];
  snprintf(message, sizeof message,
           "%zu unread samples of output %u were set aside, and passed the memory_limit of %" PRIu64 " bytes",
           edge->queue.count, edge->output, run->graph->memory_limit);
  dfrt_run_fail(run, dfrt_failure_create(DFLOW_E_MEMORY, DFRT_NO_NODE, message, NULL));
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
    if (edge->queue.count > edge->capacity && run->unread_bytes > run->graph->memory_limit) {
      fail_for_unread_samples(run, edge);
      return;
    }
  } else if ((msg->marks & DFRT_MARK_EMPTY) || txn->is_cancelled) {
    dfrt_msg_release(msg);
  } else {
    dfrt_list_append(&txn->results, msg);
    if (txn->delivery == DFRT_STREAMED) dfrt_notify(&txn->signal);
  }
  if (is_end) dfrt_txn_end_once(txn);
}

void dfrt_output_receive_failure(dfrt_run* run, dfrt_failure* failure) {
  if (run->graph->output_count == 0) {
    // Nobody has a reason to pull, so it is told at once, and holds nothing up.
    dfrt_post_failure(run, DFRT_EVENT_NOTICE, failure);
    if (run->unread_failures.count >= DFRT_MAX_UNREAD_FAILURES) return;
    dfrt_failure_retain(failure);
  }
  dfrt_list_append(&run->unread_failures, failure);
}

static void set_samples_aside(dfrt_run* run) {
  for (uint32_t index = 0; index < run->graph->output_count; index++) {
    dfrt_edge_republish(run, &run->outputs[index]);
  }
  dfrt_admit_waiting(run);
}

void dfrt_add_waiter_behind(dfrt_run* run) {
  if (run->waiters_behind++ == 0) set_samples_aside(run);
}

// The queue with the oldest sample, or NULL.
static dfrt_edge* oldest_output(dfrt_run* run, uint32_t output, uint64_t* sequence) {
  dfrt_edge* oldest = NULL;
  for (uint32_t index = 0; index < run->graph->output_count; index++) {
    const dflow_msg* head = dfrt_list_first(&run->outputs[index].queue);
    if (head == NULL || (output != DFRT_ANY_OUTPUT && output != index)) continue;
    if (oldest == NULL || head->sequence < *sequence) {
      oldest = &run->outputs[index];
      *sequence = head->sequence;
    }
  }
  return oldest;
}

static bool take_next(dfrt_run* run, uint32_t output, dflow_msg** sample, dfrt_failure** failure) {
  uint64_t sequence = 0;
  dfrt_edge* edge = oldest_output(run, output, &sequence);
  const dfrt_failure* failed = dfrt_list_first(&run->unread_failures);
  if (failed != NULL && (edge == NULL || failed->sequence < sequence)) {
    *failure = dfrt_list_pop(&run->unread_failures);
  } else if (edge != NULL && can_be_pulled(run, dfrt_list_first(&edge->queue))) {
    run->unread_bytes -= weight_of(dfrt_list_first(&edge->queue));
    *sample = dfrt_edge_pop(run, edge);
  } else {
    return false;
  }
  dfrt_admit_waiting(run);
  return true;
}

dflow_code dfrt_pull(dfrt_run* run, uint32_t output, double timeout, dflow_msg** sample,
                     dfrt_failure** failure) {
  *sample = NULL;
  *failure = NULL;
  dflow_code code = DFLOW_OK;
  dfrt_acquire(&run->lock);
  if (!take_next(run, output, sample, failure)) {
    const int64_t deadline = dfrt_deadline_in(timeout);
    if (output != DFRT_ANY_OUTPUT) run->outputs[output].pullers++;
    while (code == DFLOW_OK) {
      if (output != DFRT_ANY_OUTPUT) set_samples_aside(run);
      if (take_next(run, output, sample, failure) || run->has_ended) break;
      if (run->is_stopping) {
        code = DFLOW_E_CLOSED;
      } else if (!dfrt_wait(&run->pull_signal, &run->lock, deadline)) {
        code = DFLOW_E_TIMEOUT;
      }
    }
    if (output != DFRT_ANY_OUTPUT) run->outputs[output].pullers--;
  }
  dfrt_unlock(&run->lock);
  return code;
}

dfrt_failure* dfrt_take_unread_failure(dfrt_run* run) {
  dfrt_acquire(&run->lock);
  dfrt_failure* failure = dfrt_list_pop(&run->unread_failures);
  dfrt_admit_waiting(run);
  dfrt_unlock(&run->lock);
  return failure;
}
