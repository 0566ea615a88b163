// The graph's outputs. A result goes to its transaction's ticket, or waits in its output's queue to be
// pulled.
//
// Unread results hold their senders back, unless a caller is waiting for something behind them. Then they are
// set aside, up to the memory limit, since that caller would otherwise wait for a read that it alone might
// make.
#include <inttypes.h>
#include <stdio.h>

#include "flow/internal.h"

#define EACH_OUTPUT(edge, flow) \
  for (dfrt_edge* edge = (flow)->outputs; edge < (flow)->outputs + (flow)->graph->output_count; edge++)

// Samples and failures are pulled by rank: the order of admission under "run", and otherwise the order of
// their release.
static uint64_t next_rank(const dfrt_txn* txn) {
  return txn->flow->order == DFRT_ORDER_RUN ? txn->sequence : ++txn->flow->last_rank;
}

static void fail_for_unread(dfrt_flow* flow, const dfrt_edge* edge, size_t count) {
  if (flow->is_stopping) return;
  char message[160];
  snprintf(message, sizeof message,
           "%zu unread samples of output %u were set aside, and passed the memory_limit of %" PRIu64 " bytes",
           count, edge->index, flow->graph->memory_limit);
  dfrt_flow_fail(flow, dfrt_failure_create(DFLOW_E_MEMORY, DFRT_NO_NODE, message, NULL));
}

static void queue_sample(dfrt_txn* txn, dflow_msg* sample) {
  dfrt_flow* flow = txn->flow;
  dfrt_edge* edge = &flow->outputs[sample->output];
  // While this output's puller waited, the other outputs could pass their bounds.
  if (dfrt_output_is_starved(edge)) {
    EACH_OUTPUT(other, flow) other->has_set_aside |= other->queue.count > other->capacity;
  }
  sample->item.position = next_rank(txn);
  dfrt_list_append(&edge->queue, sample);
  flow->unread_bytes += dfrt_weight_of(sample);
  dfrt_wake_pullers(flow);
  // An executor's next outputs would be refused, so it waits however few samples have filled the memory.
  const dfrt_stage* sender = edge->stream->sender;
  edge->is_tight |= sender != NULL && sender->node->is_remote && flow->unread_bytes >= flow->buffering_limit;
  const bool is_in_the_way = edge->queue.count > edge->capacity && dfrt_output_is_in_the_way(edge);
  edge->has_set_aside =
      edge->queue.count > edge->capacity && (edge->has_set_aside || is_in_the_way || flow->pushers > 0);
  // A puller of another output, for whose sake the transaction was admitted, may have its sample by now.
  const bool is_forced = is_in_the_way || (txn->is_past_limit && edge->has_set_aside);
  if (is_forced && flow->unread_bytes > flow->buffering_limit && edge->queue.count > edge->capacity + 1)
    fail_for_unread(flow, edge, edge->queue.count);
  dfrt_edge_update(edge);
}

DFRT_NOINLINE void dfrt_output_release(dfrt_txn* txn) {
  for (dflow_msg* sample; txn->delivery == DFRT_PULLED && (sample = dfrt_list_pop(&txn->messages)) != NULL;) {
    dfrt_edge* edge = &txn->flow->outputs[dfrt_unbuffer(txn->flow, sample)->output];
    dfrt_gauge_of(edge, txn)->may_pass = false;
    dfrt_gauge_of(edge, txn)->load--;
    dfrt_gauge_update(edge, txn);
    if (txn->is_cancelled) {
      dfrt_msg_release(sample);
    } else {
      queue_sample(txn, sample);
    }
  }
}

static void set_aside(dfrt_txn* txn, dflow_msg* msg) {
  if (dfrt_buffer_message(txn->flow, msg) || txn->failure != NULL) return;
  char message[200];
  snprintf(
      message, sizeof message,
      "%zu unread samples were set aside for a caller behind them, and passed the memory_limit of %" PRIu64
      " bytes",
      txn->messages.count, txn->flow->graph->memory_limit);
  dfrt_txn_fail_at(txn, NULL, DFLOW_E_MEMORY, message);
}

