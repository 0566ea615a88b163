// A remote executor's side of the mailbox transport. It feeds its lanes' rings itself from the message
// batches that arrive, so that serve.c reads a lane as it does in a local executor.
//
// Every outgoing record is also written to a journal, which is a ring in a file. After a crash the journal
// tells the driver which calls had begun and which had finished, even if those records were never sent.
#include "remote/executor/executor.h"
#include "remote/transport/mailbox.h"

// A key has its executor's id above this many bits, so that the keys of different senders never collide.
#define KEY_BITS 40

typedef struct hosted {
  dfrt_link link;
  uint32_t channel;
  uint32_t lane_count;
  uint64_t fence;    // see dfrt_open_record
  uint64_t last_id;  // of the calls whose turn has come
  dfrt_lane_memory* memory;
  uint64_t* revoked;  // call ids
  size_t revoked_count;
  dfrt_pipe feeds[];  // by lane: the records that have yet to fit into its ring
} hosted;

// The uplink's lock guards it.
static struct {
  dfrt_mailbox mailbox;
  dfrt_list replicas;
  uint64_t fence;  // no call up to this id is forwarded, or accepted from another executor
  uint64_t waiting_calls;
  _Atomic uint64_t* journaled;  // how many bytes have ever been written
  char* journal;
  uint64_t journal_size;
} self;

// Whether the output is most of an argument's payload, and so need not be stored again. The driver holds the
// arguments until it has the reply, which keeps their stored objects alive.
static bool is_stored_already(const dfrt_task* task, const dflow_msg* msg) {
  if (msg->buffer->storage != DFRT_FETCHED || msg->payload.size < msg->buffer->size / 2) return false;
  for (uint32_t index = 0; index < task->argument_count; index++) {
    if (task->arguments[index] != NULL && task->arguments[index]->buffer == msg->buffer) return true;
  }
  return false;
}

// Called with the uplink's lock. The payload stays here as a remote reference, or goes out of band.
static bool lend(void* side, const dflow_msg* msg, dfrt_lease* lease) {
  const dfrt_readers* readers = side;
  const bool is_live = dfrt_msg_is_live_object(msg), stays = is_live || readers->is_here;
  const bool is_whole = is_live || (!stays && is_stored_already(readers->task, msg));
  dfrt_buffer* buffer = is_whole ? dfrt_buffer_retain(msg->buffer) : dfrt_view_of(msg);
  if (buffer == NULL) return false;
  if (!is_whole) lease->start = 0;
  lease->size = buffer->size;
  const bool is_followed_here = readers->follower == self.mailbox.id;
  if (stays) {
    lease->remote_ref = dfrt_table_add(&dfrt_uplink.remote_refs, buffer);
    if (lease->remote_ref == DFRT_NO_HANDLE) return false;
    if (is_followed_here) lease->key = ++self.mailbox.last_key;
  } else {
    lease->key = dfrt_mailbox_attach(&self.mailbox, buffer, readers->has_driver,
                                     is_followed_here ? 0 : readers->follower);
    if (lease->key == 0) return false;
  }
  // A follower here gets its own reference, since the driver may give up the transaction before it is called.
  return !is_followed_here || dfrt_mailbox_add_arrival(&self.mailbox, lease->key, dfrt_buffer_retain(buffer));
}

static dfrt_buffer* resolve(const dfrt_codec* codec, const dfrt_lease* lease) {
  (void)codec;
  if (lease->key == 0) return dfrt_uplink_get_remote_ref(lease->remote_ref);
  dfrt_acquire(self.mailbox.lock);
  dfrt_buffer* buffer = dfrt_mailbox_take_payload(&self.mailbox, lease->key);
  dfrt_unlock(self.mailbox.lock);
  return buffer;
}

static void journal_last_record(void) {
  const dfrt_pipe* pipe = &self.mailbox.batch.records;
  if (pipe->is_broken) dfrt_uplink_need(NULL);
  uint64_t journaled = atomic_load_explicit(self.journaled, memory_order_relaxed);
  for (size_t at = pipe->record, size; at < pipe->end; at += size, journaled += size) {
    const uint64_t place = journaled % self.journal_size;
    size = dfrt_smaller(dfrt_smaller(pipe->end - at, self.journal_size - place), DFRT_JOURNAL_PIECE_BYTES);
    memcpy(self.journal + place, pipe->bytes + at, size);
    // Count each piece, so that a reader can tell how much has been overwritten.
    atomic_store_explicit(self.journaled, journaled + size, memory_order_release);
  }
}

