// Transactions that end while a call is under way for them: what that call can learn of it, and the two ways
// in which a call brings it about, by taking too long or by cancelling those before it. Also a caller's
// cancellation of a whole stream.
#include "flow/internal.h"

bool dfrt_task_is_cancelled(dfrt_task* task) {
  const dfrt_flow* flow = task->stage->flow;
  if (flow->is_stopping || task->is_overdue) return true;
  if (task->stage->kind == DFRT_SOURCE) return flow->is_input_closed;
  DFRT_EACH_SERVED(each, task) {
    // A queue proc, and a call that delivers an exception, have no transaction to lose.
    if (each->txn == NULL || !dfrt_task_is_unwanted(each)) return false;
  }
  return true;
}

int64_t dfrt_task_caller_deadline(dfrt_task* task) {
  int64_t latest = 0;
  DFRT_EACH_SERVED(each, task) {
    const dfrt_txn* txn = each->txn;
    // The timeout of a push bounds only its wait for admission.
    if (txn == NULL || txn->delivery == DFRT_PULLED || txn->timeout.deadline == 0) return DFRT_NEVER;
    if (txn->timeout.deadline > latest) latest = txn->timeout.deadline;
  }
  return latest;
}

static dfrt_failure* create_timeout(const dfrt_task* task, uint64_t trans_id, const char* message) {
  dfrt_failure* failure = dfrt_need(
      task->stage->flow, dfrt_failure_create(DFLOW_E_TIMEOUT, task->stage->desc->node, message, NULL));
  if (failure == NULL) return NULL;
  failure->has_trans_id = true;
  failure->trans_id = trans_id;
  return failure;
}

// The rest of a source's data is lost, which is a failure, unless the source had been told to stop.
static void end_source(const dfrt_task* task, const char* message) {
  dfrt_stage* stage = task->stage;
  const dflow_meta* meta = &task->lead->meta;
  dfrt_failure* failure = stage->flow->is_input_closed ? NULL : create_timeout(task, meta->trans_id, message);
  dfrt_txn* txn = failure != NULL ? dfrt_txn_create(&stage->own_domain) : NULL;
  if (txn != NULL) {
    failure->ends_source = txn->is_patient = true;
    txn->meta = *meta;
    dfrt_txn_fail(txn, failure);
    dfrt_domain_offer(txn);
  } else {
    dfrt_failure_release(failure);
  }
  stage->own_domain.is_exhausted = true;
  dfrt_mark_domain(&stage->own_domain);
  dfrt_mark_stage(stage);
}

static void mark_overdue(dfrt_task* task) {
  task->stage->flow->abandoned_tasks -= task->is_abandoned && !task->is_overdue;
  task->is_overdue = true;
}

// A flush marker must still reach the other stages, which may have a window to flush or an object to close.
// So it is given up at this stage alone.
static void abandon_marker(dfrt_activation* activation) {
  if (activation == NULL) return;
  dfrt_activation_abandon(activation);
  activation->has_failed = true;
  dfrt_mark_activation(activation);
  dfrt_flow_revoke(activation->stage->flow);
}

void dfrt_task_time_out(dfrt_task* task, const char* message) {
  dfrt_flow* flow = task->stage->flow;
  mark_overdue(task);
  if (flow->is_stopping) return;
  if (task->stage->kind == DFRT_SOURCE) end_source(task, message);
  DFRT_EACH_SERVED(each, task) {
    mark_overdue(each);
    dfrt_txn* txn = each->txn;
    if (txn == NULL) continue;
    if (txn->is_flush_marker) {
      abandon_marker(each->activation);
      continue;
    }
    if (!txn->is_answered) txn->overdue_call = create_timeout(task, txn->meta.trans_id, message);
    dfrt_txn_give_up(txn, DFLOW_E_TIMEOUT);
  }
  // The end of the stream may have been waiting for this call alone.
  dfrt_mark_flow(flow);
}

void dfrt_txn_cancel_earlier(dfrt_txn* txn) {
  if (txn == NULL || txn->phase != DFRT_TXN_OPEN || txn->is_cancelled || txn->flow->is_stopping) return;
  for (dfrt_txn* earlier = txn;
       (earlier = DFRT_TXN_IN_PARTITION(earlier->partition_link.previous)) != NULL;) {
    if (!earlier->is_blank) dfrt_txn_give_up(earlier, DFLOW_E_CANCELLED);
  }
}

void dfrt_task_cancel_earlier(dfrt_task* task, uint32_t member) {
  uint32_t index = 0;
  DFRT_EACH_SERVED(each, task) {
    if (member == DFRT_ALL_MEMBERS || member == index++) dfrt_txn_cancel_earlier(each->txn);
  }
}

static uint64_t cancel_all(const dfrt_list* txns) {
  uint64_t count = 0;
  for (dfrt_link *link = txns->head, *next; link != NULL; link = next) {
    next = link->next;
    count += dfrt_txn_cancel(DFRT_TXN_IN_PARTITION(link));
  }
  return count;
}

uint64_t dfrt_flow_cancel_stream(dfrt_flow* flow, int64_t stream_id) {
  uint64_t count = 0;
  for (dfrt_domain* domain = flow->domains; domain != NULL; domain = domain->next_of_flow) {
    // A queue proc that reads several inputs in step would be put out of step by a loss on one of them.
    const dfrt_stage* origin = domain->origin;
    if (origin != NULL && origin->kind == DFRT_QUEUE && origin->input_count == 1)
      count += dfrt_cancel_unread(&origin->inputs->edge, stream_id);
    // The waiting ones go last, since the partition may go with the last of them.
    dfrt_partition* partition = dfrt_partition_find(domain, stream_id);
    if (partition == NULL) continue;
    count += cancel_all(&partition->open);
    count += dfrt_cancel_unmatched(partition);
    count += cancel_all(&partition->waiting);
  }
  return count;
}
