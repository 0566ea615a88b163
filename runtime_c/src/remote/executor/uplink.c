#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "memory/arena.h"
#include "memory/fork_copy.h"
#include "remote/executor/guest.h"

static struct {
  char* base;
  uint64_t size;
  dfrt_uplink_memory* memory;
  int lifeline;
  unsigned fork_count;

  dfrt_lock lock;
  dfrt_pipe* pipe;
  dfrt_pipe ring_pipe;
  dfrt_table remote_refs;
  dfrt_table views;  // of loans
  // Borrowed for calls that have yet to begin.
  dfrt_lease spares[DFRT_MAX_CALLS_AHEAD];
  uint32_t spare_count;
} uplink;

static _Thread_local uint32_t backlog = DFRT_IDLE;

#define EACH_VIEW(view)                                        \
  for (uint32_t place = 0; place < uplink.views.size; place++) \
    for (dfrt_buffer* view = dfrt_table_get(&uplink.views, place); view != NULL; view = NULL)

static void snapshot_before_fork(void) {
  dfrt_acquire(&uplink.lock);
  EACH_VIEW(view) view->owner = dfrt_fork_copy_take(view->bytes, view->size);
}

static void discard_snapshots(void) {
  EACH_VIEW(view) dfrt_fork_copy_discard(view->owner, view->size);
  dfrt_unlock(&uplink.lock);
}

static void leave_the_run(void) {
  if (uplink.size > 0) {
    // The driver takes the lifeline's end for the executor's.
    close(uplink.lifeline);
    munmap(uplink.base, uplink.size);
  }
  EACH_VIEW(view) dfrt_fork_copy_adopt(view->owner, view->bytes, view->size);
  uplink.size = uplink.views.size = 0;
  uplink.lock = (dfrt_lock){0};
}

dfrt_lock* dfrt_uplink_connect_to(dfrt_pipe* pipe) {
  dfrt_watch_forks();
  uplink.fork_count = dfrt_fork_count;
  uplink.pipe = pipe;
  return &uplink.lock;
}

bool dfrt_local_executor_connect(int arena, uint64_t offset, int lifeline, int driver_pid) {
  // It works even where no thread of ours could run. If the driver is gone already, another is the parent.
  if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != driver_pid) return false;
  if ((uplink.base = dfrt_arena_map(arena, &uplink.size)) == NULL) return false;
  dfrt_uplink_connect_to(&uplink.ring_pipe);
  uplink.lifeline = lifeline;
  uplink.memory = dfrt_uplink_address(offset);
  dfrt_pipe_reset(uplink.pipe, &uplink.memory->ring);
  return pthread_atfork(snapshot_before_fork, discard_snapshots, leave_the_run) == 0;
}

void* dfrt_uplink_address(uint64_t offset) { return (void*)((uintptr_t)uplink.base + offset); }

void dfrt_uplink_give_up(const char* reason) {
  fprintf(stderr, "dflowc: %s\n", reason);
  _exit(EXIT_FAILURE);
}

static bool has_room(const void* ring) {
  return atomic_load(&((const dfrt_ring*)ring)->written) - atomic_load(&((const dfrt_ring*)ring)->read) <
         DFRT_RING_BYTES;
}

// With the lock. The pump needs nothing of ours to make room.
static void flush(bool is_idle) {
  if (dfrt_remote_mailbox != NULL) {
    dfrt_remote_executor_flush(is_idle);
    return;
  }
  if (uplink.pipe->is_broken) dfrt_uplink_give_up("the executor has run out of memory");
  while (uplink.pipe->start < uplink.pipe->end) {
    const bool is_done = dfrt_pipe_flush(uplink.pipe);
    dfrt_doorbell_ring(dfrt_uplink_address(0));
    if (!is_done)
      dfrt_doorbell_await(&uplink.memory->doorbell, has_room, &uplink.memory->ring, dfrt_spin_time());
  }
}

