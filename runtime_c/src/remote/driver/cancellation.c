// Cancellation between the driver and a call that is running in an executor. The driver tells the call that
// nobody waits for it, and the call may ask the driver to cancel the transactions before its own.
#include "remote/driver/driver.h"

void dfrt_slot_cancel(dfrt_channel* channel, dfrt_slot* slot) {
  if (slot->is_cancelled) return;
  slot->is_cancelled = true;
  channel->executor->transport->cancel(channel, channel->lanes,
                                       (dfrt_cancel_record){.id = slot->id, .claim = slot->claim});
}

void dfrt_lane_update_cancellation(dfrt_channel* channel, dfrt_lane* lane) {
  if (channel->executor == NULL || lane->processor == NULL || lane->has_reply || lane->blocking_id == 0 ||
      !dfrt_task_is_cancelled(lane->processor->task))
    return;
  channel->executor->transport->cancel(
      channel, lane, (dfrt_cancel_record){.id = lane->blocking_id, .claim = DFRT_BLOCKING_CLAIM});
  lane->blocking_id = 0;
}

void dfrt_blocking_calls_cancel(dfrt_executor_manager* manager) {
  for (dfrt_executor* executor = manager->executors; executor != NULL; executor = executor->next) {
    DFRT_EACH_CHANNEL(channel, executor) {
      for (uint32_t lane = 0; lane < channel->lane_count; lane++)
        dfrt_lane_update_cancellation(channel, &channel->lanes[lane]);
    }
  }
}

// An executor answers in order, so a call that was sent ahead and is running is the first without a reply.
static dfrt_task* running_task(const dfrt_channel* channel, const dfrt_lane* lane, dfrt_call_tag tag) {
  const uint64_t id = tag.id;
  if (channel->replica->desc->has_loop) {
    const dfrt_open_call* call = dfrt_table_get(&channel->replica->open_calls, tag.forwarded);
    return call != NULL && call->id == id ? call->task : NULL;
  }
  if (id == 0) return lane->processor != NULL && !lane->has_reply ? lane->processor->task : NULL;
  if (channel->answered == channel->sent) return NULL;
  const dfrt_slot* slot = dfrt_slot_at(channel, channel->answered);
  return slot->id != id                   ? NULL
         : channel->replica->is_pipelined ? slot->task
                                          : channel->replica->processors->task;
}

void dfrt_cancel_earlier_receive(dfrt_channel* channel, dfrt_lane* lane, dfrt_cancel_earlier_record record) {
  if (record.tag.hop > 0) {
    const dfrt_forwarded_call* forwarded =
        dfrt_table_get(&channel->executor->manager->forwarded_calls, record.tag.forwarded);
    if (forwarded != NULL && forwarded->id == record.tag.id) dfrt_txn_cancel_earlier(forwarded->txn);
    return;
  }
  dfrt_task* task = running_task(channel, lane, record.tag);
  if (task != NULL) dfrt_task_cancel_earlier(task, (uint32_t)record.member);
}
