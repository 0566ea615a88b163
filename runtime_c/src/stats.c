// Snapshots of a run's counters, and the names of things.
#include "internal.h"

#define NAME_OF(enumerator, name) name,
#define NAME_OF_DTYPE(enumerator, name, size) name,
#define LOOK_UP(names, index) ((size_t)(index) < sizeof names / sizeof *names ? names[index] : NULL)

const char* dfrt_code_name(dflow_code code) {
  static const char* const names[] = {DFLOW_CODES(NAME_OF)};
  return LOOK_UP(names, code);
}

const char* dfrt_state_name(dfrt_state state) {
  static const char* const names[] = {DFRT_STATES(NAME_OF)};
  return LOOK_UP(names, state);
}

const char* dfrt_dtype_name(dflow_dtype dtype) {
  static const char* const names[] = {DFLOW_DTYPES(NAME_OF_DTYPE)};
  return LOOK_UP(names, dtype);
}

dfrt_run_stats dfrt_read_run_stats(dfrt_run* run) {
  dfrt_acquire(&run->lock);
  dfrt_run_stats stats = run->stats;
  stats.is_stopping = run->is_stopping;
  const dfrt_pool_stats pool = dfrt_pool_read_stats(run->pool);
  dfrt_unlock(&run->lock);
  stats.live_buffers = pool.live_buffers;
  stats.live_messages = pool.live_messages;
  stats.used_bytes = pool.used_bytes;
  stats.cached_bytes = pool.cached_bytes;
  stats.allocations = pool.allocations;
  return stats;
}

dfrt_node_stats dfrt_read_node_stats(dfrt_run* run, uint32_t index) {
  const dflow_node* node = &run->nodes[index];
  dfrt_acquire(&run->lock);
  dfrt_node_stats stats = {
      .state = node->is_suspended ? DFRT_SUSPEND : DFRT_READY,
      .calls = node->calls,
      .errors = node->errors,
      .dropped = node->dropped,
      .mean_call_time = node->timed_calls > 0 ? 1e-9 * (double)node->timed_ns / (double)node->timed_calls : 0,
      .is_busy = node->worker != NULL || node->is_on_loader,
      .thread = node->worker != NULL ? (uint64_t)node->worker->thread : 0,
  };
  // Of several procs, the one that is doing something speaks for the node.
  for (const dfrt_processor* each = node->processors; each != NULL; each = each->next_of_node) {
    if (each->state != DFRT_READY && stats.state != DFRT_CALL_FLOW_FUNC && stats.state != DFRT_PROC_ERROR) {
      stats.state = each->state;
    }
    for (uint32_t input = 0; input < each->input_count; input++) {
      stats.queued += each->inputs[input].edge.queue.count;
    }
  }
  dfrt_unlock(&run->lock);
  return stats;
}

uint64_t dfrt_unread_samples(dfrt_run* run, uint32_t output) {
  dfrt_acquire(&run->lock);
  const uint64_t count = run->outputs[output].queue.count;
  dfrt_unlock(&run->lock);
  return count;
}
