// Snapshots of what a run has done and is waiting for, and the names of things.
#include <string.h>

#include "internal.h"

#define NAME_OF(enumerator, name) name,
#define NAME_OF_DTYPE(enumerator, name, size) name,
#define LOOK_UP(names, index) ((size_t)(index) < sizeof names / sizeof *names ? names[index] : NULL)

const char* dfrt_code_name(dflow_code code) {
  static const char* const names[] = {DFLOW_CODES(NAME_OF)};
  return LOOK_UP(names, code);
}

dflow_code dfrt_code_of(const char* name) {
  dflow_code code = DFLOW_OK;
  while (strcmp(dfrt_code_name(code), name) != 0) code++;
  return code;
}

const char* dfrt_state_name(dfrt_state state) {
  static const char* const names[] = {DFRT_STATES(NAME_OF)};
  return LOOK_UP(names, state);
}

const char* dfrt_dtype_name(dflow_dtype dtype) {
  static const char* const names[] = {DFLOW_DTYPES(NAME_OF_DTYPE)};
  return LOOK_UP(names, dtype);
}

static double seconds(int64_t ns) { return 1e-9 * (double)ns; }

// The clocks of a run stop with it.
static int64_t time_of(const dfrt_run* run) {
  return run->is_stopping ? run->coarse_stopped_at : dfrt_coarse_now();
}

// Since when a caller's transaction has waited for admission, or DFRT_NEVER.
static int64_t unadmitted_since(const dfrt_run* run) {
  int64_t since = DFRT_NEVER;
  for (const dfrt_domain* domain = run->domains; domain != NULL && domain->origin == NULL;
       domain = domain->next_of_run) {
    if (domain->waiting.count > 0 && domain->waiting_since < since) since = domain->waiting_since;
  }
  return since;
}

static void count_closes(dfrt_run* run, dfrt_run_stats* stats) {
  DFRT_EVERY_REPLICA(replica, run) {
    if (!dfrt_replica_has_begun_to_close(replica)) continue;
    stats->closes_begun++;
    stats->closes_under_way += replica->worker != NULL || replica->is_on_loader;
  }
}

static dfrt_run_stats read_run(dfrt_run* run) {
  const int64_t now = run->is_stopping ? run->stopped_at : dfrt_now(), unadmitted = unadmitted_since(run);
  dfrt_run_stats stats = run->stats;
  stats.is_stopping = run->is_stopping;
  if (run->is_stopping) count_closes(run, &stats);
  stats.is_input_closed = run->input_domains->is_exhausted;
  stats.is_answering = run->is_answering;
  stats.is_fed_alone = run->feeding == DFRT_FED_ALONE;
  stats.is_tap_full = run->tap.is_full;
  stats.unadmitted_for = unadmitted != DFRT_NEVER ? seconds(time_of(run) - unadmitted) : -1;

  const int64_t last_loaded = run->live_txns > 0 ? now : run->load_changed_at;
  stats.elapsed = run->has_started ? seconds(now - run->started_at) : 0;
  stats.active_time = seconds(run->active_ns + last_loaded - run->load_changed_at);
  stats.idle_for = seconds(now - last_loaded);
  stats.active_span = seconds(last_loaded - run->first_loaded_at);

  const dfrt_pool_stats pool = dfrt_pool_read_stats(run->pool);
  stats.live_buffers = pool.live_buffers;
  stats.live_messages = pool.live_messages;
  stats.used_bytes = pool.used_bytes;
  stats.cached_bytes = pool.cached_bytes;
  stats.allocations = pool.allocations;
  stats.copies = atomic_load(&dfrt_pool_copies(run->pool)->count);
  stats.copied_bytes = atomic_load(&dfrt_pool_copies(run->pool)->bytes);
  return stats;
}

