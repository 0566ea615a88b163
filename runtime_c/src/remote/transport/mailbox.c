#include "remote/transport/mailbox.h"

static void free_oob_payloads(dfrt_list* oob_payloads) {
  for (dfrt_oob_payload* each; (each = dfrt_list_pop(oob_payloads)) != NULL; free(each))
    dfrt_buffer_release(each->buffer);
}

void dfrt_message_batch_clear(dfrt_message_batch* batch) {
  free_oob_payloads(&batch->oob_payloads);
  free(batch->records.bytes);
  free(batch->followers.entries);
  *batch = (dfrt_message_batch){0};
}

void dfrt_mailbox_reset(dfrt_mailbox* mailbox, uint32_t id) {
  dfrt_message_batch_clear(&mailbox->batch);
  free_oob_payloads(&mailbox->arrived);
  mailbox->id = id;
  mailbox->last_key = 0;
  mailbox->due = DFRT_NEVER;
}

uint32_t dfrt_mailbox_id(const dfrt_mailbox* mailbox) { return mailbox->id; }

void dfrt_mailbox_set_due(dfrt_mailbox* mailbox, int64_t due) {
  if (due >= mailbox->due) return;
  mailbox->due = due;
  dfrt_notify(&mailbox->signal);
}

void dfrt_mailbox_flush_within(dfrt_mailbox* mailbox, double delay) {
  dfrt_acquire(mailbox->lock);
  dfrt_mailbox_set_due(mailbox, dfrt_deadline_in(delay));
  dfrt_unlock(mailbox->lock);
}

bool dfrt_mailbox_take(dfrt_mailbox* mailbox, double timeout, dfrt_message_batch* batch) {
  const int64_t deadline = dfrt_deadline_in(timeout);
  dfrt_acquire(mailbox->lock);
  int64_t now;
  while ((now = dfrt_now()) < mailbox->due && now < deadline)
    dfrt_sleep(&mailbox->signal, mailbox->lock, mailbox->due < deadline ? mailbox->due : deadline);
  const bool is_due = mailbox->due <= now;
  if (is_due) {
    *batch = mailbox->batch;
    mailbox->batch = (dfrt_message_batch){0};
    mailbox->due = DFRT_NEVER;
  }
  dfrt_unlock(mailbox->lock);
  return is_due;
}

static void drop_view(dfrt_buffer* view) {
  dfrt_buffer_release(view->owner);
  dfrt_buffer_recycle(view);
}

dfrt_buffer* dfrt_view_of(const dflow_msg* msg) {
  dfrt_buffer* view = dfrt_buffer_foreign(msg->pool, DFRT_VIEW, msg->buffer, drop_view);
  if (view == NULL) return NULL;
  dfrt_buffer_retain(msg->buffer);
  view->bytes = (void*)dfrt_msg_bytes(msg);
  view->size = msg->payload.size;
  view->is_immutable = true;
  return view;
}

static dfrt_oob_payload* add(dfrt_list* oob_payloads, uint64_t key, dfrt_buffer* buffer) {
  dfrt_oob_payload* oob_payload = buffer != NULL ? malloc(sizeof *oob_payload) : NULL;
  if (oob_payload == NULL) {
    dfrt_buffer_release(buffer);
    return NULL;
  }
  *oob_payload = (dfrt_oob_payload){.key = key, .buffer = buffer};
  dfrt_list_append(oob_payloads, oob_payload);
  return oob_payload;
}

uint64_t dfrt_mailbox_attach(dfrt_mailbox* mailbox, dfrt_buffer* buffer, bool is_for_driver,
                             uint32_t follower) {
  dfrt_oob_payload* oob_payload = add(&mailbox->batch.oob_payloads, ++mailbox->last_key, buffer);
  if (oob_payload == NULL) return 0;
  oob_payload->is_for_driver = is_for_driver;
  oob_payload->follower = follower;
  return oob_payload->key;
}

bool dfrt_mailbox_add_arrival(dfrt_mailbox* mailbox, uint64_t key, dfrt_buffer* buffer) {
  return add(&mailbox->arrived, key, buffer) != NULL;
}

bool dfrt_mailbox_receive(dfrt_mailbox* mailbox, uint64_t key, dfrt_buffer* buffer) {
  dfrt_acquire(mailbox->lock);
  const bool is_added = dfrt_mailbox_add_arrival(mailbox, key, buffer);
  dfrt_unlock(mailbox->lock);
  return is_added;
}

dfrt_buffer* dfrt_mailbox_take_payload(dfrt_mailbox* mailbox, uint64_t key) {
  DFRT_EACH(dfrt_oob_payload, each, &mailbox->arrived) {
    if (each->key != key) continue;
    dfrt_buffer* buffer = each->buffer;
    dfrt_list_remove(&mailbox->arrived, each);
    free(each);
    return buffer;
  }
  return NULL;
}
