// The transport between hosts. Records collect in a mailbox, and the host program (Python, over Ray) takes
// them as one message batch and delivers that to the other end. A large payload travels out of band, beside
// the records, and only its readers fetch it.
#pragma once

#include "remote/wire/codec.h"

// Replies that are sent ahead only to fill a batch may take this much of an executor's journal, whose size
// Python sets. Each is reckoned as its payload and this header size.
#define DFRT_JOURNAL_AHEAD_BYTES (6u << 20)
#define DFRT_JOURNAL_HEADER_BYTES 512
// The journal is written in pieces of at most this size, so after a crash no more than one piece beyond its
// count can have been overwritten.
#define DFRT_JOURNAL_PIECE_BYTES (64u << 10)

typedef struct dfrt_oob_payload {
  dfrt_link link;
  uint64_t key;
  dfrt_buffer* buffer;
  bool is_for_driver;
  uint32_t follower;  // the mailbox of another executor that reads it, or 0
} dfrt_oob_payload;

typedef struct dfrt_message_batch {
  dfrt_pipe records;
  dfrt_list oob_payloads;
  dfrt_table followers;  // ids, cast to pointers, of the mailboxes to which replies in it are forwarded
  bool wants_resending;  // an executor has died, perhaps with earlier batches that it was to pass on
} dfrt_message_batch;

struct dfrt_mailbox {
  dfrt_lock* lock;  // the run's or the uplink's; it guards the mailbox
  dfrt_pool* pool;
  uint32_t id;  // of the executor's process, from 1; the same at both ends
  uint64_t last_key;
  dfrt_message_batch batch;  // outgoing
  dfrt_list arrived;         // incoming out-of-band payloads, until their records are decoded
  int64_t due;               // when the batch is to be taken
  dfrt_signal signal;
};

// The caller holds the mailbox's lock.
void dfrt_mailbox_reset(dfrt_mailbox* mailbox, uint32_t id);
// Only ever brings the time forward.
void dfrt_mailbox_set_due(dfrt_mailbox* mailbox, int64_t due);
// Adds an out-of-band payload to the batch, and consumes the reference. Returns its key, or 0 if `buffer` is
// NULL or there is no memory.
uint64_t dfrt_mailbox_attach(dfrt_mailbox* mailbox, dfrt_buffer* buffer, bool is_for_driver,
                             uint32_t follower);
bool dfrt_mailbox_add_arrival(dfrt_mailbox* mailbox, uint64_t key, dfrt_buffer* buffer);
// Returns NULL if the payload was lost in transit.
dfrt_buffer* dfrt_mailbox_take_payload(dfrt_mailbox* mailbox, uint64_t key);
// A buffer of just the message's bytes, or NULL if there is no memory.
dfrt_buffer* dfrt_view_of(const dflow_msg* msg);

// The host program calls these, without the lock.
// Returns false if no batch was due within the timeout.
bool dfrt_mailbox_take(dfrt_mailbox* mailbox, double timeout, dfrt_message_batch* batch);
void dfrt_message_batch_clear(dfrt_message_batch* batch);
// Adds an incoming out-of-band payload, and consumes the reference.
bool dfrt_mailbox_receive(dfrt_mailbox* mailbox, uint64_t key, dfrt_buffer* buffer);
