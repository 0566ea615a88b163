#include "observe/stats.h"

#include <string.h>

#include "local/call_timeout.h"
#include "local/life_cycle.h"
#include "local/open_call.h"
#include "observe/stalls.h"

const char* dfrt_state_name(dfrt_state state) {
#define NAME_OF(enumerator, name) name,
  static const char* const names[] = {DFRT_STATES(NAME_OF)};
  return names[state];
}

static double seconds(int64_t ns) { return 1e-9 * (double)ns; }

// The clocks of a run stop with it.
static int64_t time_of(const dfrt_run* run) {
  return run->flow.is_stopping ? run->flow.coarse_stopped_at : dfrt_coarse_now();
}

static void count_closes(dfrt_run* run, dfrt_run_stats* stats) {
  DFRT_EVERY_REPLICA(replica, run) {
    if (!dfrt_replica_has_begun_to_close(replica)) continue;
    stats->closes_begun++;
    stats->closes_under_way += replica->worker != NULL || replica->is_on_loader;
  }
}

static dfrt_run_stats read_run(dfrt_run* run) {
  const int64_t now = run->flow.is_stopping ? run->flow.stopped_at : dfrt_now(),
                unadmitted = dfrt_unadmitted_since(run);
  const dfrt_counts* counts = &run->flow.stats;
  dfrt_run_stats stats = {.pushed = counts->pushed,
                          .finished = counts->finished,
                          .failed = counts->failed,
                          .dropped = counts->dropped,
                          .most_in_flight = counts->most_in_flight,
                          .workers = run->scheduler.started_workers,
                          .wakeups = run->scheduler.wakeups,
                          .helped_pieces = run->scheduler.helped_pieces,
                          .rescues = run->rescues};
  for (const dfrt_domain* domain = run->flow.domains; domain != NULL; domain = domain->next_of_flow)
    stats.waiting += domain->is_counted ? domain->waiting.count : 0;
  stats.in_flight = run->flow.in_flight;
  stats.median_latency = seconds(dfrt_histogram_quantile(&run->flow.latencies, 0.5));
  stats.p99_latency = seconds(dfrt_histogram_quantile(&run->flow.latencies, 0.99));
  stats.max_latency = seconds(run->flow.latencies.most);
  stats.is_stopping = run->flow.is_stopping;
  if (run->flow.is_stopping) count_closes(run, &stats);
  stats.is_input_closed = run->flow.input_domains->is_exhausted;
  stats.is_answering = run->flow.is_answering;
  stats.is_fed_alone = run->flow.feeding == DFRT_FED_ALONE;
  stats.is_tap_full = run->flow.tap.is_full;
  stats.unadmitted_for = unadmitted != DFRT_NEVER ? seconds(time_of(run) - unadmitted) : -1;

  const int64_t last_loaded = run->flow.live_txns > 0 ? now : run->flow.load_changed_at;
  stats.elapsed = run->flow.has_started ? seconds(now - run->flow.started_at) : 0;
  stats.active_time = seconds(run->flow.active_ns + last_loaded - run->flow.load_changed_at);
  stats.idle_for = seconds(now - last_loaded);
  stats.active_span = seconds(last_loaded - run->flow.first_loaded_at);

  const dfrt_pool_stats pool = dfrt_pool_read_stats(run->flow.pool);
  stats.live_buffers = pool.live_buffers;
  stats.live_messages = pool.live_messages;
  stats.used_bytes = pool.used_bytes;
  stats.cached_bytes = pool.cached_bytes;
  stats.allocations = pool.allocations;
  stats.copies = atomic_load(&dfrt_pool_copies(run->flow.pool)->count);
  stats.copied_bytes = atomic_load(&dfrt_pool_copies(run->flow.pool)->bytes);
  return stats;
}

static void read_timings(dfrt_node_stats* stats, const dfrt_timings* timings) {
  stats->copies = atomic_load(&timings->copies.count);
  stats->copied_bytes = atomic_load(&timings->copies.bytes);
  stats->cpu_share =
      timings->total_with_cpu > 0 ? (double)timings->cpu / (double)timings->total_with_cpu : -1;
  stats->sleep_share =
      timings->total_with_sleep > 0 ? (double)timings->sleep / (double)timings->total_with_sleep : -1;
  stats->busy_time = seconds(timings->earlier_total + timings->calls.total);
  if (timings->calls.count == 0) return;
  stats->min_call_time = seconds(timings->calls.least);
  stats->median_call_time = seconds(dfrt_histogram_quantile(&timings->calls, 0.5));
  stats->mean_call_time = seconds(timings->calls.total) / (double)timings->calls.count;
  stats->p99_call_time = seconds(dfrt_histogram_quantile(&timings->calls, 0.99));
  stats->max_call_time = seconds(timings->calls.most);
}

