#include "local/processor.h"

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
}

void dfrt_task_fail(dfrt_task* task, dfrt_failure* failure) {
  *(dfrt_is_drop(failure->code) ? &task->replica->dropped : &task->replica->errors) += 1;
  task->has_failed = true;
  dfrt_txn_fail(task->txn, failure);
}

void dfrt_task_dismiss(dfrt_task* task, bool is_suspended) {
  dfrt_replica* replica = task->replica;
  if (is_suspended && !dfrt_task_is_unwanted(task, false)) {
    dfrt_failure* failure = dfrt_need(
        replica->flow, dfrt_failure_create(DFLOW_E_SUSPENDED, replica->index, "it is suspended", NULL));
    if (failure == NULL) return;
    failure->has_trans_id = true;
    failure->trans_id = task->lead->meta.trans_id;
    dfrt_task_fail(task, failure);
  } else {
    replica->dropped += task->txn->is_cancelled;
    // Mark it failed, so that the stages below do not take the missing output for a skip.
    task->has_failed = true;
  }
  dfrt_task_finish(task);
}

// Finishes a waiting task that is not to be called.
static bool dismiss(dfrt_replica* replica, dfrt_task* task) {
  const bool is_discarded = dfrt_replica_discards(replica, task);
  if (!dfrt_task_is_unwanted(task, false) && !is_discarded) return false;
  task->replica = replica;
  dfrt_task_dismiss(task, is_discarded);
  return true;
}

static dfrt_task* claim_batch(dfrt_processor* processor) {
  dfrt_stage* stage = processor->stage;
  const dfrt_flow* flow = stage->flow;
  while (!flow->is_stopping && dfrt_stage_can_prepare(stage)) {
    dfrt_stage_prepare(stage);
    // Room in the queue lets more be admitted at once, and those may still join.
    if (!dfrt_join_is_ready(stage)) dfrt_advance(stage->flow);
  }
  if (!dfrt_batch_is_ready(stage, processor->replica)) return NULL;
  DFRT_EACH(dfrt_task, task, &stage->tasks) {
    if (task->phase == DFRT_WAITING) dismiss(processor->replica, task);
  }
  return !flow->is_stopping && dfrt_batch_is_ready(stage, processor->replica)
             ? dfrt_batch_collect(stage, processor->replica)
             : NULL;
}

dfrt_task* dfrt_processor_claim(dfrt_processor* processor) {
  dfrt_stage* stage = processor->stage;
  if (dfrt_is_batched(stage)) return claim_batch(processor);
  dfrt_task* task = dfrt_stage_next_task(stage, processor->replica);
  if (task == NULL) {
    dfrt_stage_prepare(stage);
    task = dfrt_stage_next_task(stage, processor->replica);
  }
  if (task == NULL || stage->flow->is_stopping || dismiss(processor->replica, task)) return NULL;
  stage->waiting_tasks--;
  task->phase = DFRT_RUNNING;
  task->replica = processor->replica;
  return task;
}

// What one yield gives on several outputs has one label, so an output that it skips gets a gap.
static void keep_outputs_in_step(dfrt_task* task) {
  dfrt_flow* flow = task->stage->flow;
  const uint32_t count = task->stage->desc->output_count;
  bool has_any = false;
  for (uint32_t index = 0; index < count; index++) has_any |= task->staged[index].count > 0;
  for (uint32_t index = 0; has_any && index < count; index++) {
    dflow_msg* gap =
        task->staged[index].count == 0 ? dfrt_need(flow, dfrt_msg_create(flow->pool, DFLOW_MSG_NONE)) : NULL;
    if (gap == NULL) continue;
    gap->marks = DFRT_MARK_SKIP;
    dfrt_list_append(&task->staged[index], gap);
  }
}

DFRT_NOINLINE void dfrt_processor_conclude(dfrt_processor* processor, bool has_faulted) {
  dfrt_task* task = processor->task;
  dfrt_failure* failure = has_faulted ? dfrt_call_take_failure(processor) : NULL;
  if (processor->replica->flow->is_stopping) return;
  if (failure != NULL) dfrt_task_fail(task, failure);
  if (failure != NULL && task->has_raised) dfrt_broadcast_exception(task, task->txn);
  dfrt_task_commit(task);
  dfrt_task_finish(task);
  processor->task = NULL;
}

