// The short way through a line of plain stages, for the commonest message: a whole one, that gives one.
//
// The general way queues a message, schedules its reader, aligns it, cuts a task and publishes that, which
// costs many times a quick call. But if the reader is idle, the outcome is known: this worker calls it next.
// So here the task itself moves on to the reader, with the output as its argument.
//
// Whenever the lock is released, the run is in a state that the general way could have left it in. So nothing
// else need know of a relay, and whatever is unusual about a message or a call is left to the general way.
#include "relay.h"

static bool may_relay(const dfrt_stage* stage) {
  const dflow_node* node = stage->nodes;
  const dfrt_node_desc* desc = node->desc;
  const bool takes_one = stage->kind == DFRT_PLAIN && stage->desc->input_count == 1;
  return (takes_one || stage->kind == DFRT_SOURCE) && stage->desc->output_count <= 1 &&
         !stage->desc->is_generator && stage->replica_count == 1 && node->processors->next_of_node == NULL &&
         node->own_worker == NULL && desc->batch_size == 0 && desc->align_max_cache == 0 &&
         desc->balance == DFRT_BALANCE_NONE && !desc->catches_exceptions && !stage->run->graph->is_tapped;
}

void dfrt_find_relays(dfrt_run* run) {
  dfrt_stage* const end = run->stages + run->graph->call_count;
  for (dfrt_stage* stage = run->stages; stage < end; stage++) {
    stage->relays = may_relay(stage);
    stage->is_relayed_to = false;
  }
  for (dfrt_stage* stage = run->stages; stage < end; stage++) {
    const dfrt_edge* edge = stage->relays && stage->desc->output_count == 1 ? stage->outputs->edges : NULL;
    dfrt_stage* reader = edge != NULL && edge->next_edge == NULL ? edge->reader : NULL;
    // Between languages a queue is better, so that the GIL changes hands once for many messages.
    const bool is_next = reader != NULL && reader->relays && !stage->own_order.has_trigger &&
                         reader->nodes->factory->is_python == stage->nodes->factory->is_python;
    stage->relays_to = is_next ? reader->processors : NULL;
    if (is_next) reader->is_relayed_to = true;
  }
}

// The reader, if the general way would call it next. A slow node keeps its worker.
static dfrt_processor* idle_reader(const dfrt_processor* sender) {
  dfrt_processor* reader = sender->stage->relays_to;
  const bool may_leave = sender->node->slow_credit == 0 && !sender->stage->is_gated;
  return reader != NULL && may_leave && dfrt_relay_is_idle(reader) ? reader : NULL;
}

dfrt_task* dfrt_relay_create_task(dfrt_stage* stage) {
  dfrt_task* task = dfrt_task_create(stage);
  if (task == NULL) return NULL;
  task->argument_count = 1;
  task->is_last = true;
  return task;
}

void dfrt_relay_begin(dfrt_processor* processor, dfrt_worker* worker, dfrt_task* task) {
  dfrt_list_append(&processor->stage->tasks, task);
  processor->task = task;
  processor->state = DFRT_CALL_FLOW_FUNC;
  processor->node->worker = worker;
}

void dfrt_relay_admit(dfrt_processor* source, dfrt_txn* txn) {
  dfrt_order_open(txn);
  // This seals it.
  txn->order->entering = NULL;
  txn->open_count--;
  source->is_polling = false;
  source->node->worker = NULL;
  dfrt_schedule_after_step(source->node);
}

static void hand_over(dfrt_processor* reader, dfrt_worker* worker, dfrt_task* task, dflow_msg* msg) {
  dfrt_edge_count_passage(&reader->stage->inputs->edge, msg);
  dfrt_relay_aim(task, reader, msg);
  dfrt_relay_begin(reader, worker, task);
}

static void pass_on(dfrt_processor* sender, dfrt_processor* reader, dfrt_worker* worker) {
  dfrt_stage* stage = sender->stage;
  dfrt_task* task = dfrt_list_pop(&stage->tasks);
  dflow_msg* msg = dfrt_take_output(task, &task->lead->meta, task->lead->extras);
  dfrt_msg_release(task->lead);
  // The reader has yet to end the transaction, so this is not its last end.
  task->txn->open_count--;
  hand_over(reader, worker, task, msg);
  sender->task = NULL;
  sender->state = sender->node->is_suspended ? DFRT_SUSPEND : DFRT_READY;
  sender->node->worker = NULL;
  if (stage->inputs->edge.queue.count > 0) {
    dfrt_schedule_after_step(sender->node);
  } else {
    dfrt_stage_change_activity(stage, DFRT_LACKS_INPUT, worker->now);
  }
  // Where the newest must win, a transaction waits outside until the first stages are idle.
  if (stage->reads_entry && stage->run->graph->overflow != DFRT_BLOCK) dfrt_advance(stage->run);
}

