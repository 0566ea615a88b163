// Plain calls that are sent to an executor ahead of their turn.
//
// Waiting for each reply would cost two switches of process a message. So the node has a window of calls
// under way, and no thread waits for them: the pump collects the replies and sends more. A call that was sent
// can still be revoked until it begins, so timeouts, cancellations and suspension mean what they do on a
// thread.
#include "remote/driver/chain.h"

uint64_t dfrt_pipeline_window(const dfrt_replica* replica) {
  const dfrt_channel* channel = replica->channel;
  // Until one has returned, nothing is known of what they give.
  if (!channel->has_answered) return 1;
  uint64_t window = dfrt_smaller(replica->processors->desc->queue_depth, channel->slot_mask + 1);
  // On another host, its next call must be there before the driver hears of the last.
  const uint64_t least = replica->desc->is_distant ? 2 : 1;
  if (replica->set->count > 1)
    window = dfrt_smaller(window, least + DFRT_WORK_AHEAD_NS / (uint64_t)(channel->call_time + 1));
  const uint64_t size = channel->input_size + channel->output_size;
  if (size <= DFRT_INLINE_BYTES) return window;
  if (replica->desc->is_distant) window = dfrt_smaller(window, least + DFRT_REMOTE_AHEAD_BYTES / size);
  return dfrt_smaller(window, 1 + replica->run->graph->memory_limit / DFRT_MEMORY_AHEAD_DIVISOR / size);
}

static bool has_credit(const dfrt_replica* replica) {
  if (replica->desc->is_distant) return dfrt_chain_has_credit(replica);
  return replica->calls_ahead == 0 || replica->calls_ahead < dfrt_pipeline_window(replica);
}

// A replica with calls under way leaves the next to one that has none.
static bool has_idle_rival(const dfrt_replica* replica) {
  for (uint32_t place = 0; replica->calls_ahead > 0 && place < replica->set->count; place++) {
    const dfrt_replica* other = &replica->set->replicas[place];
    if (other->calls_ahead == 0 && !other->is_down && other->worker == NULL &&
        other->processors->task == NULL)
      return true;
  }
  return false;
}

// A call from the driver must not overtake those that are on their way from another executor.
static bool is_open_to_driver(const dfrt_replica* replica) {
  return !replica->is_down && replica->channel->hops.count == 0;
}

static bool can_send(const dfrt_processor* processor) {
  const dfrt_replica* replica = processor->replica;
  const dfrt_stage* stage = processor->stage;
  if (replica->is_down || stage->held_count > 0 || !has_credit(replica)) return false;
  if (dfrt_stage_next_task(stage, replica) != NULL) return is_open_to_driver(replica);
  return dfrt_stage_can_prepare(stage) && !has_idle_rival(replica) &&
         (stage->follower == NULL || !dfrt_chain_is_draining(stage));
}

static bool has_reply(const dfrt_channel* channel) {
  const dfrt_hop* hop = dfrt_list_first(&channel->hops);
  return channel->collected < channel->answered || (hop != NULL && hop->has_reply);
}

bool dfrt_pipeline_has_work(const dfrt_processor* processor) {
  return processor->task != NULL || has_reply(processor->replica->channel) || can_send(processor);
}

static void put_back(dfrt_task* task) {
  task->phase = DFRT_WAITING;
  task->stage->waiting_tasks++;
}

static void note_call_time(dfrt_replica* replica, int64_t elapsed) {
  if (elapsed <= 0) return;
  // Quick to rise, since a wrong guess that way only costs a switch.
  int64_t* usual = &replica->channel->call_time;
  *usual = elapsed > *usual ? elapsed : (*usual + elapsed) / 2;
}

static dfrt_slot* take_answered(dfrt_channel* channel) {
  channel->replica->calls_ahead--;
  if (channel->collected == channel->answered) return &((dfrt_hop*)dfrt_list_pop(&channel->hops))->slot;
  if (channel->collected + 1 == channel->sent)
    dfrt_list_remove(&channel->replica->run->manager->busy_channels, channel);
  return dfrt_slot_of(channel, channel->collected++);
}

