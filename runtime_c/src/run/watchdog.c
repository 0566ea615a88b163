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
  if (has_work && !is_served) {
    run->rescues++;
    dfrt_schedule_stage(stage);
  }
  for (uint32_t input = 0; input < stage->input_count; input++) {
    run->rescues += dfrt_edge_republish(&run->flow, &stage->inputs[input].edge);
  }
}

static void rescue_stuck_work(dfrt_run* run) {
  for (uint32_t index = 0; index < run->flow.graph->call_count; index++)
    rescue_stage(run, &run->flow.stages[index]);
  for (dfrt_domain* domain = run->flow.domains; domain != NULL && !run->flow.is_stopping;
       domain = domain->next_of_run) {
    run->rescues += dfrt_domain_advance(domain);
  }
  dfrt_advance(&run->flow);
  if (run->scheduler.ready.count > 0 && run->scheduler.nonblocking_count == 0 &&
      !dfrt_timer_is_set(&run->scheduler.tick)) {
    run->rescues++;
    dfrt_ensure_worker(&run->scheduler);
  }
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
