// Executors on other hosts. They speak the protocol of process/, but share no memory with the driver: records
// collect in a mailbox, and the host program carries them, many to a parcel. A large payload goes beside the
// records as an enclosure, which only its readers fetch.
//
// The driver still keeps the books of every call, but it need not stand between two of them. Along a chain of
// plain calls, one executor's reply is at once the next one's call; see chain.c.
#ifndef DFRT_MAIL_H_
#define DFRT_MAIL_H_

#include "remote/wire/protocol.h"

// Of an executor's logbook (logbook.py has its size), the replies to calls that only fill a parcel may take
// this much, each with about that much beside its payload.
#define DFRT_JOURNAL_AHEAD_BYTES (6u << 20)
#define DFRT_JOURNAL_HEADER_BYTES 512
// It is written in pieces of at most this, so a crash can have overwritten no more than its count says and
// one piece.
#define DFRT_JOURNAL_PIECE_BYTES (64u << 10)

// Where a reply goes as a call.
typedef struct dfrt_route_entry {
  uint32_t mailbox;
  uint32_t channel;
} dfrt_route_entry;

typedef struct dfrt_open_record {
  uint64_t fence;
  uint64_t lane_count;
} dfrt_open_record;

typedef struct dfrt_revoke_record {
  uint64_t id;
  uint64_t is_revoked;
} dfrt_revoke_record;

typedef struct dfrt_oob_payload {
  dfrt_link link;
  uint64_t key;
  dfrt_buffer* buffer;
  bool is_for_driver;
  uint32_t follower;  // the mailbox of another executor that reads it, or 0
} dfrt_oob_payload;

// What has collected since the last one.
typedef struct dfrt_message_batch {
  dfrt_pipe records;
  dfrt_list oob_payloads;
  dfrt_table followers;  // the mailboxes, as pointers, for which some of its replies are calls
  bool wants_resending;  // an executor has gone, perhaps with earlier parcels that it was to pass on
} dfrt_message_batch;

struct dfrt_mailbox {
  dfrt_lock* lock;  // its owner's, which guards it
  dfrt_pool* pool;
  uint32_t id;  // from 1, of the executor at one end; a new process has a new one
  uint64_t last_key;
  dfrt_message_batch batch;
  dfrt_list arrived;  // enclosures, until their records are read
  int64_t due;
  dfrt_signal signal;
};

// mailbox.c. These expect the lock.
void dfrt_mailbox_reset(dfrt_mailbox* mailbox, uint32_t id);
void dfrt_mailbox_put(dfrt_mailbox* mailbox, dfrt_record_kind kind, uint32_t channel, uint32_t lane,
                      const void* body, size_t size);
// What it holds is to be taken by then.
void dfrt_mailbox_set_due(dfrt_mailbox* mailbox, int64_t due);
// A buffer that is just the message's bytes, or NULL.
dfrt_buffer* dfrt_view_of(const dflow_msg* msg);
// Takes the buffer, and gives its key; 0 if that is NULL, or there is no memory.
uint64_t dfrt_mailbox_attach(dfrt_mailbox* mailbox, dfrt_buffer* buffer, bool is_for_driver,
                             uint32_t follower);
bool dfrt_mailbox_add_arrival(dfrt_mailbox* mailbox, uint64_t key, dfrt_buffer* buffer);
// NULL if it was lost on its way.
dfrt_buffer* dfrt_mailbox_claim(dfrt_mailbox* mailbox, uint64_t key);

// These three are the host's, and take the lock. The first gives false if nothing was due in time.
bool dfrt_mailbox_take(dfrt_mailbox* mailbox, double timeout, dfrt_message_batch* batch);
void dfrt_message_batch_clear(dfrt_message_batch* batch);
// Takes the buffer.
bool dfrt_mailbox_receive(dfrt_mailbox* mailbox, uint64_t key, dfrt_buffer* buffer);

// outpost.c: an executor's side. NULL where the executor is on the driver's host.
extern dfrt_mailbox* dfrt_remote_mailbox;
// These four expect the uplink's lock. The first two are for the record that has just been written.
void dfrt_remote_executor_keep_record(void);
void dfrt_remote_executor_forward(void);
bool dfrt_remote_executor_may_forward(uint64_t id);
void dfrt_remote_executor_flush(bool is_idle);
// For each call that a lane takes. If `is_wanted` and it is not revoked, it has begun.
bool dfrt_remote_executor_begin(uint32_t channel, uint32_t lane, uint64_t id, bool is_wanted);
bool dfrt_remote_executor_is_revoked(uint32_t channel, uint64_t id);
// When a lane has emptied its ring.
void dfrt_remote_executor_refill(uint32_t channel, uint32_t lane);
void dfrt_remote_executor_close(uint32_t channel);

// Who reads the message that a lane is writing.
typedef struct dfrt_readers {
  const dfrt_task* task;
  bool has_driver;
  bool is_here;       // all of it
  uint32_t follower;  // a mailbox, or 0
} dfrt_readers;

dfrt_codec dfrt_remote_executor_codec(dfrt_pool* pool, dfrt_readers* readers);

#endif  // DFRT_MAIL_H_