dfrt_pipe* dfrt_uplink_begin(dfrt_record_kind kind, uint32_t channel, uint32_t lane) {
  // A UDF has forked, and its child has come back into our code.
  if (uplink.fork_count != dfrt_fork_count) _exit(EXIT_SUCCESS);
  dfrt_acquire(&uplink.lock);
  dfrt_pipe_begin(uplink.pipe, (uint16_t)kind, channel, lane);
  return uplink.pipe;
}

void dfrt_uplink_end(bool is_forwarded) {
  dfrt_pipe_end(uplink.pipe);
  if (dfrt_remote_mailbox != NULL) dfrt_remote_executor_keep_record();
  if (is_forwarded) dfrt_remote_executor_forward();
  dfrt_unlock(&uplink.lock);
}

void dfrt_uplink_flush(void) {
  dfrt_acquire(&uplink.lock);
  flush(backlog == DFRT_IDLE);
  dfrt_unlock(&uplink.lock);
}

// With the lock.
static void put_record(dfrt_record_kind kind, const void* body, size_t size) {
  dfrt_pipe_begin(uplink.pipe, (uint16_t)kind, 0, 0);
  dfrt_put(uplink.pipe, body, size);
  dfrt_pipe_end(uplink.pipe);
}

static void return_spares(void) {
  while (uplink.spare_count > 0)
    put_record(DFRT_RETURN_LEASE, &uplink.spares[--uplink.spare_count].handle, sizeof(uint32_t));
}

void dfrt_uplink_set_backlog(uint32_t waiting_calls) {
  backlog = waiting_calls;
  if (waiting_calls != DFRT_IDLE) return;
  dfrt_acquire(&uplink.lock);
  return_spares();
  flush(true);
  dfrt_unlock(&uplink.lock);
}

static void return_lease(uint32_t handle, uint32_t view) {
  if (uplink.fork_count != dfrt_fork_count) return;
  dfrt_acquire(&uplink.lock);
  dfrt_table_take(&uplink.views, view);
  put_record(DFRT_RETURN_LEASE, &handle, sizeof handle);
  if (backlog == DFRT_IDLE) flush(true);
  dfrt_unlock(&uplink.lock);
}

static void drop_lease(dfrt_buffer* buffer) {
  return_lease(buffer->handle, buffer->view);
  dfrt_buffer_recycle(buffer);
}

static dfrt_buffer* view_lease(dfrt_pool* pool, const dfrt_lease* lease) {
  dfrt_buffer* buffer = dfrt_buffer_foreign(pool, DFRT_SHARED, NULL, drop_lease);
  if (buffer == NULL) dfrt_uplink_give_up("the executor has run out of memory");
  buffer->bytes = dfrt_uplink_address(lease->offset);
  buffer->size = lease->size;
  buffer->handle = lease->handle;
  buffer->is_immutable = !lease->is_private;
  dfrt_acquire(&uplink.lock);
  buffer->view = dfrt_table_add(&uplink.views, buffer);
  dfrt_unlock(&uplink.lock);
  if (buffer->view == DFRT_NO_HANDLE) dfrt_uplink_give_up("the executor has run out of memory");
  return buffer;
}

uint32_t dfrt_uplink_keep(dfrt_buffer* buffer) { return dfrt_table_add(&uplink.remote_refs, buffer); }

dfrt_buffer* dfrt_uplink_remote_ref(uint32_t remote_ref) {
  dfrt_acquire(&uplink.lock);
  dfrt_buffer* buffer = dfrt_buffer_retain(dfrt_table_get(&uplink.remote_refs, remote_ref));
  dfrt_unlock(&uplink.lock);
  return buffer;
}

static dfrt_buffer* resolve(const dfrt_codec* codec, const dfrt_lease* lease) {
  if (lease->remote_ref == DFRT_NO_HANDLE) return view_lease(codec->pool, lease);
  dfrt_buffer* object = dfrt_uplink_remote_ref(lease->remote_ref);
  return_lease(lease->handle, DFRT_NO_HANDLE);
  return object;
}

