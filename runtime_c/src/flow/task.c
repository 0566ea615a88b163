// A task's memory. Each stage recycles its own, which are all of one size.
#include <stdlib.h>

#include "flow/upward.h"

dfrt_task* dfrt_task_create(dfrt_stage* stage) {
  const size_t output_count = stage->desc->output_count;
  dfrt_task* task = dfrt_list_pop(&stage->free_tasks);
  if (task == NULL) {
    const size_t size =
        sizeof *task + stage->input_count * sizeof(dflow_msg*) + 2 * output_count * sizeof(dfrt_list);
    if ((task = dfrt_need(stage->flow, calloc(1, size))) == NULL) return NULL;
  }
  // The arguments and the lists behind them were left empty.
  dfrt_list* lists = (dfrt_list*)(task->arguments + stage->input_count);
  *task = (dfrt_task){.stage = stage,
                      .home = &stage->free_tasks,
                      .phase = DFRT_RUNNING,
                      .staged = lists,
                      .ready = lists + output_count};
  return task;
}

bool dfrt_task_set_own_lead(dfrt_task* task, const dflow_meta* meta, dfrt_buffer* extras) {
  dfrt_flow* flow = task->stage->flow;
  if (task->own_lead == NULL) task->own_lead = dfrt_need(flow, dfrt_msg_create(flow->pool, DFLOW_MSG_NONE));
  if (task->own_lead == NULL) return false;
  dfrt_msg_inherit(task->own_lead, meta, extras);
  task->lead = task->own_lead;
  return true;
}

void dfrt_task_release_arguments(dfrt_task* task) {
  for (uint32_t index = 0; index < task->stage->input_count; index++) {
    dfrt_msg_release(task->arguments[index]);
    task->arguments[index] = NULL;
  }
  dfrt_msg_release(task->own_lead);
  task->lead = task->own_lead = NULL;
}

void dfrt_task_discard_staged(dfrt_task* task) {
  for (uint32_t index = 0; index < task->stage->desc->output_count; index++) {
    dfrt_msg_release_all(&task->staged[index]);
  }
}

void dfrt_task_commit(dfrt_task* task) {
  for (uint32_t index = 0; index < task->stage->desc->output_count; index++) {
    for (dflow_msg* msg; (msg = dfrt_list_pop(&task->staged[index])) != NULL;) {
      dfrt_msg_inherit(msg, &task->lead->meta, task->lead->extras);
      dfrt_list_append(&task->ready[index], msg);
    }
  }
}

void dfrt_task_finish(dfrt_task* task) {
  if (task->phase == DFRT_WAITING) task->stage->waiting_tasks--;
  task->phase = DFRT_DONE;
  // Before anything is sent, so that the next reader of a passed-on buffer finds it private.
  dfrt_task_release_arguments(task);
}

void dfrt_task_free(dfrt_task* task) {
  if (task->phase != DFRT_DONE) dfrt_task_finish(task);
  for (uint32_t index = 0; index < task->stage->desc->output_count; index++) {
    dfrt_msg_release_all(&task->staged[index]);
    dfrt_msg_release_all(&task->ready[index]);
  }
  dfrt_buffer_release(task->context);
  dfrt_timer_cancel(&task->stage->flow->timers, &task->retry);
  if (task->fault.code != DFLOW_OK) dfrt_fault_clear(&task->fault);
  dfrt_list_prepend(task->home, task);
}