// While calls are waiting, replies linger so that they share a batch.
static void send_records(bool is_idle) {
  if (self.mailbox.batch.records.end == 0) return;
  if (is_idle && self.waiting_calls == 0) {
    dfrt_mailbox_set_due(&self.mailbox, 0);
  } else if (self.mailbox.due > 0) {
    dfrt_mailbox_set_due(&self.mailbox, dfrt_now() + DFRT_REPLY_LINGER_NS);
  }
}

static void send_now(void) { dfrt_mailbox_set_due(&self.mailbox, 0); }
static void go_idle(void) { send_records(true); }

// Returns NULL if the channel has closed.
static hosted* find(uint32_t channel) {
  DFRT_EACH(hosted, replica, &self.replicas) {
    if (replica->channel == channel) return replica;
  }
  return NULL;
}

static void open_channel(uint32_t channel, dfrt_open_record record) {
  hosted* replica = dfrt_uplink_need(calloc(1, sizeof *replica + record.lane_count * sizeof(dfrt_pipe)));
  const size_t size = record.lane_count * sizeof *replica->memory;
  replica->channel = channel;
  replica->lane_count = (uint32_t)record.lane_count;
  replica->fence = record.fence;
  replica->memory = memset(dfrt_uplink_need(aligned_alloc(_Alignof(dfrt_lane_memory), size)), 0, size);
  dfrt_list_append(&self.replicas, replica);
}

uint64_t dfrt_remote_executor_address(uint32_t channel) {
  dfrt_acquire(self.mailbox.lock);
  const hosted* replica = find(channel);
  const uint64_t address = replica != NULL ? (uintptr_t)replica->memory : 0;
  dfrt_unlock(self.mailbox.lock);
  return address;
}

static void close_channel(uint32_t channel) {
  dfrt_acquire(self.mailbox.lock);
  hosted* replica = find(channel);
  dfrt_list_remove(&self.replicas, replica);
  dfrt_unlock(self.mailbox.lock);
  for (uint32_t lane = 0; lane < replica->lane_count; lane++) dfrt_pipe_clear(&replica->feeds[lane]);
  free(replica->revoked);
  free(replica->memory);
  free(replica);
}

static void feed(hosted* replica, uint32_t lane) {
  dfrt_pipe* pipe = &replica->feeds[lane];
  if (pipe->is_broken) dfrt_uplink_need(NULL);
  if (pipe->start == pipe->end) return;
  dfrt_ring_write(&replica->memory[lane].ring, pipe);
  dfrt_doorbell_ring(&replica->memory[lane].doorbell);
}

static void feed_all(void) {
  DFRT_EACH(hosted, replica, &self.replicas) {
    for (uint32_t lane = 0; lane < replica->lane_count; lane++) feed(replica, lane);
  }
}

static void refill(const dfrt_hosted_lane* lane) {
  dfrt_acquire(self.mailbox.lock);
  feed(find(lane->channel), lane->worker->lane);
  dfrt_unlock(self.mailbox.lock);
}

static void begin_closing(const dfrt_hosted_lane* lane) {
  dfrt_uplink_send(DFRT_CLOSING, lane->channel, NULL, 0);
}

// Removes the revocations with ids between `from` and `id`, inclusive. Returns whether `id` was among them.
static bool forget_revoked(hosted* replica, uint64_t from, uint64_t id) {
  bool is_found = false;
  for (size_t at = replica->revoked_count; at-- > 0;) {
    is_found |= replica->revoked[at] == id;
    if (from <= replica->revoked[at] && replica->revoked[at] <= id)
      replica->revoked[at] = replica->revoked[--replica->revoked_count];
  }
  return is_found;
}

// A revocation may arrive before its call, if another executor forwards that.
static void revoke(hosted* replica, dfrt_revoke_record record) {
  forget_revoked(replica, record.id, record.id);
  if (!record.is_revoked) return;
  replica->revoked =
      dfrt_uplink_need(realloc(replica->revoked, (replica->revoked_count + 1) * sizeof *replica->revoked));
  replica->revoked[replica->revoked_count++] = record.id;
}

