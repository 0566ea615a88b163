#include "local/origin.h"

#include "local/dispatch.h"
#include "local/stopwatch.h"

static bool is_source(const dfrt_stage* stage) { return stage->kind == DFRT_SOURCE; }

bool dfrt_origin_create_task(dfrt_processor* processor) {
  dfrt_stage* stage = processor->stage;
  dfrt_task* task = processor->task = dfrt_task_create(stage);
  if (task == NULL) return false;
  task->replica = processor->replica;
  dflow_meta meta = {0};
  for (const dfrt_stage* earlier = stage->flow->stages; is_source(stage) && earlier < stage; earlier++) {
    meta.stream_id += is_source(earlier);
  }
  return dfrt_task_set_own_lead(task, &meta, NULL);
}

dfrt_txn* dfrt_origin_create_txn(const dfrt_task* task) {
  dfrt_txn* txn = dfrt_txn_create(&task->stage->own_domain);
  if (txn == NULL) return NULL;
  txn->meta = task->lead->meta;
  txn->extras = dfrt_buffer_retain(task->lead->extras);
  // A source's domain numbers its own transactions.
  txn->has_trans_id = !is_source(task->stage);
  if (is_source(task->stage)) txn->meta.start_time = txn->meta.end_time = dfrt_wall_time();
  return txn;
}

static size_t count_staged(const dfrt_task* task) {
  size_t count = 0;
  for (uint32_t output = 0; output < task->stage->desc->output_count; output++)
    count += task->staged[output].count;
  return count;
}

// Takes the failure, if there is one. True if an output has the EOS flag.
static bool emit(dfrt_task* task, dfrt_failure* failure, bool has_skipped) {
  dfrt_stage* stage = task->stage;
  dfrt_txn* txn =
      count_staged(task) > 0 || failure != NULL || has_skipped ? dfrt_origin_create_txn(task) : NULL;
  if (txn == NULL) {
    dfrt_failure_release(failure);
    return false;
  }
  // A skipped item uses up an id, so that a join with another source neither shifts nor waits.
  txn->is_blank = has_skipped;
  txn->is_counted &= !has_skipped;
  bool has_eos = false;
  for (uint32_t output = 0; output < stage->desc->output_count; output++) {
    const bool are_items = task->staged[output].count > 1;
    uint32_t label = 0;
    for (dflow_msg* msg; (msg = dfrt_list_pop(&task->staged[output])) != NULL; label++) {
      has_eos |= (msg->own_meta & DFLOW_META_FLAGS) && (msg->meta.flags & DFLOW_FLAG_EOS);
      if (!(msg->own_meta & DFRT_META_LABELS)) msg->meta.route_label = 0;
      msg->meta.data_label = label;
      msg->own_meta |= DFRT_META_LABELS;
      msg->marks = (are_items ? DFRT_MARK_ITEM : 0) | (task->staged[output].count == 0 ? DFRT_MARK_END : 0);
      msg->output = output;
      dfrt_list_append(&txn->messages, msg);
    }
  }
  if (failure != NULL) {
    task->replica->errors += !dfrt_is_drop(failure->code);
    txn->is_patient = true;
    dfrt_txn_fail(txn, failure);
    if (task->has_raised) dfrt_broadcast_exception(task, txn);
  }
  dfrt_domain_offer(txn);
  return has_eos;
}

static void seal(dfrt_stage* stage) {
  if (stage->own_domain.entering != NULL && !stage->flow->is_stopping) dfrt_domain_seal(&stage->own_domain);
}

static void end(dfrt_processor* processor) {
  dfrt_stage* stage = processor->stage;
  stage->own_domain.is_exhausted = true;
  dfrt_mark_domain(&stage->own_domain);
  dfrt_mark_stage(stage);
  processor->is_polling = false;
  for (uint32_t index = 0; index < stage->desc->input_count; index++) {
    dfrt_edge* edge = &stage->inputs[index].edge;
    for (; edge->queue.count > 0; processor->replica->dropped++)
      dfrt_msg_release(dfrt_inlet_take(edge, DFRT_DROPPED));
  }
  dfrt_task_free(processor->task);
  processor->task = NULL;
}

