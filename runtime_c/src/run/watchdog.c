#include "run/watchdog.h"

#include "local/dispatch.h"

static void rescue_stage(dfrt_run* run, dfrt_stage* stage) {
  bool has_work = false, is_served = false;
  for (dfrt_processor* each = stage->processors; each < stage->processors + stage->replica_count; each++) {
    const dfrt_replica* replica = each->replica;
    if (replica->worker != NULL || !dfrt_processor_has_work(each)) continue;
    has_work = true;
    is_served |= replica->runnable.list != NULL || (each->own_worker != NULL && !each->own_worker->is_idle);
  }
  run->rescues += has_work && !is_served;
}

// Rises whenever the flow admits a transaction, cuts a task, sends a message, or has one more that a replica
// could take.
static uint64_t measure_progress(const dfrt_flow* flow) {
  uint64_t progress = flow->last_sequence;
  DFRT_EACH_STAGE(stage, flow) {
    progress += stage->last_serial + stage->ready.count;
    for (uint32_t input = 0; input < stage->input_count; input++)
      progress += stage->inputs[input].edge.arrivals;
  }
  return progress;
}

static void rescue_stuck_work(dfrt_run* run) {
  dfrt_flow* flow = &run->flow;
  dfrt_scheduler* scheduler = &run->scheduler;
  DFRT_EACH_STAGE(stage, flow) rescue_stage(run, stage);
  run->rescues +=
      scheduler->ready.count > 0 && scheduler->nonblocking_count == 0 && !dfrt_timer_is_set(&scheduler->tick);
  const uint64_t progress = measure_progress(flow);
  dfrt_mark_everything(flow);
  dfrt_advance(flow);
  run->rescues += measure_progress(flow) > progress;
  dfrt_ensure_worker(scheduler);
}

static void watch(dfrt_timer* timer) {
  dfrt_run* run = DFRT_CONTAINER(dfrt_run, watchdog, timer);
  dfrt_flow* flow = &run->flow;
  const int64_t now = dfrt_now();
  if (flow->has_started) rescue_stuck_work(run);
  dfrt_timer_set(&flow->timers, timer, now + run->scheduler.tuning.watchdog, watch);
  if (flow->last_sequence != run->sequence_at_watch || flow->live_txns > 0) run->last_busy = now;
  run->sequence_at_watch = flow->last_sequence;
  dfrt_unlock(&flow->lock);
  if (now - run->last_busy >= DFRT_IDLE_NS) dfrt_pool_trim(flow->pool, false);
  dfrt_acquire(&flow->lock);
}

void dfrt_start_watchdog(dfrt_run* run) {
  run->last_busy = dfrt_now();
  dfrt_timer_set(&run->flow.timers, &run->watchdog, run->last_busy + run->scheduler.tuning.watchdog, watch);
}
