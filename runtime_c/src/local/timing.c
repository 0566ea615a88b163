// Where a run's time goes: into each node's code, or into waiting for input or for room.
//
// A precise clock costs a tenth of a quick call, and a coarse one a fiftieth. So waits are read off the
// coarse one, whose errors cancel in a sum; and of quick C++ calls only a sample is timed, while the coarse
// clock catches any that turns out long.
#include <string.h>

#include "internal.h"

#define STEPS (1 << DFRT_BUCKET_BITS)

static unsigned bucket_of(int64_t ns) {
  if (ns < STEPS) return (unsigned)ns;
  const unsigned shift = 63u - (unsigned)__builtin_clzll((uint64_t)ns) - DFRT_BUCKET_BITS;
  const unsigned bucket = shift * STEPS + (unsigned)(ns >> shift);
  return bucket < DFRT_BUCKET_COUNT ? bucket : DFRT_BUCKET_COUNT - 1;
}

static int64_t floor_of(unsigned bucket) {
  return bucket < STEPS ? bucket : (int64_t)(STEPS + bucket % STEPS) << (bucket / STEPS - 1);
}

int64_t dfrt_timings_quantile(const dfrt_timings* timings, double fraction) {
  double wanted = fraction * (double)timings->count;
  for (unsigned bucket = bucket_of(timings->least); bucket <= bucket_of(timings->most); bucket++) {
    const double count = (double)timings->buckets[bucket];
    if (count == 0 || count < wanted) {
      wanted -= count;
      continue;
    }
    const int64_t low = floor_of(bucket) > timings->least ? floor_of(bucket) : timings->least;
    const int64_t high = floor_of(bucket + 1) < timings->most ? floor_of(bucket + 1) : timings->most;
    return low + (int64_t)((double)(high - low) * wanted / count);
  }
  return timings->most;
}

// `weight` is how many calls it stands for.
static void add(dfrt_timings* timings, const dfrt_span* span, uint32_t weight) {
  if (timings->count == 0 || span->elapsed < timings->least) timings->least = span->elapsed;
  if (span->elapsed > timings->most) timings->most = span->elapsed;
  timings->buckets[bucket_of(span->elapsed)] += weight;
  timings->count += weight;
  timings->total += span->elapsed * weight;
  if (span->cpu < 0) return;
  timings->cpu += span->cpu;
  timings->total_with_cpu += span->elapsed;
  if (span->run_delay < 0) return;
  // Both are read outside the span, so together they can exceed it.
  if (span->elapsed - span->cpu > span->run_delay)
    timings->sleep += span->elapsed - span->cpu - span->run_delay;
  timings->total_with_sleep += span->elapsed;
}

void dfrt_note_remote_span(const dfrt_task* task, const dfrt_span* span) {
  dfrt_run* run = task->replica->run;
  // It comes through memory that a UDF can write to.
  if (span->start <= 0 || span->elapsed < 0) return;
  add(&run->timings[task->replica->index], span, 1);
  dfrt_span* last = &dfrt_task_processor(task)->span;
  if (span->thread != 0) {
    last->process = span->process;
    last->thread = span->thread;
  }
  if (run->trace != NULL && span->thread != 0) dfrt_trace_call(task, span);
}

void dfrt_note_fatal_span(const dfrt_task* task) {
  const dfrt_processor* processor = dfrt_task_processor(task);
  const int64_t elapsed = dfrt_coarse_now() - processor->entered_at;
  // On the track of its last call, if it had one.
  dfrt_note_remote_span(task, &(dfrt_span){dfrt_now() - elapsed, elapsed, -1, -1, processor->span.process,
                                           processor->span.thread});
}

void dfrt_restart_timings(dfrt_timings* timings) {
  timings->earlier_total += timings->total;
  timings->total = timings->least = timings->most = timings->cpu = timings->total_with_cpu = 0;
  timings->sleep = timings->total_with_sleep = 0;
  timings->count = 0;
  memset(timings->buckets, 0, sizeof timings->buckets);
}

