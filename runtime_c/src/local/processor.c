// The state machine of one proc of one replica, the same for every kind of UDF.
//
//   Init -> InitFlowFunc -> Ready -> PrepareInputData -> CallFlowFunc -> ScheduleFinish -> Ready
//
// From Ready, a pending exception leads to CallFlowFuncProcExp before any data. From ScheduleFinish, outputs
// that found a full queue lead to RepublishOutputData, until their readers have made room, and a call that
// yielded or is pending leads back to CallFlowFunc. Suspend stands in for Ready while the node discards its
// input. ProcError is final.
#include "internal.h"

static bool is_batched(const dfrt_stage* stage) { return stage->replicas->desc->batch_size > 0; }

// A generator's transaction may have failed further down, where its remaining items would only be discarded.
bool dfrt_task_is_unwanted(const dfrt_task* task, bool has_yielded) {
  const dfrt_txn* txn = task->txn;
  const dfrt_stage* stage = task->stage;
  return txn->is_cancelled || stage->failed_txn == txn || (txn->is_raised && stage->input_count > 1) ||
         (txn->failure != NULL && has_yielded);
}

// One that is behind another replica's task keeps its items until its turn, and so may make only a queue of
// them.
static bool has_room_to_resume(const dfrt_task* task) {
  for (uint32_t index = 0; index < task->stage->desc->output_count; index++) {
    if (task->ready[index].count >= task->stage->desc->queue_depth) return false;
  }
  return true;
}

bool dfrt_processor_has_work(const dfrt_processor* processor) {
  const dfrt_stage* stage = processor->stage;
  const dfrt_replica* replica = processor->replica;
  if (!replica->is_serving || processor->retry_at != DFRT_NEVER || replica->run->tap.is_full) return false;
  if (replica->is_pipelined) return dfrt_pipeline_has_work(processor);
  if (replica->is_down && !processor->is_cut_off && processor->block == DFRT_NOT_BLOCKED) return false;
  if (dfrt_is_origin(stage)) return dfrt_origin_has_work(processor);
  if (processor->task == NULL && stage->exceptions.count > 0) return true;
  if (stage->held_count > 0) return false;
  if (processor->task != NULL) return has_room_to_resume(processor->task);
  if (dfrt_stage_can_prepare(stage)) return true;
  return is_batched(stage) ? dfrt_batch_is_ready(stage, processor->replica)
                           : dfrt_stage_next_task(stage, processor->replica) != NULL;
}

uint64_t dfrt_processor_urgency(const dfrt_processor* processor) {
  const dfrt_stage* stage = processor->stage;
  // After whatever had been admitted when it last ran.
  if (dfrt_is_origin(stage)) return processor->sequence_at_step + 1;
  if (processor->task == NULL && stage->exceptions.count > 0) return 0;
  const dfrt_task* task =
      processor->task != NULL ? processor->task : dfrt_stage_next_task(stage, processor->replica);
  if (task != NULL && task->member_count > 0) task = task->next_member;
  const dfrt_txn* txn = task != NULL ? task->txn : dfrt_join_oldest(stage);
  return txn != NULL ? txn->sequence : 0;
}

void dfrt_processor_rest(dfrt_processor* processor) {
  if (processor->state == DFRT_PROC_ERROR) return;
  if (processor->replica->run->has_started) dfrt_stage_note_activity(processor->stage);
  if (processor->stage->held_count > 0) {
    processor->state = DFRT_REPUBLISH_OUTPUT_DATA;
  } else if (processor->replica->is_down) {
    processor->state = DFRT_INIT_FLOW_FUNC;
  } else if (processor->task != NULL || processor->replica->calls_ahead > 0) {
    processor->state = DFRT_CALL_FLOW_FUNC;
  } else {
    processor->state = processor->replica->is_suspended ? DFRT_SUSPEND : DFRT_READY;
  }
}

