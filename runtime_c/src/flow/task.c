// A task's memory, and the lists in which it waits for a replica. Each stage recycles its own tasks, which
// are of one size.
#include "flow/call_handle.h"
#include "flow/internal.h"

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
                      .place = DFRT_ANY_PLACE,
                      .staged = lists,
                      .ready = lists + output_count};
  return task;
}

dfrt_task* dfrt_task_create_for(dfrt_activation* activation) {
  dfrt_task* task = dfrt_task_create(activation->stage);
  if (task == NULL) return NULL;
  task->txn = activation->txn;
  task->txn->pins++;
  task->activation = activation;
  task->serial = ++task->stage->last_serial;
  return task;
}

void dfrt_task_append(dfrt_task* task) {
  dfrt_activation* activation = task->activation;
  *(activation->first_task != NULL ? &activation->last_task->next_task : &activation->first_task) = task;
  activation->last_task = task;
  dfrt_gauge_of(&task->stage->inputs->edge, task->txn)->tasks++;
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
    if (task->arguments[index] != NULL) dfrt_discard(task->stage->flow, task->arguments[index]);
    task->arguments[index] = NULL;
  }
  dfrt_msg_release(task->own_lead);
  task->lead = task->own_lead = NULL;
}

void dfrt_task_discard_staged(dfrt_task* task) {
  for (uint32_t index = 0; index < task->stage->desc->output_count; index++)
    dfrt_discard_all(task->stage->flow, &task->staged[index]);
}

static dfrt_task* first_at(const dfrt_session* session, const dfrt_stage* stage) {
  for (dfrt_link* link = session->tasks.head; link != NULL; link = link->next) {
    dfrt_task* task = DFRT_CONTAINER(dfrt_task, session_link, link);
    if (task->stage == stage) return task;
  }
  return NULL;
}

// Any other replica makes its calls one after another anyway. Tasks of another proc are not waited for, since
// a generator there may itself be waiting for this one to read its items.
bool dfrt_session_holds_back(const dfrt_task* task) {
  return task->stage->node->has_loop && first_at(task->session, task->stage) != task;
}

void dfrt_session_leave(dfrt_task* task) {
  dfrt_session* session = task->session;
  task->session = NULL;
  dfrt_list_remove(&session->tasks, &task->session_link);
  dfrt_task* next = first_at(session, task->stage);
  if (next != NULL && next->is_held) {
    dfrt_task_dequeue(next);
    dfrt_task_enqueue(next);
  }
  dfrt_session_release(session);
}

void dfrt_task_enqueue(dfrt_task* task) {
  dfrt_stage* stage = task->stage;
  const bool is_pinned = task->place != DFRT_ANY_PLACE;
  DFRT_MOVE_TO(task, NULL);
  task->phase = DFRT_WAITING;
  task->is_held = task->session != NULL && dfrt_session_holds_back(task);
  task->activation->pinned_count += is_pinned || task->is_held;
  if (task->is_held) return;
  task->list = is_pinned ? &stage->pinned[task->place] : &stage->waiting;
  // A task that was put back is older than those that have been cut since.
  dfrt_task* later = NULL;
  for (dfrt_task* each = (dfrt_task*)task->list->tail; each != NULL && each->serial > task->serial;
       each = (dfrt_task*)each->link.previous)
    later = each;
  dfrt_list_insert_before(task->list, later, task);
  stage->waiting_count++;
  dfrt_mark_stage(stage);
}

void dfrt_task_dequeue(dfrt_task* task) {
  DFRT_MOVE_TO(task, NULL);
  task->phase = DFRT_RUNNING;
  const bool was_held = task->is_held;
  task->is_held = false;
  task->stage->waiting_count -= !was_held;
  dfrt_activation* activation = task->activation;
  if ((task->place != DFRT_ANY_PLACE || was_held) && --activation->pinned_count == 0 &&
      task->stage->flow->order == DFRT_ORDER_STREAM)
    dfrt_mark_activation(dfrt_activation_at(task->stage, dfrt_successor(task->txn)));
}

void dfrt_task_free(dfrt_task* task) {
  dfrt_flow* flow = task->stage->flow;
  if (task->handle != NULL) dfrt_call_handle_detach(task);
  if (task->list != NULL || task->is_abandoned) dfrt_mark_stage(task->stage);
  DFRT_MOVE_TO(task, NULL);
  if (task->phase != DFRT_DONE) dfrt_task_release_arguments(task);
  for (uint32_t index = 0; index < task->stage->desc->output_count; index++) {
    dfrt_discard_all(flow, &task->staged[index]);
    dfrt_discard_all(flow, &task->ready[index]);
  }
  if (task->session != NULL) dfrt_session_leave(task);
  dfrt_item_clear(&task->item);
  if (task->lineage != NULL) dfrt_lineage_release(task->lineage);
  dfrt_timer_cancel(&flow->timers, &task->retry);
  if (task->fault.code != DFLOW_OK) dfrt_fault_clear(&task->fault);
  flow->abandoned_tasks -= task->is_abandoned && !task->is_overdue;
  if (task->txn != NULL) dfrt_txn_unpin(task->txn);
  dfrt_list_prepend(task->home, task);
}

void dfrt_task_free_with_members(dfrt_task* task) {
  for (dfrt_task *member = task->member_count > 0 ? task->next_member : NULL, *next; member != NULL;
       member = next) {
    next = member->next_member;
    dfrt_task_free(member);
  }
  dfrt_task_free(task);
}
