#include "local/call.h"

#include <inttypes.h>
#include <string.h>

#include "local/call_timeout.h"
#include "local/dispatch.h"
#include "local/fusion.h"
#include "local/interpreter.h"
#include "local/stopwatch.h"

void dfrt_call_note_exception(dfrt_task* task) {
  dfrt_fault_setf(&task->fault, DFLOW_E_UDF_FAILED, "error code %d (context id %" PRIu64 ")",
                  task->exception_code, task->exception_context_id);
}

DFRT_HOT int32_t dfrt_invoke(dfrt_processor* processor, dfrt_worker* worker) {
  dfrt_replica* replica = processor->replica;
  dfrt_task* task = processor->task;
  const dfrt_fusion role = processor->stage->fusion;
  replica->calls += !task->has_yielded && !processor->is_polling && !task->is_closer;
  task->status = DFLOW_STATUS_OK;
  dfrt_enter_code_again(processor, worker, replica->runnable.slow_credit == 0);
  const dflow_proc* proc = processor->proc;
  const int32_t status = role != DFRT_FUSION_NONE ? dfrt_fusion_call(proc, task, role)
                                                  : proc->call(replica->self, proc->data, task,
                                                               task->arguments, task->argument_count);
  dfrt_leave_code(processor, worker);
  dfrt_task_adopt_fault(task);
  return status;
}

static void retry(dfrt_timer* timer) { dfrt_schedule(DFRT_CONTAINER(dfrt_task, retry, timer)->replica); }

DFRT_NOINLINE dfrt_verdict dfrt_judge(dfrt_processor* processor, int32_t status) {
  dfrt_replica* replica = processor->replica;
  dfrt_task* task = processor->task;
  // A generator has yielded even if its item was refused.
  task->has_yielded = task->status == DFRT_STATUS_YIELDED;
  if (status != DFLOW_STATUS_OK) task->status = status;
  if (task->has_raised) dfrt_call_note_exception(task);
  if (task->status == DFLOW_STATUS_PROC_PENDING && task->fault.code == DFLOW_OK) {
    if (dfrt_pending_call_times_out(processor)) {
      task->status = DFLOW_STATUS_OK;
      return DFRT_RETURNED;
    }
    dfrt_timer_set(&replica->flow->timers, &task->retry, dfrt_back_off(&task->backoff), retry);
    return DFRT_PENDING;
  }
  task->backoff = 0;
  if (task->fault.code != DFLOW_OK ||
      (task->status != DFLOW_STATUS_OK && task->status != DFRT_STATUS_YIELDED))
    return DFRT_FAULTED;
  return task->has_yielded ? DFRT_YIELDED : DFRT_RETURNED;
}

dfrt_verdict dfrt_call(dfrt_processor* processor, dfrt_worker* worker) {
  processor->stage->last_replica = processor->replica->place;
  dfrt_schedule_other_replicas(processor->replica);
  worker->now = dfrt_coarse_now();
  dfrt_call_timer_start(processor->task);
  const int32_t status = dfrt_invoke(processor, worker);
  dfrt_call_timer_stop(processor->task);
  return dfrt_judge(processor, status);
}

void dfrt_call_abort(dfrt_processor* processor, dfrt_worker* worker) {
  dfrt_replica* replica = processor->replica;
  dfrt_task* task = processor->task;
  if (!task->has_yielded) return;
  task->has_yielded = false;
  // A C++ generator needs no call: it sees that its next one is not a resumption.
  if (replica->channel == NULL && !replica->factory->is_python) return;
  // Set the generator's own fault aside, so that it is not taken for one of its clean-up.
  const dfrt_fault earlier = task->fault;
  task->fault = (dfrt_fault){0};
  dfrt_schedule_other_replicas(replica);
  dfrt_call_timer_start(task);
  dfrt_begin_call(worker, replica, processor->task, false);
  replica->backend->cancel(task);
  dfrt_worker_end_call(worker);
  dfrt_call_timer_stop(task);
  // In an executor, a fault of the clean-up goes to the driver with the reply.
  if (replica->flow->is_in_executor) return;
  if (task->fault.code != DFLOW_OK) {
    replica->errors++;
    dfrt_post_failure(replica->flow, DFRT_EVENT_UNSEEN,
                      dfrt_failure_from_fault(&task->fault, replica->index, DFLOW_E_UDF_FAILED, "", 0));
  }
  task->fault = earlier;
}

dfrt_failure* dfrt_call_take_failure(dfrt_processor* processor) {
  dfrt_replica* replica = processor->replica;
  dfrt_flow* flow = replica->flow;
  dfrt_task* task = processor->task;
  const char* step = strcmp(processor->desc->proc, "__call__") == 0 ? "Proc" : processor->desc->proc;
  dfrt_task_discard_staged(task);
  // The exception, or the caller's own traceback, may keep the inputs for as long as the caller keeps the
  // error.
  for (uint32_t index = 0; index < task->argument_count; index++) dfrt_msg_exempt(task->arguments[index]);
  dfrt_failure* failure = dfrt_need(
      flow, dfrt_failure_from_fault(&task->fault, replica->index, DFLOW_E_NODE_FAILED, step, task->status));
  if (failure == NULL) return NULL;
  failure->has_trans_id = true;
  failure->trans_id = task->lead->meta.trans_id;
  failure->label = dfrt_label_at(task->item.position);
  // A queue proc's fault fails the run: its work in progress is lost, and belongs to no one transaction.
  if (processor->stage->kind == DFRT_QUEUE && !task->has_raised && failure->code != DFLOW_E_EXECUTOR_DIED)
    failure->code = DFLOW_E_NODE_FAILED;
  if (failure->code != DFLOW_E_NODE_FAILED && !flow->is_stopping) return failure;
  if (failure->code == DFLOW_E_EXECUTOR_DIED) {
    // The run already knows of this executor's death, or caused it.
    dfrt_failure_release(failure);
    return NULL;
  }

  replica->errors++;
  if (flow->is_stopping) {
    dfrt_post_late_failure(task, failure);
  } else {
    processor->state = DFRT_PROC_ERROR;
    dfrt_flow_fail(flow, failure);
  }
  return NULL;
}

void dfrt_broadcast_exception(const dfrt_task* raiser, dfrt_txn* txn) {
  dfrt_flow* flow = raiser->stage->flow;
  txn->is_raised = true;
  dfrt_flow_revoke(flow);
  for (dfrt_stage* stage = flow->stages; stage < flow->stages + flow->graph->call_count; stage++) {
    if (!stage->replicas->desc->catches_exceptions || stage->kind != DFRT_PLAIN) continue;
    dfrt_task* task = dfrt_task_create(stage);
    if (task == NULL) return;
    if (!dfrt_task_set_own_lead(task, &raiser->lead->meta, raiser->lead->extras)) {
      dfrt_task_free(task);
      return;
    }
    task->is_exception_unread = true;
    task->exception_code = raiser->exception_code;
    task->exception_context_id = raiser->exception_context_id;
    dfrt_list_append(&stage->exceptions, task);
    flow->open_exceptions++;
    dfrt_mark_stage(stage);
  }
}

void dfrt_count_failure(const dfrt_task* call, const dfrt_task* task, const dfrt_failure* failure) {
  ++*(dfrt_is_drop(failure->code) ? &call->replica->dropped : &call->replica->errors);
  if (call->has_raised && !call->stage->flow->is_stopping) dfrt_broadcast_exception(call, task->txn);
}