uint32_t dfrt_awaited_input(const dfrt_stage* stage) {
  if (stage->processors->block == DFRT_FOR_INPUT) return stage->processors->blocked_input;
  if (stage->kind != DFRT_PLAIN && stage->kind != DFRT_MERGE) return UINT32_MAX;
  if (stage->cross_join != NULL) return dfrt_cross_join_missing(stage->cross_join);
  const dfrt_input* missing = dfrt_join_missing(stage);
  return missing != NULL && dfrt_join_oldest(stage) != NULL ? (uint32_t)(missing - stage->inputs)
                                                            : UINT32_MAX;
}

static bool is_in_call(const dfrt_processor* processor) {
  const dfrt_replica* replica = processor->replica;
  return !replica->is_down && !replica->is_retired &&
         (processor->is_in_code || processor->is_polling || replica->calls_ahead > 0 ||
          (processor->backoff > 0 && processor->task != NULL));
}

// NULL if none is in a call.
static const dfrt_processor* longest_in_call(const dfrt_stage* stage) {
  const dfrt_processor* longest = NULL;
  for (const dfrt_processor* each = stage->processors; each < stage->processors + stage->replica_count;
       each++) {
    if (is_in_call(each) && (longest == NULL || each->entered_at < longest->entered_at)) longest = each;
  }
  return longest;
}

static void read_timings(dfrt_node_stats* stats, const dfrt_timings* timings) {
  stats->copies = atomic_load(&timings->copies.count);
  stats->copied_bytes = atomic_load(&timings->copies.bytes);
  stats->cpu_share =
      timings->total_with_cpu > 0 ? (double)timings->cpu / (double)timings->total_with_cpu : -1;
  stats->sleep_share =
      timings->total_with_sleep > 0 ? (double)timings->sleep / (double)timings->total_with_sleep : -1;
  stats->busy_time = seconds(timings->earlier_total + timings->total);
  if (timings->count == 0) return;
  stats->min_call_time = seconds(timings->least);
  stats->median_call_time = seconds(dfrt_timings_quantile(timings, 0.5));
  stats->mean_call_time = seconds(timings->total) / (double)timings->count;
  stats->p99_call_time = seconds(dfrt_timings_quantile(timings, 0.99));
  stats->max_call_time = seconds(timings->most);
}

static dfrt_node_stats read_node(const dfrt_run* run, uint32_t index, int64_t now) {
  const dfrt_replica* first = run->serving[index]->replicas;
  dfrt_node_stats stats = {.state = first->is_suspended ? DFRT_SUSPEND : DFRT_READY};
  read_timings(&stats, &run->timings[index]);
  DFRT_EACH_REPLICA(replica, run->serving[index]) {
    stats.calls += replica->calls;
    stats.errors += replica->errors;
    stats.retries += replica->retries;
    stats.dropped += replica->dropped;
    stats.is_busy |= replica->worker != NULL || replica->is_on_loader || replica->calls_ahead > 0;
    stats.queued += replica->calls_ahead > 0 ? replica->calls_ahead - 1 : 0;
    // Of several processors, the one that is doing something speaks for the node.
    DFRT_EACH_PROCESSOR(each, replica) {
      if (each->state != DFRT_READY && stats.state != DFRT_CALL_FLOW_FUNC && stats.state != DFRT_PROC_ERROR) {
        stats.state = each->state;
      }
      // Each of a source's looks has been counted.
      if (is_in_call(each) && !each->is_polling && now > each->entered_at)
        stats.busy_time += seconds(now - each->entered_at);
      if (replica != first || run->is_stopping) continue;
      stats.queued += each->stage->waiting_tasks;
      for (uint32_t input = 0; input < each->stage->input_count; input++)
        stats.queued += each->stage->inputs[input].edge.queue.count;
    }
  }
  return stats;
}