// The first call is, and then one in so many that they are DFRT_RUN_DELAY_INTERVAL_NS apart on average.
static bool is_due_for_run_delay(const dfrt_timings* timings) {
  if (timings->count == 0) return true;
  const uint64_t mean = (uint64_t)timings->total / timings->count;
  return timings->count % (1 + DFRT_RUN_DELAY_INTERVAL_NS / mean) == 0;
}

DFRT_NOINLINE static void enter_timed(dfrt_processor* processor, dfrt_worker* worker, bool is_quick) {
  dfrt_replica* replica = processor->replica;
  const dfrt_timings* timings = &replica->run->timings[replica->index];
  const bool reads_cpu = timings->total >= (int64_t)timings->count * DFRT_CPU_TIMED_CALL_NS;
  const bool reads_run_delay = reads_cpu && is_due_for_run_delay(timings);
  // A slow call does not stand for the quick ones before it.
  processor->weight = is_quick ? replica->untimed_calls + 1 : 1;
  replica->untimed_calls = 0;
  dfrt_worker_begin_call(worker, replica, processor->task, is_quick);
  processor->span.run_delay = reads_run_delay ? dfrt_thread_run_delay() : -1;
  processor->span.cpu = reads_cpu ? dfrt_thread_time() : -1;
  processor->span.start = dfrt_now();
}

void dfrt_note_entry(dfrt_processor* processor, const dfrt_worker* worker) {
  dfrt_stage* stage = processor->stage;
  // A pending call that is made again, or a source that looks again, is still the same wait.
  if (processor->backoff == 0 && !processor->is_polling) processor->entered_at = worker->now;
  processor->is_in_code = true;
  if (stage->activity != DFRT_WORKS && !stage->run->is_stopping)
    dfrt_stage_change_activity(stage, DFRT_WORKS, worker->now);
}

void dfrt_enter_code_again(dfrt_processor* processor, dfrt_worker* worker, bool is_quick) {
  dfrt_replica* replica = processor->replica;
  dfrt_note_entry(processor, worker);
  // An executor times its own.
  if (replica->channel != NULL || (is_quick && !dfrt_is_due_for_timing(replica))) {
    replica->untimed_calls++;
    processor->weight = 0;
    dfrt_worker_begin_call(worker, replica, processor->task, is_quick);
  } else {
    enter_timed(processor, worker, is_quick);
  }
}

void dfrt_enter_code(dfrt_processor* processor, dfrt_worker* worker, bool is_quick) {
  worker->now = dfrt_coarse_now();
  dfrt_enter_code_again(processor, worker, is_quick);
}

DFRT_NOINLINE static void record(dfrt_processor* processor, const dfrt_worker* worker) {
  dfrt_replica* replica = processor->replica;
  dfrt_run* run = replica->run;
  dfrt_span* span = &processor->span;
  if (span->elapsed > (replica->factory->is_python ? DFRT_SLOW_PYTHON_CALL_NS : run->tuning.slow_call)) {
    replica->slow_credit = DFRT_SLOW_CREDIT;
  } else if (replica->slow_credit > 0) {
    replica->slow_credit--;
  }
  replica->is_trivial = span->elapsed < run->tuning.trivial_call;
  span->process = run->pid;
  span->thread = worker->tid;
  // A long call is counted whether it was timed or not, and so stands for itself alone.
  add(&run->timings[replica->index], span, span->elapsed > run->coarse_margin ? 1 : processor->weight);
  if (run->trace != NULL) dfrt_trace_call(processor->task, span);
}

DFRT_NOINLINE static void leave_timed(dfrt_processor* processor, dfrt_worker* worker) {
  dfrt_span* span = &processor->span;
  span->elapsed = dfrt_now() - span->start;
  if (span->cpu >= 0) span->cpu = dfrt_thread_time() - span->cpu;
  if (span->run_delay >= 0) span->run_delay = dfrt_thread_run_delay() - span->run_delay;
  dfrt_worker_end_call(worker);
  record(processor, worker);
}