static void collect(dfrt_processor* processor) {
  dfrt_replica* replica = processor->replica;
  dfrt_slot* slot = take_answered(replica->channel);
  dfrt_task* task = slot->task;
  const dfrt_record_kind kind = slot->reply.kind;
  const bool was_suspended = slot->was_suspended;
  if (kind != DFRT_NOT_BEGUN && kind != DFRT_SKIPPED) {
    replica->calls++;
    note_call_time(replica, slot->reply.record.span.elapsed);
    dfrt_reply_apply(&slot->reply, task);
    task->status = slot->reply.record.status;
  }
  // That may free the slot.
  if (slot->forwarded != NULL) dfrt_forwarded_advance(slot);
  if (kind == DFRT_NOT_BEGUN) {
    put_back(task);
  } else if (kind == DFRT_SKIPPED) {
    dfrt_task_dismiss(task, was_suspended);
  } else {
    if (task->has_raised) dfrt_call_note_exception(task);
    processor->task = task;
    dfrt_processor_conclude(processor, replica->fault.code != DFLOW_OK || task->status != DFLOW_STATUS_OK);
  }
}

static bool is_portable(const dfrt_task* task) {
  for (uint32_t index = 0; index < task->argument_count; index++) {
    if (!dfrt_is_portable(task->replica, task->arguments[index], false)) return false;
  }
  return true;
}

static void make_portable(dfrt_task* task, dfrt_worker* worker) {
  dfrt_worker_begin_call(worker, task->replica, task, false);
  for (uint32_t index = 0; index < task->argument_count; index++) {
    if (!dfrt_make_portable(worker, task->replica, task->arguments[index], false)) break;
  }
  dfrt_worker_end_call(worker);
}

static bool put_call(dfrt_task* task) {
  dfrt_run* run = task->replica->run;
  dfrt_channel* channel = task->replica->channel;
  dfrt_call_record record = {.tag.id = ++run->manager->last_call_id,
                             .claim = channel->sent % DFRT_MAX_CALLS_AHEAD,
                             .sequence = task->txn->sequence};
  dfrt_slot* slot = dfrt_slot_of(channel, channel->sent);
  slot->task = task;
  slot->id = record.tag.id;
  slot->was_suspended = slot->is_revoked = false;
  slot->forwarded = task->stage->is_chain_open ? dfrt_forwarded_begin(task, &record.tag) : NULL;
  if (run->is_stopping) return false;
  if (dfrt_lane_put_call(channel, channel->lanes, task, record, slot->forwarded)) return true;
  slot->reply.kind = DFRT_NOT_BEGUN;
  if (slot->forwarded != NULL) dfrt_forwarded_advance(slot);
  return false;
}

// Much may have happened while it was being made portable.
static void send(dfrt_processor* processor) {
  dfrt_replica* replica = processor->replica;
  dfrt_channel* channel = replica->channel;
  dfrt_task* task = processor->task;
  const bool is_unwanted = dfrt_task_is_unwanted(task, false) || dfrt_replica_discards(replica, task);
  if (replica->fault.code == DFLOW_OK && (!is_open_to_driver(replica) || is_unwanted)) {
    put_back(task);
  } else if (replica->fault.code != DFLOW_OK || !put_call(task)) {
    if (!replica->run->is_stopping) dfrt_processor_conclude(processor, true);
    return;
  } else {
    if (channel->sent++ == channel->collected)
      dfrt_list_append(&replica->run->manager->busy_channels, channel);
    if (replica->calls_ahead++ == 0) processor->entered_at = dfrt_coarse_now();
    processor->stage->last_replica = replica->place;
  }
  processor->task = NULL;
}

