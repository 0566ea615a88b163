// The calls that a channel has in flight, and the matching of replies to them.
//
// A call waits for its reply in one of three places. A blocking call (proxy.c) waits in its lane. A pipelined
// call or a step waits in a slot, and is matched by position, since an executor answers in order. A forwarded
// call waits in a hop, and is matched by its tag.
#include "remote/driver/driver.h"

bool dfrt_call_is_unwanted(dfrt_task* task) {
  DFRT_EACH_SERVED(each, task) {
    if (dfrt_task_is_unwanted(each) || dfrt_replica_discards(task->replica, each)) return true;
  }
  return false;
}

bool dfrt_steps_are_unwanted(const dfrt_task* task) {
  const dfrt_flow* flow = task->stage->flow;
  return flow->is_stopping ||
         (task->stage->kind == DFRT_SOURCE ? flow->is_input_closed : dfrt_task_is_unwanted(task));
}

// Prepares the next slot, and gives the call its id and its claim.
static dfrt_slot* begin_slot(dfrt_channel* channel, dfrt_task* task, dfrt_call_record* record) {
  dfrt_slot* slot = dfrt_slot_at(channel, channel->sent);
  slot->task = task;
  slot->id = record->tag.id = ++channel->executor->manager->last_call_id;
  slot->claim = record->claim = channel->sent % DFRT_MAX_CALLS_AHEAD;
  slot->was_suspended = slot->is_revoked = slot->is_recalled = slot->is_cancelled = false;
  return slot;
}

static void end_slot(dfrt_channel* channel) {
  if (channel->sent++ == channel->collected)
    dfrt_list_append(&channel->executor->manager->busy_channels, channel);
}

bool dfrt_calls_send(dfrt_task* task) {
  dfrt_channel* channel = task->replica->channel;
  // The members of a failed batch may be tried again, which must come before any later batch. A closer is
  // made even if its transaction has failed.
  dfrt_call_record record = {.sequence = task->member_count > 0 || task->is_closer ? 0 : task->txn->sequence,
                             .is_on_credit = task->member_count > 0 && task->replica->calls_ahead > 0};
  dfrt_slot* slot = begin_slot(channel, task, &record);
  slot->forwarded = task->stage->is_chain_open ? dfrt_forwarded_begin(task, &record.tag) : NULL;
  if (task->replica->flow->is_stopping) return false;
  if (!dfrt_lane_put_call(channel, channel->lanes, task, record, slot->forwarded)) {
    slot->reply.kind = DFRT_NOT_BEGUN;
    if (slot->forwarded != NULL) dfrt_forwarded_advance(slot);
    return false;
  }
  end_slot(channel);
  return true;
}

void dfrt_calls_send_step(dfrt_task* task, uint64_t item_limit) {
  dfrt_channel* channel = task->replica->channel;
  dfrt_call_record record = {.item_limit = item_limit, .is_resumed = true, .is_on_credit = true};
  begin_slot(channel, NULL, &record);
  dfrt_lane_put_call(channel, channel->lanes, task, record, NULL);
  end_slot(channel);
}

// Also counts the replies that show progress, after which a restart is worth trying. A source's do not, since
// it would only give the same items again.
static bool decode(dfrt_reply* reply, const dfrt_processor* processor, dfrt_record_kind kind,
                   dfrt_cursor* body) {
  dfrt_channel* channel = processor->replica->channel;
  const dfrt_stage_kind stage = processor->stage->kind;
  if (!dfrt_reply_decode(reply, channel, kind, body)) return false;
  if (kind != DFRT_SKIPPED && kind != DFRT_DEQUEUE && stage != DFRT_SOURCE)
    channel->executor->completed_calls += stage == DFRT_QUEUE || !reply->record.has_yielded;
  return true;
}

// A stepping replica counts as being in a call for as long as its executor has steps left to make.
static void note_step(dfrt_replica* replica) {
  if (!replica->is_stepping) return;
  replica->calls_ahead = replica->channel->answered < replica->channel->sent;
  replica->processors->entered_at = dfrt_coarse_now();
}

