// Pipelined calls: plain calls that are sent to an executor before the earlier ones have returned.
//
// Waiting for each reply would cost two context switches a message. So no thread waits: the I/O thread
// collects replies and sends more calls. A call that was sent can be revoked until it begins, so timeouts,
// cancellations and suspension mean what they do on a thread.
#include "remote/driver/driver.h"

// A replica with calls in flight leaves the next call to one that has none.
static bool has_idle_sibling(const dfrt_replica* replica) {
  for (uint32_t place = 0; replica->calls_ahead > 0 && place < replica->set->count; place++) {
    const dfrt_replica* other = &replica->set->replicas[place];
    if (other->calls_ahead == 0 && !other->is_down && other->worker == NULL &&
        other->processors->task == NULL)
      return true;
  }
  return false;
}

// A call from the driver must not overtake those that another executor has forwarded.
static bool is_open_to_driver(const dfrt_replica* replica) {
  return !replica->is_down && replica->channel->hops.count == 0;
}

static bool can_send(const dfrt_processor* processor) {
  const dfrt_replica* replica = processor->replica;
  const dfrt_stage* stage = processor->stage;
  if (replica->is_down || !dfrt_stage_has_work(stage, replica->place) || !dfrt_has_credit(replica))
    return false;
  if (dfrt_stage_next_task(stage, replica->place) != NULL) return is_open_to_driver(replica);
  return !has_idle_sibling(replica) && (stage->follower == NULL || !dfrt_chain_is_draining(stage));
}

bool dfrt_pipeline_has_work(const dfrt_replica* replica) {
  const dfrt_processor* processor = replica->processors;
  return processor->task != NULL || dfrt_calls_have_reply(processor->replica->channel) || can_send(processor);
}

static void note_call_time(dfrt_replica* replica, int64_t elapsed) {
  if (elapsed <= 0) return;
  // The estimate rises at once and falls slowly, since one that is too high costs only a context switch.
  int64_t* usual = &replica->channel->call_time;
  *usual = elapsed > *usual ? elapsed : (*usual + elapsed) / 2;
}

static void collect(dfrt_processor* processor) {
  dfrt_replica* replica = processor->replica;
  dfrt_slot* slot = dfrt_calls_collect(replica->channel);
  replica->calls_ahead--;
  dfrt_task* task = slot->task;
  const dfrt_record_kind kind = slot->reply.kind;
  const bool was_suspended = slot->was_suspended;
  if (kind != DFRT_NOT_BEGUN && kind != DFRT_SKIPPED) {
    replica->calls++;
    note_call_time(replica, slot->reply.record.span.elapsed);
    dfrt_reply_apply(&slot->reply, task);
    task->status = slot->reply.record.status;
  }
  // This may free the slot.
  if (slot->forwarded != NULL) dfrt_forwarded_advance(slot);
  if (kind == DFRT_NOT_BEGUN) {
    dfrt_task_put_back(task, replica->place);
  } else if (kind == DFRT_SKIPPED) {
    dfrt_task_dismiss(task, was_suspended);
  } else {
    if (task->has_raised) dfrt_call_note_exception(task);
    processor->task = task;
    dfrt_processor_conclude(processor, task->fault.code != DFLOW_OK || task->status != DFLOW_STATUS_OK);
  }
}

static bool is_portable(const dfrt_task* task) {
  for (uint32_t index = 0; index < task->argument_count; index++) {
    if (!dfrt_is_portable(task->replica, task->arguments[index], false)) return false;
  }
  return true;
}

static void make_portable(dfrt_task* task, dfrt_worker* worker) {
  dfrt_begin_call(worker, task->replica, task, false);
  for (uint32_t index = 0; index < task->argument_count; index++) {
    if (!dfrt_make_portable(worker, task->replica, task->arguments[index], false)) break;
  }
  dfrt_worker_end_call(worker);
}

// Checks the task again, because make_portable() releases the lock.
static void send(dfrt_processor* processor) {
  dfrt_replica* replica = processor->replica;
  dfrt_task* task = processor->task;
  const bool is_unwanted = dfrt_task_is_unwanted(task) || dfrt_replica_discards(replica, task);
  if (task->fault.code == DFLOW_OK && (!is_open_to_driver(replica) || is_unwanted)) {
    dfrt_task_put_back(task, replica->place);
  } else if (task->fault.code != DFLOW_OK || !dfrt_calls_send(task)) {
    if (!replica->flow->is_stopping) dfrt_processor_conclude(processor, true);
    return;
  } else {
    if (replica->calls_ahead++ == 0) processor->entered_at = dfrt_coarse_now();
    processor->stage->last_replica = replica->place;
  }
  processor->task = NULL;
}

void dfrt_pipeline_step(dfrt_replica* replica, dfrt_worker* worker) {
  dfrt_processor* processor = replica->processors;
  dfrt_channel* channel = replica->channel;
  dfrt_flow* flow = replica->flow;
  if (processor->task != NULL) {
    // Its arguments need pickling or copying, which must not hold up the I/O thread.
    if (worker != replica->own_worker) return;
    dfrt_schedule_other_replicas(replica);
    make_portable(processor->task, worker);
    if (!flow->is_stopping) send(processor);
  }
  // A reply means that the executor has begun its next call, if it has one.
  if (dfrt_calls_have_reply(channel)) processor->entered_at = dfrt_coarse_now();
  while (!flow->is_stopping && dfrt_calls_have_reply(channel)) collect(processor);
  for (dfrt_advance(flow); !flow->is_stopping && processor->task == NULL && can_send(processor);) {
    if (processor->stage->follower != NULL) dfrt_chain_try_to_open(processor->stage);
    dfrt_task* task = dfrt_processor_claim(processor);
    if (task != NULL && task->arguments[0] != NULL && task->arguments[0]->hop != NULL) {
      dfrt_hop_attach(task);
    } else if ((processor->task = task) != NULL && !flow->is_stopping && is_portable(task)) {
      send(processor);
    }
  }
  if (channel->executor != NULL) dfrt_lane_flush(channel, channel->lanes);
  if (replica->desc->is_cross_host && !flow->is_stopping) dfrt_credit_update(replica);
}

void dfrt_manager_wake(dfrt_executor_manager* manager) {
  if (manager->is_driven) return;
  atomic_store(&manager->is_woken, true);
  dfrt_doorbell_ring(dfrt_io_doorbell(manager));
}

void dfrt_pipeline_schedule(dfrt_replica* replica) {
  dfrt_executor_manager* manager = dfrt_manager_of(replica->flow);
  dfrt_runnable_enlist(&replica->runnable, &manager->ready, false);
  dfrt_manager_wake(manager);
}

void dfrt_manager_drive(dfrt_run* run) {
  dfrt_executor_manager* manager = run->manager;
  manager->is_driven = true;
  for (dfrt_replica* replica;
       !manager->flow->is_stopping && (replica = dfrt_list_first(&manager->ready)) != NULL;) {
    dfrt_runnable_withdraw(&replica->runnable);
    if (replica->worker == NULL) dfrt_step(manager->io_thread, replica->processors);
  }
  manager->is_driven = false;
  if (manager->flow->is_stopping) dfrt_manager_wake(manager);
}