static void fail_for_long_result(dfrt_txn* txn, const dfrt_edge* edge) {
  char message[200];
  snprintf(message, sizeof message,
           "the %zu items of one result passed the memory_limit of %" PRIu64
           " bytes\nhint: read them as they come, with run.stream()",
           txn->messages.count, txn->flow->graph->memory_limit);
  dfrt_txn_fail_at(txn, edge->stream->sender, DFLOW_E_MEMORY, message);
}

static void receive_streamed(dfrt_edge* edge, dfrt_txn* txn, dflow_msg* msg) {
  dfrt_notify(&txn->signal);
  if (txn->watch.queue != NULL) {
    dfrt_txn_set_waiter(txn, false);
    dfrt_watch_announce(&txn->watch);
  }
  const size_t bound = dfrt_gauge_of(edge, txn)->is_tight ? 1 : edge->capacity;
  if (txn->messages.count > bound + 1 && dfrt_is_in_the_way(txn)) set_aside(txn, msg);
}

DFRT_NOINLINE void dfrt_output_receive(dfrt_edge* edge, dflow_msg* msg) {
  dfrt_txn* txn = msg->txn;
  const bool is_end = msg->marks & DFRT_MARK_END;
  msg->output = edge->index;
  msg->sequence = txn->sequence;
  dfrt_item_clear(&msg->item);
  if ((msg->marks & DFRT_MARK_EMPTY) || txn->is_cancelled) {
    dfrt_msg_release(msg);
  } else if (txn->delivery == DFRT_PULLED && dfrt_predecessor(txn) == NULL) {
    queue_sample(txn, msg);
  } else {
    dfrt_list_append(&txn->messages, msg);
    if (txn->delivery == DFRT_PULLED) {
      // A sample must not pass its transaction's predecessor, which may yet fail.
      dfrt_gauge* gauge = dfrt_gauge_of(edge, txn);
      if (gauge->may_pass) set_aside(txn, msg);
      gauge->may_pass = false;
      gauge->load++;
      dfrt_gauge_update(edge, txn);
    } else if (txn->delivery == DFRT_STREAMED) {
      receive_streamed(edge, txn, msg);
    } else if (txn->messages.count > edge->capacity && txn->failure == NULL &&
               txn->messages.count * sizeof *msg > txn->flow->graph->memory_limit) {
      // Their buffers are the pool's to limit.
      fail_for_long_result(txn, edge);
    }
  }
  if (is_end) dfrt_txn_end_once(txn);
}

DFRT_NOINLINE void dfrt_output_add_failure(dfrt_txn* txn, dfrt_failure* failure) {
  dfrt_flow* flow = txn->flow;
  failure->sequence = next_rank(txn);
  if (flow->graph->output_count == 0) {
    // Nobody has a reason to pull, so the failure is told at once, and holds nothing up.
    const bool is_kept = flow->unread_failures.count < DFRT_MAX_UNREAD_FAILURES;
    dfrt_post_failure(flow, is_kept ? DFRT_EVENT_NOTICE : DFRT_EVENT_UNSEEN, failure);
    if (!is_kept) return;
    dfrt_failure_retain(failure);
  }
  // Another domain's transaction may have been admitted later and ended sooner.
  dfrt_link* later = NULL;
  for (dfrt_link* link = flow->unread_failures.tail;
       link != NULL && ((dfrt_failure*)link)->sequence >= failure->sequence; link = link->previous)
    later = link;
  dfrt_list_insert_before(&flow->unread_failures, later, failure);
  dfrt_wake_pullers(flow);
}

static void wake_admission(dfrt_flow* flow) {
  for (dfrt_domain* domain = flow->domains; domain != NULL; domain = domain->next_of_flow) {
    if (domain->waiting.count > 0) dfrt_mark_domain(domain);
  }
}

