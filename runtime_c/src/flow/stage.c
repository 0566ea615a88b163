// A stage cuts tasks from its queues in order, lets its replicas run them in any order, and sends their
// outputs in order again. That one list is behind replicas, batches and generators alike.
#include "flow/upward.h"

bool dfrt_stage_can_prepare(const dfrt_stage* stage) {
  return stage->tasks.count < stage->max_tasks && dfrt_join_is_ready(stage) &&
         !(stage->is_gated && dfrt_stage_is_at_gate(stage));
}

// A window is also called to flush: by a flag, even if the message that had it was skipped, and in a carrier.
static bool prepare_flush(dfrt_stage* stage, dfrt_task* task, bool has_call) {
  const dfrt_txn* txn = task->txn;
  const uint32_t own_flags = has_call ? task->lead->meta.flags & ~txn->meta.flags : 0;
  if (own_flags != 0 || (task->is_last && txn->meta.flags != 0)) task->flush = DFLOW_FLUSH_STREAM;
  if (txn->is_flush_marker) stage->has_asked_for_marker = false;
  // Windows side by side see the same time for a transaction, and so go out together. Its items take their
  // own time.
  task->time = task->is_last && !task->is_for_item ? txn->admitted : dfrt_now();
  if (has_call) return true;

  if (txn->is_closing && txn->domain->closing_level == stage->window_level) {
    task->flush = DFLOW_FLUSH_ANY;
  } else if ((txn->is_flush_marker || !task->is_last) && stage->flush_at <= task->time) {
    task->flush = DFLOW_FLUSH_DUE;
    stage->flush_at = DFRT_NEVER;
  }
  if (task->flush == DFLOW_FLUSH_NONE || task->has_failed) return false;
  dfrt_task_release_arguments(task);
  task->argument_count = 0;
  return dfrt_task_set_own_lead(task, &txn->meta, txn->extras);
}

void dfrt_stage_prepare(dfrt_stage* stage) {
  dfrt_flow* flow = stage->flow;
  dfrt_task* task = dfrt_task_create(stage);
  if (task == NULL) return;
  dfrt_list_append(&stage->tasks, task);
  // Even if it only gives up a set, whatever it waits for next is a new wait.
  dfrt_stage_set_activity(stage, DFRT_WORKS);
  task->argument_count = stage->desc->input_count;
  bool has_call = dfrt_join_prepare(stage, task);
  if (stage->kind == DFRT_WINDOW) has_call = prepare_flush(stage, task, has_call);
  if (task->is_last) dfrt_join_reset(stage);
  if (flow->is_stopping) return;
  if (task->is_last) stage->last_sequence = task->txn->sequence;

  // A join that is starved now takes more of its oldest transaction than its queues hold.
  for (uint32_t index = 0; stage->input_count > 1 && index < stage->input_count; index++) {
    if (stage->inputs[index].edge.held.count > 0) dfrt_edge_republish(flow, &stage->inputs[index].edge);
  }
  if (!has_call) {
    dfrt_task_finish(task);
    return;
  }
  if (task->arguments[0] != NULL && task->arguments[0]->hop != NULL) {
    dfrt_hop_attach(task);
    return;
  }
  task->context = dfrt_buffer_retain(task->txn->context);
  task->phase = DFRT_WAITING;
  stage->waiting_tasks++;
  const dfrt_node_desc* desc = stage->replicas->desc;
  if (desc->batch_size > 0 && desc->batch_timeout != 0) {
    task->linger_until = dfrt_deadline_in(desc->batch_timeout);
    dfrt_stage_wake_by(stage, task->linger_until);
  }
  if (stage->replica_count > 1 && (task->replica = dfrt_choose_replica(stage, task)) != NULL)
    dfrt_schedule(task->replica);
}

dfrt_task* dfrt_stage_next_task(const dfrt_stage* stage, const dfrt_replica* replica) {
  if (stage->waiting_tasks == 0) return NULL;
  // Usually the one that has just been cut, behind all that were sent ahead.
  dfrt_task* last = (dfrt_task*)stage->tasks.tail;
  if (stage->waiting_tasks == 1 && last->phase == DFRT_WAITING)
    return last->replica == NULL || last->replica == replica ? last : NULL;
  DFRT_EACH(dfrt_task, task, &stage->tasks) {
    if (task->phase == DFRT_WAITING && (task->replica == NULL || task->replica == replica)) return task;
  }
  return NULL;
}

bool dfrt_stage_is_idle(const dfrt_stage* stage) {
  const uint32_t batch_size = stage->replicas->desc->batch_size;
  if (stage->held_count > 0 || stage->waiting_tasks >= (batch_size > 0 ? batch_size : 1)) return false;
  for (uint32_t place = 0; place < stage->replica_count; place++) {
    const dfrt_replica* replica = &stage->replicas[place];
    if (stage->processors[place].task == NULL && replica->calls_ahead == 0 && !replica->is_down) return true;
  }
  return false;
}

// An item's one output keeps its label, so that it still meets its siblings in a join. Others are counted.
static void label(const dfrt_task* task, dfrt_stream* stream, dfrt_list* ready) {
  const bool is_generator = task->stage->desc->is_generator;
  // After items, what a window flushes is one more of them.
  const bool are_new_items = is_generator || ready->count > 1 || (stream->has_items && !task->is_for_item);
  stream->is_relabelled |= are_new_items;
  if (!stream->is_relabelled || (!is_generator && stream->next_label < task->label))
    stream->next_label = task->label;
  DFRT_EACH(dflow_msg, msg, ready) {
    const bool is_placed = msg->marks & DFRT_MARK_PLACED;
    if (!is_placed) msg->meta.data_label = stream->next_label++;
    stream->has_items |= are_new_items || task->is_for_item || is_placed;
    msg->marks =
        (stream->has_items ? DFRT_MARK_ITEM : 0) | (msg->marks & DFRT_MARK_SKIP ? DFRT_MARK_EMPTY : 0);
  }
}

