// A channel's life cycle, and the encoding of calls into its lanes.
#include "remote/driver/driver.h"

bool dfrt_channel_create(dfrt_replica* replica) {
  // A proc that takes queues needs its own thread. Only the executor will know which do, so allow for all.
  uint32_t lane_count = 0;
  DFRT_EACH_PROCESSOR(each, replica) lane_count += each->desc->input_count > 0 || lane_count == 0;
  const size_t slot_count = !replica->is_pipelined && !dfrt_takes_steps(replica) ? 0
                            : replica->desc->is_cross_host                       ? DFRT_MAX_REMOTE_CALLS
                                                                                 : DFRT_MAX_CALLS_AHEAD;
  dfrt_channel* channel =
      calloc(1, sizeof *channel + lane_count * sizeof(dfrt_lane) + slot_count * sizeof(dfrt_slot));
  if (channel == NULL) return false;
  replica->channel = channel;
  channel->replica = replica;
  channel->lane_count = lane_count;
  channel->slots = (dfrt_slot*)(channel->lanes + lane_count);
  channel->slot_mask = slot_count - 1;
  // Assume that calls are slow until one has been timed.
  channel->call_time = DFRT_WORK_AHEAD_NS + 1;
  return true;
}

void dfrt_channel_free(dfrt_replica* replica) {
  dfrt_channel* channel = replica->channel;
  atomic_fetch_sub(&dfrt_run_of(replica->flow)->credit, channel->credit);
  dfrt_channel_detach(channel);
  dfrt_fault_clear(&channel->refusal);
  free(channel->exit_reason);
  free(channel);
}

void dfrt_channel_interrupt(dfrt_replica* replica) { dfrt_notify(&replica->channel->signal); }

void dfrt_channel_detach(dfrt_channel* channel) {
  if (channel->executor != NULL) dfrt_table_take(&channel->executor->channels, channel->handle);
  if (channel->block != NULL) dfrt_arena_give(channel->block);
  channel->executor = NULL;
  channel->block = NULL;
  channel->begun_id = 0;
  channel->silent_since = 0;
  channel->is_frozen = false;
  channel->replica->is_down = true;
  for (dfrt_lane* lane = channel->lanes; lane < channel->lanes + channel->lane_count; lane++) {
    dfrt_pipe_clear(&lane->pipe);
    dfrt_sent_reuses_clear(&lane->sent_reuses);
  }
  dfrt_notify(&channel->signal);
}

// Sending DFRT_CLOSE is not enough, since the executor may still be in a call.
bool dfrt_channel_has_begun_to_close(const dfrt_replica* replica) {
  const dfrt_channel* channel = replica->channel;
  return channel->executor == NULL || atomic_load(&channel->lanes->memory->is_closing);
}

void dfrt_lane_flush(dfrt_channel* channel, dfrt_lane* lane) {
  if (lane->pipe.is_broken) {
    dfrt_flow_fail_for_memory(channel->replica->flow);
  } else if (lane->pipe.start < lane->pipe.end) {
    channel->executor->transport->send(channel, lane);
  }
}

void dfrt_lane_send(dfrt_channel* channel, dfrt_lane* lane, dfrt_record_kind kind, const void* body,
                    size_t size) {
  dfrt_put_record(&lane->pipe, (uint16_t)kind, 0, 0, body, size);
  dfrt_lane_flush(channel, lane);
}

// A remote reference can be read only by the process that made it.
static bool can_read(const dfrt_executor* executor, const dfrt_lane* lane, const dflow_msg* msg) {
  if (msg->reuse != NULL && dfrt_sent_reuses_find(&lane->sent_reuses, msg->reuse) != DFRT_NO_REUSE_SLOT)
    return true;
  const dfrt_buffer* buffer = msg->buffer;
  for (size_t index = 0; msg->payload.type == DFLOW_MSG_TENSOR_LIST && index < dfrt_msg_item_count(msg);
       index++) {
    if (!can_read(executor, lane, dfrt_msg_item(msg, index))) return false;
  }
  return buffer == NULL || buffer->storage != DFRT_REMOTE_REF ||
         (buffer->owner == executor && buffer->incarnation == executor->incarnation);
}

static int64_t on_clock_of(const dfrt_executor* executor, int64_t time) {
  return time != DFRT_NEVER ? time + executor->clock_offset : DFRT_NEVER;
}

static void put_route(dfrt_pipe* pipe, const dfrt_forwarded_call* forwarded, int64_t deadline) {
  for (const dfrt_hop* hop = forwarded->hops; hop < forwarded->hops + forwarded->hop_count; hop++) {
    const dfrt_channel* channel = hop->replica->channel;
    dfrt_put(pipe,
             &(dfrt_route_entry){channel->executor->mailbox.id, channel->handle,
                                 on_clock_of(channel->executor, deadline)},
             sizeof(dfrt_route_entry));
  }
}

static void put_lead(dfrt_pipe* pipe, const dfrt_codec* codec, const dfrt_task* task) {
  const dflow_msg *lead = task->lead, *members = dfrt_call_members(task);
  dflow_msg bare = {
      .meta = lead->meta, .extras = lead->extras, .payload = {.type = DFLOW_MSG_NONE, .rank = -1}};
  dfrt_put_message(pipe, codec, members != NULL ? members : &bare);
}

bool dfrt_lane_put_call(dfrt_channel* channel, dfrt_lane* lane, dfrt_task* task, dfrt_call_record record,
                        const dfrt_forwarded_call* forwarded) {
  const dfrt_executor* executor = channel->executor;
  if (task->session != NULL && !record.is_resumed && !dfrt_session_may_send(task, executor->incarnation + 1))
    return false;
  record.is_closer = task->is_closer;
  record.lead = record.argument_count = record.is_resumed ? 0 : task->argument_count;
  // The executor still has a generator's lead. Only a source's changes from step to step.
  if (record.is_resumed && task->stage->kind != DFRT_SOURCE) record.lead = DFRT_NO_INPUT;
  channel->input_size = 0;
  for (uint32_t index = 0; index < record.argument_count; index++) {
    channel->input_size += dfrt_wire_size(task->arguments[index]);
    if (task->arguments[index] == task->lead) record.lead = index;
    if (can_read(executor, lane, task->arguments[index])) continue;
    dfrt_fault_set(&task->fault, DFLOW_E_EXECUTOR_DIED, channel->exit_reason, NULL);
    return false;
  }
  record.proc = dfrt_task_processor(task)->ordinal;
  const int64_t deadline = dfrt_task_caller_deadline(task);
  record.deadline = on_clock_of(executor, deadline);
  if (record.tag.id == 0) record.blocking_id = lane->blocking_id = ++executor->manager->last_call_id;
  record.has_exception = task->is_exception_unread;
  record.exception_code = task->exception_code;
  record.exception_context_id = task->exception_context_id;
  if (record.claim != DFRT_NO_CLAIM)
    atomic_store_explicit(&lane->memory->claims[record.claim], 0, memory_order_relaxed);

  dfrt_pipe* pipe = &lane->pipe;
  dfrt_pipe_begin(pipe, DFRT_CALL, 0, 0);
  dfrt_put(pipe, &record, sizeof record);
  if (forwarded != NULL) put_route(pipe, forwarded, deadline);
  if (record.lead == record.argument_count) put_lead(pipe, &executor->codec, task);
  for (uint32_t index = 0; index < record.argument_count; index++)
    dfrt_put_argument(pipe, &executor->codec, &lane->sent_reuses, task->arguments[index]);
  dfrt_pipe_end(pipe);
  return true;
}
