// Several tasks in one call: which can share it, and when to stop waiting for more.
#include <string.h>

#include "flow/internal.h"

static bool are_stackable(const dflow_msg* first, const dflow_msg* second) {
  const dflow_payload *a = &first->payload, *b = &second->payload;
  if (a->type != DFLOW_MSG_TENSOR || b->type != DFLOW_MSG_TENSOR) {
    return a->type == DFLOW_MSG_NONE && b->type == DFLOW_MSG_NONE;
  }
  const bool is_one_kind = (first->host_kind == DFRT_HOST_TORCH) == (second->host_kind == DFRT_HOST_TORCH);
  return is_one_kind && dfrt_msg_dtypes_equal(first, second) && a->rank == b->rank &&
         memcmp(a->shape, b->shape, (size_t)a->rank * sizeof *a->shape) == 0;
}

static bool may_join(const dfrt_task* first, const dfrt_task* task) {
  if (task->is_alone) return false;
  for (uint32_t index = 0; task != first && index < first->argument_count; index++) {
    if (!first->stage->inputs[index].is_list &&
        !are_stackable(first->arguments[index], task->arguments[index]))
      return false;
  }
  return true;
}

bool dfrt_batch_is_full(const dfrt_task* first) {
  uint32_t wanted = first->stage->node->batch_size;
  if (first->list->count < wanted) return false;
  for (const dfrt_task* task = first; task != NULL && wanted > 0; task = (const dfrt_task*)task->link.next)
    wanted -= may_join(first, task);
  return wanted == 0;
}

DFRT_NOINLINE bool dfrt_batch_is_ready(const dfrt_task* first) {
  const dfrt_stage* stage = first->stage;
  return first->is_alone || stage->is_starved || first->linger_until <= stage->flow->timers.clock ||
         dfrt_batch_is_full(first);
}

dfrt_task* dfrt_batch_collect(dfrt_task* first) {
  dfrt_task* batch = dfrt_task_create(first->stage);
  if (batch == NULL) return NULL;
  const uint32_t size = first->is_alone ? 1 : first->stage->node->batch_size;
  dfrt_task* last = batch;
  for (dfrt_task *task = first, *next; task != NULL && batch->member_count < size; task = next) {
    next = (dfrt_task*)task->link.next;
    if (task != first && !may_join(first, task)) continue;
    dfrt_task_dequeue(task);
    task->next_member = NULL;
    last = last->next_member = task;
    batch->member_count++;
  }
  batch->lead = first->lead;
  batch->argument_count = first->argument_count;
  return batch;
}