void dfrt_origin_begin_call(dfrt_processor* processor) {
  const dfrt_domain* domain = &processor->stage->own_domain;
  processor->state = DFRT_CALL_FLOW_FUNC;
  if (is_source(processor->stage))
    processor->task->lead->meta.trans_id = domain->last_trans_id + domain->waiting.count + 1;
}

DFRT_NOINLINE void dfrt_origin_conclude(dfrt_processor* processor, dfrt_verdict verdict) {
  dfrt_stage* stage = processor->stage;
  dfrt_flow* flow = stage->flow;
  dfrt_task* task = processor->task;
  seal(stage);
  if (verdict == DFRT_PENDING) return;
  // A source that has timed out has been ended already, and what it gives now is discarded.
  if (task->is_overdue) {
    dfrt_failure* late = verdict == DFRT_FAULTED ? dfrt_call_take_failure(processor) : NULL;
    if (late != NULL) dfrt_post_failure(flow, DFRT_EVENT_NOTICE, late);
    if (!flow->is_stopping) end(processor);
    return;
  }
  // A source goes on after one bad item, if it can. In a new executor, it or a queue proc begins again.
  const bool goes_on = task->has_yielded || (is_source(stage) && !stage->desc->is_generator) ||
                       task->fault.code == DFLOW_E_EXECUTOR_DIED;
  dfrt_failure* failure = verdict == DFRT_FAULTED ? dfrt_call_take_failure(processor) : NULL;
  if (flow->is_stopping) return;
  const bool has_skipped = is_source(stage) && verdict == DFRT_YIELDED && count_staged(task) == 0;
  if (processor->replica->is_suspended && failure == NULL) {
    processor->replica->dropped++;
    dfrt_task_discard_staged(task);
  }
  const bool is_last = task->ends_source && is_source(stage);
  processor->is_polling =
      is_source(stage) && !stage->desc->is_generator && failure == NULL && count_staged(task) == 0;
  if (failure != NULL) failure->ends_source = is_source(stage) && (!goes_on || is_last);
  const bool has_eos = emit(task, failure, has_skipped);
  task->has_raised = false;
  if (!goes_on || is_last || (has_eos && !stage->desc->is_generator)) end(processor);
}

void dfrt_origin_step(dfrt_processor* processor, dfrt_worker* worker) {
  const dfrt_flow* flow = processor->stage->flow;
  if (processor->task == NULL && !dfrt_origin_create_task(processor)) return;
  dfrt_origin_begin_call(processor);
  if (is_source(processor->stage) && flow->is_input_closed) {
    dfrt_call_abort(processor, worker);
    if (!flow->is_stopping) end(processor);
  } else {
    const dfrt_verdict verdict = dfrt_call(processor, worker);
    if (processor->task->is_overdue) dfrt_call_abort(processor, worker);
    dfrt_origin_conclude(processor, verdict);
  }
}

// Lets the replica's other procs run until the blocked one has work again, the deadline passes or the run
// stops.
static void lend_replica(dfrt_processor* blocked, int64_t deadline) {
  dfrt_replica* replica = blocked->replica;
  dfrt_worker* worker = blocked->own_worker;
  replica->worker = NULL;
  blocked->state = DFRT_READY;
  dfrt_schedule(replica);
  while (replica->worker != NULL || !(replica->flow->is_stopping || dfrt_processor_has_work(blocked))) {
    const bool has_stepped = replica->runnable.step(&replica->runnable, worker);
    if (has_stepped ? dfrt_now() >= deadline : !dfrt_worker_idle(worker, deadline)) {
      // Now it waits only to have the replica back.
      blocked->block = DFRT_FOR_REPLICA;
      deadline = DFRT_NEVER;
    }
  }
  replica->worker = worker;
  blocked->state = DFRT_CALL_FLOW_FUNC;
}

