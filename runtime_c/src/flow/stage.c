// What a stage offers its replicas: they take its tasks, run them in any order, and give them back.
#include "flow/internal.h"
#include "flow/subscription.h"

static void enqueue(dfrt_task* task) {
  if (task != NULL) dfrt_task_enqueue(task);
}

// The first activation of the list. A sender's room is looked at again here, since it may have gone since it
// was filed.
static dfrt_activation* first_of(dfrt_list* list) {
  for (dfrt_activation* first; (first = dfrt_list_first(list)) != NULL;) {
    const bool may_be_stale = first->txn->is_cancelled || first->has_failed ||
                              first->stage->gate != DFRT_OPEN_GATE || first->need == DFRT_NEEDS_NOTHING;
    if (may_be_stale || dfrt_own_obstacle(first->stage, first->txn) != NULL ||
        dfrt_gauge_of(&first->stage->inputs->edge, first->txn)->tasks >= first->stage->max_tasks)
      dfrt_activation_update(first);
    if (first->list == list) return first;
  }
  return NULL;
}

static void wake_for_linger(dfrt_stage* stage, const dfrt_list* waiting) {
  const dfrt_task* first = dfrt_list_first(waiting);
  if (first != NULL && first->linger_until > stage->flow->timers.clock)
    dfrt_stage_wake_by(stage, first->linger_until);
}

void dfrt_stage_advance(dfrt_stage* stage) {
  const bool is_batched = dfrt_is_batched(stage);
  while (stage->passing.count + (is_batched ? stage->ready.count : 0) > 0 && !stage->flow->is_stopping &&
         dfrt_shared_obstacle(stage) == NULL) {
    dfrt_activation* next = first_of(&stage->passing);
    if (next == NULL && is_batched && dfrt_batch_has_space(stage)) next = first_of(&stage->ready);
    if (next == NULL && stage->passing.count == 0) break;
    if (next != NULL) enqueue(dfrt_cut(next));
  }
  // Under "none", a join's cache counts the transactions that wait, so the oldest may have to give up.
  while (stage->awaiting.count > stage->inputs->edge.capacity && stage->inputs->edge.may_give_up) {
    dfrt_activation* oldest = dfrt_list_first(&stage->awaiting);
    dfrt_activation_update(oldest);
    if (oldest->list == &stage->awaiting) break;
  }
  if (!is_batched || stage->waiting_count == 0) return;
  wake_for_linger(stage, &stage->waiting);
  for (uint32_t place = 0; place < stage->replica_count; place++)
    wake_for_linger(stage, &stage->pinned[place]);
}

dfrt_task* dfrt_stage_next_task(const dfrt_stage* stage, uint32_t place) {
  if (stage->waiting_count == 0) return NULL;
  dfrt_task *any = dfrt_list_first(&stage->waiting), *own = dfrt_list_first(&stage->pinned[place]);
  return own == NULL || (any != NULL && any->serial < own->serial) ? any : own;
}

const dfrt_txn* dfrt_stage_next_txn(const dfrt_stage* stage, uint32_t place) {
  const dfrt_task* task = dfrt_stage_next_task(stage, place);
  const dfrt_activation* first = dfrt_list_first(&stage->ready);
  return task != NULL ? task->txn : first != NULL ? first->txn : NULL;
}

// Under the other orders, a waiting task must not keep those behind it waiting for its own transaction's
// room.
static bool may_start(const dfrt_task* task) {
  const dfrt_stage* stage = task->stage;
  return (stage->flow->order != DFRT_ORDER_RUN || dfrt_own_obstacle(stage, task->txn) == NULL) &&
         (!dfrt_is_batched(stage) || dfrt_batch_is_ready(task));
}

void dfrt_stage_update_slots(dfrt_stage* stage) {
  DFRT_EACH(dfrt_activation, activation, &stage->blocked) {
    if (activation->need == DFRT_NEEDS_SLOT) dfrt_mark_activation(activation);
  }
}

bool dfrt_stage_has_room(const dfrt_stage* stage) { return dfrt_shared_obstacle(stage) == NULL; }