void dfrt_leave_code(dfrt_processor* processor, dfrt_worker* worker) {
  if (processor->weight > 0) {
    leave_timed(processor, worker);
  } else {
    dfrt_worker_end_call(worker);
  }
  const int64_t start = worker->now;
  worker->now = dfrt_coarse_now();
  processor->is_in_code = false;
  if (worker->now - start > worker->run->coarse_margin && processor->weight == 0 &&
      processor->replica->channel == NULL) {
    processor->span = (dfrt_span){.start = start, .elapsed = worker->now - start, .cpu = -1, .run_delay = -1};
    record(processor, worker);
  }
}

// A queue proc that has had more on another input is taken to be joining them.
static bool lags_behind(const dfrt_stage* stage, uint32_t awaited) {
  for (uint32_t input = 0; input < stage->input_count; input++) {
    if (stage->inputs[input].edge.stream->messages > stage->inputs[awaited].edge.stream->messages)
      return true;
  }
  return false;
}

static dfrt_activity activity_of_origin(const dfrt_stage* stage) {
  const dfrt_processor* processor = stage->processors;
  if (processor->block == DFRT_FOR_INPUT)
    return lags_behind(stage, processor->blocked_input) ? DFRT_LACKS_PARTNER : DFRT_LACKS_INPUT;
  const bool is_held = !processor->is_in_code && stage->own_domain.waiting.count > 0 &&
                       (stage->kind == DFRT_QUEUE || stage->run->graph->overflow == DFRT_BLOCK);
  if (is_held || processor->block == DFRT_FOR_ROOM) return DFRT_LACKS_ROOM;
  return stage->own_domain.is_exhausted ? DFRT_LACKS_INPUT : DFRT_WORKS;
}

static dfrt_activity activity_of(const dfrt_stage* stage) {
  if (dfrt_is_origin(stage)) return activity_of_origin(stage);
  if (stage->held_count > 0) return DFRT_LACKS_ROOM;
  // Tasks that wait for a batch to fill are no work yet.
  const size_t lingering = stage->replicas->desc->batch_size > 0 ? stage->waiting_tasks : 0;
  if (stage->tasks.count > lingering || dfrt_join_missing(stage) == NULL) return DFRT_WORKS;
  return stage->input_count > 1 && dfrt_awaited_input(stage) != UINT32_MAX ? DFRT_LACKS_PARTNER
                                                                           : DFRT_LACKS_INPUT;
}

void dfrt_stage_change_activity(dfrt_stage* stage, dfrt_activity activity, int64_t now) {
  stage->time_spent[stage->activity] += now - stage->since;
  stage->activity = activity;
  stage->since = now;
}

void dfrt_stage_note_activity(dfrt_stage* stage) {
  if (!stage->run->is_stopping) dfrt_stage_set_activity(stage, activity_of(stage));
}

void dfrt_start_clocks(dfrt_run* run) {
  const int64_t now = dfrt_coarse_now();
  run->started_at = dfrt_now();
  for (dfrt_stage* stage = run->stages; stage < run->stages + run->graph->call_count; stage++) {
    stage->since = now;
    stage->activity = activity_of(stage);
  }
}

void dfrt_note_load(const dfrt_domain* domain) {
  dfrt_run* run = domain->run;
  // A source may make millions a second. The coarse clock lags, and must not turn time back.
  int64_t now = run->is_stopping ? run->stopped_at : domain->origin != NULL ? dfrt_coarse_now() : dfrt_now();
  if (now < run->load_changed_at) now = run->load_changed_at;
  if (now < run->started_at) now = run->started_at;
  if (run->live_txns == 0) run->active_ns += now - run->load_changed_at;
  if (run->first_loaded_at == 0) run->first_loaded_at = now;
  run->load_changed_at = now;
}

void dfrt_count_copy(dfrt_pool* pool, dfrt_replica* replica, uint64_t bytes) {
  if (replica == NULL) replica = dfrt_current_node();
  // To the run of another graph, a UDF is a caller like any other.
  dfrt_copies* copies = replica != NULL && replica->run->pool == pool
                            ? &replica->run->timings[replica->index].copies
                            : dfrt_pool_copies(pool);
  atomic_fetch_add_explicit(&copies->count, 1, memory_order_relaxed);
  atomic_fetch_add_explicit(&copies->bytes, bytes, memory_order_relaxed);
}
