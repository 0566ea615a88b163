#include "local/fusion.h"

bool dfrt_fusion_join(dfrt_stage* stage) {
  const dfrt_flow* flow = stage->flow;
  stage->fusion = stage->desc->fusion;
  if (stage->fusion == DFRT_FUSION_NONE) return true;
  if (stage->fusion == DFRT_FUSION_FIRST) stage->first_fused = stage;
  if (stage->first_fused != NULL || stage->desc->input_count == 0) return stage->first_fused != NULL;
  const dfrt_stream* input = &flow->streams[stage->desc->inputs->stream];
  for (const dfrt_stage* earlier = flow->stages; earlier < stage && earlier->outputs <= input; earlier++)
    stage->first_fused = earlier->first_fused;
  return stage->first_fused != NULL;
}

void dfrt_fusion_end(dfrt_stage* stage) {
  if (stage->first_fused != NULL) stage->first_fused->fusion = DFRT_FUSION_NONE;
}

static int32_t stage_outputs(dfrt_task* task, const dflow_msg* list, bool is_last) {
  const uint32_t count = task->stage->desc->output_count;
  for (uint32_t output = 0; output < count; output++) {
    dflow_msg* msg = dfrt_msg_clone(list->pool, is_last ? dfrt_msg_item(list, output) : list);
    if (msg == NULL) {
      dfrt_replica_fail(task->replica, DFLOW_E_MEMORY, "there is no memory for its output", NULL);
      return DFLOW_STATUS_FAILED;
    }
    msg->marks = 0;
    dfrt_list_append(&task->staged[output], msg);
  }
  return DFLOW_STATUS_OK;
}

static int32_t call(const dflow_proc* proc, dfrt_task* task) {
  return proc->call(task->replica->self, proc->data, task, task->arguments, task->argument_count);
}

DFRT_NOINLINE int32_t dfrt_fusion_call(const dflow_proc* own, dfrt_task* task, dfrt_fusion role) {
  if (role != DFRT_FUSION_FIRST) {
    const dflow_msg* given = task->arguments[0];
    return given->host_kind == DFRT_HOST_FUSED ? stage_outputs(task, given, role == DFRT_FUSION_LAST)
                                               : call(own, task);
  }
  if (call(&task->replica->factory->procs[1], task) != DFLOW_STATUS_OK) {
    dfrt_fault_clear(&task->fault);
    return call(own, task);
  }
  dflow_msg* list = dfrt_list_pop(&task->staged[0]);
  list->host_kind = DFRT_HOST_FUSED;
  const int32_t status = stage_outputs(task, list, false);
  dfrt_msg_release(list);
  return status;
}
