// An executor's life cycle. The host program starts and watches the process, and calls these functions
// without the lock.
#include "remote/driver/driver.h"

static dfrt_executor* create(dfrt_executor_manager* manager) {
  for (dfrt_executor* each = manager->executors; each != NULL; each = each->next) {
    if (!each->is_released) continue;
    each->is_released = false;
    dfrt_executor_set_transport(each, &dfrt_shm_transport);
    return each;
  }
  dfrt_executor* executor = malloc(sizeof *executor);
  dfrt_buffer* block = executor != NULL ? dfrt_arena_take(manager->arena, sizeof(dfrt_uplink_memory)) : NULL;
  if (block == NULL) {
    free(executor);
    return NULL;
  }
  *executor =
      (dfrt_executor){.next = manager->executors, .manager = manager, .block = block, .memory = block->bytes};
  dfrt_executor_set_transport(executor, &dfrt_shm_transport);
  atomic_store(&manager->executors, executor);
  return executor;
}

dfrt_executor* dfrt_executor_create(dfrt_run* run) {
  dfrt_flow* flow = &run->flow;
  dfrt_acquire(&flow->lock);
  dfrt_executor* executor = flow->is_over ? NULL : create(dfrt_manager_of(flow));
  dfrt_unlock(&flow->lock);
  return executor;
}

static dfrt_address host(dfrt_executor* executor, dfrt_channel* channel) {
  dfrt_executor_manager* manager = executor->manager;
  channel->block = dfrt_arena_take(manager->arena, channel->lane_count * sizeof(dfrt_lane_memory));
  channel->handle = channel->block != NULL ? dfrt_table_add(&executor->channels, channel) : DFRT_NO_HANDLE;
  if (channel->handle == DFRT_NO_HANDLE) {
    dfrt_channel_detach(channel);
    dfrt_flow_fail_for_memory(manager->flow);
    return (dfrt_address){0};
  }
  channel->executor = executor;
  dfrt_lane_memory* memory = channel->block->bytes;
  for (uint32_t index = 0; index < channel->lane_count; index++)
    channel->lanes[index].memory = &memory[index];
  executor->transport->open(channel);
  return (dfrt_address){dfrt_arena_offset(manager->arena, memory), channel->handle};
}

dfrt_address dfrt_executor_host(dfrt_executor* executor, const dfrt_node_desc* desc, uint32_t place) {
  dfrt_flow* flow = executor->manager->flow;
  dfrt_address address = {0};
  dfrt_acquire(&flow->lock);
  DFRT_EACH(dfrt_replica_set, set, &dfrt_run_of(flow)->replica_sets) {
    dfrt_replica* replica = set->replicas->desc == desc ? &set->replicas[place] : NULL;
    if (replica != NULL && dfrt_replica_is_wanted(replica) && replica->channel->executor == NULL &&
        !replica->channel->is_lost)
      address = host(executor, replica->channel);
  }
  dfrt_unlock(&flow->lock);
  return address;
}

uint64_t dfrt_executor_completed_calls(dfrt_executor* executor) {
  dfrt_flow* flow = executor->manager->flow;
  dfrt_acquire(&flow->lock);
  dfrt_shm_catch_up(executor);
  const uint64_t completed_calls = executor->completed_calls;
  dfrt_unlock(&flow->lock);
  return completed_calls;
}

bool dfrt_executor_has_timed_out(dfrt_executor* executor) {
  dfrt_flow* flow = executor->manager->flow;
  dfrt_acquire(&flow->lock);
  dfrt_shm_catch_up(executor);
  const bool has_timed_out = executor->has_timed_out;
  dfrt_unlock(&flow->lock);
  return has_timed_out;
}