bool dfrt_stage_has_work(const dfrt_stage* stage, uint32_t place) {
  const dfrt_task* task = dfrt_stage_next_task(stage, place);
  return (task != NULL ? may_start(task) : stage->ready.count > 0 && !dfrt_is_batched(stage)) &&
         dfrt_shared_obstacle(stage) == NULL;
}

// A caller on another core has written the transactions that queue at a first stage. Each of them leads to an
// activation, a message and a buffer, and a pointer can be followed only once its line has come. So each task
// fetches one more of those for each of the next four.
DFRT_NOINLINE static void prefetch_followers(const dfrt_stage* stage, const dfrt_txn* txn) {
  for (int distance = 1; distance <= 3; distance++) {
    txn = (const dfrt_txn*)txn->link.next;
    const dfrt_activation* activation = dfrt_activation_at(stage, txn);
    if (activation == NULL) return;
    if (distance == 3) {
      dfrt_prefetch(activation, sizeof *activation + sizeof(dfrt_port));
      dfrt_prefetch(txn->link.next, sizeof *txn);
      return;
    }
    const dflow_msg* msg = dfrt_list_first(&activation->ports->queue);
    if (distance == 2) dfrt_prefetch(msg, DFRT_MSG_HOT_BYTES);
    if (distance == 1 && msg != NULL) dfrt_prefetch(msg->buffer, sizeof(dfrt_buffer));
  }
}

dfrt_task* dfrt_stage_take(dfrt_stage* stage, uint32_t place) {
  dfrt_task* task = NULL;
  while (task == NULL && !stage->flow->is_stopping && dfrt_stage_has_work(stage, place)) {
    if ((task = dfrt_stage_next_task(stage, place)) == NULL) {
      dfrt_activation* first = first_of(&stage->ready);
      if (first != NULL && first->txn->link.next != NULL && stage->inputs->edge.stream->sender == NULL)
        prefetch_followers(stage, first->txn);
      task = first != NULL ? dfrt_cut(first) : NULL;
    } else if (dfrt_is_batched(stage)) {
      task = dfrt_batch_collect(task);
    } else {
      dfrt_task_dequeue(task);
    }
  }
  if (task == NULL) return NULL;
  DFRT_MOVE_TO(task, &stage->running);
  dfrt_mark_stage(stage);
  return task;
}

bool dfrt_task_is_unwanted(const dfrt_task* task) {
  const dfrt_txn* txn = task->txn;
  const dfrt_activation* activation = task->activation;
  if (activation == NULL || txn->is_cancelled) return true;
  if (task->is_closer) return false;
  if (txn->is_raised && task->stage->input_count > 1) return true;
  // A generator's transaction may have failed further down, where its remaining items would only be
  // discarded.
  return (activation->failed_serial != 0 && task->serial > activation->failed_serial) ||
         (txn->failure != NULL && task->has_yielded);
}

// What the call has staged inherits its metadata, and becomes ready to be published.
static void commit(dfrt_task* task) {
  for (uint32_t index = 0; index < task->stage->desc->output_count; index++) {
    for (dflow_msg* msg; (msg = dfrt_list_pop(&task->staged[index])) != NULL;) {
      dfrt_msg_inherit(msg, &task->lead->meta, task->lead->extras);
      dfrt_list_append(&task->ready[index], msg);
    }
  }
  dfrt_mark_activation(task->activation);
}

void dfrt_task_yield(dfrt_task* task) {
  dfrt_flow* flow = task->stage->flow;
  // Each yield uses up one label on every output, so an output that it skips gets a gap.
  for (uint32_t index = 0; index < task->stage->desc->output_count; index++) {
    dflow_msg* gap =
        task->staged[index].count == 0 ? dfrt_need(flow, dfrt_msg_create(flow->pool, DFLOW_MSG_NONE)) : NULL;
    if (gap == NULL) continue;
    gap->marks = DFRT_MARK_SKIP;
    dfrt_list_append(&task->staged[index], gap);
  }
  commit(task);
}

static bool is_free_of(const dfrt_task* task, const dfrt_txn* other) {
  return other->gauges != task->txn->gauges && dfrt_own_obstacle(task->stage, other) == NULL;
}

