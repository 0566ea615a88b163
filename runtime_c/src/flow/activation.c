// An activation's memory, and what it needs before its next task can be cut.
#include <string.h>

#include "flow/internal.h"
#include "flow/subscription.h"

dfrt_activation* dfrt_activate(dfrt_stage* stage, dfrt_txn* txn) {
  dfrt_activation* activation = txn->slots[stage->slot];
  if (activation != NULL) return activation;
  const size_t size = sizeof *activation + stage->input_count * sizeof(dfrt_port) +
                      stage->desc->output_count * sizeof(dfrt_labeller);
  activation = stage->free_activations.count > 0 ? dfrt_list_pop(&stage->free_activations)
                                                 : dfrt_need(stage->flow, malloc(size));
  if (activation == NULL) return NULL;
  memset(activation, 0, size);
  activation->home = &stage->free_activations;
  activation->stage = stage;
  activation->txn = txn;
  activation->outputs = (dfrt_labeller*)(activation->ports + stage->input_count);
  return txn->slots[stage->slot] = activation;
}

uint32_t dfrt_missing_input(const dfrt_activation* activation) {
  for (uint32_t input = 0; input < activation->stage->input_count; input++) {
    if (!activation->ports[input].has_ended && activation->ports[input].queue.count == 0) return input;
  }
  return DFRT_NO_INPUT;
}

dfrt_deadline* dfrt_due_deadline(const dfrt_activation* activation) {
  const dfrt_stage* stage = activation->stage;
  if (stage->due.count == 0 || !activation->has_begun) return NULL;
  if (stage->flow->order == DFRT_ORDER_RUN) return DFRT_CONTAINER(dfrt_deadline, link, stage->due.head);
  dfrt_deadline* deadline = dfrt_map_find(&stage->deadlines, activation->txn->partition->entry.key);
  return deadline != NULL && deadline->is_due ? deadline : NULL;
}

static bool has_turn(const dfrt_activation* activation) {
  const dfrt_stage* stage = activation->stage;
  const dfrt_txn* predecessor = dfrt_predecessor(activation->txn);
  if (predecessor == NULL) return true;
  const dfrt_activation* before = predecessor->slots[stage->slot];
  // Under "stream", tasks that wait for one replica do not count against the shared bound, so they must not
  // pile up.
  return before != NULL && before->is_cut &&
         (before->pinned_count == 0 || stage->flow->order == DFRT_ORDER_RUN || dfrt_is_batched(stage));
}

static bool has_permit(const dfrt_stage* stage, const dfrt_txn* txn) {
  return txn->is_cancelled ||
         (txn->sequence <= stage->gate && (stage->sessions == NULL || dfrt_session_has_permit(stage, txn)) &&
          (stage->object == NULL || ((dfrt_grant*)txn->slots[stage->object->slot])->is_held));
}

static void time_out(dfrt_timer* timer) {
  dfrt_mark_activation(DFRT_CONTAINER(dfrt_activation, timer, timer));
}

// For a join with df.Align that lacks an input: whether to give up on it now. If not, sets the timer.
static bool is_late(dfrt_activation* activation) {
  dfrt_stage* stage = activation->stage;
  const int64_t timeout = dfrt_nanoseconds(stage->node->align_timeout);
  int64_t deadline = DFRT_NEVER;
  for (uint32_t input = 0; input < stage->input_count; input++) {
    const dflow_msg* head = dfrt_list_first(&activation->ports[input].queue);
    const dfrt_edge* edge = &stage->inputs[input].edge;
    if (head == NULL) continue;
    if (dfrt_gauge_cached(dfrt_gauge_of(edge, activation->txn)) > edge->capacity) return true;
    activation->is_evicted |=
        stage->awaiting.count > edge->capacity && stage->awaiting.head == &activation->link;
    if (activation->is_evicted) return true;
    if (timeout != DFRT_NEVER && head->arrived + timeout < deadline) deadline = head->arrived + timeout;
  }
  if (deadline <= stage->flow->timers.clock) return true;
  dfrt_timer_set(&stage->flow->timers, &activation->timer, deadline, time_out);
  return false;
}

static dfrt_need_kind need_of(dfrt_activation* activation, const dfrt_edge** obstacle) {
  const dfrt_stage* stage = activation->stage;
  const dfrt_txn* txn = activation->txn;
  if (activation->is_cut) return DFRT_ALL_CUT;
  if (activation->is_closing)
    return txn->is_cancelled || dfrt_others_have_passed(activation) ? DFRT_NEEDS_NOTHING : DFRT_NEEDS_PERMIT;
  if (!activation->has_turn && !(activation->has_turn = has_turn(activation))) return DFRT_NEEDS_TURN;

  bool has_any = false, lacks_any = false, has_marks = false;
  for (const dfrt_port* port = activation->ports; port < activation->ports + stage->input_count; port++) {
    const dflow_msg* head = dfrt_list_first(&port->queue);
    has_any |= head != NULL;
    lacks_any |= head == NULL && !port->has_ended;
    has_marks |= head != NULL && (head->marks & DFRT_MARK_EMPTY);
  }
  // A session that is to be closed here makes the activation before any message does. Until one comes, it
  // must not count as waiting in a join's cache, or for a permit.
  if (!has_any && !activation->has_begun) return DFRT_NEEDS_INPUT;
  if (!has_permit(stage, txn)) return DFRT_NEEDS_PERMIT;
  // What comes for a failed transaction is only thrown away, so it needs no partner.
  const bool is_lost = activation->has_failed || txn->is_cancelled;
  if (lacks_any && !(is_lost ? has_any
                             : (stage->inputs->edge.may_give_up && is_late(activation)) ||
                                   dfrt_due_deadline(activation) != NULL))
    return stage->input_count > 1 ? DFRT_NEEDS_PARTNER : DFRT_NEEDS_INPUT;
  if (dfrt_gauge_of(&stage->inputs->edge, txn)->tasks >= stage->max_tasks) return DFRT_NEEDS_SLOT;
  if ((*obstacle = dfrt_own_obstacle(stage, txn)) != NULL) return DFRT_NEEDS_ROOM;
  const bool has_code = !dfrt_is_built_in(stage->kind);
  return has_code && !is_lost && !lacks_any && !has_marks ? DFRT_NEEDS_REPLICA : DFRT_NEEDS_NOTHING;
}