static void recall(hosted* replica, uint64_t id) {
  if (id <= replica->last_id) return;
  revoke(replica, (dfrt_revoke_record){id, true});
  dfrt_put_record(dfrt_uplink.pipe, DFRT_RECALL, replica->channel, 0, &id, sizeof id);
  journal_last_record();
  dfrt_mailbox_set_due(&self.mailbox, 0);
}

static bool claim(const dfrt_hosted_lane* lane, const dfrt_call_record* call, bool is_wanted) {
  const uint64_t id = call->tag.id;
  dfrt_acquire(self.mailbox.lock);
  self.waiting_calls--;
  hosted* replica = find(lane->channel);
  replica->last_id = dfrt_larger(replica->last_id, id);
  // A replica's calls come in the order of their ids, so older revocations are of no more use.
  const bool begins = !forget_revoked(replica, 0, id) && is_wanted;
  if (begins) {
    dfrt_put_record(dfrt_uplink.pipe, DFRT_BEGIN, lane->channel, lane->worker->lane, &id, sizeof id);
    journal_last_record();
  }
  dfrt_unlock(self.mailbox.lock);
  return begins;
}

static bool is_revoked(const dfrt_hosted_lane* lane, const dfrt_call_record* call) {
  dfrt_acquire(self.mailbox.lock);
  const bool is_found = forget_revoked(find(lane->channel), call->tag.id, call->tag.id);
  dfrt_unlock(self.mailbox.lock);
  return is_found;
}

// There are more slots than claims here. But of the calls that were sent ahead, only the one whose turn came
// last can be running, so they all share the first claim.
static uint32_t claim_for(bool is_blocking) { return is_blocking ? DFRT_BLOCKING_CLAIM : 0; }

static void cancel(hosted* replica, uint32_t lane, dfrt_cancel_record record) {
  const bool is_blocking = record.claim == DFRT_BLOCKING_CLAIM;
  const uint32_t claim = record.is_open_call ? record.claim : claim_for(is_blocking);
  if (is_blocking || record.is_open_call || record.id == replica->last_id)
    atomic_store(&replica->memory[lane].cancelled_ids[claim], record.id);
}

static bool is_cancelled(const dfrt_hosted_lane* lane, const dfrt_call_record* call) {
  return atomic_load(&lane->memory->cancelled_ids[claim_for(call->tag.id == 0)]) == dfrt_call_id(call);
}

static bool may_forward(uint64_t id) { return id > self.fence; }

// Returns where a reply is forwarded to, with mailbox 0 for any other record. If that is a replica here, it
// also rewrites the reply as a call in that replica's feed.
static dfrt_route_entry take_as_call(const dfrt_record* record, dfrt_cursor body) {
  dfrt_reply_record reply;
  dfrt_route_entry hop = {0};
  if (record->kind != DFRT_REPLY || !dfrt_get(&body, &reply, sizeof reply) ||
      reply.forwarding != DFRT_FORWARDED)
    return hop;
  dfrt_call_record call = {.argument_count = 1, .tag = reply.tag};
  dfrt_get(&body, &call.sequence, sizeof call.sequence);
  dfrt_get(&body, &hop, sizeof hop);
  hosted* replica = hop.mailbox == self.mailbox.id ? find(hop.channel) : NULL;
  if (replica == NULL) return hop;
  call.deadline = hop.deadline;
  call.tag.hop++;
  call.tag.hops_left--;
  call.is_void = call.tag.id <= self.fence || call.tag.id <= replica->fence;
  const size_t route_size = call.tag.hops_left * sizeof hop;
  dfrt_pipe_begin(replica->feeds, DFRT_CALL, 0, 0);
  dfrt_put(replica->feeds, &call, sizeof call);
  dfrt_put(replica->feeds, dfrt_take(&body, route_size), route_size);
  // Skip the output's index.
  dfrt_take(&body, sizeof(uint32_t));
  dfrt_put(replica->feeds, body.at, body.left);
  dfrt_pipe_end(replica->feeds);
  self.waiting_calls++;
  return hop;
}

