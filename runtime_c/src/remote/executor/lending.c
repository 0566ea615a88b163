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
static bool lend(void* side, const dflow_msg* msg, dfrt_lease* lease) {
  const dfrt_readers* readers = side;
  const bool is_live = dfrt_msg_is_live_object(msg), stays = is_live || readers->is_here;
  const bool is_whole = is_live || (!stays && is_stored_already(readers->task, msg));
  dfrt_buffer* buffer = is_whole ? dfrt_buffer_retain(msg->buffer) : dfrt_view_of(msg);
  if (buffer == NULL) return false;
  if (!is_whole) lease->start = 0;
  lease->size = buffer->size;
  const bool is_followed_here = readers->follower == dfrt_remote_mailbox->id;
  if (stays) {
    lease->remote_ref = dfrt_uplink_keep(buffer);
    if (lease->remote_ref == DFRT_NO_HANDLE) return false;
    if (is_followed_here) lease->key = ++dfrt_remote_mailbox->last_key;
  } else {
    lease->key = dfrt_mailbox_attach(dfrt_remote_mailbox, buffer, readers->has_driver,
                                     is_followed_here ? 0 : readers->follower);
    if (lease->key == 0) return false;
  }
  // A reference of the follower's own, since the driver may give up the transaction before it is called.
  return !is_followed_here ||
         dfrt_mailbox_add_arrival(dfrt_remote_mailbox, lease->key, dfrt_buffer_retain(buffer));
}

static dfrt_buffer* resolve(const dfrt_codec* codec, const dfrt_lease* lease) {
  (void)codec;
  if (lease->key == 0) return dfrt_uplink_remote_ref(lease->remote_ref);
  dfrt_acquire(dfrt_remote_mailbox->lock);
  dfrt_buffer* buffer = dfrt_mailbox_claim(dfrt_remote_mailbox, lease->key);
  dfrt_unlock(dfrt_remote_mailbox->lock);
  return buffer;
}

dfrt_codec dfrt_remote_executor_codec(dfrt_pool* pool, dfrt_readers* readers) {
  return (dfrt_codec){pool, readers, lend, resolve, DFRT_REMOTE_INLINE_BYTES, true};
}