static void send_and_end(dfrt_processor* processor) {
  dfrt_stage* stage = processor->stage;
  dfrt_task* task = processor->task;
  dfrt_txn* txn = task->txn;
  dflow_msg* msg =
      stage->desc->output_count > 0 ? dfrt_take_output(task, &task->lead->meta, task->lead->extras) : NULL;
  dfrt_task_finish(task);
  processor->task = NULL;
  if (msg != NULL) dfrt_stream_send(stage->run, stage->outputs, msg, txn);
  if (stage->run->is_stopping) return;
  dfrt_task_free(dfrt_list_pop(&stage->tasks));
  dfrt_txn_end_once(txn);
}

// After a call: the reader that has been handed its output, or else NULL.
static dfrt_processor* conclude(dfrt_processor* processor, dfrt_worker* worker, int32_t status) {
  const dfrt_task* task = processor->task;
  if (!dfrt_has_simply_returned(task, status) || worker->run->is_stopping ||
      (processor->stage->desc->output_count > 0 && dfrt_only_output(task) == NULL)) {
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
  const bool is_usual = dfrt_has_simply_returned(producing, status) && !worker->run->is_stopping &&
                        dfrt_only_item(producing) != NULL && dfrt_relay_may_admit(source);
  dfrt_processor* reader = is_usual ? idle_reader(source) : NULL;
  if (reader == NULL) {
    dfrt_origin_conclude(source, dfrt_judge(source, status));
    return NULL;
  }
  dfrt_txn* txn = dfrt_origin_create_txn(producing);
  dfrt_task* task = txn != NULL ? dfrt_relay_create_task(reader->stage) : NULL;
  if (task == NULL) return NULL;
  dfrt_relay_admit(source, task->txn = txn);
  hand_over(reader, worker, task, dfrt_take_output(producing, &txn->meta, txn->extras));
  return reader;
}

// Goes on from a call that has returned, through each reader that its message can be handed to. Gives the
// last.
DFRT_HOT static dfrt_processor* carry_on(dfrt_processor* processor, dfrt_worker* worker, int32_t status) {
  dfrt_processor* reader = processor->stage->kind == DFRT_SOURCE ? conclude_source(processor, worker, status)
                                                                 : conclude(processor, worker, status);
  while (reader != NULL) {
    processor = reader;
    reader = worker->run->is_stopping ? NULL : conclude(processor, worker, dfrt_invoke(processor, worker));
  }
  return processor;
}

static dfrt_processor* call_and_carry_on(dfrt_processor* processor, dfrt_worker* worker) {
  worker->now = dfrt_coarse_now();
  return carry_on(processor, worker, dfrt_invoke(processor, worker));
}

static dfrt_processor* relay_from_queue(dfrt_processor* processor, dfrt_worker* worker) {
  dfrt_stage* stage = processor->stage;
  dfrt_run* run = stage->run;
  dflow_msg* head = dfrt_list_first(&stage->inputs->edge.queue);
  if (!dfrt_relay_may_begin(processor) || head->marks != DFRT_MARK_END || head->txn->is_cancelled)
    return NULL;
  dfrt_task* task = dfrt_relay_create_task(stage);
  if (task == NULL) return processor;
  task->txn = head->txn;
  task->context = dfrt_buffer_retain(head->txn->context);
  dfrt_relay_aim(task, processor, head);
  dfrt_relay_begin(processor, worker, task);
  dfrt_edge_pop(run, &stage->inputs->edge);
  if (stage->reads_entry || !dfrt_run_is_simple(run)) dfrt_advance(run);
  return run->is_stopping ? processor : call_and_carry_on(processor, worker);
}

static dfrt_processor* relay_from_source(dfrt_processor* source, dfrt_worker* worker) {
  if (source->task == NULL || source->stage->relays_to == NULL || worker->run->is_input_closed ||
      source->backoff > 0)
    return NULL;
  dfrt_origin_begin_call(source);
  const dfrt_sprint_end end = dfrt_sprint(source, worker);
  if (end.processor == NULL) return call_and_carry_on(source, worker);
  return end.is_unconcluded ? carry_on(end.processor, worker, end.status) : end.processor;
}

dfrt_processor* dfrt_relay(dfrt_processor* processor, dfrt_worker* worker) {
  return (processor->stage->kind == DFRT_SOURCE ? relay_from_source : relay_from_queue)(processor, worker);
}
