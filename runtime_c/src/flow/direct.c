// The short cuts that a replica takes at a simple stage; see direct.h.
#include "flow/direct.h"

// Whether a call's beginning or end may change anything else at its stage.
static inline bool has_backlog(const dfrt_stage* stage) {
  const dfrt_flow* flow = stage->flow;
  return stage->ready.count + stage->waiting_count > 0 || flow->graph->overflow != DFRT_BLOCK ||
         flow->is_replacing;
}

dfrt_task* dfrt_take_handed_over(dfrt_stage* stage) {
  dfrt_task* task = dfrt_list_first(&stage->waiting);
  const dfrt_edge* edge = &stage->inputs->edge;
  if (task == NULL || dfrt_own_obstacle(stage, task->txn) != NULL || dfrt_shared_obstacle(stage) != NULL)
    return NULL;
  task->phase = DFRT_RUNNING;
  DFRT_MOVE_TO(task, &stage->running);
  stage->waiting_count--;
  // Under a shared bound of one, this task alone has kept the next transaction out.
  if (has_backlog(stage) ||
      (stage->flow->order != DFRT_ORDER_RUN && (edge->capacity == 1 || edge->is_tight || edge->is_full)))
    dfrt_mark_stage(stage);
  return task;
}

// Whether the task is all that its transaction has at the stage.
static inline bool is_alone(const dfrt_task* task) {
  const dfrt_activation* activation = task->activation;
  return activation != NULL && !activation->is_dirty && activation->first_task == task &&
         task->next_task == NULL && activation->is_cut && !task->is_for_item && !activation->has_failed &&
         !task->txn->is_cancelled &&
         (task->stage->desc->output_count == 0 || !activation->outputs->has_items);
}

static inline dflow_msg* take_output(dfrt_task* task) {
  dflow_msg* msg = dfrt_list_pop(task->staged);
  dfrt_msg_inherit(msg, &task->lead->meta, task->lead->extras);
  msg->meta.data_label = 0;
  msg->marks = DFRT_MARK_END;
  return msg;
}

static inline void leave(dfrt_stage* stage, const dfrt_txn* txn) {
  dfrt_gauge* gauge = dfrt_gauge_of(&stage->inputs->edge, txn);
  gauge->tasks--;
  if (gauge->reader != NULL) dfrt_activation_update(gauge->reader);
  if (has_backlog(stage)) dfrt_mark_stage(stage);
}

bool dfrt_task_pass_out(dfrt_task* task) {
  dfrt_stage* stage = task->stage;
  dfrt_txn* txn = task->txn;
  if (!is_alone(task) || !dfrt_has_passed(stage, dfrt_predecessor(txn))) return false;
  dfrt_activation* activation = task->activation;
  dflow_msg* msg = stage->desc->output_count > 0 ? take_output(task) : NULL;
  // The argument goes first, so that the next reader of a buffer that was passed on finds it private.
  DFRT_MOVE_TO(task, NULL);
  dfrt_task_free(task);
  if (msg != NULL) dfrt_stream_send(stage->outputs, msg, txn);
  activation->has_sent_end = true;
  dfrt_activation_pass(activation);
  leave(stage, txn);
  if (dfrt_own_obstacle(stage, txn) != NULL || dfrt_shared_obstacle(stage) != NULL) dfrt_mark_stage(stage);
  dfrt_mark_flow(stage->flow);
  return true;
}

bool dfrt_task_pass_on(dfrt_task* task) {
  dfrt_activation* activation = task->activation;
  dfrt_stage *stage = task->stage, *reader = stage->edges->reader;
  dfrt_txn* txn = task->txn;
  if (!is_alone(task) || !dfrt_would_begin_at_once(reader, txn)) return false;
  dflow_msg* msg = take_output(task);
  dfrt_msg_release(task->lead);
  dfrt_stream_count(stage->outputs, msg);

  // The activation is already what the reader's would be once it had cut this task.
  txn->slots[stage->slot] = &dfrt_passed;
  txn->slots[reader->slot] = activation;
  txn->open_count--;
  task->stage = activation->stage = reader;
  dfrt_begin_with(reader, task, msg);
  DFRT_MOVE_TO(task, &reader->running);
  leave(stage, txn);
  return true;
}