static void commit(bool is_forwarded) {
  journal_last_record();
  if (!is_forwarded) return;
  dfrt_message_batch* batch = &self.mailbox.batch;
  dfrt_pipe last = batch->records;
  last.start = last.record;
  dfrt_record record;
  dfrt_cursor body;
  if (!dfrt_pipe_next(&last, &record, &body)) dfrt_uplink_need(NULL);
  const dfrt_route_entry hop = take_as_call(&record, body);
  if (hop.mailbox == self.mailbox.id) {
    feed_all();
    return;
  }
  void* follower = (void*)(uintptr_t)hop.mailbox;
  for (uint32_t at = 0; at < batch->followers.first_free; at++) {
    if (dfrt_table_get(&batch->followers, at) == follower) return;
  }
  if (dfrt_table_add(&batch->followers, follower) == DFRT_NO_HANDLE) dfrt_uplink_need(NULL);
}

void dfrt_remote_executor_deliver_forwarded(const char* bytes, uint64_t size) {
  dfrt_pipe records = dfrt_pipe_over(bytes, size);
  dfrt_record record;
  dfrt_acquire(self.mailbox.lock);
  for (dfrt_cursor body; dfrt_pipe_next(&records, &record, &body);) take_as_call(&record, body);
  feed_all();
  dfrt_unlock(self.mailbox.lock);
}

static void put_for_lane(dfrt_pipe* pipe, dfrt_cursor body) {
  dfrt_pipe records = dfrt_pipe_over(body.at, body.left);
  dfrt_put(pipe, body.at, body.left);
  for (dfrt_record record; dfrt_pipe_next(&records, &record, &body);)
    self.waiting_calls += record.kind == DFRT_CALL;
}

static void receive(const dfrt_record* record, dfrt_cursor body) {
  hosted* replica = find(record->channel);
  dfrt_open_record opening;
  dfrt_revoke_record revocation;
  dfrt_cancel_record cancellation;
  uint64_t id;
  if (record->kind == DFRT_OPEN && dfrt_get(&body, &opening, sizeof opening)) {
    open_channel(record->channel, opening);
  } else if (record->kind == DFRT_FENCE && dfrt_get(&body, &self.fence, sizeof self.fence)) {
    self.mailbox.batch.wants_resending = true;
    dfrt_mailbox_set_due(&self.mailbox, 0);
  } else if (replica != NULL && record->kind == DFRT_REVOKE &&
             dfrt_get(&body, &revocation, sizeof revocation)) {
    revoke(replica, revocation);
  } else if (replica != NULL && record->kind == DFRT_CANCEL &&
             dfrt_get(&body, &cancellation, sizeof cancellation)) {
    cancel(replica, record->lane, cancellation);
  } else if (replica != NULL && record->kind == DFRT_RECALL && dfrt_get(&body, &id, sizeof id)) {
    recall(replica, id);
  } else if (replica != NULL && record->kind == DFRT_FOR_LANE) {
    put_for_lane(&replica->feeds[record->lane], body);
  }
}

void dfrt_remote_executor_deliver(const char* bytes, uint64_t size) {
  dfrt_pipe records = dfrt_pipe_over(bytes, size);
  dfrt_record record;
  dfrt_acquire(self.mailbox.lock);
  for (dfrt_cursor body; dfrt_pipe_next(&records, &record, &body);) receive(&record, body);
  feed_all();
  dfrt_unlock(self.mailbox.lock);
}

static const dfrt_uplink_transport transport = {
    .codec = {.lend = lend,
              .resolve = resolve,
              .copied_bytes = DFRT_REMOTE_INLINE_BYTES,
              .may_lose = true,
              .caches_reused = true},
    .last_words_ns = DFRT_LAST_WORDS_NS,
    .may_forward = may_forward,
    .commit = commit,
    .send = send_records,
    .send_now = send_now,
    .go_idle = go_idle,
    .claim = claim,
    .is_revoked = is_revoked,
    .is_cancelled = is_cancelled,
    .refill = refill,
    .begin_closing = begin_closing,
    .close = close_channel,
};

dfrt_mailbox* dfrt_remote_executor_connect(uint32_t id, void* journal, uint64_t size) {
  dfrt_uplink_connect(&transport, &self.mailbox.batch.records);
  self.mailbox.pool = dfrt_uplink_need(dfrt_pool_create(UINT64_MAX));
  self.mailbox.lock = &dfrt_uplink.lock;
  dfrt_mailbox_reset(&self.mailbox, id);
  self.mailbox.last_key = (uint64_t)id << KEY_BITS;
  self.journaled = journal;
  self.journal = (char*)(self.journaled + 1);
  self.journal_size = size - sizeof *self.journaled;
  return &self.mailbox;
}
