// How an executor on another host names a large payload: it stays where it is, or goes as an enclosure.
#include "remote/executor/guest.h"
#include "remote/transport/mail.h"

// The driver holds the arguments until it has the reply, and so keeps what they are stored as alive.
static bool is_stored_already(const dfrt_task* task, const dflow_msg* msg) {
  if (msg->buffer->storage != DFRT_FETCHED || msg->payload.size < msg->buffer->size / 2) return false;
  for (uint32_t index = 0; index < task->argument_count; index++) {
    if (task->arguments[index] != NULL && task->arguments[index]->buffer == msg->buffer) return true;
  }
  return false;
}

// With the uplink's lock.
static bool lend(void* side, const dflow_msg* msg, dfrt_loan* loan) {
  const dfrt_audience* audience = side;
  const bool is_live = dfrt_msg_is_live_object(msg), stays = is_live || audience->is_here;
  const bool is_whole = is_live || (!stays && is_stored_already(audience->task, msg));
  dfrt_buffer* buffer = is_whole ? dfrt_buffer_retain(msg->buffer) : dfrt_view_of(msg);
  if (buffer == NULL) return false;
  if (!is_whole) loan->start = 0;
  loan->size = buffer->size;
  const bool is_followed_here = audience->follower == dfrt_outpost->id;
  if (stays) {
    loan->resident = dfrt_uplink_keep(buffer);
    if (loan->resident == DFRT_NO_HANDLE) return false;
    if (is_followed_here) loan->key = ++dfrt_outpost->last_key;
  } else {
    loan->key = dfrt_mailbox_enclose(dfrt_outpost, buffer, audience->has_driver,
                                     is_followed_here ? 0 : audience->follower);
    if (loan->key == 0) return false;
  }
  // A reference of the follower's own, since the driver may give up the transaction before it is called.
  return !is_followed_here || dfrt_mailbox_add_arrival(dfrt_outpost, loan->key, dfrt_buffer_retain(buffer));
}

static dfrt_buffer* resolve(const dfrt_codec* codec, const dfrt_loan* loan) {
  (void)codec;
  if (loan->key == 0) return dfrt_uplink_resident(loan->resident);
  dfrt_acquire(dfrt_outpost->lock);
  dfrt_buffer* buffer = dfrt_mailbox_claim(dfrt_outpost, loan->key);
  dfrt_unlock(dfrt_outpost->lock);
  return buffer;
}

dfrt_codec dfrt_outpost_codec(dfrt_pool* pool, dfrt_audience* audience) {
  return (dfrt_codec){pool, audience, lend, resolve, DFRT_MAILED_BYTES, true};
}
