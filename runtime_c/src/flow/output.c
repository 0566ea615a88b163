// The graph's outputs. A result goes to its transaction's ticket, or waits in its output's queue to be
// pulled.
//
// Those queues push back like any other, unless a caller is waiting for something behind them. Then they
// grow, up to the memory limit: that caller would otherwise wait for a pull that it alone might make.
#include <inttypes.h>
#include <stdio.h>

#include "flow/upward.h"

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

static bool starves_a_puller(const dfrt_flow* flow, const dfrt_edge* full) {
  for (const dfrt_edge* other = flow->outputs; other < flow->outputs + flow->graph->output_count; other++) {
    if (other != full && other->pullers > 0 && !can_be_pulled(other)) return true;
  }
  return false;
}

bool dfrt_output_has_room(const dfrt_flow* flow, const dfrt_edge* edge, const dflow_msg* msg) {
  // A caller who waits for this very message has nothing in the way.
  if (flow->waiters_behind > (msg != NULL && msg->txn->is_awaited)) return true;
  if (msg == NULL || is_sample(msg))
    return edge->queue.count < dfrt_edge_capacity(edge) || starves_a_puller(flow, edge);
  const dfrt_txn* txn = msg->txn;
  return (msg->marks & DFRT_MARK_EMPTY) || txn->is_cancelled ||
         txn->messages.count < dfrt_edge_capacity(edge) || flow->puller_count > 0;
}

bool dfrt_outputs_hold_back(const dfrt_domain* domain) {
  const dfrt_flow* flow = domain->flow;
  // What was waiting when the input closed is what the end waits for.
  if (!domain->is_counted || flow->is_input_closed || flow->graph->output_count == 0) return false;
  // And a caller who waits for the end waits for the sources.
  if (!flow->is_answering && flow->waiters_behind > 0) return false;
  for (const dfrt_edge* edge = flow->outputs; edge < flow->outputs + flow->graph->output_count; edge++) {
    const bool is_over = edge->queue.count + (edge->stream->sender == NULL) > dfrt_edge_capacity(edge);
    if (is_over && edge->stream->domain == domain && !starves_a_puller(flow, edge)) return true;
  }
  return flow->unread_failures.count >= DFRT_MAX_UNREAD_FAILURES;
}

// False if the run has failed.
static bool check_set_aside(dfrt_flow* flow, const dfrt_edge* edge, size_t count, uint64_t bytes) {
  if (count <= edge->capacity || bytes <= flow->graph->memory_limit) return true;
  if (flow->is_stopping) return false;
  char message[160];
  snprintf(message, sizeof message,
           "%zu unread samples of output %u were set aside, and passed the memory_limit of %" PRIu64 " bytes",
           count, edge->output, flow->graph->memory_limit);
  dfrt_flow_fail(flow, dfrt_failure_create(DFLOW_E_MEMORY, DFRT_NO_NODE, message, NULL));
  return false;
}

void dfrt_output_receive(dfrt_flow* flow, dfrt_edge* edge, dflow_msg* msg) {
  dfrt_txn* txn = msg->txn;
  const bool is_end = msg->marks & DFRT_MARK_END;
  msg->output = edge->output;
  msg->sequence = txn->sequence;
  if (is_sample(msg)) {
    dfrt_list_append(&edge->queue, msg);
    flow->unread_bytes += weight_of(msg);
    dfrt_notify(&flow->pull_signal);
    if (!check_set_aside(flow, edge, edge->queue.count, flow->unread_bytes)) return;
  } else if ((msg->marks & DFRT_MARK_EMPTY) || txn->is_cancelled) {
    dfrt_msg_release(msg);
  } else {
    dfrt_list_append(&txn->messages, msg);
    if (txn->delivery == DFRT_STREAMED) dfrt_notify(&txn->signal);
    // Their buffers are the pool's to limit.
    if (!check_set_aside(flow, edge, txn->messages.count, txn->messages.count * sizeof *msg)) return;
  }
  if (is_end) dfrt_txn_end_once(txn);
}

void dfrt_output_receive_failure(dfrt_flow* flow, dfrt_failure* failure) {
  if (flow->graph->output_count == 0) {
    // Nobody has a reason to pull, so it is told at once, and holds nothing up.
    const bool is_kept = flow->unread_failures.count < DFRT_MAX_UNREAD_FAILURES;
    dfrt_post_failure(flow, is_kept ? DFRT_EVENT_NOTICE : DFRT_EVENT_UNSEEN, failure);
    if (!is_kept) return;
    dfrt_failure_retain(failure);
  }
  // Another order's may have been admitted later and ended sooner.
  dfrt_link* later = NULL;
  for (dfrt_link* link = flow->unread_failures.tail; link != NULL; link = link->previous) {
    if (((dfrt_failure*)link)->sequence < failure->sequence) break;
    later = link;
  }
  dfrt_list_insert_before(&flow->unread_failures, later, failure);
  dfrt_notify(&flow->pull_signal);
}

void dfrt_republish_outputs(dfrt_flow* flow) {
  for (uint32_t index = 0; index < flow->graph->output_count; index++) {
    if (flow->outputs[index].held.count > 0) dfrt_edge_republish(flow, &flow->outputs[index]);
  }
}

void dfrt_add_waiter_behind(dfrt_flow* flow) {
  flow->waiters_behind++;
  dfrt_republish_outputs(flow);
}

bool dfrt_output_take(dfrt_flow* flow, uint32_t output, dflow_msg** sample, dfrt_failure** failure) {
  dfrt_edge* oldest = NULL;
  uint64_t sequence = UINT64_MAX;
  for (dfrt_edge* edge = flow->outputs; edge < flow->outputs + flow->graph->output_count; edge++) {
    const dflow_msg* head = dfrt_list_first(&edge->queue);
    if ((output == DFRT_ANY_OUTPUT || output == edge->output) && can_be_pulled(edge) &&
        head->sequence < sequence) {
      oldest = edge;
      sequence = head->sequence;
    }
  }
  const dfrt_failure* failed = dfrt_list_first(&flow->unread_failures);
  if (failed != NULL && failed->sequence < sequence) {
    *failure = dfrt_list_pop(&flow->unread_failures);
  } else if (oldest != NULL) {
    flow->unread_bytes -= weight_of(dfrt_list_first(&oldest->queue));
    *sample = dfrt_edge_pop(flow, oldest);
  } else {
    return false;
  }
  dfrt_advance(flow);
  return true;
}
