#include "local/inline_call.h"

#include "local/dispatch.h"
#include "local/origin.h"
#include "local/processor.h"

static bool may_begin(const dfrt_processor* processor) {
  const dfrt_stage* stage = processor->stage;
  return stage->tasks.count == 0 && stage->txn == NULL && !stage->is_gated &&
         !processor->replica->is_suspended;
}

// Whether the reader has nothing queued or running, so that a new message would be its next call.
static bool is_idle(const dfrt_processor* reader) {
  const dfrt_stage* stage = reader->stage;
  return stage->inputs->edge.queue.count + stage->held_count == 0 && reader->replica->worker == NULL &&
         reader->replica->runnable.list == NULL && may_begin(reader);
}

// Whether a source's next transaction would be admitted as it is, given an idle reader.
static bool may_admit(const dfrt_processor* source) {
  const dfrt_domain* domain = &source->stage->own_domain;
  return !source->replica->is_suspended && domain->waiting.count == 0 && !domain->has_dropped_seg &&
         !dfrt_outputs_hold_back(domain);
}

static bool has_simply_returned(const dfrt_task* task, int32_t status) {
  return (status | task->status | task->has_raised | (int32_t)task->fault.code) == 0;
}

// The one plain message that the call has given, or else NULL.
static dflow_msg* only_output(const dfrt_task* task) {
  dflow_msg* msg = dfrt_list_first(task->staged);
  return task->staged->count == 1 && msg->marks == 0 ? msg : NULL;
}

// The same for a source, but NULL if the message may be its last.
static dflow_msg* only_item(const dfrt_task* task) {
  dflow_msg* msg = only_output(task);
  return msg != NULL && !(msg->own_meta & DFLOW_META_FLAGS) && !task->ends_source ? msg : NULL;
}

// Makes that message what the stage sends.
static dflow_msg* take_output(dfrt_task* task, const dflow_meta* meta, dfrt_buffer* extras) {
  dflow_msg* msg = dfrt_list_first(task->staged);
  *task->staged = (dfrt_list){0};
  dfrt_msg_inherit(msg, meta, extras);
  msg->meta.data_label = 0;
  msg->marks = DFRT_MARK_END;
  return msg;
}

// Points the task at another processor, setting only the fields that the call itself reads.
static void aim(dfrt_task* task, const dfrt_processor* processor, dflow_msg* argument) {
  task->stage = processor->stage;
  task->replica = processor->replica;
  task->lead = task->arguments[0] = argument;
}

static bool may_call_inline(const dfrt_stage* stage) {
  const dfrt_replica* replica = stage->replicas;
  const dfrt_node_desc* desc = replica->desc;
  const bool takes_one = stage->kind == DFRT_PLAIN && stage->desc->input_count == 1;
  return (takes_one || stage->kind == DFRT_SOURCE) && stage->desc->output_count <= 1 &&
         !stage->desc->is_generator && stage->replica_count == 1 &&
         replica->processors->next_of_node == NULL && replica->own_worker == NULL && desc->batch_size == 0 &&
         desc->align_max_cache == 0 && desc->balance == DFRT_BALANCE_NONE && !desc->catches_exceptions &&
         !stage->flow->graph->is_tapped;
}

void dfrt_find_inline_calls(dfrt_flow* flow) {
  dfrt_stage* const end = flow->stages + flow->graph->call_count;
  for (dfrt_stage* stage = flow->stages; stage < end; stage++) {
    stage->calls_inline = may_call_inline(stage);
    stage->is_called_inline = false;
  }
  for (dfrt_stage* stage = flow->stages; stage < end; stage++) {
    const dfrt_edge* edge =
        stage->calls_inline && stage->desc->output_count == 1 ? stage->outputs->edges : NULL;
    dfrt_stage* reader = edge != NULL && edge->next_edge == NULL ? edge->reader : NULL;
    // Between languages a queue is better, so that the GIL changes hands once for many messages.
    const bool is_next = reader != NULL && reader->calls_inline && !stage->own_domain.has_trigger &&
                         reader->replicas->factory->is_python == stage->replicas->factory->is_python;
    stage->inline_reader = is_next ? reader->processors : NULL;
    if (is_next) reader->is_called_inline = true;
  }
}

// The reader, if the scheduler would call it next anyway. A slow replica keeps its worker.
static dfrt_processor* idle_reader(const dfrt_processor* sender) {
  dfrt_processor* reader = sender->stage->inline_reader;
  const bool may_leave = sender->replica->runnable.slow_credit == 0 && !sender->stage->is_gated;
  return reader != NULL && may_leave && is_idle(reader) ? reader : NULL;
}

static dfrt_task* create_task(dfrt_stage* stage) {
  dfrt_task* task = dfrt_task_create(stage);
  if (task == NULL) return NULL;
  task->argument_count = 1;
  task->is_last = true;
  return task;
}

static void begin(dfrt_processor* processor, dfrt_worker* worker, dfrt_task* task) {
  dfrt_list_append(&processor->stage->tasks, task);
  processor->task = task;
  processor->state = DFRT_CALL_FLOW_FUNC;
  processor->replica->worker = worker;
}

static void admit(dfrt_processor* source, dfrt_txn* txn) {
  dfrt_domain_open(txn);
  // A source's call gives one whole transaction, so nothing more will enter it.
  txn->domain->entering = NULL;
  txn->open_count--;
  source->is_polling = false;
  source->replica->worker = NULL;
  dfrt_schedule_after_step(source->replica);
}

static void hand_over(dfrt_processor* reader, dfrt_worker* worker, dfrt_task* task, dflow_msg* msg) {
  dfrt_edge_count_passage(&reader->stage->inputs->edge, msg);
  aim(task, reader, msg);
  begin(reader, worker, task);
}

