// Remote references: buffers that stand for a value that has stayed in an executor.
#include "remote/driver/driver.h"

// The last reference may be dropped on any thread, with or without the lock, so the I/O thread does the rest.
static void queue_for_release(dfrt_buffer* buffer) {
  const dfrt_executor* executor = buffer->owner;
  dfrt_executor_manager* manager = executor->manager;
  dfrt_buffer_discharge(buffer);
  buffer->next = atomic_load(&manager->released_refs);
  while (!atomic_compare_exchange_weak(&manager->released_refs, &buffer->next, buffer)) continue;
  dfrt_doorbell_ring(dfrt_io_doorbell(manager));
}

dfrt_buffer* dfrt_remote_ref_create(dfrt_executor* executor, const dfrt_lease* lease) {
  dfrt_buffer* buffer =
      dfrt_buffer_foreign(executor->codec.pool, DFRT_REMOTE_REF, executor, queue_for_release);
  if (buffer == NULL) return NULL;
  buffer->size = lease->size;
  buffer->handle = lease->remote_ref;
  buffer->incarnation = executor->incarnation;
  return buffer;
}

// Any open channel of the executor can carry the record.
static void release(dfrt_buffer* remote_ref) {
  dfrt_executor* executor = remote_ref->owner;
  bool is_told = remote_ref->incarnation != executor->incarnation;
  DFRT_EACH_CHANNEL(channel, executor) {
    if (is_told || channel->is_closing || channel->replica->is_down) continue;
    dfrt_lane_send(channel, channel->lanes, DFRT_RELEASE_REF, &remote_ref->handle, sizeof remote_ref->handle);
    is_told = true;
  }
  dfrt_buffer_recycle(remote_ref);
}

void dfrt_remote_refs_flush(dfrt_executor_manager* manager) {
  if (atomic_load_explicit(&manager->released_refs, memory_order_relaxed) == NULL) return;
  for (dfrt_buffer *buffer = atomic_exchange(&manager->released_refs, NULL), *next; buffer != NULL;
       buffer = next) {
    next = buffer->next;
    release(buffer);
  }
}
