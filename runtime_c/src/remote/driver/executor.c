// One executor, as the driver sees it: what it has borrowed, and what its death means.
#include "remote/driver/chain.h"

static bool lend_buffer(dfrt_executor* executor, dfrt_buffer* buffer, dfrt_lease* lease) {
  lease->handle = dfrt_table_add(&executor->leases, buffer);
  lease->remote_ref = DFRT_NO_HANDLE;
  lease->size = buffer->size;
  lease->is_private = dfrt_buffer_is_private(buffer);
  // A resident object is lent too, so that it is not forgotten before the record has been read.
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

// On any thread, with or without the lock.
static void queue_to_forget(dfrt_buffer* buffer) {
  const dfrt_executor* executor = buffer->owner;
  dfrt_executor_manager* manager = executor->manager;
  dfrt_buffer_discharge(buffer);
  buffer->next = atomic_load(&manager->forgotten);
  while (!atomic_compare_exchange_weak(&manager->forgotten, &buffer->next, buffer)) continue;
  dfrt_doorbell_ring(dfrt_io_doorbell(executor->manager));
}

dfrt_buffer* dfrt_executor_name_remote_ref(dfrt_executor* executor, const dfrt_lease* lease) {
  dfrt_buffer* buffer = dfrt_buffer_foreign(executor->codec.pool, DFRT_REMOTE_REF, executor, queue_to_forget);
  if (buffer == NULL) return NULL;
  buffer->size = lease->size;
  buffer->handle = lease->remote_ref;
  buffer->incarnation = executor->incarnation;
  return buffer;
}

static dfrt_buffer* resolve(const dfrt_codec* codec, const dfrt_lease* lease) {
  dfrt_executor* executor = codec->side;
  if (lease->remote_ref == DFRT_NO_HANDLE)
    return dfrt_buffer_retain(dfrt_table_get(&executor->leases, lease->handle));
  dfrt_buffer* remote_ref = dfrt_executor_name_remote_ref(executor, lease);
  if (remote_ref != NULL) dfrt_buffer_charge(remote_ref, lease->size);
  return remote_ref;
}

void dfrt_executor_forget(dfrt_buffer* remote_ref) {
  dfrt_executor* executor = remote_ref->owner;
  bool is_told = remote_ref->incarnation != executor->incarnation;
  DFRT_EACH_CHANNEL(channel, executor) {
    if (is_told || channel->is_closing || channel->replica->is_down) continue;
    dfrt_lane_send(channel, channel->lanes, DFRT_FORGET, &remote_ref->handle, sizeof remote_ref->handle);
    is_told = true;
  }
  dfrt_buffer_recycle(remote_ref);
}

bool dfrt_executor_can_read(const dfrt_executor* executor, const dflow_msg* msg) {
  const dfrt_buffer* buffer = msg->buffer;
  for (size_t index = 0; msg->payload.type == DFLOW_MSG_TENSOR_LIST && index < dfrt_msg_item_count(msg);
       index++) {
    if (!dfrt_executor_can_read(executor, dfrt_msg_item(msg, index))) return false;
  }
  return buffer == NULL || buffer->storage != DFRT_REMOTE_REF ||
         (buffer->owner == executor && buffer->incarnation == executor->incarnation);
}

static bool receive(dfrt_executor* executor, const dfrt_record* record, dfrt_cursor* body) {
  switch (record->kind) {
    case DFRT_REQUEST_LEASES:
      return dfrt_get(body, &executor->wanted, sizeof executor->wanted);
    case DFRT_RETURN_LEASE: {
      uint32_t handle;
      dfrt_buffer* buffer =
          dfrt_get(body, &handle, sizeof handle) ? dfrt_table_take(&executor->leases, handle) : NULL;
      dfrt_buffer_release(buffer);
      return buffer != NULL;
    }
    case DFRT_ROOM:
      DFRT_EACH_CHANNEL(channel, executor) {
        for (uint32_t lane = 0; lane < channel->lane_count; lane++)
          dfrt_lane_flush(channel, &channel->lanes[lane]);
      }
      return true;
    default: {
      dfrt_channel* channel = dfrt_table_get(&executor->channels, record->channel);
      return channel != NULL && record->lane < channel->lane_count &&
             dfrt_channel_receive(channel, record, body);
    }
  }
}

void dfrt_executor_listen(dfrt_executor* executor) {
  dfrt_pipe* pipe = &executor->pipe;
  if (!dfrt_ring_has_news(pipe->ring)) return;
  const bool was_broken = pipe->is_broken;
  if (dfrt_pipe_fill(pipe)) dfrt_doorbell_ring(&executor->memory->doorbell);
  if (!was_broken) dfrt_executor_read(executor, pipe);
}

void dfrt_executor_read(dfrt_executor* executor, dfrt_pipe* pipe) {
  dfrt_record record;
  for (dfrt_cursor body; dfrt_pipe_next(pipe, &record, &body);)
    pipe->is_broken = !receive(executor, &record, &body);
  if (!pipe->is_broken) return;
  dfrt_run_fail(executor->manager->run,
                dfrt_failure_create(
                    DFLOW_E_EXECUTOR_DIED, DFRT_NO_NODE,
                    "an executor sent what makes no sense: a UDF has written outside its buffers", NULL));
}

void dfrt_executor_lend(dfrt_executor* executor) {
  dfrt_run* run = executor->manager->run;
  const dfrt_lease_request wanted = executor->wanted;
  const uint32_t incarnation = executor->incarnation;
  executor->wanted.count = 0;

  // New pages take milliseconds.
  dfrt_unlock(&run->lock);
  dfrt_buffer* buffers[DFRT_MAX_CALLS_AHEAD];
  uint32_t count = 0;
  while (wanted.size > DFRT_INLINE_BYTES && count < wanted.count && count < DFRT_MAX_CALLS_AHEAD &&
         (count == 0 || !dfrt_is_crowded(run, wanted.size)) &&
         (buffers[count] = dfrt_buffer_alloc(run->pool, wanted.size)) != NULL) {
    count++;
  }
  const uint64_t used_bytes = dfrt_pool_read_stats(run->pool).used_bytes;
  dfrt_acquire(&run->lock);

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

static dfrt_codec codec_of(dfrt_executor* executor, const dfrt_executor_manager* manager) {
  return (dfrt_codec){manager->run->pool, executor, lend, resolve, DFRT_INLINE_BYTES, false};
}

static dfrt_executor* create(dfrt_executor_manager* manager) {
  for (dfrt_executor* each = manager->executors; each != NULL; each = each->next) {
    if (!each->is_released) continue;
    each->is_released = false;
    each->codec = codec_of(each, manager);
    each->mailbox = NULL;
    return each;
  }
  dfrt_executor* executor = malloc(sizeof *executor);
  dfrt_buffer* block = executor != NULL ? dfrt_arena_take(manager->arena, sizeof(dfrt_uplink_memory)) : NULL;
  if (block == NULL) {
    free(executor);
    return NULL;
  }
  dfrt_uplink_memory* memory = block->bytes;
  *executor = (dfrt_executor){.next = manager->executors,
                              .manager = manager,
                              .block = block,
                              .memory = memory,
                              .pipe.ring = &memory->ring,
                              .codec = codec_of(executor, manager)};
  atomic_store(&manager->executors, executor);
  return executor;
}

dfrt_executor* dfrt_executor_create(dfrt_run* run) {
  dfrt_acquire(&run->lock);
  dfrt_executor* executor = run->is_over ? NULL : create(run->manager);
  dfrt_unlock(&run->lock);
  return executor;
}

uint64_t dfrt_executor_offset(const dfrt_executor* executor) {
  return dfrt_arena_offset(executor->manager->arena, executor->memory);
}

static dfrt_address host(dfrt_executor* executor, dfrt_channel* channel) {
  dfrt_executor_manager* manager = executor->manager;
  channel->block = dfrt_arena_take(manager->arena, channel->lane_count * sizeof(dfrt_lane_memory));
  channel->handle = channel->block != NULL ? dfrt_table_add(&executor->channels, channel) : DFRT_NO_HANDLE;
  if (channel->handle == DFRT_NO_HANDLE) {
    dfrt_channel_detach(channel);
    dfrt_run_fail_for_memory(manager->run);
    return (dfrt_address){0};
  }
  channel->executor = executor;
  dfrt_lane_memory* memory = channel->block->bytes;
  for (uint32_t index = 0; index < channel->lane_count; index++) {
    channel->lanes[index].memory = &memory[index];
    dfrt_pipe_reset(&channel->lanes[index].pipe, &memory[index].ring);
  }
  const dfrt_open_record opening = {manager->last_call_id, channel->lane_count};
  if (executor->mailbox != NULL)
    dfrt_executor_mail(executor, DFRT_OPEN, channel->handle, 0, &opening, sizeof opening);
  return (dfrt_address){dfrt_arena_offset(manager->arena, memory), channel->handle};
}

dfrt_address dfrt_executor_host(dfrt_executor* executor, const dfrt_node_desc* desc, uint32_t place) {
  dfrt_run* run = executor->manager->run;
  dfrt_address address = {0};
  dfrt_acquire(&run->lock);
  DFRT_EACH(dfrt_replica_set, set, &run->replica_sets) {
    dfrt_replica* replica = set->replicas->desc == desc ? &set->replicas[place] : NULL;
    if (replica != NULL && dfrt_replica_is_wanted(replica) && replica->channel->executor == NULL &&
        !replica->channel->is_lost)
      address = host(executor, replica->channel);
  }
  dfrt_unlock(&run->lock);
  return address;
}

uint64_t dfrt_executor_completed_calls(dfrt_executor* executor) {
  dfrt_run* run = executor->manager->run;
  dfrt_acquire(&run->lock);
  dfrt_executor_listen(executor);
  const uint64_t completed_calls = executor->completed_calls;
  dfrt_unlock(&run->lock);
  return completed_calls;
}

void dfrt_executor_clear(dfrt_executor* executor) {
  executor->incarnation++;
  executor->completed_calls = executor->wanted.count = 0;
  executor->clock_lead = 0;
  executor->is_untraceable = false;
  if (executor->mailbox != NULL) dfrt_mailbox_reset(executor->mailbox, 0);
  for (uint32_t handle = 0; handle < executor->leases.size; handle++)
    dfrt_buffer_release(dfrt_table_take(&executor->leases, handle));
  dfrt_ring* ring = &executor->memory->ring;
  dfrt_pipe_reset(&executor->pipe, ring);
  atomic_store(&ring->written, 0);
  atomic_store(&ring->read, 0);
}

// The node whose code it died in, or else its first.
static dfrt_channel* find_culprit(const dfrt_executor* executor) {
  dfrt_channel* culprit = NULL;
  DFRT_EACH_CHANNEL(channel, executor) {
    if (culprit == NULL || (dfrt_channel_is_in_code(channel) && !dfrt_channel_is_in_code(culprit)))
      culprit = channel;
  }
  return culprit;
}

static bool reap(dfrt_executor* executor, const char* reason, bool may_restart) {
  dfrt_run* run = executor->manager->run;
  // What it finished counts.
  dfrt_executor_listen(executor);
  dfrt_manager_drive(executor->manager);
  const dfrt_channel* culprit = find_culprit(executor);
  const uint32_t index = culprit != NULL ? culprit->replica->index : DFRT_NO_NODE;
  // Then no transaction is left to tell of it. It is a failure, unless it would have been none a moment
  // before.
  if (culprit != NULL && reason != NULL && !dfrt_replica_is_wanted(culprit->replica)) {
    const bool is_harmless = may_restart && !dfrt_channel_was_closing(culprit);
    dfrt_post_failure(run, is_harmless ? DFRT_EVENT_NOTICE : DFRT_EVENT_UNSEEN,
                      dfrt_failure_create(DFLOW_E_EXECUTOR_DIED, index, reason, NULL));
  }
  bool is_needed = false;
  DFRT_EACH_CHANNEL(channel, executor) {
    dfrt_replica* replica = channel->replica;
    // New code that cannot start is refused, whatever `restarts` says.
    channel->is_lost = !may_restart || run->serving[replica->index] != replica->set;
    dfrt_channel_cut_off(channel, reason != NULL ? reason : "");
    dfrt_channel_detach(channel);
    if (channel->is_lost && dfrt_replica_is_wanted(replica)) {
      if (run->serving[replica->index] == replica->set) replica->processors->state = DFRT_PROC_ERROR;
      dfrt_replica_set_fail(replica->set, dfrt_failure_create(DFLOW_E_EXECUTOR_DIED, index,
                                                              reason != NULL ? reason : "", NULL));
    }
    is_needed |= dfrt_replica_is_wanted(replica);
    DFRT_EACH_PROCESSOR(each, replica) {
      if (!dfrt_replica_is_wanted(replica)) continue;
      dfrt_processor_rest(each);
      dfrt_schedule_stage(each->stage);
    }
    dfrt_schedule(replica);
  }
  if (executor->mailbox != NULL) dfrt_chains_recover(executor->manager);
  dfrt_executor_clear(executor);
  // It may have died between clearing the pump's bell and the system call.
  dfrt_doorbell_force(dfrt_io_doorbell(executor->manager));
  return is_needed && !run->is_stopping;
}

bool dfrt_executor_reap(dfrt_executor* executor, const char* reason, bool may_restart) {
  dfrt_run* run = executor->manager->run;
  dfrt_acquire(&run->lock);
  const bool is_needed = reap(executor, reason, may_restart);
  dfrt_unlock(&run->lock);
  return is_needed;
}

void dfrt_executor_release(dfrt_executor* executor) {
  dfrt_acquire(&executor->manager->run->lock);
  executor->is_released = true;
  dfrt_unlock(&executor->manager->run->lock);
}