static dfrt_list* list_for(dfrt_stage* stage, dfrt_need_kind need) {
  switch (need) {
    case DFRT_NEEDS_REPLICA:
      return &stage->ready;
    case DFRT_NEEDS_NOTHING:
      return &stage->passing;
    case DFRT_NEEDS_PARTNER:
      return &stage->awaiting;
    case DFRT_NEEDS_PERMIT:
    case DFRT_NEEDS_SLOT:
    case DFRT_NEEDS_ROOM:
      return &stage->blocked;
    default:
      return NULL;
  }
}

static void stop_waiting(dfrt_activation* activation) {
  if (activation->waiting_in != NULL) *activation->waiting_in = NULL;
  activation->waiting_in = NULL;
}

DFRT_NOINLINE void dfrt_activation_update(dfrt_activation* activation) {
  if (activation == NULL) return;
  dfrt_stage* stage = activation->stage;
  const dfrt_txn* txn = activation->txn;
  const dfrt_edge* obstacle = NULL;
  const dfrt_need_kind need = need_of(activation, &obstacle);
  stop_waiting(activation);
  if (need == DFRT_NEEDS_ROOM) {
    activation->waiting_in = &dfrt_gauge_of(obstacle, txn)->sender;
  } else if (need != DFRT_NEEDS_TURN && need < DFRT_NEEDS_ROOM) {
    activation->waiting_in = &dfrt_gauge_of(&stage->inputs->edge, txn)->reader;
  }
  if (activation->waiting_in != NULL) *activation->waiting_in = activation;

  dfrt_list* list = list_for(stage, need);
  const bool has_changed = need != activation->need;
  activation->need = need;
  if (list != activation->list) {
    DFRT_MOVE_TO(activation, list);
    dfrt_mark_stage(stage);
  }
  if (has_changed && (need == DFRT_NEEDS_PARTNER || need == DFRT_NEEDS_PERMIT))
    dfrt_wake_held_senders(activation);
}

void dfrt_activation_abandon(dfrt_activation* activation) {
  dfrt_stage* stage = activation->stage;
  dfrt_gauge* gauge = dfrt_gauge_of(&stage->inputs->edge, activation->txn);
  for (dfrt_task* task; (task = activation->first_task) != NULL; gauge->tasks--) {
    activation->first_task = task->next_task;
    if (task->phase == DFRT_RUNNING) {
      dfrt_note_setback(task);
      task->activation = NULL;
      task->is_abandoned = true;
      stage->flow->abandoned_tasks += !task->is_overdue;
      continue;
    }
    if (task->phase == DFRT_WAITING) dfrt_task_dequeue(task);
    dfrt_task_free(task);
  }
  if (activation->is_cut && !activation->keeps_slot) gauge->tasks++;
  activation->keeps_slot = activation->is_cut;
  activation->has_failed |= activation->is_cut;
  activation->is_abandoned = true;
  dfrt_mark_activation(gauge->reader);
  dfrt_mark_stage(stage);
}

void dfrt_activation_free(dfrt_activation* activation) {
  dfrt_stage* stage = activation->stage;
  dfrt_flow* flow = stage->flow;
  stop_waiting(activation);
  DFRT_MOVE_TO(activation, NULL);
  dfrt_timer_cancel(&flow->timers, &activation->timer);
  dfrt_gauge_of(&stage->inputs->edge, activation->txn)->tasks -= activation->keeps_slot;
  for (dfrt_port* port = activation->ports; port < activation->ports + stage->input_count; port++) {
    dfrt_discard_all(flow, &port->queue);
    dfrt_msg_release(port->whole);
  }
  for (uint32_t output = 0; output < stage->desc->output_count; output++)
    dfrt_discard_all(flow, &activation->outputs[output].unsorted);
  dfrt_discard_all(flow, &activation->gathered);
  if (activation->ending.count > 0) dfrt_sessions_keep(activation);
  activation->txn->slots[stage->slot] = &dfrt_passed;
  if (activation->home->count < DFRT_CACHED_TRANSACTIONS) {
    dfrt_list_prepend(activation->home, activation);
  } else {
    free(activation);
  }
}