bool dfrt_calls_receive(dfrt_channel* channel, const dfrt_record* record, dfrt_cursor* body) {
  dfrt_replica* replica = channel->replica;
  channel->has_answered = true;
  channel->silent_since = 0;
  channel->begun_id = 0;
  dfrt_call_tag tag;
  if (!dfrt_get(&(dfrt_cursor){body->at, body->left}, &tag, sizeof tag)) return false;
  if (channel->executor->transport->forwards_calls && tag.hop > 0) {
    dfrt_reply reply = {0};
    if (!decode(&reply, replica->processors, record->kind, body)) return false;
    dfrt_forwarded_receive(channel, &reply);
  } else if (replica->is_pipelined || tag.id != 0) {
    if (channel->answered == channel->sent) return false;
    if (!decode(&dfrt_slot_at(channel, channel->answered)->reply, replica->processors, record->kind, body))
      return false;
    channel->answered++;
    note_step(replica);
    dfrt_schedule(replica);
  } else {
    dfrt_lane* lane = &channel->lanes[record->lane];
    if (lane->processor == NULL || lane->has_reply) return false;
    if (!decode(&lane->reply, lane->processor, record->kind, body)) return false;
    if (record->kind != DFRT_REPLY || lane->reply.record.has_yielded) lane->processor->is_under_way = true;
    lane->has_reply = true;
    dfrt_notify(&channel->signal);
  }
  return true;
}

bool dfrt_calls_have_reply(const dfrt_channel* channel) {
  const dfrt_hop* hop = dfrt_list_first(&channel->hops);
  return channel->collected < channel->answered || (hop != NULL && hop->has_reply);
}

dfrt_slot* dfrt_calls_collect(dfrt_channel* channel) {
  if (channel->collected == channel->answered) return &((dfrt_hop*)dfrt_list_pop(&channel->hops))->slot;
  if (channel->collected + 1 == channel->sent)
    dfrt_list_remove(&dfrt_manager_of(channel->replica->flow)->busy_channels, channel);
  return dfrt_slot_at(channel, channel->collected++);
}

static void set_revoked(dfrt_channel* channel, dfrt_slot* slot, bool is_revoked) {
  if (is_revoked == slot->is_revoked) return;
  slot->is_revoked = is_revoked;
  channel->executor->transport->revoke(channel, slot);
}

// Revokes a call that is no longer wanted, or restores one that is wanted again.
static void update_revocation(dfrt_slot* slot, dfrt_replica* replica, const dfrt_txn* txn) {
  const bool is_discarded = replica->is_suspended && !txn->is_flush_marker && !replica->flow->is_stopping &&
                            (slot->task == NULL || !slot->task->is_closer);
  // A hop may have no task yet.
  const bool is_revoked = replica->flow->is_stopping || is_discarded ||
                          (slot->task != NULL ? dfrt_call_is_unwanted(slot->task) : txn->is_cancelled);
  slot->was_suspended |= is_discarded;
  // Only a suspension can be undone: the node may be resumed before the call's turn.
  if (is_revoked || (slot->was_suspended && !slot->is_recalled))
    set_revoked(replica->channel, slot, is_revoked);
  if (slot->task != NULL ? dfrt_task_is_cancelled(slot->task)
                         : replica->flow->is_stopping || txn->is_cancelled)
    dfrt_slot_cancel(replica->channel, slot);
}

void dfrt_calls_revoke_steps(dfrt_channel* channel) {
  for (uint64_t place = channel->answered; place < channel->sent; place++) {
    set_revoked(channel, dfrt_slot_at(channel, place), true);
    dfrt_slot_cancel(channel, dfrt_slot_at(channel, place));
  }
}

static void revoke_unwanted(dfrt_channel* channel) {
  dfrt_replica* replica = channel->replica;
  if (!replica->is_pipelined) {
    const dfrt_task* task = replica->processors->task;
    if (task != NULL && dfrt_steps_are_unwanted(task)) dfrt_calls_revoke_steps(channel);
    return;
  }
  for (uint64_t place = channel->answered; place < channel->sent; place++) {
    dfrt_slot* slot = dfrt_slot_at(channel, place);
    const dfrt_task* task = slot->task;
    if (task != NULL)
      update_revocation(slot, replica, (task->member_count > 0 ? task->next_member : task)->txn);
  }
}

