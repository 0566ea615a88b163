// The driver's side of the mailbox transport, which reaches remote executors.
#include "remote/driver/driver.h"

static bool lend(void* side, const dflow_msg* msg, dfrt_lease* lease) {
  dfrt_executor* executor = side;
  dfrt_buffer* buffer = msg->buffer;
  // No lease is needed, since the task holds the reference until the reply comes.
  if (buffer->storage == DFRT_REMOTE_REF) {
    lease->remote_ref = buffer->handle;
    return true;
  }
  // A payload that the driver has fetched is stored again, since the executor that stored it may have died.
  const bool is_whole = buffer->storage == DFRT_STORED;
  if (!is_whole) lease->start = 0;
  lease->key = dfrt_mailbox_attach(&executor->mailbox,
                                   is_whole ? dfrt_buffer_retain(buffer) : dfrt_view_of(msg), false, 0);
  return lease->key != 0;
}

static dfrt_buffer* resolve(const dfrt_codec* codec, const dfrt_lease* lease) {
  dfrt_executor* executor = codec->side;
  return lease->remote_ref != DFRT_NO_HANDLE ? dfrt_remote_ref_create(executor, lease)
                                             : dfrt_mailbox_take_payload(&executor->mailbox, lease->key);
}

static void post(dfrt_executor* executor, dfrt_record_kind kind, uint32_t channel, uint32_t lane,
                 const void* body, size_t size) {
  dfrt_put_record(&executor->mailbox.batch.records, (uint16_t)kind, channel, lane, body, size);
  dfrt_mailbox_set_due(&executor->mailbox, 0);
}

static void open_channel(dfrt_channel* channel) {
  const dfrt_open_record record = {channel->executor->manager->last_call_id, channel->lane_count};
  post(channel->executor, DFRT_OPEN, channel->handle, 0, &record, sizeof record);
}

static void send_records(dfrt_channel* channel, dfrt_lane* lane) {
  post(channel->executor, DFRT_FOR_LANE, channel->handle, (uint32_t)(lane - channel->lanes), lane->pipe.bytes,
       lane->pipe.end);
  lane->pipe.end = 0;
}

static bool is_claimed(const dfrt_channel* channel, const dfrt_slot* slot) {
  return channel->begun_id == slot->id;
}

static void revoke_call(dfrt_channel* channel, const dfrt_slot* slot) {
  const dfrt_revoke_record record = {slot->id, slot->is_revoked};
  post(channel->executor, DFRT_REVOKE, channel->handle, 0, &record, sizeof record);
}

static bool recall(dfrt_channel* channel, const dfrt_slot* slot) {
  post(channel->executor, DFRT_RECALL, channel->handle, 0, &slot->id, sizeof slot->id);
  return false;
}

static void cancel(dfrt_channel* channel, dfrt_lane* lane, dfrt_cancel_record record) {
  post(channel->executor, DFRT_CANCEL, channel->handle, (uint32_t)(lane - channel->lanes), &record,
       sizeof record);
}

// The dead executor may have held calls to forward, and other executors' replies. So the survivors get a
// fencing token, and neither forward nor accept any call up to that id. Each lane echoes the token after the
// calls that it already has. The driver then knows which hops will get no reply, and sends those itself.
static void recover(dfrt_executor_manager* manager) {
  dfrt_flow* flow = manager->flow;
  const uint64_t fence = manager->last_call_id;
  for (dfrt_executor* executor = manager->executors; executor != NULL; executor = executor->next) {
    if (!executor->transport->forwards_calls || executor->is_released) continue;
    post(executor, DFRT_FENCE, 0, 0, &fence, sizeof fence);
    DFRT_EACH_CHANNEL(channel, executor) {
      if (channel->open_hops > 0) dfrt_lane_send(channel, channel->lanes, DFRT_FENCE, &fence, sizeof fence);
    }
  }
  for (uint32_t index = 0; index < flow->graph->call_count; index++) dfrt_chain_close(&flow->stages[index]);
}

static const dfrt_transport transport = {
    .codec = {.lend = lend,
              .resolve = resolve,
              .copied_bytes = DFRT_REMOTE_INLINE_BYTES,
              .may_lose = true,
              .caches_reused = true},
    .forwards_calls = true,
    .open = open_channel,
    .send = send_records,
    .is_claimed = is_claimed,
    .revoke = revoke_call,
    .recall = recall,
    .cancel = cancel,
    .recover = recover,
};

dfrt_mailbox* dfrt_executor_use_mailbox(dfrt_executor* executor) {
  dfrt_flow* flow = executor->manager->flow;
  dfrt_acquire(&flow->lock);
  dfrt_executor_set_transport(executor, &transport);
  executor->mailbox.lock = &flow->lock;
  executor->mailbox.pool = flow->pool;
  dfrt_mailbox_reset(&executor->mailbox, ++executor->manager->last_mailbox);
  dfrt_unlock(&flow->lock);
  return &executor->mailbox;
}

void dfrt_executor_set_clock(dfrt_executor* executor, int64_t lead) {
  dfrt_acquire(&executor->manager->flow->lock);
  executor->clock_offset = lead;
  dfrt_unlock(&executor->manager->flow->lock);
}

void dfrt_executor_deliver(dfrt_executor* executor, const char* bytes, uint64_t size) {
  dfrt_executor_manager* manager = executor->manager;
  dfrt_pipe records = dfrt_pipe_over(bytes, size);
  dfrt_acquire(&manager->flow->lock);
  manager->is_driven = true;
  dfrt_dispatch_records(executor, &records);
  dfrt_manager_drive(dfrt_run_of(executor->manager->flow));
  dfrt_unlock(&manager->flow->lock);
}

void dfrt_executor_lose_track(dfrt_executor* executor) {
  dfrt_acquire(&executor->manager->flow->lock);
  executor->is_journal_lost = true;
  dfrt_unlock(&executor->manager->flow->lock);
}
