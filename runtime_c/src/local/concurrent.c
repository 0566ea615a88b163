#include "local/concurrent.h"

#include "local/batch.h"
#include "local/dispatch.h"
#include "local/origin.h"
#include "local/processor.h"

// The code for a processor's one task is reused here, by making each call's task the processor's in turn.
// That never lasts beyond a release of the lock.

static bool is_source(const dfrt_processor* processor) { return processor->stage->kind == DFRT_SOURCE; }

static void take_item(dfrt_open_call* call, dfrt_verdict verdict) {
  dfrt_processor* processor = call->processor;
  dfrt_task* task = call->task;
  if (is_source(processor)) {
    // A source that is to stop still delivers what it has made, unless that is too late.
    if (!task->is_overdue) dfrt_origin_conclude(processor, verdict);
  } else if (verdict == DFRT_FAULTED) {
    dfrt_failure* failure = dfrt_call_take_failure(processor);
    if (call->is_cancelled) {
      dfrt_failure_release(failure);
    } else {
      call->refusal = failure;
    }
  } else if (!call->is_cancelled && !dfrt_task_is_unwanted(task)) {
    dfrt_task_yield(task);
  }
  dfrt_task_discard_staged(task);
  if (call->is_cancelled) {
    dfrt_open_call_set_due(call, false);
    return;
  }
  dfrt_open_call_pause(call);
  if (dfrt_open_call_is_unwanted(call)) dfrt_open_call_set_due(call, true);
}

static void end_plain_call(dfrt_open_call* call, dfrt_verdict verdict) {
  dfrt_processor* processor = call->processor;
  dfrt_task* task = call->task;
  if (call->refusal != NULL) {
    // The refused item came first, so a fault of the generator's clean-up is reported apart.
    dfrt_failure* late = verdict == DFRT_FAULTED ? dfrt_call_take_failure(processor) : NULL;
    if (late != NULL) dfrt_post_failure(task->stage->flow, DFRT_EVENT_UNSEEN, late);
    dfrt_count_failure(task, task, call->refusal);
    dfrt_task_complete(task, dfrt_failure_retain(call->refusal));
  } else if (call->is_cancelled && verdict != DFRT_FAULTED) {
    dfrt_task_give_up(task);
  } else {
    dfrt_processor_conclude(processor, verdict == DFRT_FAULTED);
  }
}

static void end_call(dfrt_open_call* call, dfrt_verdict verdict) {
  dfrt_processor* processor = call->processor;
  dfrt_unsubscribe(&call->subscription);
  if (is_source(processor)) {
    dfrt_origin_conclude(processor, verdict);
    // The source has not ended if its executor died, and then begins again as a new call.
    if (processor->task != NULL) dfrt_task_free(processor->task);
  } else if (call->task->member_count > 0) {
    dfrt_processor_conclude_batch(processor, verdict, call->task->arguments[0] != NULL);
  } else {
    end_plain_call(call, verdict);
  }
  dfrt_open_call_free(call);
}

bool dfrt_concurrent_conclude(dfrt_open_call* call, int32_t status) {
  dfrt_processor* processor = call->processor;
  processor->task = call->task;
  const dfrt_verdict verdict = dfrt_judge(processor, status);
  const bool stays_open = call->task->has_yielded;
  (stays_open ? take_item : end_call)(call, verdict);
  processor->task = NULL;
  processor->sequence_at_step = processor->stage->flow->last_sequence;
  dfrt_processor_rest(processor);
  return stays_open;
}

void dfrt_concurrent_put_back(dfrt_open_call* call) {
  dfrt_task* task = call->task;
  task->replica->calls -= !task->is_closer;
  dfrt_open_call_free(call);
  dfrt_call_put_back(task, true);
}

void dfrt_concurrent_resume(dfrt_open_call* call) {
  dfrt_processor* processor = call->processor;
  dfrt_open_call_run(call);
  if (!is_source(processor)) return;
  processor->task = call->task;
  dfrt_origin_begin_call(processor);
  processor->task = NULL;
}

void dfrt_concurrent_cancel(dfrt_open_call* call, dfrt_worker* worker) {
  call->is_cancelled = true;
  dfrt_open_call_run(call);
  call->processor->replica->backend->cancel_call(call, worker);
}

static dfrt_task* take_task(dfrt_processor* processor, dfrt_worker* worker) {
  if (!is_source(processor)) return dfrt_processor_claim(processor);
  if (processor->stage->flow->is_input_closed) {
    // This ends the source without a call.
    dfrt_origin_step(processor, worker);
  } else if (dfrt_origin_create_task(processor)) {
    dfrt_task* task = processor->task;
    processor->task = NULL;
    return task;
  }
  return NULL;
}

static bool pack(dfrt_task* batch) {
  if (!dfrt_members_create(batch)) return false;
  dfrt_unlock(&batch->stage->flow->lock);
  const bool is_packed = dfrt_batch_pack(batch);
  dfrt_acquire(&batch->stage->flow->lock);
  // Its first argument says whether a batch is packed.
  if (!is_packed) {
    dfrt_msg_release(batch->arguments[0]);
    batch->arguments[0] = NULL;
  }
  return is_packed;
}

static void open_call(dfrt_processor* processor, dfrt_worker* worker) {
  dfrt_replica* replica = processor->replica;
  dfrt_task* task = take_task(processor, worker);
  if (task == NULL) return;
  dfrt_open_call* call = dfrt_need(replica->flow, dfrt_open_call_create(processor, task));
  if (call == NULL) {
    // The replica frees this when the failed run has halted.
    processor->task = task;
    return;
  }
  if (!is_source(processor)) dfrt_subscribe(&call->subscription, &processor->news, task);
  replica->calls += !task->is_closer;
  processor->stage->last_replica = replica->place;
  dfrt_concurrent_resume(call);
  if (task->member_count > 0 && !pack(task)) {
    dfrt_concurrent_conclude(call, DFLOW_STATUS_OK);
  } else {
    replica->backend->start_step(call, worker);
  }
}

void dfrt_concurrent_step(dfrt_processor* processor, dfrt_worker* worker) {
  const dfrt_backend* backend = processor->replica->backend;
  dfrt_find_unwanted_calls(processor);
  dfrt_open_call* call = dfrt_list_first(&processor->due_calls);
  if (call != NULL && call->is_running && call->replies.count > 0) {
    backend->take_reply(call);
  } else if (call != NULL) {
    dfrt_concurrent_cancel(call, worker);
  } else if (dfrt_may_open_call(processor)) {
    // New calls go first. They are limited in number, where a generator may always have another step.
    open_call(processor, worker);
  } else if ((call = dfrt_next_to_resume(processor)) != NULL) {
    dfrt_concurrent_resume(call);
    backend->start_step(call, worker);
  }
}
