// An executor on another host. It feeds its own lanes from the parcels that come, so that guest.c sees what
// it would beside the driver.
//
// Its records also go into a logbook, a ring in a file. After a crash, that still says what had been finished
// and what had begun, though it was never sent.
#include "remote/executor/guest.h"
#include "remote/transport/mail.h"

typedef struct hosted {
  dfrt_link link;
  uint32_t channel;
  uint32_t lane_count;
  uint64_t fence;  // as it opened: calls that were meant for an earlier node with its number
  dfrt_lane_memory* memory;
  uint64_t* revoked;
  size_t revoked_count;
  dfrt_pipe feeds[];
} hosted;

dfrt_mailbox* dfrt_remote_mailbox;

// The uplink's lock guards it all.
static struct {
  dfrt_mailbox mailbox;
  dfrt_list nodes;
  uint64_t fence;  // no call up to this number is passed on, or accepted from another executor
  uint64_t waiting_calls;
  _Atomic uint64_t* journaled;
  char* log;
  uint64_t log_size;
} self;

static void* need(void* allocated) {
  if (allocated == NULL) dfrt_uplink_give_up("the executor has run out of memory");
  return allocated;
}

dfrt_mailbox* dfrt_remote_executor_connect(uint32_t id, void* journal, uint64_t size) {
  dfrt_remote_mailbox = &self.mailbox;
  self.mailbox.pool = need(dfrt_pool_create(UINT64_MAX));
  self.mailbox.lock = dfrt_uplink_connect_to(&self.mailbox.batch.records);
  dfrt_mailbox_reset(&self.mailbox, id);
  self.journaled = journal;
  self.log = (char*)(self.journaled + 1);
  self.log_size = size - sizeof *self.journaled;
  return dfrt_remote_mailbox;
}

void dfrt_remote_executor_keep_record(void) {
  const dfrt_pipe* pipe = &self.mailbox.batch.records;
  if (pipe->is_broken) need(NULL);
  uint64_t journaled = atomic_load_explicit(self.journaled, memory_order_relaxed);
  for (size_t at = pipe->record, size; at < pipe->end; at += size, journaled += size) {
    const uint64_t place = journaled % self.log_size;
    size = pipe->end - at < self.log_size - place ? pipe->end - at : self.log_size - place;
    if (size > DFRT_JOURNAL_PIECE_BYTES) size = DFRT_JOURNAL_PIECE_BYTES;
    memcpy(self.log + place, pipe->bytes + at, size);
    // Piece by piece, so that a reader can tell how much has been overwritten.
    atomic_store_explicit(self.journaled, journaled + size, memory_order_release);
  }
}

void dfrt_remote_executor_flush(bool is_idle) {
  if (self.mailbox.batch.records.end == 0) return;
  if (is_idle && self.waiting_calls == 0) {
    dfrt_mailbox_set_due(&self.mailbox, 0);
  } else if (self.mailbox.due > 0) {
    dfrt_mailbox_set_due(&self.mailbox, dfrt_now() + DFRT_REPLY_LINGER_NS);
  }
}

// NULL once it has closed.
static hosted* find(uint32_t channel) {
  DFRT_EACH(hosted, node, &self.nodes) {
    if (node->channel == channel) return node;
  }
  return NULL;
}

static void open_node(uint32_t channel, dfrt_open_record record) {
  hosted* node = need(calloc(1, sizeof *node + record.lane_count * sizeof(dfrt_pipe)));
  const size_t size = record.lane_count * sizeof *node->memory;
  node->channel = channel;
  node->lane_count = (uint32_t)record.lane_count;
  node->fence = record.fence;
  node->memory = memset(need(aligned_alloc(_Alignof(dfrt_lane_memory), size)), 0, size);
  for (uint32_t lane = 0; lane < node->lane_count; lane++) node->feeds[lane].ring = &node->memory[lane].ring;
  dfrt_list_append(&self.nodes, node);
}

uint64_t dfrt_remote_executor_address(uint32_t channel) {
  dfrt_acquire(self.mailbox.lock);
  const hosted* node = find(channel);
  const uint64_t address = node != NULL ? (uintptr_t)node->memory : 0;
  dfrt_unlock(self.mailbox.lock);
  return address;
}

void dfrt_remote_executor_close(uint32_t channel) {
  dfrt_acquire(self.mailbox.lock);
  hosted* node = find(channel);
  dfrt_list_remove(&self.nodes, node);
  dfrt_unlock(self.mailbox.lock);
  for (uint32_t lane = 0; lane < node->lane_count; lane++) dfrt_pipe_reset(&node->feeds[lane], NULL);
  free(node->revoked);
  free(node->memory);
  free(node);
}

static void feed(hosted* node, uint32_t lane) {
  dfrt_pipe* pipe = &node->feeds[lane];
  if (pipe->is_broken) need(NULL);
  if (pipe->start == pipe->end) return;
  dfrt_pipe_flush(pipe);
  dfrt_doorbell_ring(&node->memory[lane].doorbell);
}

static void feed_all(void) {
  DFRT_EACH(hosted, node, &self.nodes) {
    for (uint32_t lane = 0; lane < node->lane_count; lane++) feed(node, lane);
  }
}

void dfrt_remote_executor_refill(uint32_t channel, uint32_t lane) {
  dfrt_acquire(self.mailbox.lock);
  feed(find(channel), lane);
  dfrt_unlock(self.mailbox.lock);
}

