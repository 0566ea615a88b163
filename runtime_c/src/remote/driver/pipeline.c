// Pipelined calls: plain calls and batches that are sent to an executor before the earlier ones have
// returned.
//
// Waiting for each reply would cost two context switches a message. So no thread waits: the I/O thread
// collects replies and sends more calls. A call that was sent can be revoked until it begins, so timeouts,
// cancellations and suspension mean what they do on a thread.
#include "remote/driver/driver.h"

// A call from the driver must not overtake those that another executor has forwarded.
static bool is_open_to_driver(const dfrt_replica* replica) {
  return !replica->is_down && replica->channel->hops.count == 0;
}

static bool can_send(const dfrt_processor* processor) {
  const dfrt_replica* replica = processor->replica;
  const dfrt_stage* stage = processor->stage;
  if (replica->is_down || !dfrt_stage_has_work(stage, replica->place) || !dfrt_has_credit(replica))
    return false;
  const dfrt_task* next = dfrt_stage_next_task(stage, replica->place);
  // A short batch waits until the replica is free, as on a thread, since more may join it meanwhile.
  if (dfrt_is_batched(stage) && replica->calls_ahead > 0 &&
      (replica->channel->is_draining || !dfrt_batch_is_full(next)))
    return false;
  if (next != NULL && (next->place != DFRT_ANY_PLACE || stage->chain_head != NULL))
    return is_open_to_driver(replica);
  // A replica with calls in flight leaves the next call to one that has none.
  return !dfrt_has_idle_sibling(replica) && (stage->follower == NULL || !dfrt_chain_is_draining(stage));
}

bool dfrt_pipeline_has_work(const dfrt_replica* replica) {
  const dfrt_processor* processor = replica->processors;
  if (replica->is_stepping) return dfrt_steps_have_work(replica);
  return processor->task != NULL || dfrt_calls_have_reply(processor->replica->channel) || can_send(processor);
}

// Ends the processor's task or batch, which has its outputs or a fault.
static void conclude(dfrt_processor* processor, bool is_packed) {
  const dfrt_task* task = processor->task;
  const bool has_faulted = task->fault.code != DFLOW_OK || task->status != DFLOW_STATUS_OK;
  if (task->member_count > 0) {
    dfrt_processor_conclude_batch(processor, has_faulted ? DFRT_FAULTED : DFRT_RETURNED, is_packed);
  } else {
    dfrt_processor_conclude(processor, has_faulted);
  }
}

static void collect(dfrt_processor* processor) {
  dfrt_replica* replica = processor->replica;
  dfrt_channel* channel = replica->channel;
  dfrt_slot* slot = dfrt_calls_collect(channel);
  dfrt_task* task = slot->task;
  const dfrt_record_kind kind = slot->reply.kind;
  const bool was_suspended = slot->was_suspended;
  channel->is_draining = --replica->calls_ahead > 0 &&
                         (channel->is_draining || kind != DFRT_REPLY || slot->reply.record.ends_credit);
  if (task == NULL) {
    dfrt_reply_clear(&slot->reply);
    return;
  }
  if (kind != DFRT_NOT_BEGUN && kind != DFRT_SKIPPED) {
    replica->calls += !task->is_closer;
    dfrt_note_call_time(channel, slot->reply.record.span.elapsed);
    dfrt_reply_apply(&slot->reply, task);
    task->status = slot->reply.record.status;
  }
  // This may free the slot.
  if (slot->forwarded != NULL) dfrt_forwarded_advance(slot);
  // The unwanted members of a batch are dismissed when it is taken again.
  if (kind == DFRT_NOT_BEGUN || (kind == DFRT_SKIPPED && task->member_count > 0)) {
    dfrt_call_put_back(task, true);
  } else if (kind == DFRT_SKIPPED) {
    dfrt_task_dismiss(task, was_suspended);
  } else {
    if (task->has_raised) dfrt_call_note_exception(task);
    processor->task = task;
    conclude(processor, true);
  }
}

static bool is_packed(const dfrt_task* task) {
  return task->member_count == 0 ||
         (task->own_lead != NULL && task->arguments[task->stage->input_count - 1] != NULL);
}

static bool pack(dfrt_task* batch) { return dfrt_members_create(batch) && dfrt_batch_pack(batch); }

static bool is_quick_to_pack(dfrt_task* batch) {
  uint64_t size = 0;
  DFRT_EACH_SERVED(member, batch) {
    for (uint32_t index = 0; index < member->argument_count; index++)
      size += member->arguments[index]->payload.size;
  }
  return size <= DFRT_QUICK_BATCH_BYTES || batch->replica->desc->is_cross_host;
}

// Packs a batch, if that is quick.
static bool is_ready_to_send(dfrt_task* task) {
  if (task->member_count > 0 && !is_quick_to_pack(task)) return false;
  if (task->member_count > 0 && !pack(task)) return true;
  for (uint32_t index = 0; index < task->argument_count; index++) {
    if (!dfrt_is_portable(task->replica, task->arguments[index], false)) return false;
  }
  return true;
}

static void make_portable(dfrt_task* task, dfrt_worker* worker) {
  dfrt_begin_call(worker, task->replica, task, false);
  bool is_sound = is_packed(task) || pack(task);
  for (uint32_t index = 0; is_sound && index < task->argument_count; index++)
    is_sound = dfrt_make_portable(worker, task->replica, task->arguments[index], false);
  dfrt_worker_end_call(worker);
}

// Checks the task again, because make_portable() releases the lock.
static void send(dfrt_processor* processor) {
  dfrt_replica* replica = processor->replica;
  dfrt_task* task = processor->task;
  // Only the replies to a session's earlier calls tell whether its object is in this executor.
  const bool is_early = task->session != NULL && dfrt_calls_have_reply(replica->channel);
  if (task->fault.code == DFLOW_OK &&
      (!is_open_to_driver(replica) || is_early || dfrt_call_is_unwanted(task))) {
    dfrt_call_put_back(task, true);
  } else if (task->fault.code != DFLOW_OK || !dfrt_calls_send(task)) {
    if (!replica->flow->is_stopping) conclude(processor, is_packed(task));
    return;
  } else {
    if (replica->calls_ahead++ == 0) processor->entered_at = dfrt_coarse_now();
    processor->stage->last_replica = replica->place;
  }
  processor->task = NULL;
}

static void advance(dfrt_replica* replica, dfrt_worker* worker) {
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
    } else if ((processor->task = task) != NULL && !flow->is_stopping && is_ready_to_send(task)) {
      send(processor);
    }
  }
  if (channel->executor != NULL) dfrt_lane_flush(channel, channel->lanes);
  if (replica->desc->is_cross_host && !flow->is_stopping) dfrt_credit_update(replica);
  dfrt_recall_watch(channel);
}

void dfrt_pipeline_step(dfrt_replica* replica, dfrt_worker* worker) {
  (replica->is_stepping ? dfrt_steps_advance : advance)(replica, worker);
}

void dfrt_manager_wake(dfrt_executor_manager* manager) {
  if (!manager->is_driven) dfrt_wake_io_thread(manager);
}

void dfrt_pipeline_schedule(dfrt_replica* replica) {
  dfrt_executor_manager* manager = dfrt_manager_of(replica->flow);
  if (replica->is_stepping && dfrt_steps_need_worker(replica)) {
    if (replica->own_worker->is_idle) dfrt_worker_wake(replica->own_worker);
    return;
  }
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