static dfrt_state state_of(const dfrt_processor* processor) {
  const dfrt_stage* stage = processor->stage;
  const bool is_between_calls = processor->state == DFRT_READY ||
                                (processor->state == DFRT_CALL_FLOW_FUNC && !dfrt_is_in_call(processor));
  const bool is_held =
      stage->activity == DFRT_LACKS_ROOM && !dfrt_is_origin(stage) && !stage->flow->is_stopping;
  return is_between_calls && is_held ? DFRT_REPUBLISH_OUTPUT_DATA : processor->state;
}

static dfrt_node_stats read_node(const dfrt_run* run, uint32_t index, int64_t now) {
  const dfrt_replica* first = run->serving[index]->replicas;
  dfrt_node_stats stats = {.state = first->is_suspended ? DFRT_SUSPEND : DFRT_READY};
  read_timings(&stats, &run->timings[index]);
  if (first->desc->has_loop)
    stats.loop_time = seconds(run->timings[index].earlier_cpu + run->timings[index].cpu);
  DFRT_EACH_REPLICA(replica, run->serving[index]) {
    stats.calls += replica->calls;
    stats.errors += replica->errors;
    stats.retries += replica->retries;
    stats.open_calls += replica->open_count;
    stats.dropped += replica->dropped;
    stats.timeouts += replica->timeouts;
    stats.overdue_calls += dfrt_count_hung_calls(replica);
    stats.down_replicas += replica->is_down;
    stats.hung_replicas += dfrt_replica_is_hung(replica);
    stats.busy_replicas +=
        replica->worker != NULL || replica->is_on_loader || replica->calls_ahead + replica->running_steps > 0;
    stats.queued += replica->calls_ahead > 0 ? replica->calls_ahead - 1 : 0;
    // A node shows the state of whichever of its processors is doing something.
    DFRT_EACH_PROCESSOR(each, replica) {
      if (state_of(each) != DFRT_READY && stats.state != DFRT_CALL_FLOW_FUNC &&
          stats.state != DFRT_PROC_ERROR) {
        stats.state = state_of(each);
      }
      // Add the call under way. A polling source's time has been counted already, poll by poll.
      if (dfrt_is_in_call(each) && !each->is_polling && each->open_count == 0 && now > each->entered_at)
        stats.busy_time += seconds(now - each->entered_at);
      DFRT_EACH(dfrt_open_call, call, &each->running_calls) {
        if (now > call->entered_at) stats.busy_time += seconds(now - call->entered_at);
      }
      if (replica != first) continue;
      const dfrt_stage* stage = each->stage;
      stats.calls += stage->calls;
      stats.errors += stage->errors;
      stats.dropped += stage->dropped;
      if (!run->flow.has_started || run->flow.is_stopping) continue;
      stats.queued += stage->waiting_count;
      if (stage->sessions != NULL) stats.streams = stage->sessions->by_stream.count;
      for (uint32_t input = 0; input < stage->input_count; input++)
        stats.queued += dfrt_edge_queued(&stage->inputs[input].edge);
    }
  }
  return stats;
}

// The transaction of the processor's call, or NULL.
static const dfrt_txn* txn_of(const dfrt_processor* calling) {
  const dfrt_open_call* oldest = dfrt_list_first(&calling->running_calls);
  DFRT_EACH(dfrt_task, task, &calling->stage->running) {
    if (oldest != NULL && task != oldest->task) continue;
    if (task->replica == calling->replica) return (task->member_count > 0 ? task->next_member : task)->txn;
  }
  return NULL;
}

static dfrt_call_stats read_call(const dfrt_stage* stage, int64_t now) {
  dfrt_call_stats stats = {.awaited_input = -1, .call_age = -1};
  if (!stage->flow->has_started) return stats;
  int64_t spent[DFRT_LACKS_ROOM + 1];
  memcpy(spent, stage->time_spent, sizeof spent);
  spent[stage->activity] += now - stage->since;
  stats.input_wait_time = seconds(spent[DFRT_LACKS_INPUT] + spent[DFRT_LACKS_PARTNER]);
  stats.room_wait_time = seconds(spent[DFRT_LACKS_ROOM]);
  if (stage->flow->is_stopping) return stats;

  stats.activity = stage->activity;
  stats.activity_age = seconds(now - stage->since);
  if (dfrt_awaited_input(stage) != DFRT_NO_INPUT) stats.awaited_input = dfrt_awaited_input(stage);
  stats.is_lingering =
      stage->activity != DFRT_WORKS && stage->activity != DFRT_LACKS_ROOM && stage->waiting_count > 0;
  const dfrt_task* first = dfrt_list_first(&stage->waiting);
  if (stats.is_lingering && first != NULL && first->linger_until > 0 && first->linger_until != DFRT_NEVER)
    stats.activity_age = seconds(dfrt_now() - first->linger_until) + stage->replicas->desc->batch_timeout;
  for (uint32_t place = 0; place < stage->replica_count; place++)
    stats.is_down |= stage->replicas[place].is_down;
  const dfrt_processor* calling = dfrt_longest_in_call(stage);
  if (calling != NULL) {
    stats.call_age = seconds(now - calling->entered_at);
    stats.replica = calling->replica->place;
    stats.is_pending = calling->task != NULL && calling->task->backoff > 0;
  }
  const dfrt_txn* txn = calling != NULL ? txn_of(calling) : NULL;
  if (txn != NULL) stats.trans_id = txn->meta.trans_id;
  stats.has_trans_id =
      calling != NULL ? txn != NULL && !txn->is_flush_marker : dfrt_awaited_id(stage, &stats.trans_id);
  return stats;
}