// Says whether it had that one.
static bool forget_revoked(hosted* node, uint64_t from, uint64_t id) {
  bool is_found = false;
  for (size_t at = node->revoked_count; at-- > 0;) {
    is_found |= node->revoked[at] == id;
    if (from <= node->revoked[at] && node->revoked[at] <= id)
      node->revoked[at] = node->revoked[--node->revoked_count];
  }
  return is_found;
}

// It may come before its call does, which takes another way.
static void revoke(hosted* node, dfrt_revoke_record record) {
  forget_revoked(node, record.id, record.id);
  if (!record.is_revoked) return;
  node->revoked = need(realloc(node->revoked, (node->revoked_count + 1) * sizeof *node->revoked));
  node->revoked[node->revoked_count++] = record.id;
}

bool dfrt_remote_executor_begin(uint32_t channel, uint32_t lane, uint64_t id, bool is_wanted) {
  dfrt_acquire(self.mailbox.lock);
  self.waiting_calls--;
  // A node's calls come in the order of their numbers.
  const bool begins = !forget_revoked(find(channel), 0, id) && is_wanted;
  if (begins) {
    dfrt_mailbox_put(&self.mailbox, DFRT_BEGIN, channel, lane, &id, sizeof id);
    dfrt_remote_executor_keep_record();
  }
  dfrt_unlock(self.mailbox.lock);
  return begins;
}

bool dfrt_remote_executor_is_revoked(uint32_t channel, uint64_t id) {
  dfrt_acquire(self.mailbox.lock);
  const bool is_revoked = forget_revoked(find(channel), id, id);
  dfrt_unlock(self.mailbox.lock);
  return is_revoked;
}

bool dfrt_remote_executor_may_forward(uint64_t id) { return id > self.fence; }

// Gives where a reply is a call; no mailbox if it is none. If that is here, the call is written to its lane.
static dfrt_route_entry take_as_call(const dfrt_record* record, dfrt_cursor body) {
  dfrt_reply_record reply;
  dfrt_route_entry hop = {0};
  if (record->kind != DFRT_REPLY || !dfrt_get(&body, &reply, sizeof reply) ||
      reply.forwarding != DFRT_FORWARDED)
    return hop;
  dfrt_call_record call = {.argument_count = 1, .tag = reply.tag};
  dfrt_get(&body, &call.sequence, sizeof call.sequence);
  dfrt_get(&body, &hop, sizeof hop);
  hosted* node = hop.mailbox == self.mailbox.id ? find(hop.channel) : NULL;
  if (node == NULL) return hop;
  call.tag.hop++;
  call.tag.hops_left--;
  call.is_void = call.tag.id <= self.fence || call.tag.id <= node->fence;
  const size_t route_size = call.tag.hops_left * sizeof hop;
  dfrt_pipe_begin(node->feeds, DFRT_CALL, 0, 0);
  dfrt_put(node->feeds, &call, sizeof call);
  dfrt_put(node->feeds, dfrt_take(&body, route_size), route_size);
  // The index of the output.
  dfrt_take(&body, sizeof(uint32_t));
  dfrt_put(node->feeds, body.at, body.left);
  dfrt_pipe_end(node->feeds);
  self.waiting_calls++;
  return hop;
}

void dfrt_remote_executor_forward(void) {
  dfrt_message_batch* batch = &self.mailbox.batch;
  dfrt_pipe last = batch->records;
  last.start = last.record;
  dfrt_record record;
  dfrt_cursor body;
  if (!dfrt_pipe_next(&last, &record, &body)) need(NULL);
  const dfrt_route_entry hop = take_as_call(&record, body);
  if (hop.mailbox == self.mailbox.id) {
    feed_all();
    return;
  }
  void* follower = (void*)(uintptr_t)hop.mailbox;
  for (uint32_t at = 0; at < batch->followers.first_free; at++) {
    if (dfrt_table_get(&batch->followers, at) == follower) return;
  }
  if (dfrt_table_add(&batch->followers, follower) == DFRT_NO_HANDLE) need(NULL);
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

static void obey(const dfrt_record* record, dfrt_cursor body) {
  hosted* node = find(record->channel);
  dfrt_open_record opening;
  dfrt_revoke_record revocation;
  if (record->kind == DFRT_OPEN && dfrt_get(&body, &opening, sizeof opening)) {
    open_node(record->channel, opening);
  } else if (record->kind == DFRT_FENCE && dfrt_get(&body, &self.fence, sizeof self.fence)) {
    self.mailbox.batch.wants_resending = true;
    dfrt_mailbox_set_due(&self.mailbox, 0);
  } else if (node != NULL && record->kind == DFRT_REVOKE && dfrt_get(&body, &revocation, sizeof revocation)) {
    revoke(node, revocation);
  } else if (node != NULL && record->kind == DFRT_FOR_LANE) {
    put_for_lane(&node->feeds[record->lane], body);
  }
}

void dfrt_remote_executor_deliver(const char* bytes, uint64_t size) {
  dfrt_pipe records = dfrt_pipe_over(bytes, size);
  dfrt_record record;
  dfrt_acquire(self.mailbox.lock);
  for (dfrt_cursor body; dfrt_pipe_next(&records, &record, &body);) obey(&record, body);
  feed_all();
  dfrt_unlock(self.mailbox.lock);
}