void dfrt_calls_revoke(dfrt_run* run) {
  dfrt_flow* flow = &run->flow;
  DFRT_EACH(dfrt_channel, channel, &dfrt_manager_of(flow)->busy_channels) {
    if (channel->executor != NULL) revoke_unwanted(channel);
  }
  dfrt_blocking_calls_cancel(dfrt_manager_of(flow));
  DFRT_EACH_IN_TABLE(dfrt_forwarded_call, forwarded, &dfrt_manager_of(flow)->forwarded_calls) {
    DFRT_EACH_OPEN_HOP(hop, forwarded) {
      if (hop->has_reply || hop->replica->channel->executor == NULL) continue;
      update_revocation(&hop->slot, hop->replica, forwarded->txn);
    }
  }
  for (dflow_msg* msg; (msg = dfrt_list_pop(&flow->discarded)) != NULL; dfrt_msg_release(msg))
    dfrt_hop_discard(flow, msg);
}

// For another host, the driver sets a blocking call's claim on DFRT_BEGIN.
static bool lane_may_have_begun(const dfrt_channel* channel, const dfrt_lane* lane) {
  return channel->executor->is_journal_lost ||
         atomic_load(&lane->memory->claims[DFRT_BLOCKING_CLAIM]) & DFRT_BEGUN;
}

bool dfrt_calls_are_running(const dfrt_channel* channel) {
  for (const dfrt_lane* lane = channel->lanes; lane < channel->lanes + channel->lane_count; lane++) {
    if (lane->processor != NULL && !lane->has_reply && lane_may_have_begun(channel, lane)) return true;
  }
  return channel->begun_id != 0 ||
         (channel->answered < channel->sent &&
          dfrt_slot_may_have_begun(channel, dfrt_slot_at(channel, channel->answered)));
}

void dfrt_calls_cut_off(dfrt_channel* channel, const char* exit_reason) {
  free(channel->exit_reason);
  channel->exit_reason = strdup(exit_reason);
  for (; channel->answered < channel->sent; channel->answered++) {
    dfrt_slot* slot = dfrt_slot_at(channel, channel->answered);
    dfrt_reply_cut_off(&slot->reply, slot->task, dfrt_slot_may_have_begun(channel, slot), exit_reason);
    dfrt_reply_blame_freeze(&slot->reply, channel);
  }
  note_step(channel->replica);
  if (channel->open_hops > 0 && !channel->replica->flow->is_stopping)
    dfrt_forwarded_abandon(channel, UINT64_MAX, exit_reason);
  for (dfrt_lane* lane = channel->lanes; lane < channel->lanes + channel->lane_count; lane++) {
    if (lane->processor == NULL || lane->has_reply) continue;
    dfrt_reply_cut_off(&lane->reply, lane->processor->task, lane_may_have_begun(channel, lane), exit_reason);
    dfrt_reply_blame_freeze(&lane->reply, channel);
    lane->has_reply = true;
  }
  DFRT_EACH_PROCESSOR(each, channel->replica) each->is_cut_off |= each->is_under_way;
}

void dfrt_calls_discard(dfrt_channel* channel, uint64_t end) {
  if (channel->collected < end && end == channel->sent)
    dfrt_list_remove(&dfrt_manager_of(channel->replica->flow)->busy_channels, channel);
  while (channel->collected < end)
    dfrt_slot_abandon(dfrt_slot_at(channel, channel->collected++), channel->replica);
}

void dfrt_calls_clear(dfrt_replica* replica) {
  dfrt_channel* channel = replica->channel;
  dfrt_calls_discard(channel, channel->sent);
  dfrt_timer_cancel(&replica->flow->timers, &channel->recall_timer);
  if (channel->open_hops > 0) dfrt_forwarded_clear(replica);
  replica->calls_ahead = 0;
}
