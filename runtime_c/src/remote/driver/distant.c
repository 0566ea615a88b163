// An executor on another host, as the driver sees it.
#include "remote/driver/chain.h"

static bool lend(void* side, const dflow_msg* msg, dfrt_lease* lease) {
  dfrt_executor* executor = side;
  dfrt_buffer* buffer = msg->buffer;
  // Its task holds it until the reply, so it is not forgotten meanwhile.
  if (buffer->storage == DFRT_REMOTE_REF) {
    lease->remote_ref = buffer->handle;
    return true;
  }
  // What the driver has fetched is stored anew, since whoever stored it may be gone by now.
  const bool is_whole = buffer->storage == DFRT_STORED;
  if (!is_whole) lease->start = 0;
  lease->key = dfrt_mailbox_attach(executor->mailbox,
                                   is_whole ? dfrt_buffer_retain(buffer) : dfrt_view_of(msg), false, 0);
  return lease->key != 0;
}

static dfrt_buffer* resolve(const dfrt_codec* codec, const dfrt_lease* lease) {
  dfrt_executor* executor = codec->side;
  return lease->remote_ref != DFRT_NO_HANDLE ? dfrt_executor_name_remote_ref(executor, lease)
                                             : dfrt_mailbox_claim(executor->mailbox, lease->key);
}

dfrt_mailbox* dfrt_executor_use_mailbox(dfrt_executor* executor) {
  dfrt_run* run = executor->manager->run;
  dfrt_acquire(&run->lock);
  executor->mailbox = &executor->own_mailbox;
  executor->mailbox->lock = &run->lock;
  executor->mailbox->pool = run->pool;
  executor->codec = (dfrt_codec){run->pool, executor, lend, resolve, DFRT_REMOTE_INLINE_BYTES, true};
  dfrt_mailbox_reset(executor->mailbox, ++executor->manager->last_mailbox);
  dfrt_unlock(&run->lock);
  return executor->mailbox;
}

void dfrt_executor_set_clock(dfrt_executor* executor, int64_t lead) {
  dfrt_acquire(&executor->manager->run->lock);
  executor->clock_lead = lead;
  dfrt_unlock(&executor->manager->run->lock);
}

void dfrt_executor_mail(dfrt_executor* executor, dfrt_record_kind kind, uint32_t channel, uint32_t lane,
                        const void* body, size_t size) {
  dfrt_mailbox_put(executor->mailbox, kind, channel, lane, body, size);
  dfrt_mailbox_set_due(executor->mailbox, 0);
}

void dfrt_executor_deliver(dfrt_executor* executor, const char* bytes, uint64_t size) {
  dfrt_executor_manager* manager = executor->manager;
  dfrt_pipe records = dfrt_pipe_over(bytes, size);
  dfrt_acquire(&manager->run->lock);
  manager->is_driven = true;
  dfrt_executor_read(executor, &records);
  dfrt_manager_drive(manager);
  dfrt_unlock(&manager->run->lock);
}

void dfrt_executor_lose_track(dfrt_executor* executor) {
  dfrt_acquire(&executor->manager->run->lock);
  executor->is_untraceable = true;
  dfrt_unlock(&executor->manager->run->lock);
}

void dfrt_executor_refuse(dfrt_executor* executor, const char* code, const char* message) {
  dfrt_acquire(&executor->manager->run->lock);
  DFRT_EACH_CHANNEL(channel, executor) {
    if (channel->has_opened) continue;
    channel->refusal = (dfrt_fault){dfrt_code_of(code), strdup(message), NULL};
    channel->is_lost = true;
    dfrt_channel_detach(channel);
  }
  dfrt_unlock(&executor->manager->run->lock);
}
