#include "sched/monitor.h"

static void monitor(dfrt_worker* thread) {
  dfrt_scheduler* scheduler = thread->scheduler;
  pthread_setname_np(pthread_self(), "dflow-monitor");
  while (!scheduler->is_stopping) {
    if (!dfrt_timers_fire_one(scheduler->timers, dfrt_now()))
      dfrt_timers_sleep(scheduler->timers, scheduler->lock);
    dfrt_finish_deferred_work(scheduler->lock);
  }
}

bool dfrt_start_monitor(dfrt_scheduler* scheduler) {
  return dfrt_start_thread(scheduler, DFRT_SERVICE, monitor, NULL) != NULL;
}
