// The control thread: timers, the scheduler's tick and the watchdog. It runs no user code, so it is never
// late.
#include "internal.h"

void dfrt_arm_timer(dfrt_run* run, int64_t deadline) {
  if (deadline >= run->next_timer) return;
  run->next_timer = deadline;
  dfrt_notify(&run->control_signal);
}

void dfrt_arm_tick(dfrt_run* run) {
  if (run->is_ticking) return;
  run->is_ticking = true;
  dfrt_notify(&run->control_signal);
}

int64_t dfrt_arm_retry(dfrt_run* run, int64_t* backoff) {
  *backoff = *backoff == 0 ? DFRT_FIRST_RETRY_NS : *backoff * 2;
  if (*backoff > DFRT_LAST_RETRY_NS) *backoff = DFRT_LAST_RETRY_NS;
  const int64_t deadline = dfrt_now() + *backoff;
  dfrt_arm_timer(run, deadline);
  return deadline;
}

static void fire_timers(dfrt_run* run, int64_t now) {
  run->next_timer = DFRT_NEVER;
  for (uint32_t index = 0; index < run->graph->node_count; index++) {
    dflow_node* node = &run->nodes[index];
    if (node->retry_at <= now) dfrt_node_load(node);
    dfrt_arm_timer(run, node->retry_at);
  }
  for (uint32_t index = 0; index < run->graph->call_count; index++) {
    dfrt_processor* processor = &run->processors[index];
    if (processor->retry_at <= now) {
      processor->retry_at = DFRT_NEVER;
      dfrt_schedule(processor->node);
    }
    dfrt_arm_timer(run, processor->retry_at);
  }
  dfrt_expire_txns(run, now);
}

static void tick(dfrt_run* run) {
  run->is_ticking = false;
  dfrt_demote_blocked_workers(run);
  dfrt_ensure_worker(run);
}

// Under the lock, work that could be done always has a thread on its way. Whatever this finds is a lost
// wake-up.
static void rescue_stuck_work(dfrt_run* run) {
  for (uint32_t index = 0; index < run->graph->call_count; index++) {
    dfrt_processor* processor = &run->processors[index];
    dflow_node* node = processor->node;
    if (node->worker != NULL) continue;
    for (uint32_t input = 0; input < processor->input_count; input++) {
      run->stats.rescues += dfrt_edge_republish(run, &processor->inputs[input].edge);
    }
    if (!node->is_scheduled && dfrt_processor_has_work(processor)) {
      run->stats.rescues++;
      dfrt_schedule(node);
    }
  }
  const size_t waiting = run->waiting.count;
  dfrt_admit_waiting(run);
  run->stats.rescues += run->waiting.count != waiting;
  if (run->ready.count > 0 && run->brisk_count == 0 && !run->is_ticking) {
    run->stats.rescues++;
    dfrt_ensure_worker(run);
  }
}

static int64_t earliest(int64_t first, int64_t second) { return first < second ? first : second; }

static void* control(void* argument) {
  dfrt_run* run = argument;
  pthread_setname_np(pthread_self(), "dflow-control");
  int64_t next_watch = dfrt_now() + DFRT_WATCHDOG_NS;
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
      next_watch = now + DFRT_WATCHDOG_NS;
      rescue_stuck_work(run);
      const bool is_idle = run->last_sequence == sequence_at_watch && run->open.count == 0;
      sequence_at_watch = run->last_sequence;
      dfrt_unlock(&run->lock);
      if (is_idle) dfrt_pool_trim(run->pool, false);
      dfrt_acquire(&run->lock);
    } else {
      if (run->is_ticking && next_tick == DFRT_NEVER) next_tick = now + DFRT_TICK_NS;
      dfrt_sleep(&run->control_signal, &run->lock,
                 earliest(run->next_timer, earliest(next_tick, next_watch)));
    }
  }
  if (--run->live_threads == 0) dfrt_notify(&run->life_signal);
  dfrt_unlock(&run->lock);
  return NULL;
}

bool dfrt_start_control(dfrt_run* run) {
  run->has_control_thread = pthread_create(&run->control_thread, NULL, control, run) == 0;
  run->live_threads += run->has_control_thread;
  return run->has_control_thread;
}