static void publish_output(dfrt_task* task, dfrt_stream* stream, dfrt_list* ready) {
  dfrt_stage* stage = task->stage;
  dfrt_flow* flow = stage->flow;
  const bool is_end = task->phase == DFRT_DONE && task->is_last;
  const bool has_failed = task->has_failed || stage->failed_txn == task->txn;
  if (stage->failed_txn == task->txn && ready->count > 0) {
    dflow_msg* first = dfrt_list_first(ready);
    if (first->hop != NULL) dfrt_hop_discard(flow, first);
    dfrt_msg_release_all(ready);
  }
  if (ready->count > 0 && task->flush == DFLOW_FLUSH_ANY) task->txn->domain->has_flushed = true;
  if (ready->count > 0) label(task, stream, ready);

  const dfrt_balance balance = stage->replicas->desc->balance;
  if (balance == DFRT_BALANCE_SCATTER || balance == DFRT_BALANCE_GATHER) {
    // Positions come in any order, and an edge's labels must rise.
    while (ready->count > 0) dfrt_list_append(&stream->unsorted, dfrt_list_pop(ready));
    if (!is_end) return;
    dfrt_sort_by_label(ready = &stream->unsorted);
  }

  const bool has_none = ready->count == 0;
  if (!has_none && is_end && !has_failed) ((dflow_msg*)ready->tail)->marks |= DFRT_MARK_END;
  while (ready->count > 0) dfrt_stream_send(flow, stream, dfrt_list_pop(ready), task->txn);
  // A gap, so that a join below need not wait for the next item to learn that this one is not coming.
  const bool is_gap = has_none && task->is_for_item && !stage->desc->is_generator && !has_failed &&
                      stream->next_label <= task->label;
  const uint32_t marks =
      (is_gap ? DFRT_MARK_ITEM : 0) | (is_end && (has_none || has_failed) ? DFRT_MARK_END : 0);
  if (marks != 0)
    dfrt_stream_send_marks(flow, stream, marks | (has_failed ? DFRT_MARK_FAILED : 0), task->label, task->txn);
  if (is_end) {
    stream->next_label = 0;
    stream->is_relabelled = stream->has_items = false;
  } else if (is_gap) {
    stream->next_label = task->label + 1;
    stream->has_items = true;
  }
}

void dfrt_stage_publish(dfrt_stage* stage) {
  for (dfrt_task* task; (task = dfrt_list_first(&stage->tasks)) != NULL;) {
    const bool is_done = task->phase == DFRT_DONE;
    if (!is_done && !stage->desc->is_generator) return;
    for (uint32_t index = 0; index < stage->desc->output_count; index++) {
      publish_output(task, &stage->outputs[index], &task->ready[index]);
    }
    if (!is_done) return;

    dfrt_txn* ended = task->is_last ? task->txn : NULL;
    if (task->has_failed || task->is_last) stage->failed_txn = task->is_last ? NULL : task->txn;
    dfrt_task_free(dfrt_list_pop(&stage->tasks));
    if (ended != NULL) dfrt_txn_end_once(ended);
  }
}

bool dfrt_stage_is_at_gate(const dfrt_stage* stage) {
  if (stage->txn != NULL || dfrt_stage_expects_forwarded_calls(stage)) return false;
  for (const dfrt_stage* other = stage->replicas->set->stages; other != NULL; other = other->next_of_node) {
    const uint64_t begun = other->txn != NULL ? other->txn->sequence : other->last_sequence;
    if (other->inputs->edge.stream->domain == stage->inputs->edge.stream->domain &&
        begun > stage->last_sequence)
      return false;
  }
  return true;
}

static void wake(dfrt_timer* timer) {
  dfrt_stage* stage = DFRT_CONTAINER(dfrt_stage, timer, timer);
  dfrt_stage_arm_timers(stage);
  DFRT_EACH(dfrt_task, task, &stage->tasks) {
    if (task->phase == DFRT_WAITING && task->linger_until > stage->flow->timers.clock)
      dfrt_stage_wake_by(stage, task->linger_until);
  }
  for (uint32_t place = 0; place < stage->replica_count; place++) dfrt_schedule(&stage->replicas[place]);
  dfrt_advance(stage->flow);
}

void dfrt_stage_wake_by(dfrt_stage* stage, int64_t deadline) {
  if (!dfrt_timer_is_set(&stage->timer) || deadline < stage->timer.deadline)
    dfrt_timer_set(&stage->flow->timers, &stage->timer, deadline, wake);
}

void dfrt_stage_arm_timers(dfrt_stage* stage) {
  dfrt_flow* flow = stage->flow;
  const int64_t give_up_at = dfrt_join_deadline(stage);
  if (give_up_at > flow->timers.clock) dfrt_stage_wake_by(stage, give_up_at);
  if (stage->flush_at > flow->timers.clock) {
    dfrt_stage_wake_by(stage, stage->flush_at);
  } else if (!stage->has_asked_for_marker) {
    stage->has_asked_for_marker = stage->inputs->edge.stream->domain->wants_marker = true;
  }
}

void dfrt_stage_clear(dfrt_stage* stage) {
  dfrt_join_reset(stage);
  while (stage->tasks.count > 0) dfrt_task_free(dfrt_list_pop(&stage->tasks));
  while (stage->exceptions.count > 0) dfrt_task_free(dfrt_list_pop(&stage->exceptions));
  for (uint32_t index = 0; index < stage->desc->output_count; index++) {
    dfrt_msg_release_all(&stage->outputs[index].unsorted);
  }
}