static void pass_on(dfrt_processor* sender, dfrt_processor* reader, dfrt_worker* worker) {
  dfrt_stage* stage = sender->stage;
  dfrt_task* task = dfrt_list_pop(&stage->tasks);
  dflow_msg* msg = take_output(task, &task->lead->meta, task->lead->extras);
  dfrt_msg_release(task->lead);
  // The reader has yet to end the transaction, so this is not its last end.
  task->txn->open_count--;
  hand_over(reader, worker, task, msg);
  sender->task = NULL;
  sender->state = sender->replica->is_suspended ? DFRT_SUSPEND : DFRT_READY;
  sender->replica->worker = NULL;
  if (stage->inputs->edge.queue.count > 0) {
    dfrt_schedule_after_step(sender->replica);
  } else {
    dfrt_stage_change_activity(stage, DFRT_LACKS_INPUT, worker->now);
  }
  // Under a dropping overflow policy, admission waits until the first stages are idle, as this one now is.
  if (stage->reads_entry && stage->flow->graph->overflow != DFRT_BLOCK) dfrt_advance(stage->flow);
}

static void send_and_end(dfrt_processor* processor) {
  dfrt_stage* stage = processor->stage;
  dfrt_task* task = processor->task;
  dfrt_txn* txn = task->txn;
  dflow_msg* msg =
      stage->desc->output_count > 0 ? take_output(task, &task->lead->meta, task->lead->extras) : NULL;
  dfrt_task_finish(task);
  processor->task = NULL;
  if (msg != NULL) dfrt_stream_send(stage->flow, stage->outputs, msg, txn);
  dfrt_task_free(dfrt_list_pop(&stage->tasks));
  dfrt_txn_end_once(txn);
}

// After a call: the reader that has been handed its output, or else NULL.
static dfrt_processor* conclude(dfrt_processor* processor, dfrt_worker* worker, int32_t status) {
  const dfrt_task* task = processor->task;
  if (!has_simply_returned(task, status) || worker->scheduler->is_stopping ||
      (processor->stage->desc->output_count > 0 && only_output(task) == NULL)) {
    const dfrt_verdict verdict = dfrt_judge(processor, status);
    if (verdict != DFRT_PENDING) dfrt_processor_conclude(processor, verdict == DFRT_FAULTED);
    dfrt_processor_publish(processor);
    return NULL;
  }
  dfrt_processor* reader = task->txn->is_cancelled ? NULL : idle_reader(processor);
  if (reader != NULL) {
    pass_on(processor, reader, worker);
  } else {
    send_and_end(processor);
  }
  return reader;
}

// The same, after a source's.
static dfrt_processor* conclude_source(dfrt_processor* source, dfrt_worker* worker, int32_t status) {
  dfrt_task* producing = source->task;
  const bool is_usual = has_simply_returned(producing, status) && !worker->scheduler->is_stopping &&
                        only_item(producing) != NULL && may_admit(source);
  dfrt_processor* reader = is_usual ? idle_reader(source) : NULL;
  if (reader == NULL) {
    dfrt_origin_conclude(source, dfrt_judge(source, status));
    return NULL;
  }
  dfrt_txn* txn = dfrt_origin_create_txn(producing);
  dfrt_task* task = txn != NULL ? create_task(reader->stage) : NULL;
  if (task == NULL) return NULL;
  admit(source, task->txn = txn);
  hand_over(reader, worker, task, take_output(producing, &txn->meta, txn->extras));
  return reader;
}

// After a call has returned, calls each reader that its message can be handed to. Returns the last.
DFRT_HOT static dfrt_processor* carry_on(dfrt_processor* processor, dfrt_worker* worker, int32_t status) {
  dfrt_processor* reader = processor->stage->kind == DFRT_SOURCE ? conclude_source(processor, worker, status)
                                                                 : conclude(processor, worker, status);
  while (reader != NULL) {
    processor = reader;
    reader = processor->stage->flow->is_stopping
                 ? NULL
                 : conclude(processor, worker, dfrt_invoke(processor, worker));
  }
  return processor;
}

static dfrt_processor* call_and_carry_on(dfrt_processor* processor, dfrt_worker* worker) {
  worker->now = dfrt_coarse_now();
  return carry_on(processor, worker, dfrt_invoke(processor, worker));
}

static dfrt_processor* call_from_queue(dfrt_processor* processor, dfrt_worker* worker) {
  dfrt_stage* stage = processor->stage;
  dfrt_flow* flow = stage->flow;
  dflow_msg* head = dfrt_list_first(&stage->inputs->edge.queue);
  if (!may_begin(processor) || head->marks != DFRT_MARK_END || head->txn->is_cancelled) return NULL;
  dfrt_task* task = create_task(stage);
  if (task == NULL) return processor;
  task->txn = head->txn;
  task->context = dfrt_buffer_retain(head->txn->context);
  aim(task, processor, head);
  begin(processor, worker, task);
  dfrt_edge_pop(flow, &stage->inputs->edge);
  if (stage->reads_entry || !dfrt_flow_is_simple(flow)) dfrt_advance(flow);
  return flow->is_stopping ? processor : call_and_carry_on(processor, worker);
}

static dfrt_processor* call_from_source(dfrt_processor* source, dfrt_worker* worker) {
  if (source->task == NULL || source->stage->inline_reader == NULL || source->stage->flow->is_input_closed ||
      source->task->backoff > 0)
    return NULL;
  dfrt_origin_begin_call(source);
  return call_and_carry_on(source, worker);
}

dfrt_processor* dfrt_call_inline(dfrt_processor* processor, dfrt_worker* worker) {
  return (processor->stage->kind == DFRT_SOURCE ? call_from_source : call_from_queue)(processor, worker);
}