bool dfrt_stage_is_contended(const dfrt_stage* stage) {
  const bool has_pinned = stage->waiting_count > stage->waiting.count;
  return stage->flow->order != DFRT_ORDER_RUN &&
         (has_pinned || (stage->ready.count > 0 && dfrt_runs_all_it_can(stage)));
}

// Whether a transaction that is not behind the task's own is waiting for nothing but its replica.
static bool is_in_demand(const dfrt_task* task) {
  const dfrt_stage* stage = task->stage;
  if (!dfrt_stage_is_contended(stage)) return false;
  DFRT_EACH(dfrt_task, other, &stage->pinned[task->place != DFRT_ANY_PLACE ? task->place : 0]) {
    if (task->place != DFRT_ANY_PLACE && is_free_of(task, other->txn)) return true;
  }
  if (!dfrt_runs_all_it_can(stage)) return false;
  DFRT_EACH(dfrt_activation, other, &stage->ready) {
    if (is_free_of(task, other->txn)) return true;
  }
  return false;
}

// A generator holds its replica until it ends. So that a stall further down does not stop other streams
// here, it may make some items beyond its bounds while they are waiting, in the hope of ending.
static bool may_overrun(const dfrt_task* task) {
  if (!is_in_demand(task)) return false;
  const dfrt_stage* stage = task->stage;
  const uint64_t budget = stage->flow->graph->memory_limit / DFRT_MEMORY_AHEAD_DIVISOR;
  DFRT_EACH_OUTPUT_EDGE(edge, stage) {
    const dfrt_stream* out = edge->stream;
    const dflow_msg* held = dfrt_list_first(&task->ready[out - stage->outputs]);
    const uint64_t size = held != NULL ? held->payload.size : out->bytes / dfrt_larger(out->messages, 1);
    // An edge wakes its sender only while it has no room, so only then may its load be what stops this.
    const bool has_room = dfrt_edge_has_room(edge, task->txn->gauges, task->txn, 0);
    const uint64_t count =
        task->ready[out - stage->outputs].count + (has_room ? 0 : dfrt_own_load(edge, task->txn));
    if (count >= DFRT_MAX_OVERRUN || count * (sizeof *held + size) >= budget || edge->is_tight) return false;
  }
  return true;
}

// A generator that is behind another task cannot publish yet, so it may make only a queue's worth of items.
static bool may_hold_more(const dfrt_task* task) {
  for (uint32_t index = 0; index < task->stage->desc->output_count; index++) {
    if (task->ready[index].count >= task->stage->desc->queue_depth) return false;
  }
  return true;
}

DFRT_NOINLINE bool dfrt_task_may_resume(const dfrt_task* task) {
  const dfrt_stage* stage = task->stage;
  if (dfrt_task_is_unwanted(task)) return true;
  const bool has_room = dfrt_own_obstacle(stage, task->txn) == NULL && may_hold_more(task);
  return (has_room || may_overrun(task)) && dfrt_shared_obstacle(stage) == NULL;
}

dfrt_subscription* dfrt_news_first_with_room(dfrt_news* news) {
  for (dfrt_subscription* subscription; (subscription = dfrt_list_first(&news->openings)) != NULL;) {
    const dfrt_task* task = subscription->task;
    const dfrt_edge* obstacle = NULL;
    if (dfrt_task_is_unwanted(task)) return subscription;
    // One that has made all that it may before it can publish gets news when its activation publishes.
    if (may_hold_more(task) && (obstacle = dfrt_own_obstacle(task->stage, task->txn)) == NULL)
      return dfrt_shared_obstacle(task->stage) == NULL ? subscription : NULL;
    DFRT_MOVE_TO(subscription, obstacle != NULL ? &dfrt_gauge_of(obstacle, task->txn)->paused : NULL);
  }
  return NULL;
}

void dfrt_post_late_failure(const dfrt_task* task, dfrt_failure* failure) {
  // A cancelled transaction's caller has had its answer, so such a failure is only logged.
  bool is_excused = task->txn != NULL ? task->txn->is_cancelled : task->member_count > 0;
  for (const dfrt_task* member = task; task->member_count > 0 && (member = member->next_member) != NULL;)
    is_excused &= member->txn->is_cancelled;
  dfrt_post_failure(task->stage->flow, is_excused ? DFRT_EVENT_NOTICE : DFRT_EVENT_UNSEEN, failure);
}

