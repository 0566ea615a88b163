#include "local/stopwatch.h"

void dfrt_note_remote_span(const dfrt_task* task, const dfrt_span* span) {
  dfrt_flow* flow = task->replica->flow;
  // The span comes through shared memory, which a UDF could have overwritten.
  if (span->start <= 0 || span->elapsed < 0) return;
  dfrt_timings_add(task->replica->timings, span, 1);
  dfrt_span* last = &dfrt_task_processor(task)->span;
  if (span->thread != 0) {
    last->process = span->process;
    last->thread = span->thread;
  }
  if (flow->tracer != NULL && span->thread != 0) flow->tracer->call(task, span);
}

void dfrt_note_fatal_span(const dfrt_task* task) {
  const dfrt_processor* processor = dfrt_task_processor(task);
  const int64_t elapsed = dfrt_coarse_now() - processor->entered_at;
  // A trace shows it on the track of the executor's last call, if there was one.
  dfrt_note_remote_span(task, &(dfrt_span){dfrt_now() - elapsed, elapsed, -1, -1, processor->span.process,
                                           processor->span.thread});
}

// The run delay is read for the first call, and then about once in DFRT_RUN_DELAY_INTERVAL_NS of call time.
static bool is_due_for_run_delay(const dfrt_timings* timings) {
  if (timings->calls.count == 0) return true;
  const uint64_t mean = (uint64_t)timings->calls.total / timings->calls.count;
  return timings->calls.count % (1 + DFRT_RUN_DELAY_INTERVAL_NS / mean) == 0;
}

DFRT_NOINLINE static void enter_timed(dfrt_processor* processor, dfrt_worker* worker, bool is_quick) {
  dfrt_replica* replica = processor->replica;
  const dfrt_timings* timings = replica->timings;
  const bool reads_cpu = timings->calls.total >= (int64_t)timings->calls.count * DFRT_CPU_TIMED_CALL_NS;
  const bool reads_run_delay = reads_cpu && is_due_for_run_delay(timings);
  // A timed quick call represents the untimed ones before it. A slow call represents only itself.
  processor->weight = is_quick ? replica->untimed_calls + 1 : 1;
  replica->untimed_calls = 0;
  dfrt_begin_call(worker, replica, processor->task, is_quick);
  processor->span.run_delay = reads_run_delay ? dfrt_thread_run_delay() : -1;
  processor->span.cpu = reads_cpu ? dfrt_thread_time() : -1;
  processor->span.start = dfrt_now();
}

// Python calls are always timed, and quick C++ calls one in so many.
static bool is_due_for_timing(const dfrt_replica* replica) {
  const uint32_t interval =
      replica->runnable.is_trivial ? DFRT_TIMED_TRIVIAL_CALL_INTERVAL : DFRT_TIMED_CALL_INTERVAL;
  return replica->untimed_calls + 1 >= interval || replica->runnable.is_python ||
         replica->flow->tracer != NULL || replica->flow->is_in_executor;
}

static void note_entry(dfrt_processor* processor, const dfrt_worker* worker) {
  dfrt_stage* stage = processor->stage;
  // Retrying a pending call, or polling a source again, continues the same wait.
  if (processor->task->backoff == 0 && !processor->is_polling) processor->entered_at = worker->now;
  processor->is_in_code = true;
  if (!stage->flow->is_stopping) dfrt_stage_set_activity(stage, DFRT_WORKS, worker->now);
}

void dfrt_enter_code_again(dfrt_processor* processor, dfrt_worker* worker, bool is_quick) {
  dfrt_replica* replica = processor->replica;
  note_entry(processor, worker);
  // An executor times its own calls.
  if (replica->channel != NULL || (is_quick && !is_due_for_timing(replica))) {
    replica->untimed_calls++;
    processor->weight = 0;
    dfrt_begin_call(worker, replica, processor->task, is_quick);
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
  dfrt_flow* flow = replica->flow;
  dfrt_span* span = &processor->span;
  if (span->elapsed >
      (replica->factory->is_python ? DFRT_SLOW_PYTHON_CALL_NS : replica->scheduler->tuning.slow_call)) {
    replica->runnable.slow_credit = DFRT_SLOW_CREDIT;
  } else if (replica->runnable.slow_credit > 0) {
    replica->runnable.slow_credit--;
  }
  replica->runnable.is_trivial = span->elapsed < replica->scheduler->tuning.trivial_call;
  span->process = flow->pid;
  span->thread = worker->tid;
  // A long call is counted whether it was timed or not, and so stands for itself alone.
  dfrt_timings_add(replica->timings, span, span->elapsed > flow->coarse_margin ? 1 : processor->weight);
  if (flow->tracer != NULL) flow->tracer->call(processor->task, span);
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
  if (worker->now - start > processor->replica->flow->coarse_margin && processor->weight == 0 &&
      processor->replica->channel == NULL) {
    processor->span = (dfrt_span){.start = start, .elapsed = worker->now - start, .cpu = -1, .run_delay = -1};
    record(processor, worker);
  }
}