// What this replica is called for, or else what the stage is waiting with; or NULL.
static const dfrt_txn* txn_of(const dfrt_stage* stage, const dfrt_processor* calling) {
  DFRT_EACH(dfrt_task, task, &stage->tasks) {
    if (calling != NULL && task->phase == DFRT_RUNNING && task->replica == calling->replica) return task->txn;
  }
  return calling == NULL && !dfrt_is_origin(stage) ? dfrt_join_oldest(stage) : NULL;
}

static dfrt_call_stats read_call(const dfrt_stage* stage, int64_t now) {
  dfrt_call_stats stats = {.awaited_input = -1, .call_age = -1};
  if (!stage->run->has_started) return stats;
  int64_t spent[DFRT_LACKS_ROOM + 1];
  memcpy(spent, stage->time_spent, sizeof spent);
  spent[stage->activity] += now - stage->since;
  stats.input_wait_time = seconds(spent[DFRT_LACKS_INPUT] + spent[DFRT_LACKS_PARTNER]);
  stats.room_wait_time = seconds(spent[DFRT_LACKS_ROOM]);
  if (stage->run->is_stopping) return stats;

  stats.activity = stage->activity;
  stats.activity_age = seconds(now - stage->since);
  if (dfrt_awaited_input(stage) != UINT32_MAX) stats.awaited_input = dfrt_awaited_input(stage);
  stats.is_lingering = stage->activity != DFRT_WORKS && stage->held_count == 0 && stage->waiting_tasks > 0;
  const dfrt_task* first = dfrt_list_first(&stage->tasks);
  if (stats.is_lingering && first->linger_until > 0 && first->linger_until != DFRT_NEVER)
    stats.activity_age = seconds(dfrt_now() - first->linger_until) + stage->replicas->desc->batch_timeout;
  for (uint32_t place = 0; place < stage->replica_count; place++)
    stats.is_down |= stage->replicas[place].is_down;
  const dfrt_processor* calling = longest_in_call(stage);
  if (calling != NULL) {
    stats.call_age = seconds(now - calling->entered_at);
    stats.replica = calling->replica->place;
    stats.is_pending = calling->backoff > 0;
  }
  const dfrt_txn* txn = txn_of(stage, calling);
  stats.has_trans_id = txn != NULL && !txn->is_flush_marker;
  if (stats.has_trans_id) stats.trans_id = txn->meta.trans_id;
  if (calling == NULL && txn == NULL && stage->cross_join != NULL)
    stats.has_trans_id = dfrt_cross_join_oldest(stage->cross_join, &stats.trans_id);
  return stats;
}

static dfrt_edge_stats read_edge(const dfrt_edge* edge, int64_t now) {
  const dfrt_stream* stream = edge->stream;
  if (stream == NULL) return (dfrt_edge_stats){.full_for = -1};
  const int64_t held_for = edge->held.count > 0 ? now - edge->held_since : 0;
  const bool is_full = edge->held.count > 0 || edge->queue.count >= edge->capacity;
  dfrt_edge_stats stats = {
      .messages = stream->messages,
      .bytes = stream->bytes,
      .dropped = edge->dropped,
      .queued = edge->queue.count,
      .capacity = edge->capacity,
      .max_queued = edge->most_queued,
      .mean_queued = edge->arrivals > 0 ? (double)edge->queued_sum / (double)edge->arrivals : 0,
      .room_wait_time = seconds(edge->held_ns + held_for),
      .full_for = is_full ? seconds(held_for) : -1,
      .is_fused = stream->is_fused,
      .type = stream->type,
      .dtype = stream->dtype,
      .rank = stream->rank};
  memcpy(stats.shape, stream->shape, sizeof stats.shape);
  return stats;
}

dfrt_run_stats dfrt_read_run_stats(dfrt_run* run) {
  dfrt_acquire(&run->lock);
  const dfrt_run_stats stats = read_run(run);
  dfrt_unlock(&run->lock);
  return stats;
}

