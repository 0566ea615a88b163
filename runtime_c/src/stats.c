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
  stats.is_input_closed = run->input_orders->is_exhausted;
  stats.is_answering = run->is_answering;
  stats.is_fed_alone = run->feeding == DFRT_FED_ALONE;
  const dfrt_pool_stats pool = dfrt_pool_read_stats(run->pool);
  dfrt_unlock(&run->lock);
  stats.live_buffers = pool.live_buffers;
  stats.live_messages = pool.live_messages;
  stats.used_bytes = pool.used_bytes;
  stats.cached_bytes = pool.cached_bytes;
  stats.allocations = pool.allocations;
  return stats;
}

static void add_stage(dfrt_node_stats* stats, const dfrt_stage* stage) {
  const dfrt_input* missing = stage->kind == DFRT_PLAIN ? dfrt_aligner_missing(stage) : NULL;
  uint32_t input = missing != NULL && dfrt_aligner_oldest(stage) != NULL ? (uint32_t)(missing - stage->inputs)
                                                                         : UINT32_MAX;
  if (stage->junction != NULL && stage->kind == DFRT_PLAIN) input = dfrt_junction_missing(stage->junction);
  if (stage->processors->block == DFRT_FOR_INPUT) input = stage->processors->blocked_input;
  if (input != UINT32_MAX && stage->desc->input_count > 1)
    stats->awaited_stream = stage->desc->inputs[input].stream;
  stats->queued += stage->waiting_tasks;
  for (uint32_t index = 0; index < stage->input_count; index++)
    stats->queued += stage->inputs[index].edge.queue.count;
}

dfrt_node_stats dfrt_read_node_stats(dfrt_run* run, uint32_t index) {
  dfrt_acquire(&run->lock);
  const dflow_node* first = run->serving[index]->nodes;
  dfrt_node_stats stats = {.state = first->is_suspended ? DFRT_SUSPEND : DFRT_READY, .awaited_stream = -1};
  double timed_ns = 0, timed_steps = 0;
  DFRT_EACH_REPLICA(node, run->serving[index]) {
    stats.calls += node->calls;
    stats.errors += node->errors;
    stats.dropped += node->dropped;
    stats.is_busy |= node->worker != NULL || node->is_on_loader || node->calls_ahead > 0;
    stats.queued += node->calls_ahead > 0 ? node->calls_ahead - 1 : 0;
    timed_ns += (double)node->timed_ns;
    timed_steps += (double)node->timed_steps;
    // Of several processors, the one that is doing something speaks for the node.
    for (const dfrt_processor* each = node->processors; each != NULL; each = each->next_of_node) {
      if (each->state != DFRT_READY && stats.state != DFRT_CALL_FLOW_FUNC && stats.state != DFRT_PROC_ERROR) {
        stats.state = each->state;
      }
      if (node == first && !run->is_stopping) add_stage(&stats, each->stage);
    }
  }
  dfrt_unlock(&run->lock);
  stats.mean_call_time = timed_steps > 0 ? 1e-9 * timed_ns / timed_steps : 0;
  return stats;
}

uint64_t dfrt_busy_python_thread(dfrt_run* run, uint32_t index, uint32_t replica) {
  dfrt_acquire(&run->lock);
  const dflow_node* node = &run->serving[index]->nodes[replica];
  const uint64_t thread =
      node->worker != NULL && node->factory->is_python ? (uint64_t)node->worker->thread : 0;
  dfrt_unlock(&run->lock);
  return thread;
}

uint64_t dfrt_unread_samples(dfrt_run* run, uint32_t output) {
  dfrt_acquire(&run->lock);
  const uint64_t count = run->outputs[output].queue.count;
  dfrt_unlock(&run->lock);
  return count;
}