static dfrt_edge_stats read_edge(const dfrt_edge* edge, int64_t now) {
  const dfrt_stream* stream = edge->stream;
  if (stream == NULL) return (dfrt_edge_stats){.full_for = -1};
  const int64_t held_for = edge->is_full ? now - edge->full_since : 0;
  const size_t queued = dfrt_edge_queued(edge);
  const bool is_full = edge->is_full || queued >= edge->capacity;
  dfrt_edge_stats stats = {
      .messages = stream->messages,
      .bytes = stream->bytes,
      .dropped = edge->dropped,
      .queued = queued,
      .capacity = edge->capacity,
      .max_queued = edge->most_queued,
      .mean_queued = edge->arrivals > 0 ? (double)edge->queued_sum / (double)edge->arrivals : 0,
      .room_wait_time = seconds(edge->full_ns + held_for),
      .full_for = is_full ? seconds(held_for) : -1,
      .is_fused = stream->is_fused,
      .type = stream->type,
      .dtype = stream->dtype,
      .rank = stream->rank};
  memcpy(stats.shape, stream->shape, sizeof stats.shape);
  return stats;
}

dfrt_run_stats dfrt_read_run_stats(dfrt_run* run) {
  dfrt_acquire(&run->flow.lock);
  const dfrt_run_stats stats = read_run(run);
  dfrt_unlock(&run->flow.lock);
  return stats;
}

dfrt_node_stats dfrt_read_node_stats(dfrt_run* run, uint32_t index) {
  dfrt_acquire(&run->flow.lock);
  const dfrt_node_stats stats = read_node(run, index, time_of(run));
  dfrt_unlock(&run->flow.lock);
  return stats;
}

dfrt_run_stats dfrt_read_stats(dfrt_run* run, dfrt_node_stats* replicas, dfrt_call_stats* calls,
                               dfrt_edge_stats* edges) {
  const dfrt_graph_desc* graph = run->flow.graph;
  dfrt_acquire(&run->flow.lock);
  const int64_t now = time_of(run);
  for (uint32_t index = 0; index < graph->node_count; index++) replicas[index] = read_node(run, index, now);
  for (const dfrt_stage* stage = run->flow.stages; stage < run->flow.stages + graph->call_count; stage++) {
    *calls++ = read_call(stage, now);
    for (uint32_t input = 0; input < stage->desc->input_count; input++) {
      *edges++ =
          read_edge(stage->cross_join != NULL ? &stage->inlets[input] : &stage->inputs[input].edge, now);
    }
  }
  for (uint32_t index = 0; index < graph->output_count; index++)
    *edges++ = read_edge(&run->flow.outputs[index], now);
  const dfrt_run_stats stats = read_run(run);
  dfrt_unlock(&run->flow.lock);
  return stats;
}

bool dfrt_has_begun_to_close(dfrt_run* run, uint32_t index, uint32_t place) {
  dfrt_acquire(&run->flow.lock);
  const bool has_begun = dfrt_replica_has_begun_to_close(&run->serving[index]->replicas[place]);
  dfrt_unlock(&run->flow.lock);
  return has_begun;
}

uint64_t dfrt_loop_thread(dfrt_run* run, uint32_t index, uint32_t place) {
  dfrt_acquire(&run->flow.lock);
  const dfrt_replica* replica = &run->serving[index]->replicas[place];
  const bool has_loop = replica->desc->has_loop && replica->channel == NULL && replica->own_worker_count > 0;
  const uint64_t thread = has_loop ? (uint64_t)replica->own_worker->thread : 0;
  dfrt_unlock(&run->flow.lock);
  return thread;
}

uint64_t dfrt_busy_python_thread(dfrt_run* run, uint32_t index, uint32_t place) {
  dfrt_acquire(&run->flow.lock);
  const dfrt_replica* replica = &run->serving[index]->replicas[place];
  const dfrt_worker* worker =
      atomic_load(&replica->loop_busy_since) != 0 ? replica->own_worker : replica->worker;
  const uint64_t thread = worker != NULL && replica->factory->is_python ? (uint64_t)worker->thread : 0;
  dfrt_unlock(&run->flow.lock);
  return thread;
}
