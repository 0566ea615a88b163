// Finds a local executor that cannot enforce a call_timeout itself, as when it has been sent SIGSTOP.
//
// An executor that runs answers some call of a channel within every call_timeout, if only to say that it has
// timed out. On another host, silence may as well be a slow transfer, so this is not asked there.
#include "remote/driver/driver.h"

static bool awaits_reply(const dfrt_channel* channel) {
  for (const dfrt_lane* lane = channel->lanes; lane < channel->lanes + channel->lane_count; lane++) {
    if (lane->processor != NULL && !lane->has_reply) return true;
  }
  DFRT_EACH_OPEN_CALL(call, channel->replica) {
    if (call->is_running && call->id != 0 && call->replies.count == 0) return true;
  }
  return channel->answered < channel->sent;
}

static bool is_frozen(dfrt_channel* channel, int64_t now) {
  const double timeout = channel->replica->desc->call_timeout;
  if (timeout == 0 || channel->replica->is_down || !awaits_reply(channel)) {
    channel->silent_since = 0;
  } else if (channel->silent_since == 0) {
    channel->silent_since = now;
  }
  return channel->silent_since != 0 &&
         now - channel->silent_since > dfrt_nanoseconds(timeout) + DFRT_FROZEN_NS;
}

bool dfrt_executor_is_frozen(dfrt_executor* executor) {
  dfrt_flow* flow = executor->manager->flow;
  dfrt_acquire(&flow->lock);
  dfrt_shm_catch_up(executor);
  bool is_any = false;
  DFRT_EACH_CHANNEL(channel, executor) is_any |= channel->is_frozen = is_frozen(channel, dfrt_now());
  executor->has_timed_out |= is_any;
  dfrt_unlock(&flow->lock);
  return is_any;
}
