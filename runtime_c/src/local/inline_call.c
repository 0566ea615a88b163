#include "local/inline_call.h"

#include "local/dispatch.h"
#include "local/processor.h"

// Only the general path sets the timer of a call_timeout.
static bool may_call_inline(const dfrt_stage* stage) {
  return (stage->is_simple || stage->kind == DFRT_SOURCE) && !stage->is_one_of_several &&
         stage->replicas->own_worker == NULL && !stage->node->catches_exceptions &&
         stage->node->call_timeout == 0 && !stage->flow->graph->is_tapped;
}

void dfrt_find_inline_calls(dfrt_flow* flow) {
  DFRT_EACH_STAGE(stage, flow) stage->is_called_inline = false;
  DFRT_EACH_STAGE(stage, flow) {
    stage->inline_reader = NULL;
    stage->calls_inline = stage->is_simple && may_call_inline(stage);
    const dfrt_edge* first =
        may_call_inline(stage) && stage->desc->output_count == 1 ? stage->outputs->edges : NULL;
    for (const dfrt_edge* edge = first; edge != NULL; edge = edge->next_edge) {
      dfrt_stage* reader = edge->reader;
      // Between languages a queue is better, so that the GIL changes hands once for many messages.
      if (reader == NULL || !may_call_inline(reader) ||
          reader->replicas->runnable.is_python != stage->replicas->runnable.is_python)
        continue;
      reader->is_called_inline = true;
      stage->inline_reader = reader->processors;
    }
  }
}

static bool has_given_one_message(const dfrt_task* task, int32_t status) {
  const dflow_msg* msg = task->stage->desc->output_count > 0 ? dfrt_list_first(task->staged) : NULL;
  return (status | task->status | task->has_raised | (int32_t)task->fault.code) == 0 && task->backoff == 0 &&
         (msg != NULL ? task->staged->count == 1 && msg->marks == 0 : task->stage->desc->output_count == 0);
}

// The reader that the sender's worker may go on to, or NULL. A slow replica keeps its worker.
static dfrt_processor* free_reader(const dfrt_processor* sender) {
  dfrt_processor* reader = sender->stage->inline_reader;
  const bool is_free = reader != NULL && sender->replica->runnable.slow_credit == 0 &&
                       reader->replica->worker == NULL && reader->replica->runnable.list == NULL &&
                       !reader->replica->is_suspended;
  return is_free ? reader : NULL;
}

static void note_idle(dfrt_processor* processor, const dfrt_worker* worker) {
  processor->task = NULL;
  processor->state = processor->replica->is_suspended ? DFRT_SUSPEND : DFRT_READY;
  if (!processor->stage->is_dirty) dfrt_stage_set_activity(processor->stage, DFRT_LACKS_INPUT, worker->now);
}

static void move_worker(dfrt_processor* sender, dfrt_processor* reader, bool has_more) {
  reader->replica->worker = sender->replica->worker;
  sender->replica->worker = NULL;
  if (has_more) dfrt_schedule_after_step(sender->replica);
}

// Returns the reader, if it has taken over the task.
static dfrt_processor* pass_on(dfrt_processor* sender, dfrt_worker* worker) {
  dfrt_processor* reader = free_reader(sender);
  dfrt_task* task = sender->task;
  if (reader == NULL || sender->stage->edges->next_edge != NULL || !dfrt_task_pass_on(task)) return NULL;
  task->replica = reader->replica;
  reader->task = task;
  note_idle(sender, worker);
  move_worker(sender, reader, sender->stage->is_dirty);
  return reader;
}

// Returns the reader, if it has been handed a task that it can begin.
static dfrt_processor* follow(dfrt_processor* sender, bool has_more) {
  dfrt_processor* reader = free_reader(sender);
  if (reader == NULL || reader->task != NULL || reader->stage->waiting_count == 0 ||
      reader->stage->flow->is_stopping)
    return NULL;
  move_worker(sender, reader, has_more);
  return reader;
}

static bool claim(dfrt_processor* processor) {
  dfrt_task* task = dfrt_take_handed_over(processor->stage);
  processor->task = task == NULL                            ? dfrt_processor_claim(processor)
                    : dfrt_accept(processor->replica, task) ? task
                                                            : NULL;
  return processor->task != NULL;
}

DFRT_HOT dfrt_processor* dfrt_call_inline(dfrt_processor* processor, dfrt_worker* worker) {
  dfrt_flow* flow = processor->stage->flow;
  if (processor->stage->kind == DFRT_SOURCE) {
    dfrt_processor* reader = follow(processor, true);
    if (reader == NULL) return processor;
    dfrt_processor_rest(processor);
    processor = reader;
  } else {
    worker->now = dfrt_coarse_now();
  }
  while (processor->task != NULL || claim(processor)) {
    processor->state = DFRT_CALL_FLOW_FUNC;
    if (flow->lock.has_deferred_work) {
      flow->now = worker->now;
      dfrt_advance(flow);
    }
    if (flow->is_stopping) break;
    const int32_t status = dfrt_invoke(processor, worker);
    const bool is_plain = has_given_one_message(processor->task, status);
    dfrt_processor* reader = is_plain ? pass_on(processor, worker) : NULL;
    if (reader == NULL && is_plain && !flow->is_stopping && dfrt_task_pass_out(processor->task)) {
      note_idle(processor, worker);
      reader = follow(processor, processor->stage->is_dirty);
    } else if (reader == NULL) {
      dfrt_processor_finish_call(processor, worker, dfrt_judge(processor, status));
    }
    if (reader == NULL) break;
    processor = reader;
  }
  return processor;
}
