#include "sched/parallel_for.h"

#include <sched.h>

typedef struct loop {
  dfrt_runnable runnable;  // it is spare work while it wants helpers
  void (*work)(void* context, uint64_t piece);
  void* context;
  uint64_t count;
  atomic_uint_fast64_t taken;  // relaxed: the run's lock orders what the pieces read and write
  atomic_uint_fast64_t taken_by_helpers;
  uint32_t wanted_helpers;
  uint32_t helpers;
  dfrt_signal signal;
} loop;

static uint64_t count_up(atomic_uint_fast64_t* counter) {
  return atomic_fetch_add_explicit(counter, 1, memory_order_relaxed);
}

// The loop's own thread works from the first piece, and helpers from the last. So from call to call a core
// gets much the same part of a reused buffer, which is still in its cache.
static uint64_t take_pieces(loop* job, bool is_helper) {
  uint64_t done = 0;
  for (; count_up(&job->taken) < job->count; done++)
    job->work(job->context, is_helper ? job->count - 1 - count_up(&job->taken_by_helpers) : done);
  return done;
}

static bool help(dfrt_runnable* runnable, dfrt_worker* worker) {
  loop* job = (loop*)runnable;
  if (--job->wanted_helpers == 0) dfrt_runnable_withdraw(runnable);
  job->helpers++;
  dfrt_unlock(worker->scheduler->lock);
  dfrt_worker_leave_python(worker);
  const uint64_t done = take_pieces(job, true);
  dfrt_acquire(worker->scheduler->lock);
  worker->scheduler->helped_pieces += done;
  if (--job->helpers == 0) dfrt_notify(&job->signal);
  return true;
}

static uint64_t count_spare_cores(const dfrt_scheduler* scheduler) {
  uint64_t busy = 0;
  for (const dfrt_worker* each = scheduler->threads; each != NULL; each = each->next_thread)
    busy += each->role != DFRT_SERVICE && !each->is_idle && !each->has_ended;
  return scheduler->is_stopping || busy >= scheduler->core_count ? 0 : scheduler->core_count - busy;
}

// The kernel takes a core on which a caller spins for a busy one. If no other is free, it leaves a helper
// on the core of the thread that wakes it, where it cannot run until the loop is over; and so again for every
// later loop. A helper that is there is therefore kept off this core for the moment of its waking.
static void rouse_helper(dfrt_scheduler* scheduler) {
  const dfrt_worker* helper = dfrt_list_first(&scheduler->idle_workers);
  const int core = sched_getcpu();
  cpu_set_t allowed;
  bool is_kept_off = false;
  if (helper != NULL && core >= 0 && helper->idle_core == core &&
      pthread_getaffinity_np(helper->thread, sizeof allowed, &allowed) == 0) {
    cpu_set_t others = allowed;
    CPU_CLR((size_t)core, &others);
    is_kept_off = pthread_setaffinity_np(helper->thread, sizeof others, &others) == 0;
  }
  dfrt_rouse_worker(scheduler);
  if (is_kept_off) pthread_setaffinity_np(helper->thread, sizeof allowed, &allowed);
}

void dfrt_parallel_for(dfrt_scheduler* scheduler, uint32_t max_helpers, uint64_t count,
                       void (*work)(void* context, uint64_t piece), void* context) {
  loop job = {.runnable.step = help, .work = work, .context = context, .count = count};
  dfrt_acquire(scheduler->lock);
  job.wanted_helpers = (uint32_t)dfrt_smaller(dfrt_smaller(count_spare_cores(scheduler), max_helpers),
                                              count / DFRT_PIECES_PER_HELPER);
  if (job.wanted_helpers > 0) dfrt_runnable_enlist(&job.runnable, &scheduler->spare_work, false);
  for (uint32_t helper = 0; helper < job.wanted_helpers; helper++) rouse_helper(scheduler);
  dfrt_unlock(scheduler->lock);

  take_pieces(&job, false);

  dfrt_acquire(scheduler->lock);
  dfrt_runnable_withdraw(&job.runnable);
  while (job.helpers > 0) dfrt_wait(&job.signal, scheduler->lock, DFRT_NEVER);
  dfrt_unlock(scheduler->lock);
}