// Nothing that comes after a failed task goes out, so that no stage below takes the hole for a skipped
// message.
static void cut_off(dfrt_task* task) {
  dfrt_activation* activation = task->activation;
  activation->has_failed = true;
  if (activation->failed_serial == 0 || task->serial < activation->failed_serial)
    activation->failed_serial = task->serial;
  if (task->next_task != NULL) dfrt_flow_revoke(task->stage->flow);
  dfrt_task_discard_staged(task);
}

void dfrt_task_complete(dfrt_task* task, dfrt_failure* failure) {
  if (task->session != NULL) failure = dfrt_session_end_call(task, failure);
  if (task->activation == NULL) {
    if (failure != NULL && !dfrt_is_drop(failure->code)) {
      dfrt_post_late_failure(task, failure);
    } else {
      dfrt_failure_release(failure);
    }
    dfrt_task_free(task);
    return;
  }
  if (failure != NULL) {
    cut_off(task);
    dfrt_txn_fail(task->txn, failure);
  }
  commit(task);
  DFRT_MOVE_TO(task, NULL);
  task->phase = DFRT_DONE;
  // Before anything is sent, so that the next reader of a buffer that was passed on finds it private.
  dfrt_task_release_arguments(task);
  dfrt_mark_stage(task->stage);
}

void dfrt_task_give_up(dfrt_task* task) {
  if (task->activation != NULL) cut_off(task);
  dfrt_task_complete(task, NULL);
}

void dfrt_task_put_back(dfrt_task* task, uint32_t place) {
  if (task->activation == NULL) {
    dfrt_task_free(task);
    return;
  }
  task->place = task->stage->replica_count > 1 ? place : DFRT_ANY_PLACE;
  task->linger_until = 0;
  task->incarnation = 0;
  // A join may have held another sender back because this call was under way.
  DFRT_EACH_STAGE(stage, task->stage->flow) {
    if (stage->domain == task->txn->domain) dfrt_wake_held_senders(dfrt_activation_at(stage, task->txn));
  }
  dfrt_task_enqueue(task);
}

void dfrt_set_gates(dfrt_stage* first_of_node, bool is_closed) {
  for (dfrt_stage* stage = first_of_node; stage != NULL; stage = stage->next_of_node) {
    stage->gate = is_closed ? 0 : DFRT_OPEN_GATE;
    for (const dfrt_stage* other = first_of_node; is_closed && other != NULL; other = other->next_of_node) {
      if (other->domain == stage->domain) stage->gate = dfrt_larger(stage->gate, other->last_sequence);
    }
    const dfrt_list* const lists[] = {&stage->blocked, &stage->ready, &stage->passing, &stage->awaiting};
    for (size_t index = 0; index < sizeof lists / sizeof *lists; index++) {
      DFRT_EACH(dfrt_activation, activation, lists[index]) dfrt_mark_activation(activation);
    }
    dfrt_mark_stage(stage);
  }
  // A join may have held another sender back because these gates were open.
  if (is_closed && first_of_node != NULL) dfrt_mark_everything(first_of_node->flow);
}

void dfrt_move_gates(dfrt_flow* flow) {
  bool is_busy_above = false;
  for (const dfrt_domain* domain = flow->domains; domain != NULL; domain = domain->next_of_flow) {
    bool is_busy = false;
    DFRT_EACH_STAGE(stage, flow) {
      if (stage->domain != domain || stage->gate == DFRT_OPEN_GATE) continue;
      if (is_busy_above && stage->gate < flow->last_sequence) {
        stage->gate = flow->last_sequence;
        DFRT_EACH(dfrt_activation, activation, &stage->blocked) dfrt_mark_activation(activation);
      }
      is_busy |= !dfrt_stage_is_drained(stage);
    }
    is_busy_above |= is_busy;
  }
}

bool dfrt_stage_is_drained(const dfrt_stage* stage) {
  DFRT_EACH(dfrt_txn, txn, &stage->domain->open) {
    if (txn->sequence > stage->gate) break;
    if (!dfrt_has_passed(stage, txn)) return false;
  }
  return stage->running.count == 0;
}