// With the lock. False if the run has halted, or the deadline has passed.
static bool block(dfrt_processor* processor, dfrt_block reason, uint32_t input, int64_t deadline) {
  dfrt_stage* stage = processor->stage;
  dfrt_flow* flow = stage->flow;
  processor->block = reason;
  stage->awaited_input = input;
  stage->awaits_room = reason == DFRT_FOR_ROOM;
  stage->next_stream_id = processor->task->lead->meta.stream_id;
  if (!flow->is_stopping && !dfrt_origin_has_work(processor)) {
    // That it waits is news to a batch below, and may close a cycle.
    dfrt_mark_stage(stage);
    dfrt_advance(flow);
    lend_replica(processor, deadline);
    processor->block = reason;
  }
  const bool is_ready = !flow->is_stopping && dfrt_origin_has_work(processor);
  processor->block = DFRT_NOT_BLOCKED;
  stage->awaited_input = DFRT_NO_INPUT;
  stage->awaits_room = false;
  return is_ready;
}

// Takes the lock. An exception that the proc has raised since is a failed transaction, in its place among the
// outputs.
static dfrt_worker* leave_call(dfrt_task* task) {
  dfrt_processor* processor = dfrt_task_processor(task);
  dfrt_leave_code(processor, processor->own_worker);
  if (!task->has_raised) return processor->own_worker;
  seal(task->stage);
  if (block(processor, DFRT_FOR_ROOM, DFRT_NO_INPUT, DFRT_NEVER)) {
    dfrt_call_note_exception(task);
    dfrt_failure* failure = dfrt_call_take_failure(processor);
    if (failure != NULL) emit(task, failure, false);
    task->has_raised = false;
  }
  return processor->own_worker;
}

dflow_code dfrt_origin_dequeue(dfrt_task* task, uint32_t input, double timeout, dflow_msg** msg) {
  dfrt_stage* stage = task->stage;
  dfrt_flow* flow = stage->flow;
  *msg = NULL;
  const int64_t deadline = dfrt_deadline_in(timeout);
  dfrt_processor* processor = dfrt_task_processor(task);
  dfrt_edge* edge = &stage->inputs[input].edge;
  dfrt_worker* worker = leave_call(task);
  seal(stage);
  dflow_code code = DFLOW_OK;
  while (code == DFLOW_OK && *msg == NULL) {
    if (!block(processor, DFRT_FOR_INPUT, input, deadline)) {
      code = flow->is_stopping ? DFLOW_E_CLOSED : DFLOW_E_TIMEOUT;
    } else if (edge->queue.count == 0 || processor->is_cut_off) {
      code = DFLOW_E_CLOSED;
    } else if (task->replica->is_suspended) {
      task->replica->dropped++;
      dfrt_msg_release(dfrt_inlet_take(edge, DFRT_DROPPED));
    } else {
      *msg = dfrt_inlet_take(edge, DFRT_FINISHED);
      dfrt_msg_inherit(task->lead, &(*msg)->meta, (*msg)->extras);
    }
  }
  dfrt_enter_code(processor, worker, false);
  return code;
}

dflow_code dfrt_origin_send(dfrt_task* task, uint32_t output, dflow_msg* msg) {
  dfrt_stage* stage = task->stage;
  dfrt_flow* flow = stage->flow;
  dfrt_domain* domain = &stage->own_domain;
  dfrt_worker* worker = leave_call(task);
  if (stage->outputs[output].has_ended) seal(stage);
  if (domain->entering == NULL &&
      block(dfrt_task_processor(task), DFRT_FOR_ROOM, DFRT_NO_INPUT, DFRT_NEVER)) {
    dfrt_txn* txn = dfrt_origin_create_txn(task);
    if (txn != NULL) dfrt_domain_open(txn);
  }
  const bool is_sent = !flow->is_stopping;
  if (is_sent) {
    msg->marks = DFRT_MARK_END;
    dfrt_domain_send(domain, output, msg);
    bool is_complete = true;
    for (uint32_t index = 0; index < domain->stream_count; index++)
      is_complete &= domain->streams[index].has_ended;
    if (is_complete) seal(stage);
  } else {
    dfrt_msg_release(msg);
  }
  dfrt_enter_code(dfrt_task_processor(task), worker, false);
  return is_sent ? DFLOW_OK : DFLOW_E_CLOSED;
}