void dfrt_executor_clear(dfrt_executor* executor) {
  executor->incarnation++;
  executor->completed_calls = executor->wanted.count = 0;
  executor->clock_offset = 0;
  executor->is_journal_lost = executor->has_timed_out = false;
  dfrt_mailbox_reset(&executor->mailbox, 0);
  for (uint32_t handle = 0; handle < executor->leases.size; handle++)
    dfrt_buffer_release(dfrt_table_take(&executor->leases, handle));
  dfrt_pipe_clear(&executor->pipe);
  dfrt_ring* ring = &executor->memory->ring;
  ring->last_read = 0;
  atomic_store(&ring->written, 0);
  atomic_store(&ring->read, 0);
}

// Whether the executor is starting, calling or closing the channel's replica.
static bool is_in_code(const dfrt_channel* channel) {
  return channel->replica->is_down || channel->replica->running_steps > 0 ||
         dfrt_calls_are_running(channel) || dfrt_channel_has_begun_to_close(channel->replica);
}

// The channel in whose code the executor died, or else its first.
static dfrt_channel* find_culprit(const dfrt_executor* executor) {
  dfrt_channel* culprit = NULL;
  DFRT_EACH_CHANNEL(channel, executor) {
    if (culprit == NULL || (is_in_code(channel) && !is_in_code(culprit))) culprit = channel;
  }
  return culprit;
}

static bool reap(dfrt_executor* executor, const char* reason, bool may_restart) {
  dfrt_flow* flow = executor->manager->flow;
  // Take the replies that it sent before it died.
  dfrt_shm_catch_up(executor);
  dfrt_manager_drive(dfrt_run_of(executor->manager->flow));
  const dfrt_channel* culprit = find_culprit(executor);
  const uint32_t index = culprit != NULL ? culprit->replica->index : DFRT_NO_NODE;
  // A replica that is no longer wanted has no transaction to report the death, so post an event. That is only
  // a notice if the executor would have been restarted in a live run, and did not die in close().
  if (culprit != NULL && reason != NULL && !executor->has_timed_out &&
      !dfrt_replica_is_wanted(culprit->replica)) {
    const bool is_harmless = may_restart && !dfrt_channel_has_begun_to_close(culprit->replica);
    dfrt_post_failure(flow, is_harmless ? DFRT_EVENT_NOTICE : DFRT_EVENT_UNSEEN,
                      dfrt_failure_create(DFLOW_E_EXECUTOR_DIED, index, reason, NULL));
  }
  bool is_needed = false;
  DFRT_EACH_CHANNEL(channel, executor) {
    dfrt_replica* replica = channel->replica;
    // A replacement that cannot start is refused, whatever `restarts` says.
    channel->is_lost = !may_restart || !replica->set->is_installed;
    dfrt_calls_cut_off(channel, reason != NULL ? reason : "");
    dfrt_open_calls_cut_off(channel, reason != NULL ? reason : "");
    dfrt_channel_detach(channel);
    if (channel->is_lost && dfrt_replica_is_wanted(replica)) {
      if (replica->set->is_installed) replica->processors->state = DFRT_PROC_ERROR;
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
  executor->transport->recover(executor->manager);
  dfrt_executor_clear(executor);
  return is_needed && !flow->is_stopping;
}

bool dfrt_executor_reap(dfrt_executor* executor, const char* reason, bool may_restart) {
  dfrt_flow* flow = executor->manager->flow;
  dfrt_acquire(&flow->lock);
  const bool is_needed = reap(executor, reason, may_restart);
  dfrt_unlock(&flow->lock);
  return is_needed;
}

void dfrt_executor_release(dfrt_executor* executor) {
  dfrt_acquire(&executor->manager->flow->lock);
  executor->is_released = true;
  dfrt_unlock(&executor->manager->flow->lock);
}

void dfrt_executor_refuse(dfrt_executor* executor, const char* code, const char* message) {
  dfrt_acquire(&executor->manager->flow->lock);
  DFRT_EACH_CHANNEL(channel, executor) {
    if (channel->has_opened) continue;
    channel->refusal = (dfrt_fault){dfrt_code_of(code), strdup(message), NULL};
    channel->is_lost = true;
    dfrt_channel_detach(channel);
  }
  dfrt_unlock(&executor->manager->flow->lock);
}