// With the lock.
static bool lend(void* side, const dflow_msg* msg, dfrt_lease* lease) {
  (void)side;
  dfrt_buffer* buffer = msg->buffer;
  if (buffer->storage == DFRT_HOSTED) {
    lease->remote_ref = dfrt_uplink_keep(dfrt_buffer_retain(buffer));
    lease->size = buffer->size;
    return lease->remote_ref != DFRT_NO_HANDLE;
  }
  // Its readers are elsewhere now, where our count does not see them.
  if (!buffer->is_immutable) buffer->is_immutable = true;
  lease->handle = buffer->handle;
  return true;
}

dfrt_codec dfrt_uplink_codec(dfrt_pool* pool) {
  return (dfrt_codec){pool, NULL, lend, resolve, DFRT_INLINE_BYTES, false};
}

void dfrt_uplink_forget(uint32_t remote_ref) {
  dfrt_acquire(&uplink.lock);
  dfrt_buffer* object = dfrt_table_take(&uplink.remote_refs, remote_ref);
  dfrt_unlock(&uplink.lock);
  dfrt_buffer_release(object);
}

static bool is_answered(const void* before) {
  return atomic_load(&uplink.memory->answers) != *(const unsigned*)before;
}

// With the lock. Asking costs two switches of process, which for small blocks is worth sharing among calls.
static uint64_t ask_for_blocks(uint64_t size) {
  const uint64_t affordable = DFRT_SPARE_BYTES / size;
  const uint64_t spare_count = backlog == DFRT_IDLE ? 0 : backlog < affordable ? backlog : affordable;
  const unsigned before = atomic_load(&uplink.memory->answers);
  return_spares();
  put_record(DFRT_REQUEST_LEASES, &(dfrt_lease_request){size, 1 + spare_count}, sizeof(dfrt_lease_request));
  flush(true);
  dfrt_doorbell_await(&uplink.memory->doorbell, is_answered, &before, dfrt_spin_time());
  uplink.spare_count = uplink.memory->lease_count;
  memcpy(uplink.spares, uplink.memory->leases, uplink.spare_count * sizeof(dfrt_lease));
  return uplink.memory->used_bytes;
}

dfrt_buffer* dfrt_local_executor_lease(dfrt_pool* pool, uint64_t size, uint64_t* used_bytes) {
  if (uplink.fork_count != dfrt_fork_count) return NULL;
  dfrt_acquire(&uplink.lock);
  if (uplink.spare_count == 0 || size > uplink.spares->size || size < uplink.spares->size / 2)
    *used_bytes = ask_for_blocks(size);
  const dfrt_lease lease = uplink.spare_count > 0 ? uplink.spares[--uplink.spare_count] : (dfrt_lease){0};
  dfrt_unlock(&uplink.lock);
  return lease.size > 0 ? view_lease(pool, &lease) : NULL;
}

void dfrt_hosted_log(const dfrt_replica* replica, int32_t level, const char* text) {
  if (uplink.fork_count != dfrt_fork_count) return;
  dfrt_pipe* pipe = dfrt_uplink_begin(DFRT_LOG, replica->run->graph->address.channel, 0);
  dfrt_put(pipe, &level, sizeof level);
  dfrt_put(pipe, text, strlen(text) + 1);
  dfrt_uplink_end(false);
  dfrt_uplink_flush();
}

void dfrt_hosted_fail(uint32_t channel, bool is_late, const char* code, const char* message,
                      const char* cause, uint64_t cause_size) {
  dfrt_reply_record record = {
      .fault_code = dfrt_code_of(code), .message_size = strlen(message), .cause_size = cause_size};
  dfrt_pipe* pipe = dfrt_uplink_begin(is_late ? DFRT_LATE_FAULT : DFRT_NOT_OPENED, channel, 0);
  dfrt_put(pipe, &record, sizeof record);
  dfrt_put(pipe, message, record.message_size);
  dfrt_put(pipe, cause, cause_size);
  dfrt_uplink_end(false);
  dfrt_uplink_flush();
}

void dfrt_hosted_close(uint32_t channel) {
  if (dfrt_remote_mailbox != NULL) dfrt_remote_executor_close(channel);
  dfrt_uplink_begin(DFRT_CLOSED, channel, 0);
  dfrt_uplink_end(false);
  dfrt_uplink_flush();
}
