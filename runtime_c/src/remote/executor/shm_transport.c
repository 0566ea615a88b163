// A local executor's side of the shared-memory transport: its ring to the driver, and its leases.
#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "memory/arena.h"
#include "memory/fork_copy.h"
#include "remote/executor/executor.h"

// The uplink's lock guards it.
static struct {
  uint64_t arena_size;
  dfrt_uplink_memory* memory;
  int lifeline;  // the driver takes the end of this socket for the executor's death
  dfrt_pipe pipe;
  dfrt_table views;                         // the buffers over leased blocks
  dfrt_lease spares[DFRT_MAX_CALLS_AHEAD];  // leased for calls that have yet to begin
  uint32_t spare_count;
} self;

// A forked child gets private copies of the leased blocks, since the driver will reuse the originals.
static void snapshot_before_fork(void) {
  dfrt_acquire(&dfrt_uplink.lock);
  DFRT_EACH_IN_TABLE(dfrt_buffer, view, &self.views)
  view->owner = dfrt_fork_copy_take(view->bytes, view->size);
}

static void discard_snapshots(void) {
  DFRT_EACH_IN_TABLE(dfrt_buffer, view, &self.views) dfrt_fork_copy_discard(view->owner, view->size);
  dfrt_unlock(&dfrt_uplink.lock);
}

static void leave_the_run(void) {
  if (self.arena_size > 0) {
    close(self.lifeline);
    munmap(dfrt_uplink.base, self.arena_size);
  }
  DFRT_EACH_IN_TABLE(dfrt_buffer, view, &self.views)
  dfrt_fork_copy_adopt(view->owner, view->bytes, view->size);
  self.arena_size = self.views.size = 0;
  dfrt_uplink.lock = (dfrt_lock){0};
}

static bool has_room(const void* ring) {
  return atomic_load(&((const dfrt_ring*)ring)->written) - atomic_load(&((const dfrt_ring*)ring)->read) <
         DFRT_RING_BYTES;
}

// Waiting for room cannot deadlock, since the driver's I/O thread needs nothing from this process to make it.
static void send_records(bool is_idle) {
  (void)is_idle;
  if (self.pipe.is_broken) dfrt_uplink_need(NULL);
  while (self.pipe.start < self.pipe.end) {
    const bool is_done = dfrt_ring_write(&self.memory->ring, &self.pipe);
    dfrt_doorbell_ring(dfrt_uplink_address(0));
    if (!is_done) dfrt_doorbell_await(&self.memory->doorbell, has_room, &self.memory->ring);
  }
}

static void return_spares(void) {
  while (self.spare_count > 0)
    dfrt_put_record(&self.pipe, DFRT_RETURN_LEASE, 0, 0, &self.spares[--self.spare_count].handle,
                    sizeof(uint32_t));
}

static void return_lease(uint32_t handle, uint32_t view) {
  if (dfrt_uplink.fork_count != dfrt_fork_count) return;
  dfrt_acquire(&dfrt_uplink.lock);
  dfrt_table_take(&self.views, view);
  dfrt_put_record(&self.pipe, DFRT_RETURN_LEASE, 0, 0, &handle, sizeof handle);
  if (dfrt_backlog == DFRT_IDLE) send_records(true);
  dfrt_unlock(&dfrt_uplink.lock);
}

static void drop_lease(dfrt_buffer* buffer) {
  return_lease(buffer->handle, buffer->view);
  dfrt_buffer_recycle(buffer);
}

static dfrt_buffer* view_lease(dfrt_pool* pool, const dfrt_lease* lease) {
  dfrt_buffer* buffer = dfrt_uplink_need(dfrt_buffer_foreign(pool, DFRT_SHARED, NULL, drop_lease));
  buffer->bytes = dfrt_uplink_address(lease->offset);
  buffer->size = lease->size;
  buffer->handle = lease->handle;
  buffer->is_immutable = !lease->is_private;
  dfrt_acquire(&dfrt_uplink.lock);
  buffer->view = dfrt_table_add(&self.views, buffer);
  dfrt_unlock(&dfrt_uplink.lock);
  if (buffer->view == DFRT_NO_HANDLE) dfrt_uplink_need(NULL);
  return buffer;
}

static dfrt_buffer* resolve(const dfrt_codec* codec, const dfrt_lease* lease) {
  if (lease->remote_ref == DFRT_NO_HANDLE) return view_lease(codec->pool, lease);
  dfrt_buffer* object = dfrt_uplink_get_remote_ref(lease->remote_ref);
  return_lease(lease->handle, DFRT_NO_HANDLE);
  return object;
}