void dfrt_processor_clear(dfrt_processor* processor) {
  dfrt_task* task = processor->task;
  // The others are in their stage's list.
  if (task != NULL && task->txn == NULL) dfrt_task_free(task);
  processor->task = NULL;
  if (processor->state != DFRT_PROC_ERROR) processor->state = DFRT_SCHEDULE_FINISH;
}

static void deliver_exception(dfrt_processor* processor, dfrt_worker* worker) {
  dfrt_run* run = processor->replica->run;
  dfrt_task* task = processor->task = dfrt_list_pop(&processor->stage->exceptions);
  task->replica = processor->replica;
  processor->state = DFRT_CALL_FLOW_FUNC_PROC_EXP;
  dfrt_failure* failure =
      dfrt_call(processor, worker) == DFRT_FAULTED ? dfrt_call_take_failure(processor) : NULL;
  if (failure != NULL) {
    processor->replica->errors++;
    dfrt_post_failure(run, DFRT_EVENT_UNSEEN, failure);
  }
  // With its outputs: their transaction has failed, and may be long over.
  dfrt_task_free(task);
  processor->task = NULL;
  processor->retry_at = DFRT_NEVER;
  run->open_exceptions--;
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
        replica->run, dfrt_failure_create(DFLOW_E_SUSPENDED, replica->index, "it is suspended", NULL));
    if (failure == NULL) return;
    failure->has_trans_id = true;
    failure->trans_id = task->lead->meta.trans_id;
    dfrt_task_fail(task, failure);
  } else {
    replica->dropped += task->txn->is_cancelled;
    // Nothing below may take the hole for a skipped message.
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
  const dfrt_run* run = stage->run;
  while (!run->is_stopping && dfrt_stage_can_prepare(stage)) {
    dfrt_stage_prepare(stage);
    // Room in the queue lets more be admitted at once, and those may still join.
    if (!dfrt_join_is_ready(stage)) dfrt_advance(stage->run);
  }
  if (run->is_stopping || !dfrt_batch_is_ready(stage, processor->replica)) return NULL;
  DFRT_EACH(dfrt_task, task, &stage->tasks) {
    if (task->phase == DFRT_WAITING && !run->is_stopping) dismiss(processor->replica, task);
  }
  return !run->is_stopping && dfrt_batch_is_ready(stage, processor->replica)
             ? dfrt_batch_collect(stage, processor->replica)
             : NULL;
}

dfrt_task* dfrt_processor_claim(dfrt_processor* processor) {
  dfrt_stage* stage = processor->stage;
  if (is_batched(stage)) return claim_batch(processor);
  dfrt_task* task = dfrt_stage_next_task(stage, processor->replica);
  if (task == NULL) {
    dfrt_stage_prepare(stage);
    task = dfrt_stage_next_task(stage, processor->replica);
  }
  if (task == NULL || stage->run->is_stopping || dismiss(processor->replica, task)) return NULL;
  stage->waiting_tasks--;
  task->phase = DFRT_RUNNING;
  task->replica = processor->replica;
  return task;
}

// What one yield gives on several outputs has one label, so an output that it skips gets a gap.
static void keep_outputs_in_step(dfrt_task* task) {
  dfrt_run* run = task->stage->run;
  const uint32_t count = task->stage->desc->output_count;
  bool has_any = false;
  for (uint32_t index = 0; index < count; index++) has_any |= task->staged[index].count > 0;
  for (uint32_t index = 0; has_any && index < count; index++) {
    dflow_msg* gap =
        task->staged[index].count == 0 ? dfrt_need(run, dfrt_msg_create(run->pool, DFLOW_MSG_NONE)) : NULL;
    if (gap == NULL) continue;
    gap->marks = DFRT_MARK_SKIP;
    dfrt_list_append(&task->staged[index], gap);
  }
}

