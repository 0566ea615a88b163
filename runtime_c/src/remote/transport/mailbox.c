// What waits to be carried to another host, and the large payloads that have come from one.
#include "remote/transport/mail.h"

// The driver's keys have no sender.
#define KEY_BITS 40

static void free_enclosures(dfrt_list* enclosures) {
  for (dfrt_enclosure* each; (each = dfrt_list_pop(enclosures)) != NULL; free(each))
    dfrt_buffer_release(each->buffer);
}

void dfrt_parcel_clear(dfrt_parcel* parcel) {
  free_enclosures(&parcel->enclosures);
  free(parcel->records.bytes);
  free(parcel->followers.entries);
  *parcel = (dfrt_parcel){0};
}

void dfrt_mailbox_reset(dfrt_mailbox* mailbox, uint32_t id) {
  dfrt_parcel_clear(&mailbox->parcel);
  free_enclosures(&mailbox->arrived);
  mailbox->id = id;
  mailbox->last_key = mailbox == dfrt_outpost ? (uint64_t)id << KEY_BITS : 0;
  mailbox->due = DFRT_NEVER;
}

uint32_t dfrt_mailbox_id(const dfrt_mailbox* mailbox) { return mailbox->id; }

void dfrt_mailbox_set_due(dfrt_mailbox* mailbox, int64_t due) {
  if (due >= mailbox->due) return;
  mailbox->due = due;
  dfrt_notify(&mailbox->signal);
}

void dfrt_mailbox_hurry(dfrt_mailbox* mailbox, double delay) {
  dfrt_acquire(mailbox->lock);
  dfrt_mailbox_set_due(mailbox, dfrt_deadline_in(delay));
  dfrt_unlock(mailbox->lock);
}

void dfrt_mailbox_put(dfrt_mailbox* mailbox, dfrt_record_kind kind, uint32_t channel, uint32_t lane,
                      const void* body, size_t size) {
  dfrt_pipe* pipe = &mailbox->parcel.records;
  dfrt_pipe_begin(pipe, (uint16_t)kind, channel, lane);
  if (size > 0) dfrt_put(pipe, body, size);
  dfrt_pipe_end(pipe);
}

bool dfrt_mailbox_take(dfrt_mailbox* mailbox, double timeout, dfrt_parcel* parcel) {
  const int64_t deadline = dfrt_deadline_in(timeout);
  dfrt_acquire(mailbox->lock);
  int64_t now;
  while ((now = dfrt_now()) < mailbox->due && now < deadline)
    dfrt_sleep(&mailbox->signal, mailbox->lock, mailbox->due < deadline ? mailbox->due : deadline);
  const bool is_due = mailbox->due <= now;
  if (is_due) {
    *parcel = mailbox->parcel;
    mailbox->parcel = (dfrt_parcel){0};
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

static dfrt_enclosure* add(dfrt_list* enclosures, uint64_t key, dfrt_buffer* buffer) {
  dfrt_enclosure* enclosure = buffer != NULL ? malloc(sizeof *enclosure) : NULL;
  if (enclosure == NULL) {
    dfrt_buffer_release(buffer);
    return NULL;
  }
  *enclosure = (dfrt_enclosure){.key = key, .buffer = buffer};
  dfrt_list_append(enclosures, enclosure);
  return enclosure;
}

uint64_t dfrt_mailbox_enclose(dfrt_mailbox* mailbox, dfrt_buffer* buffer, bool is_for_driver,
                              uint32_t follower) {
  dfrt_enclosure* enclosure = add(&mailbox->parcel.enclosures, ++mailbox->last_key, buffer);
  if (enclosure == NULL) return 0;
  enclosure->is_for_driver = is_for_driver;
  enclosure->follower = follower;
  return enclosure->key;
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

dfrt_buffer* dfrt_mailbox_claim(dfrt_mailbox* mailbox, uint64_t key) {
  DFRT_EACH(dfrt_enclosure, each, &mailbox->arrived) {
    if (each->key != key) continue;
    dfrt_buffer* buffer = each->buffer;
    dfrt_list_remove(&mailbox->arrived, each);
    free(each);
    return buffer;
  }
  return NULL;
}