// Called with the uplink's lock.
static bool lend(void* side, const dflow_msg* msg, dfrt_lease* lease) {
  (void)side;
  dfrt_buffer* buffer = msg->buffer;
  if (buffer->storage == DFRT_HOSTED) {
    lease->remote_ref = dfrt_table_add(&dfrt_uplink.remote_refs, dfrt_buffer_retain(buffer));
    lease->size = buffer->size;
    return lease->remote_ref != DFRT_NO_HANDLE;
  }
  // The block now has readers in other processes, which the reference count here does not include.
  if (!buffer->is_immutable) buffer->is_immutable = true;
  lease->handle = buffer->handle;
  return true;
}

static bool is_answered(const void* before) {
  return atomic_load(&self.memory->answers) != *(const unsigned*)before;
}

// Called with the uplink's lock. A request costs two context switches, so small blocks are requested for all
// the waiting calls at once. Returns how many bytes the driver's pool has in use.
static uint64_t ask_for_blocks(uint64_t size) {
  const uint64_t affordable = DFRT_SPARE_BYTES / size;
  const uint64_t spare_count = dfrt_backlog == DFRT_IDLE ? 0 : dfrt_smaller(dfrt_backlog, affordable);
  const unsigned before = atomic_load(&self.memory->answers);
  return_spares();
  dfrt_put_record(&self.pipe, DFRT_REQUEST_LEASES, 0, 0, &(dfrt_lease_request){size, 1 + spare_count},
                  sizeof(dfrt_lease_request));
  send_records(true);
  dfrt_doorbell_await(&self.memory->doorbell, is_answered, &before);
  self.spare_count = self.memory->lease_count;
  memcpy(self.spares, self.memory->leases, self.spare_count * sizeof(dfrt_lease));
  return self.memory->used_bytes;
}

dfrt_buffer* dfrt_local_executor_lease(dfrt_pool* pool, uint64_t size, uint64_t* used_bytes) {
  if (dfrt_uplink.fork_count != dfrt_fork_count) return NULL;
  dfrt_acquire(&dfrt_uplink.lock);
  if (self.spare_count == 0 || size > self.spares->size || size < self.spares->size / 2)
    *used_bytes = ask_for_blocks(size);
  const dfrt_lease lease = self.spare_count > 0 ? self.spares[--self.spare_count] : (dfrt_lease){0};
  dfrt_unlock(&dfrt_uplink.lock);
  return lease.size > 0 ? view_lease(pool, &lease) : NULL;
}

static void go_idle(void) {
  return_spares();
  send_records(true);
}

static bool claim(const dfrt_hosted_lane* lane, const dfrt_call_record* call, bool is_wanted) {
  if (call->claim == DFRT_NO_CLAIM) {
    atomic_store(&lane->memory->last_begun_id, call->tag.id);
    return is_wanted;
  }
  unsigned unclaimed = 0;
  return is_wanted &&
         atomic_compare_exchange_strong(&lane->memory->claims[call->claim], &unclaimed, DFRT_BEGUN);
}

static bool is_revoked(const dfrt_hosted_lane* lane, const dfrt_call_record* call) {
  return atomic_load(&lane->memory->claims[call->claim]) & DFRT_REVOKED;
}

static bool is_cancelled(const dfrt_hosted_lane* lane, const dfrt_call_record* call) {
  return atomic_load(&lane->memory->cancelled_ids[call->claim]) == dfrt_call_id(call);
}

static void send_now(void) { send_records(true); }
static void refill(const dfrt_hosted_lane* lane) { dfrt_uplink_send(DFRT_ROOM, lane->channel, NULL, 0); }
static void begin_closing(const dfrt_hosted_lane* lane) { atomic_store(&lane->memory->is_closing, true); }
// There is no journal to write, and a channel's memory belongs to the driver.
static void commit(bool is_forwarded) { (void)is_forwarded; }
static void close_channel(uint32_t channel) { (void)channel; }

static const dfrt_uplink_transport transport = {
    .codec = {.lend = lend, .resolve = resolve, .copied_bytes = DFRT_INLINE_BYTES},
    .may_forward = NULL,  // no call here has a route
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

bool dfrt_local_executor_connect(int arena, uint64_t offset, int lifeline, int driver_pid) {
  // The kernel kills this process when the driver dies, even if no thread here could run. If the driver has
  // died already, the parent is another process.
  if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != driver_pid) return false;
  if ((dfrt_uplink.base = dfrt_arena_map(arena, &self.arena_size)) == NULL) return false;
  dfrt_uplink_connect(&transport, &self.pipe);
  self.lifeline = lifeline;
  self.memory = dfrt_uplink_address(offset);
  return pthread_atfork(snapshot_before_fork, discard_snapshots, leave_the_run) == 0;
}