DFRT_NOINLINE void dfrt_processor_conclude(dfrt_processor* processor, bool has_faulted) {
  dfrt_task* task = processor->task;
  dfrt_failure* failure = has_faulted ? dfrt_call_take_failure(processor) : NULL;
  if (processor->replica->run->is_stopping) return;
  if (failure != NULL) dfrt_task_fail(task, failure);
  if (failure != NULL && task->has_raised) dfrt_broadcast_exception(task, task->txn);
  dfrt_task_commit(task);
  dfrt_task_finish(task);
  processor->task = NULL;
}

static void run_task(dfrt_processor* processor, dfrt_worker* worker) {
  dfrt_task* task = processor->task;
  const bool is_abandoned = dfrt_task_is_unwanted(task, processor->has_yielded);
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
  dfrt_unlock(&batch->stage->run->lock);
  const bool has_succeeded = work(batch);
  dfrt_acquire(&batch->stage->run->lock);
  return has_succeeded;
}

static void run_batch(dfrt_processor* processor, dfrt_worker* worker) {
  const dfrt_run* run = processor->replica->run;
  dfrt_task* batch = processor->task;
  const bool is_packed =
      batch->arguments[0] != NULL || (dfrt_members_create(batch) && without_lock(batch, dfrt_batch_pack));
  dfrt_verdict verdict = !is_packed         ? DFRT_FAULTED
                         : run->is_stopping ? DFRT_PENDING
                                            : dfrt_call(processor, worker);
  if (verdict == DFRT_PENDING) return;
  // Such a result, like the None of a sink that lacks its annotation, would be no better for one member.
  const bool is_wrong_kind = verdict == DFRT_RETURNED && !dfrt_batch_check_kinds(batch);
  if (is_wrong_kind || (verdict == DFRT_RETURNED && !dfrt_batch_split(batch))) verdict = DFRT_FAULTED;
  dfrt_failure* failure = verdict == DFRT_FAULTED ? dfrt_call_take_failure(processor) : NULL;
  if (run->is_stopping) return;

  // A batch that could not be put together has called nothing, so trying again repeats no effect.
  const bool may_retry = !is_packed || (processor->replica->desc->retries_batch && !is_wrong_kind);
  dfrt_members_conclude(batch, failure, may_retry);
  dfrt_failure_release(failure);
  dfrt_task_free(batch);
  processor->task = NULL;
}

DFRT_NOINLINE void dfrt_processor_publish(dfrt_processor* processor) {
  dfrt_stage* stage = processor->stage;
  if (stage->run->is_stopping) return;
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

static void step_in_order(dfrt_processor* processor, dfrt_worker* worker) {
  dfrt_stage* stage = processor->stage;
  dfrt_run* run = stage->run;
  if (processor->task == NULL) {
    processor->state = DFRT_PREPARE_INPUT_DATA;
    processor->task = dfrt_processor_claim(processor);
    if (stage->reads_entry || !dfrt_run_is_simple(run)) dfrt_advance(run);
  }
  if (processor->task != NULL && !run->is_stopping) {
    processor->state = DFRT_CALL_FLOW_FUNC;
    (is_batched(stage) ? run_batch : run_task)(processor, worker);
  }
  dfrt_processor_publish(processor);
}

dfrt_processor* dfrt_processor_step(dfrt_processor* processor, dfrt_worker* worker) {
  dfrt_processor* reached = processor->stage->calls_inline ? dfrt_call_inline(processor, worker) : NULL;
  if (reached != NULL) {
    processor = reached;
  } else if (dfrt_is_origin(processor->stage)) {
    dfrt_origin_step(processor, worker);
    processor->sequence_at_step = processor->replica->run->last_sequence;
  } else if (processor->replica->is_pipelined) {
    dfrt_pipeline_step(processor, worker);
  } else if (processor->task == NULL && processor->stage->exceptions.count > 0) {
    deliver_exception(processor, worker);
  } else {
    step_in_order(processor, worker);
  }
  dfrt_processor_rest(processor);
  if (!dfrt_run_is_simple(processor->replica->run)) dfrt_advance(processor->replica->run);
  return processor;
}