// Wakes the senders that unread results may be holding back: for this transaction's sake, or for NULL, for
// anyone's.
DFRT_NOINLINE static void wake_senders(dfrt_flow* flow, const dfrt_txn* txn) {
  if (flow->unread_bytes + flow->unread_failures.count + flow->streamed_txns == 0 || flow->is_stopping)
    return;
  wake_admission(flow);
  EACH_OUTPUT(edge, flow) {
    dfrt_wake_sender(edge, txn != NULL && txn->domain == edge->stream->domain ? txn : NULL);
    const dfrt_stage* sender = edge->stream->sender;
    if (txn != NULL || sender == NULL || (flow->order != DFRT_ORDER_RUN && flow->drainers == 0)) continue;
    dfrt_wake_blocked(sender);
  }
}

static size_t* count_of(dfrt_flow* flow, dfrt_waiter waiter) {
  return waiter == DFRT_PULLER ? &flow->pullers : waiter == DFRT_PUSHER ? &flow->pushers : &flow->drainers;
}

void dfrt_begin_wait(dfrt_flow* flow, dfrt_waiter waiter) {
  ++*count_of(flow, waiter);
  wake_senders(flow, NULL);
}

void dfrt_end_wait(dfrt_flow* flow, dfrt_waiter waiter) {
  --*count_of(flow, waiter);
  dfrt_note_waiter_gone(flow);
}

void dfrt_txn_set_waiter(dfrt_txn* txn, bool is_waiter) {
  if (is_waiter == txn->is_waiter) return;
  txn->is_waiter = is_waiter;
  const size_t change = is_waiter ? 1 : SIZE_MAX;
  // A pushed transaction's results wait behind its stream's, but they are not worth setting other samples
  // aside.
  if (txn->delivery != DFRT_PULLED) txn->flow->waiters += change;
  txn->partition->waiters += change;
  if (!is_waiter) dfrt_note_waiter_gone(txn->flow);
  if (is_waiter && (txn->delivery != DFRT_PULLED || txn->flow->streamed_txns > 0))
    wake_senders(txn->flow, txn);
}

dflow_msg* dfrt_txn_take_result(dfrt_txn* txn) {
  dfrt_flow* flow = txn->flow;
  const size_t count = txn->messages.count;
  EACH_OUTPUT(edge, flow) {
    if (txn->phase == DFRT_TXN_OPEN && count > (dfrt_gauge_of(edge, txn)->is_tight ? 1 : edge->capacity))
      dfrt_wake_sender(edge, txn);
  }
  return dfrt_unbuffer(flow, dfrt_list_pop(&txn->messages));
}

dfrt_failure* dfrt_output_take_failure(dfrt_flow* flow) {
  wake_admission(flow);
  return dfrt_list_pop(&flow->unread_failures);
}

bool dfrt_output_take(dfrt_flow* flow, uint32_t output, dflow_msg** sample, dfrt_failure** failure) {
  dfrt_edge* first = NULL;
  uint64_t rank = UINT64_MAX;
  EACH_OUTPUT(edge, flow) {
    const dflow_msg* head = dfrt_list_first(&edge->queue);
    if (head == NULL || (output != DFRT_ANY_OUTPUT && output != edge->index) || head->item.position >= rank)
      continue;
    first = edge;
    rank = head->item.position;
  }
  const dfrt_failure* failed = dfrt_list_first(&flow->unread_failures);
  if (failed != NULL && failed->sequence < rank) {
    *failure = dfrt_output_take_failure(flow);
    return true;
  }
  if (first == NULL) return false;
  if (first->is_full || first->stream->sender == NULL) wake_admission(flow);
  *sample = dfrt_list_pop(&first->queue);
  // A worker on another core has written the samples that will be pulled next.
  const dflow_msg* next = dfrt_list_first(&first->queue);
  if (next != NULL) {
    dfrt_prefetch(next->buffer, sizeof(dfrt_buffer));
    dfrt_prefetch(next->link.next, DFRT_MSG_HOT_BYTES);
  }
  flow->unread_bytes -= dfrt_weight_of(*sample);
  if (flow->is_halted) return true;
  dfrt_edge_update(first);
  // Another caller may be waiting for the output that this one has just emptied, or to push.
  if (flow->pushers > 0 || dfrt_output_is_starved(first)) wake_senders(flow, NULL);
  return true;
}