void dfrt_pipeline_step(dfrt_processor* processor, dfrt_worker* worker) {
  dfrt_replica* replica = processor->replica;
  dfrt_channel* channel = replica->channel;
  dfrt_run* run = replica->run;
  const bool may_wait = worker == replica->own_worker;
  if (processor->task != NULL) {
    if (!may_wait) return;
    dfrt_schedule_other_replicas(replica);
    make_portable(processor->task, worker);
    if (!run->is_stopping) send(processor);
  }
  // The next has begun, if there is one.
  if (has_reply(channel)) processor->entered_at = dfrt_coarse_now();
  while (!run->is_stopping && has_reply(channel)) collect(processor);
  dfrt_processor_publish(processor);
  while (!run->is_stopping && processor->task == NULL && can_send(processor)) {
    if (processor->stage->follower != NULL) dfrt_chain_try_to_open(processor->stage);
    processor->task = dfrt_processor_claim(processor);
    if (processor->task != NULL && !run->is_stopping && is_portable(processor->task)) send(processor);
  }
  if (channel->executor != NULL) dfrt_lane_flush(channel, channel->lanes);
  dfrt_processor_publish(processor);
  if (replica->desc->is_distant && !run->is_stopping) dfrt_chain_note_step(replica);
  if (processor->stage->reads_entry) dfrt_advance(run);
}

void dfrt_slot_revoke(dfrt_slot* slot, dfrt_replica* replica, const dfrt_task* task, atomic_uint* claim) {
  // In a halted run, its transaction is gone.
  const bool is_stopping = replica->run->is_stopping,
             is_discarded = !is_stopping && dfrt_replica_discards(replica, task);
  const bool is_revoked = is_stopping || is_discarded || dfrt_task_is_unwanted(task, false);
  slot->was_suspended |= is_discarded;
  // It is given back only if its node was resumed, perhaps before its turn.
  if (is_revoked == slot->is_revoked || (!is_revoked && !slot->was_suspended)) return;
  slot->is_revoked = is_revoked;
  if (claim == NULL) {
    const dfrt_revoke_record record = {slot->id, is_revoked};
    dfrt_executor_mail(replica->channel->executor, DFRT_REVOKE, replica->channel->handle, 0, &record,
                       sizeof record);
  } else if (is_revoked) {
    atomic_fetch_or(claim, DFRT_REVOKED);
  } else {
    atomic_fetch_and(claim, DFRT_BEGUN);
  }
}

void dfrt_pipeline_revoke(dfrt_run* run) {
  if (run->manager == NULL) return;
  DFRT_EACH(dfrt_channel, channel, &run->manager->busy_channels) {
    for (uint64_t place = channel->answered; place < channel->sent && channel->executor != NULL; place++) {
      dfrt_slot* slot = dfrt_slot_of(channel, place);
      atomic_uint* claim = &channel->lanes->memory->claims[place % DFRT_MAX_CALLS_AHEAD];
      dfrt_slot_revoke(slot, channel->replica, slot->task, channel->executor->mailbox == NULL ? claim : NULL);
    }
  }
  dfrt_forwarded_revoke(run->manager);
}

void dfrt_slot_abandon(dfrt_slot* slot, dfrt_replica* replica) {
  const dfrt_fault* fault = &slot->reply.fault;
  replica->calls += slot->reply.kind == DFRT_REPLY;
  if (slot->reply.kind == DFRT_REPLY && fault->code != DFLOW_OK && fault->message != NULL) {
    replica->errors++;
    dfrt_failure* failure =
        dfrt_failure_create(fault->code, replica->index, fault->message, dfrt_buffer_retain(fault->cause));
    if (slot->task != NULL) {
      dfrt_post_late_failure(slot->task, failure);
    } else {
      dfrt_post_failure(replica->run, DFRT_EVENT_NOTICE, failure);
    }
  }
  dfrt_reply_clear(&slot->reply);
}

void dfrt_pipeline_clear(dfrt_replica* replica) {
  dfrt_channel* channel = replica->channel;
  if (channel->collected < channel->sent) dfrt_list_remove(&replica->run->manager->busy_channels, channel);
  // Their tasks are in the stage's list.
  while (channel->collected < channel->sent)
    dfrt_slot_abandon(dfrt_slot_of(channel, channel->collected++), replica);
  if (channel->open_hops > 0) dfrt_forwarded_clear(replica);
  replica->calls_ahead = 0;
}
