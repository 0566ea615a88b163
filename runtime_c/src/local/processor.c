#include "local/processor.h"

#include "local/batch.h"
#include "local/call.h"
#include "local/dispatch.h"

static void deliver_exception(dfrt_processor* processor, dfrt_worker* worker) {
  dfrt_flow* flow = processor->replica->flow;
  dfrt_task* task = processor->task = dfrt_list_pop(&processor->stage->exceptions);
  task->replica = processor->replica;
  processor->state = DFRT_CALL_FLOW_FUNC_PROC_EXP;
  dfrt_failure* failure =
      dfrt_call(processor, worker) == DFRT_FAULTED ? dfrt_call_take_failure(processor) : NULL;
  if (failure != NULL) {
    processor->replica->errors++;
    dfrt_post_failure(flow, DFRT_EVENT_UNSEEN, failure);
  }
  // Its outputs are discarded too, since their transaction has failed and may be long over.
  dfrt_task_free(task);
  processor->task = NULL;
  flow->open_exceptions--;
  dfrt_mark_flow(flow);
}

DFRT_NOINLINE void dfrt_task_dismiss(dfrt_task* task, bool is_suspended) {
  dfrt_replica* replica = task->replica;
  dfrt_failure* failure =
      is_suspended && !dfrt_task_is_unwanted(task)
          ? dfrt_need(replica->flow,
                      dfrt_failure_create(DFLOW_E_SUSPENDED, replica->index, "it is suspended", NULL))
          : NULL;
  replica->dropped += !task->is_closer && (failure != NULL || task->txn->is_cancelled);
  if (failure == NULL) {
    dfrt_task_give_up(task);
    return;
  }
  failure->has_trans_id = true;
  failure->trans_id = task->lead->meta.trans_id;
  dfrt_task_complete(task, failure);
}

bool dfrt_accept(dfrt_replica* replica, dfrt_task* task) {
  task->replica = replica;
  const bool is_discarded = dfrt_replica_discards(replica, task);
  if (!is_discarded && !dfrt_task_is_unwanted(task)) return true;
  dfrt_task_dismiss(task, is_discarded);
  return false;
}

void dfrt_call_put_back(dfrt_task* task, bool stays) {
  if (task->member_count == 0) {
    dfrt_task_put_back(task, stays ? task->replica->place : task->place);
    return;
  }
  for (dfrt_task *member = task->next_member, *next; member != NULL; member = next) {
    next = member->next_member;
    dfrt_call_put_back(member, stays);
  }
  dfrt_task_free(task);
}

static bool accept_batch(dfrt_replica* replica, dfrt_task* batch) {
  for (dfrt_task **link = &batch->next_member, *member; (member = *link) != NULL;) {
    dfrt_task* next = member->next_member;
    if (dfrt_accept(replica, member)) {
      link = &member->next_member;
    } else {
      *link = next;
      batch->member_count--;
    }
  }
  if (batch->member_count == 0) {
    dfrt_task_free(batch);
    return false;
  }
  batch->replica = replica;
  batch->lead = batch->next_member->lead;
  return true;
}

DFRT_NOINLINE dfrt_task* dfrt_processor_claim(dfrt_processor* processor) {
  dfrt_task* task = dfrt_stage_take(processor->stage, processor->replica->place);
  // A message that an executor has forwarded has had its call sent already.
  if (task == NULL || (task->arguments[0] != NULL && task->arguments[0]->hop != NULL)) return task;
  return (task->member_count > 0 ? accept_batch : dfrt_accept)(processor->replica, task) ? task : NULL;
}

void dfrt_processor_conclude(dfrt_processor* processor, bool has_faulted) {
  dfrt_task* task = processor->task;
  dfrt_failure* failure = has_faulted ? dfrt_call_take_failure(processor) : NULL;
  processor->task = NULL;
  if (failure != NULL) dfrt_count_failure(task, task, failure);
  dfrt_task_complete(task, failure);
}

static void run_task(dfrt_processor* processor, dfrt_worker* worker) {
  dfrt_task* task = processor->task;
  if (dfrt_task_is_unwanted(task)) {
    dfrt_call_abort(processor, worker);
    processor->task = NULL;
    dfrt_task_give_up(task);
    return;
  }
  dfrt_processor_finish_call(processor, worker, dfrt_call(processor, worker));
}

DFRT_NOINLINE void dfrt_processor_finish_call(dfrt_processor* processor, dfrt_worker* worker,
                                              dfrt_verdict verdict) {
  if (verdict == DFRT_YIELDED) {
    dfrt_task_yield(processor->task);
  } else if (verdict != DFRT_PENDING) {
    dfrt_call_abort(processor, worker);
    dfrt_processor_conclude(processor, verdict == DFRT_FAULTED);
  }
}

// Copying may take a while, and touches only what the batch holds.
static bool without_lock(dfrt_task* batch, bool (*work)(dfrt_task*)) {
  dfrt_schedule_other_replicas(batch->replica);
  dfrt_unlock(&batch->stage->flow->lock);
  const bool has_succeeded = work(batch);
  dfrt_acquire(&batch->stage->flow->lock);
  return has_succeeded;
}

void dfrt_processor_conclude_batch(dfrt_processor* processor, dfrt_verdict verdict, bool is_packed) {
  dfrt_task* batch = processor->task;
  // A result of the wrong kind, such as None from a sink with no annotation, would recur if retried alone.
  const bool is_wrong_kind = verdict == DFRT_RETURNED && !dfrt_batch_check_kinds(batch);
  if (is_wrong_kind || (verdict == DFRT_RETURNED && !dfrt_batch_split(batch))) verdict = DFRT_FAULTED;
  dfrt_failure* failure = verdict == DFRT_FAULTED ? dfrt_call_take_failure(processor) : NULL;

  // A batch that could not be put together has called nothing, so trying again repeats no effect.
  const bool may_retry = !is_packed || (processor->replica->desc->retries_batch && !is_wrong_kind);
  dfrt_members_conclude(batch, failure, may_retry);
  dfrt_failure_release(failure);
  dfrt_task_free(batch);
  processor->task = NULL;
}

static void run_batch(dfrt_processor* processor, dfrt_worker* worker) {
  const dfrt_flow* flow = processor->replica->flow;
  dfrt_task* batch = processor->task;
  const bool is_packed =
      batch->arguments[0] != NULL || (dfrt_members_create(batch) && without_lock(batch, dfrt_batch_pack));
  dfrt_verdict verdict = !is_packed          ? DFRT_FAULTED
                         : flow->is_stopping ? DFRT_PENDING
                                             : dfrt_call(processor, worker);
  if (verdict != DFRT_PENDING) dfrt_processor_conclude_batch(processor, verdict, is_packed);
}

void dfrt_processor_step(dfrt_processor* processor, dfrt_worker* worker) {
  dfrt_stage* stage = processor->stage;
  if (processor->task == NULL && stage->exceptions.count > 0) {
    deliver_exception(processor, worker);
    return;
  }
  if (processor->task == NULL && (processor->task = dfrt_processor_claim(processor)) == NULL) return;
  // The room that the task has left is filled before the call, so that the stages above work meanwhile.
  dfrt_advance(stage->flow);
  if (stage->flow->is_stopping) return;
  processor->state = DFRT_CALL_FLOW_FUNC;
  (dfrt_is_batched(stage) ? run_batch : run_task)(processor, worker);
}
