// The driver's side of the shared-memory transport, which reaches local executors.
#include "remote/driver/driver.h"

static bool lend_buffer(dfrt_executor* executor, dfrt_buffer* buffer, dfrt_lease* lease) {
  lease->handle = dfrt_table_add(&executor->leases, buffer);
  lease->remote_ref = DFRT_NO_HANDLE;
  lease->size = buffer->size;
  lease->is_private = dfrt_buffer_is_private(buffer);
  // A remote reference is leased too, so that it is not released before the executor has read the record.
  if (buffer->storage == DFRT_REMOTE_REF) {
    lease->remote_ref = buffer->handle;
  } else {
    lease->offset = dfrt_arena_offset(executor->manager->arena, buffer->bytes);
  }
  if (lease->handle != DFRT_NO_HANDLE) dfrt_buffer_retain(buffer);
  return lease->handle != DFRT_NO_HANDLE;
}

static bool lend(void* side, const dflow_msg* msg, dfrt_lease* lease) {
  return lend_buffer(side, msg->buffer, lease);
}

static dfrt_buffer* resolve(const dfrt_codec* codec, const dfrt_lease* lease) {
  dfrt_executor* executor = codec->side;
  if (lease->remote_ref == DFRT_NO_HANDLE)
    return dfrt_buffer_retain(dfrt_table_get(&executor->leases, lease->handle));
  dfrt_buffer* remote_ref = dfrt_remote_ref_create(executor, lease);
  if (remote_ref != NULL) dfrt_buffer_charge(remote_ref, lease->size);
  return remote_ref;
}

// The executor finds a channel by the address that it is started with.
static void open_channel(dfrt_channel* channel) { (void)channel; }

// What does not fit stays in the pipe until DFRT_ROOM comes.
static void send_records(dfrt_channel* channel, dfrt_lane* lane) {
  (void)channel;
  dfrt_ring_write(&lane->memory->ring, &lane->pipe);
  dfrt_doorbell_ring(&lane->memory->doorbell);
}

static bool is_claimed(const dfrt_channel* channel, const dfrt_slot* slot) {
  return atomic_load(&channel->lanes->memory->claims[slot->claim]) & DFRT_BEGUN;
}

static void revoke_call(dfrt_channel* channel, const dfrt_slot* slot) {
  atomic_uint* claim = &channel->lanes->memory->claims[slot->claim];
  if (slot->is_revoked) {
    atomic_fetch_or(claim, DFRT_REVOKED);
  } else {
    atomic_fetch_and(claim, DFRT_BEGUN);
  }
}

static bool recall(dfrt_channel* channel, const dfrt_slot* slot) {
  unsigned unclaimed = 0;
  return atomic_compare_exchange_strong(&channel->lanes->memory->claims[slot->claim], &unclaimed,
                                        DFRT_REVOKED);
}

static void cancel(dfrt_channel* channel, dfrt_lane* lane, dfrt_cancel_record record) {
  (void)channel;
  atomic_store(&lane->memory->cancelled_ids[record.claim], record.id);
}

// The executor may have died while ringing the doorbell: after it cleared the flag, and before the system
// call.
static void recover(dfrt_executor_manager* manager) { dfrt_doorbell_force(dfrt_io_doorbell(manager)); }

const dfrt_transport dfrt_shm_transport = {
    .codec = {.lend = lend, .resolve = resolve, .copied_bytes = DFRT_INLINE_BYTES},
    .open = open_channel,
    .send = send_records,
    .is_claimed = is_claimed,
    .revoke = revoke_call,
    .recall = recall,
    .cancel = cancel,
    .recover = recover,
};

void dfrt_shm_poll(dfrt_executor* executor) {
  dfrt_pipe* pipe = &executor->pipe;
  if (!dfrt_ring_has_data(&executor->memory->ring)) return;
  const bool was_broken = pipe->is_broken;
  if (dfrt_ring_read(&executor->memory->ring, pipe)) dfrt_doorbell_ring(&executor->memory->doorbell);
  if (!was_broken) dfrt_dispatch_records(executor, pipe);
}

void dfrt_shm_catch_up(dfrt_executor* executor) {
  dfrt_shm_poll(executor);
  // The I/O thread may have found the ring empty and gone back to sleep, but only it grants leases.
  if (executor->wanted.count > 0) dfrt_wake_io_thread(executor->manager);
}

void dfrt_shm_grant_leases(dfrt_executor* executor) {
  dfrt_flow* flow = executor->manager->flow;
  const dfrt_lease_request wanted = executor->wanted;
  const uint32_t incarnation = executor->incarnation;
  executor->wanted.count = 0;

  // Allocate without the lock, since fresh pages can take milliseconds.
  dfrt_unlock(&flow->lock);
  dfrt_buffer* buffers[DFRT_MAX_CALLS_AHEAD];
  uint32_t count = 0;
  while (wanted.size > DFRT_INLINE_BYTES && count < wanted.count && count < DFRT_MAX_CALLS_AHEAD &&
         (count == 0 || !dfrt_flow_is_crowded(flow, wanted.size)) &&
         (buffers[count] = dfrt_buffer_alloc(flow->pool, wanted.size)) != NULL) {
    count++;
  }
  const uint64_t used_bytes = dfrt_pool_read_stats(flow->pool).used_bytes;
  dfrt_acquire(&flow->lock);

  dfrt_uplink_memory* memory = executor->memory;
  const bool is_alive = executor->incarnation == incarnation;
  uint32_t lent = 0;
  for (uint32_t index = 0; index < count; index++) {
    if (is_alive && buffers[index]->storage == DFRT_SHARED)
      lent += lend_buffer(executor, buffers[index], &memory->leases[lent]);
    dfrt_buffer_release(buffers[index]);
  }
  if (!is_alive) return;
  memory->lease_count = lent;
  memory->used_bytes = used_bytes;
  atomic_fetch_add(&memory->answers, 1);
  dfrt_doorbell_ring(&memory->doorbell);
}

uint64_t dfrt_executor_offset(const dfrt_executor* executor) {
  return dfrt_arena_offset(executor->manager->arena, executor->memory);
}
