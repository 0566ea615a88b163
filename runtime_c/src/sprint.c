// A relay that keeps its books only when somebody looks, for trivial C++ calls from a source to a sink.
//
// Even a relay's bookkeeping costs several times such a call. But what it writes is undone a moment later,
// and can be seen only under the run's lock. So around each call the worker does not release the lock, but
// parks it. If it gets the lock straight back, nothing has changed and nothing was seen, and only the
// counters are kept: not even the transaction is made.
//
// Whoever else takes the lock first settles the sprint, by writing what a relay would have at that call. So
// does the worker, when a call does anything unusual. The control thread's tick is such a visitor, which is
// how a call that blocks comes to light.
#include "relay.h"

typedef struct sprint {
  dfrt_parking parking;
  dfrt_worker* worker;
  dfrt_processor* source;
  dfrt_processor* at;  // that is being called
  dfrt_task* task;     // for all but the source
  dflow_meta meta;     // of the transaction
} sprint;

// Below a filter, a node may miss the messages that are timed, and then it is not known.
static bool is_trivial(const dfrt_processor* processor) {
  const dflow_node* node = processor->node;
  return node->is_trivial && node->slow_credit == 0 &&
         node->untimed_calls < 16 * DFRT_TIMED_TRIVIAL_CALL_INTERVAL;
}

static bool may_sprint(const dfrt_processor* source, const dfrt_worker* worker) {
  // One transaction is at hand, so that settling cannot fail.
  if (dfrt_is_due_for_timing(source->node) || !is_trivial(source) || source->is_polling ||
      worker->is_in_python || worker->run->free_txns.count == 0 || !dfrt_relay_may_admit(source)) {
    return false;
  }
  const dfrt_processor* last = source;
  for (const dfrt_processor* next; (next = last->stage->relays_to) != NULL; last = next) {
    if (!is_trivial(next) || !dfrt_relay_is_idle(next)) return false;
  }
  return last->stage->desc->output_count == 0;
}

// The run has been loaded, and the stages fed, until now.
static void stop_clocks(const sprint* self) {
  const int64_t now = self->worker->now = dfrt_coarse_now();
  for (const dfrt_processor* each = self->source; (each = each->stage->relays_to) != NULL;)
    dfrt_stage_change_activity(each->stage, DFRT_LACKS_INPUT, now);
  if (--self->worker->run->live_txns == 0) dfrt_note_load(&self->source->stage->own_order);
}

static void settle(dfrt_parking* parking) {
  const sprint* self = (const sprint*)parking;
  stop_clocks(self);
  if (self->at != self->source) {
    dfrt_txn* txn = self->task->txn = dfrt_origin_create_txn(self->source->task);
    txn->meta = self->meta;
    dfrt_relay_admit(self->source, txn);
    for (const dfrt_processor* passed = self->source; (passed = passed->stage->relays_to) != self->at;)
      txn->open_count--;
    dfrt_relay_begin(self->at, self->worker, self->task);
  }
  dfrt_note_entry(self->at, self->worker);
  dfrt_worker_note_call(self->worker, true);
}

// False if the sprint has been settled meanwhile. Then the lock is not held.
static bool call(sprint* self, dfrt_processor* processor, dfrt_task* task, int32_t* status) {
  dfrt_worker* worker = self->worker;
  dfrt_lock* lock = &worker->run->lock;
  dflow_node* node = processor->node;
  self->at = processor;
  worker->calling = node;
  worker->task = task;
  node->calls++;
  node->untimed_calls++;
  const dfrt_fusion role = processor->stage->fusion;
  dfrt_park(lock, worker->tid);
  *status = dfrt_call_proc(processor->proc, task, role);
  return dfrt_unpark(lock, worker->tid);
}

typedef enum outcome { FINISHED, UNUSUAL, SETTLED } outcome;

// One transaction, from the source's call to where its message ends.
static outcome run_through(sprint* self, int32_t* status) {
  dfrt_processor* processor = self->source;
  dfrt_task *producing = processor->task, *task = self->task;
  dfrt_order* order = &processor->stage->own_order;
  self->meta.trans_id = producing->lead->meta.trans_id = order->last_trans_id + 1;
  if (!call(self, processor, producing, status)) return SETTLED;
  if (!dfrt_has_simply_returned(producing, *status) || dfrt_only_item(producing) == NULL) return UNUSUAL;
  self->meta.start_time = self->meta.end_time = dfrt_wall_time();
  for (dflow_msg* msg = dfrt_take_output(producing, &self->meta, NULL); msg != NULL;) {
    processor = processor->stage->relays_to;
    dfrt_edge_count_passage(&processor->stage->inputs->edge, msg);
    dfrt_relay_aim(task, processor, msg);
    if (!call(self, processor, task, status)) return SETTLED;
    const bool goes_on = processor->stage->relays_to != NULL && task->staged->count > 0;
    if (!dfrt_has_simply_returned(task, *status) || (goes_on && dfrt_only_output(task) == NULL))
      return UNUSUAL;
    dflow_msg* argument = msg;
    msg = goes_on ? dfrt_take_output(task, &argument->meta, argument->extras) : NULL;
    dfrt_msg_release(argument);
  }
  task->arguments[0] = NULL;
  order->last_trans_id++;
  order->run->last_sequence++;
  order->run->stats.pushed++;
  order->run->stats.finished++;
  return FINISHED;
}

DFRT_HOT dfrt_sprint_end dfrt_sprint(dfrt_processor* source, dfrt_worker* worker) {
  dfrt_run* run = worker->run;
  if (!may_sprint(source, worker)) return (dfrt_sprint_end){0};
  sprint self = {{settle}, worker, source, source, NULL, source->task->lead->meta};
  if ((self.task = dfrt_relay_create_task(source->stage->relays_to->stage)) == NULL)
    return (dfrt_sprint_end){.processor = source};
  if (run->live_txns++ == 0) dfrt_note_load(&source->stage->own_order);
  run->lock.parking = &self.parking;
  source->task->status = DFLOW_STATUS_OK;
  run->stats.sprints++;
  dfrt_arm_tick(run);

  int32_t status = DFLOW_STATUS_OK;
  outcome last = FINISHED;
  while (last == FINISHED && !dfrt_is_due_for_timing(source->node)) last = run_through(&self, &status);
  if (last == FINISHED) {
    stop_clocks(&self);
    self.at = source;
    worker->calling = NULL;
    worker->task = NULL;
  } else {
    if (last == UNUSUAL) dfrt_settle_and_unlock(&run->lock);
    self.at->weight = 0;
    dfrt_leave_code(self.at, worker);
  }
  if (self.at == source) dfrt_task_free(self.task);
  return (dfrt_sprint_end){self.at, last != FINISHED, status};
}