static void run_task(dfrt_processor* processor, dfrt_worker* worker) {
  dfrt_task* task = processor->task;
  const bool is_abandoned = dfrt_task_is_unwanted(task, task->has_yielded);
  const dfrt_verdict verdict = is_abandoned ? DFRT_RETURNED : dfrt_call(processor, worker);
  if (verdict == DFRT_PENDING) return;
  if (verdict == DFRT_YIELDED) {
    keep_outputs_in_step(task);
    dfrt_task_commit(task);
    return;
  }
  dfrt_call_abort(processor, worker);
  if (is_abandoned) {
    task->has_failed = true;
    dfrt_task_discard_staged(task);
  }
  dfrt_processor_conclude(processor, verdict == DFRT_FAULTED);
}

// Copying may take a while, and touches only what the batch holds.
static bool without_lock(dfrt_task* batch, bool (*work)(dfrt_task*)) {
  dfrt_schedule_other_replicas(batch->replica);
  dfrt_unlock(&batch->stage->flow->lock);
  const bool has_succeeded = work(batch);
  dfrt_acquire(&batch->stage->flow->lock);
  return has_succeeded;
}

static void run_batch(dfrt_processor* processor, dfrt_worker* worker) {
  const dfrt_flow* flow = processor->replica->flow;
  dfrt_task* batch = processor->task;
  const bool is_packed =
      batch->arguments[0] != NULL || (dfrt_members_create(batch) && without_lock(batch, dfrt_batch_pack));
  dfrt_verdict verdict = !is_packed          ? DFRT_FAULTED
                         : flow->is_stopping ? DFRT_PENDING
                                             : dfrt_call(processor, worker);
  if (verdict == DFRT_PENDING) return;
  // A result of the wrong kind, such as None from a sink with no annotation, would recur if retried alone.
  const bool is_wrong_kind = verdict == DFRT_RETURNED && !dfrt_batch_check_kinds(batch);
  if (is_wrong_kind || (verdict == DFRT_RETURNED && !dfrt_batch_split(batch))) verdict = DFRT_FAULTED;
  dfrt_failure* failure = verdict == DFRT_FAULTED ? dfrt_call_take_failure(processor) : NULL;
  if (flow->is_stopping) return;

  // A batch that could not be put together has called nothing, so trying again repeats no effect.
  const bool may_retry = !is_packed || (processor->replica->desc->retries_batch && !is_wrong_kind);
  dfrt_members_conclude(batch, failure, may_retry);
  dfrt_failure_release(failure);
  dfrt_task_free(batch);
  processor->task = NULL;
}

DFRT_NOINLINE void dfrt_processor_publish(dfrt_processor* processor) {
  dfrt_stage* stage = processor->stage;
  if (stage->flow->is_stopping) return;
  processor->state = DFRT_SCHEDULE_FINISH;
  dfrt_stage_publish(stage);
  if (stage->kind == DFRT_WINDOW || stage->replicas->desc->align_max_cache > 0) dfrt_stage_arm_timers(stage);
  // The oldest task may now be another replica's, and there is room for more.
  for (uint32_t place = 0; stage->replica_count > 1 && place < stage->replica_count; place++) {
    dfrt_replica* replica = &stage->replicas[place];
    if (stage->processors[place].task != NULL || stage->waiting_tasks > 0 || replica->is_pipelined)
      dfrt_schedule(replica);
  }
}

void dfrt_processor_step(dfrt_processor* processor, dfrt_worker* worker) {
  dfrt_stage* stage = processor->stage;
  dfrt_flow* flow = stage->flow;
  if (processor->task == NULL && stage->exceptions.count > 0) {
    deliver_exception(processor, worker);
    return;
  }
  if (processor->task == NULL) {
    processor->state = DFRT_PREPARE_INPUT_DATA;
    processor->task = dfrt_processor_claim(processor);
    if (stage->reads_entry || !dfrt_flow_is_simple(flow)) dfrt_advance(flow);
  }
  if (processor->task != NULL && !flow->is_stopping) {
    processor->state = DFRT_CALL_FLOW_FUNC;
    (dfrt_is_batched(stage) ? run_batch : run_task)(processor, worker);
  }
  dfrt_processor_publish(processor);
}
