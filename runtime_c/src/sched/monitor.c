// The control thread: timers, the scheduler's tick and the watchdog. It runs no user code, so it is never
// late.
#include "internal.h"

void dfrt_arm_timer(dfrt_run* run, int64_t deadline) {
  if (deadline >= run->next_timer) return;
  run->next_timer = deadline;
  dfrt_notify(&run->monitor_signal);
}

void dfrt_arm_tick(dfrt_run* run) {
  if (run->is_ticking) return;
  run->is_ticking = true;
  dfrt_notify(&run->monitor_signal);
}

int64_t dfrt_back_off(int64_t* backoff) {
  *backoff = *backoff == 0 ? DFRT_FIRST_RETRY_NS : *backoff * 2;
  if (*backoff > DFRT_LAST_RETRY_NS) *backoff = DFRT_LAST_RETRY_NS;
  return dfrt_now() + *backoff;
}

static void fire_stage_timers(dfrt_stage* stage, int64_t now) {
  dfrt_stage_arm_timers(stage);
  DFRT_EACH(dfrt_task, task, &stage->tasks) {
    if (task->phase == DFRT_WAITING && task->linger_until > now)
      dfrt_arm_timer(stage->run, task->linger_until);
  }
  for (dfrt_processor* each = stage->processors; each < stage->processors + stage->replica_count; each++) {
    if (each->retry_at <= now) each->retry_at = DFRT_NEVER;
    dfrt_arm_timer(stage->run, each->retry_at);
    dfrt_schedule(each->replica);
  }
}

static void fire_timers(dfrt_run* run, int64_t now) {
  run->next_timer = DFRT_NEVER;
  run->clock = now;
  DFRT_EVERY_REPLICA(replica, run) {
    if (replica->retry_at <= now) dfrt_replica_load(replica);
    dfrt_arm_timer(run, replica->retry_at);
  }
  for (uint32_t index = 0; run->has_started && !run->is_stopping && index < run->graph->call_count; index++) {
    fire_stage_timers(&run->stages[index], now);
  }
  dfrt_expire_txns(run, now);
  dfrt_advance(run);
}

static void tick(dfrt_run* run) {
  run->is_ticking = false;
  dfrt_demote_blocked_workers(run);
  dfrt_ensure_worker(run);
}

// Under the lock, work that could be done always has a thread on its way. Whatever this finds is a lost
// wake-up.
static void rescue_stage(dfrt_stage* stage) {
  dfrt_run* run = stage->run;
  bool has_work = false, is_served = false;
  for (dfrt_processor* each = stage->processors; each < stage->processors + stage->replica_count; each++) {
    const dfrt_replica* replica = each->replica;
    if (replica->worker != NULL || !dfrt_processor_has_work(each)) continue;
    has_work = true;
    is_served |= replica->is_scheduled || (each->own_worker != NULL && !each->own_worker->is_idle);
  }
  if (has_work && !is_served) {
    run->stats.rescues++;
    dfrt_schedule_stage(stage);
  }
  for (uint32_t input = 0; input < stage->input_count; input++) {
    run->stats.rescues += dfrt_edge_republish(run, &stage->inputs[input].edge);
  }
}

static void rescue_stuck_work(dfrt_run* run) {
  for (uint32_t index = 0; index < run->graph->call_count; index++) rescue_stage(&run->stages[index]);
  for (dfrt_domain* domain = run->domains; domain != NULL && !run->is_stopping;
       domain = domain->next_of_run) {
    run->stats.rescues += dfrt_domain_advance(domain);
  }
  dfrt_advance(run);
  if (run->ready.count > 0 && run->nonblocking_count == 0 && !run->is_ticking) {
    run->stats.rescues++;
    dfrt_ensure_worker(run);
  }
}

static int64_t earliest(int64_t first, int64_t second) { return first < second ? first : second; }

static void* monitor(void* argument) {
  dfrt_run* run = argument;
  pthread_setname_np(pthread_self(), "dflow-monitor");
  int64_t last_busy = dfrt_now();
  int64_t next_watch = last_busy + run->tuning.watchdog;
  int64_t next_tick = DFRT_NEVER;
  uint64_t sequence_at_watch = 0;

  dfrt_acquire(&run->lock);
  while (!run->is_stopping) {
    const int64_t now = dfrt_now();
    if (run->next_timer <= now) {
      fire_timers(run, now);
    } else if (next_tick <= now) {
      next_tick = DFRT_NEVER;
      tick(run);
    } else if (next_watch <= now) {
      if (run->has_started) rescue_stuck_work(run);
      next_watch = now + earliest(run->tuning.watchdog, dfrt_watch_for_stalls(run));
      if (run->last_sequence != sequence_at_watch || run->live_txns > 0) last_busy = now;
      sequence_at_watch = run->last_sequence;
      dfrt_unlock(&run->lock);
      if (now - last_busy >= DFRT_IDLE_NS) dfrt_pool_trim(run->pool, false);
      dfrt_acquire(&run->lock);
    } else {
      if (run->is_ticking && next_tick == DFRT_NEVER) next_tick = now + DFRT_TICK_NS;
      dfrt_sleep(&run->monitor_signal, &run->lock,
                 earliest(run->next_timer, earliest(next_tick, next_watch)));
    }
  }
  if (--run->live_threads == 0) dfrt_notify(&run->life_signal);
  dfrt_unlock(&run->lock);
  return NULL;
}

bool dfrt_start_monitor(dfrt_run* run) {
  run->has_monitor_thread = pthread_create(&run->monitor_thread, NULL, monitor, run) == 0;
  run->live_threads += run->has_monitor_thread;
  return run->has_monitor_thread;
}
