#include "local/inline_call.h"

#include "local/dispatch.h"
#include "local/processor.h"

static bool may_call_inline(const dfrt_stage* stage) {
  const dfrt_node_desc* node = stage->node;
  return stage->kind == DFRT_PLAIN && stage->desc->input_count == 1 && stage->desc->output_count <= 1 &&
         !stage->desc->is_generator && stage->replica_count == 1 && !stage->is_one_of_several &&
         stage->replicas->own_worker == NULL && node->batch_size == 0 && node->balance == DFRT_BALANCE_NONE &&
         !node->catches_exceptions && !stage->flow->graph->is_tapped;
}

void dfrt_find_inline_calls(dfrt_flow* flow) {
  DFRT_EACH_STAGE(stage, flow) stage->is_called_inline = false;
  DFRT_EACH_STAGE(stage, flow) {
    const dfrt_edge* edge =
        may_call_inline(stage) && stage->desc->output_count == 1 ? stage->outputs->edges : NULL;
    dfrt_stage* reader = edge != NULL && edge->next_edge == NULL ? edge->reader : NULL;
    // Between languages a queue is better, so that the GIL changes hands once for many messages.
    const bool is_next = reader != NULL && may_call_inline(reader) &&
                         reader->replicas->runnable.is_python == stage->replicas->runnable.is_python;
    stage->inline_reader = is_next ? reader->processors : NULL;
    if (is_next) reader->is_called_inline = true;
  }
}

static bool has_given_one_message(const dfrt_task* task, int32_t status) {
  const dflow_msg* msg = dfrt_list_first(task->staged);
  return (status | task->status | task->has_raised | (int32_t)task->fault.code) == 0 &&
         task->staged->count == 1 && msg->marks == 0 && task->backoff == 0;
}

// Returns the reader, if it has taken over the task. A slow replica keeps its worker.
static dfrt_processor* pass_on(dfrt_processor* sender, dfrt_worker* worker, int32_t status) {
  dfrt_stage* stage = sender->stage;
  dfrt_processor* reader = stage->inline_reader;
  dfrt_task* task = sender->task;
  if (reader == NULL || sender->replica->runnable.slow_credit > 0 || reader->replica->worker != NULL ||
      reader->replica->runnable.list != NULL || reader->replica->is_suspended ||
      !has_given_one_message(task, status) || !dfrt_task_pass_on(task))
    return NULL;
  task->replica = reader->replica;
  reader->task = task;
  reader->state = DFRT_CALL_FLOW_FUNC;
  reader->replica->worker = worker;
  sender->task = NULL;
  sender->state = sender->replica->is_suspended ? DFRT_SUSPEND : DFRT_READY;
  sender->replica->worker = NULL;
  if (!stage->is_dirty) {
    dfrt_stage_set_activity(stage, DFRT_LACKS_INPUT, worker->now);
    return reader;
  }
  dfrt_schedule_after_step(sender->replica);
  dfrt_advance(stage->flow);
  return reader;
}

dfrt_processor* dfrt_call_inline(dfrt_processor* processor, dfrt_worker* worker) {
  dfrt_flow* flow = processor->stage->flow;
  if ((processor->task = dfrt_processor_claim(processor)) == NULL) return processor;
  processor->state = DFRT_CALL_FLOW_FUNC;
  flow->now = worker->now = dfrt_coarse_now();
  dfrt_advance(flow);
  while (!flow->is_stopping) {
    const int32_t status = dfrt_invoke(processor, worker);
    dfrt_processor* reader = pass_on(processor, worker, status);
    if (reader == NULL) {
      dfrt_processor_finish_call(processor, worker, dfrt_judge(processor, status));
      break;
    }
    processor = reader;
  }
  return processor;
}