dfrt_node_stats dfrt_read_node_stats(dfrt_run* run, uint32_t index) {
  dfrt_acquire(&run->lock);
  const dfrt_node_stats stats = read_node(run, index, time_of(run));
  dfrt_unlock(&run->lock);
  return stats;
}

dfrt_run_stats dfrt_read_stats(dfrt_run* run, dfrt_node_stats* replicas, dfrt_call_stats* calls,
                               dfrt_edge_stats* edges) {
  const dfrt_graph_desc* graph = run->graph;
  dfrt_acquire(&run->lock);
  const int64_t now = time_of(run);
  for (uint32_t index = 0; index < graph->node_count; index++) replicas[index] = read_node(run, index, now);
  for (const dfrt_stage* stage = run->stages; stage < run->stages + graph->call_count; stage++) {
    *calls++ = read_call(stage, now);
    for (uint32_t input = 0; input < stage->desc->input_count; input++) {
      *edges++ = read_edge(stage->cross_join != NULL ? dfrt_cross_join_edge(stage->cross_join, input)
                                                     : &stage->inputs[input].edge,
                           now);
    }
  }
  for (uint32_t index = 0; index < graph->output_count; index++)
    *edges++ = read_edge(&run->outputs[index], now);
  const dfrt_run_stats stats = read_run(run);
  dfrt_unlock(&run->lock);
  return stats;
}

// A source may wait for the world for as long as it likes, and so may any stage for its next transaction.
static int64_t stuck_since(const dfrt_stage* stage) {
  const dfrt_processor* calling = stage->kind != DFRT_SOURCE ? longest_in_call(stage) : NULL;
  if (calling != NULL) return calling->entered_at;
  const bool is_held_up = stage->activity == DFRT_LACKS_PARTNER || stage->activity == DFRT_LACKS_ROOM ||
                          (stage->activity == DFRT_WORKS && stage->replicas->is_down);
  return is_held_up ? stage->since : DFRT_NEVER;
}

// Lowers `soonest` to when it would be, if it is not.
static bool is_new_stall(dfrt_run* run, int64_t since, int64_t* told, int64_t* soonest) {
  if (since == DFRT_NEVER || since == *told) return false;
  const int64_t left = since + dfrt_nanoseconds(run->graph->stall_time) - dfrt_coarse_now();
  if (left > 0 && left + run->coarse_margin < *soonest) *soonest = left + run->coarse_margin;
  if (left <= 0) *told = since;
  return left <= 0;
}

int64_t dfrt_watch_for_stalls(dfrt_run* run) {
  if (run->graph->stall_time == 0 || !run->has_started || run->is_stopping) return DFRT_NEVER;
  int64_t soonest = dfrt_nanoseconds(run->graph->stall_time);
  bool is_due = is_new_stall(run, unadmitted_since(run), &run->told_stall, &soonest);
  for (dfrt_stage* stage = run->stages; stage < run->stages + run->graph->call_count; stage++)
    is_due |= is_new_stall(run, stuck_since(stage), &stage->told_stall, &soonest);
  if (is_due && !run->is_stall_posted) {
    run->is_stall_posted = true;
    run->stall_event.kind = DFRT_EVENT_STALL;
    dfrt_post_event(run, &run->stall_event);
  }
  return soonest;
}

bool dfrt_has_begun_to_close(dfrt_run* run, uint32_t index, uint32_t place) {
  dfrt_acquire(&run->lock);
  const bool has_begun = dfrt_replica_has_begun_to_close(&run->serving[index]->replicas[place]);
  dfrt_unlock(&run->lock);
  return has_begun;
}

uint64_t dfrt_busy_python_thread(dfrt_run* run, uint32_t index, uint32_t place) {
  dfrt_acquire(&run->lock);
  const dfrt_replica* replica = &run->serving[index]->replicas[place];
  const uint64_t thread =
      replica->worker != NULL && replica->factory->is_python ? (uint64_t)replica->worker->thread : 0;
  dfrt_unlock(&run->lock);
  return thread;
}
