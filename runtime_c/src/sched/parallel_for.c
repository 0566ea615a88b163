// One call's work, shared with workers that have nothing else to do.
//
// The caller takes pieces like any helper, so it never waits for one to wake: only for pieces that have
// begun.
#include "internal.h"

typedef struct split {
  dfrt_link link;
  void (*work)(void* context, uint64_t piece);
  void* context;
  uint64_t count;
  atomic_uint_fast64_t taken;  // relaxed: the run's lock orders what the pieces read and write
  uint32_t wanted_helpers;     // it is in the run's list while this is not 0
  uint32_t helpers;
} split;

static uint64_t take_pieces(split* job) {
  uint64_t done = 0;
  for (uint64_t piece; (piece = atomic_fetch_add_explicit(&job->taken, 1, memory_order_relaxed)) < job->count;
       done++)
    job->work(job->context, piece);
  return done;
}

// Executors would each count the same cores as spare, so they keep to their own thread.
static uint32_t count_helpers(const dfrt_run* run, uint64_t pieces) {
  uint64_t busy = 0;
  for (const dfrt_worker* worker = run->workers; worker != NULL; worker = worker->next_of_run)
    busy += !worker->is_idle && !worker->has_ended;
  if (run->is_in_executor || run->is_stopping || busy >= run->core_count) return 0;
  uint64_t count = run->core_count - busy;
  if (count > pieces / DFRT_PIECES_PER_HELPER) count = pieces / DFRT_PIECES_PER_HELPER;
  return count < DFRT_MAX_HELPERS ? (uint32_t)count : DFRT_MAX_HELPERS;
}

void dfrt_split(dflow_call* call, uint64_t count, void (*work)(void* context, uint64_t piece),
                void* context) {
  dfrt_run* run = call->stage->run;
  split job = {.work = work, .context = context, .count = count};
  dfrt_acquire(&run->lock);
  job.wanted_helpers = count_helpers(run, count);
  if (job.wanted_helpers > 0) dfrt_list_append(&run->splits, &job);
  for (uint32_t helper = 0; helper < job.wanted_helpers; helper++) dfrt_rouse_worker(run);
  dfrt_unlock(&run->lock);

  take_pieces(&job);

  dfrt_acquire(&run->lock);
  if (job.wanted_helpers > 0) dfrt_list_remove(&run->splits, &job);
  while (job.helpers > 0) dfrt_wait(&run->split_signal, &run->lock, DFRT_NEVER);
  dfrt_unlock(&run->lock);
}

void dfrt_help(dfrt_worker* worker) {
  dfrt_run* run = worker->run;
  split* job = dfrt_list_first(&run->splits);
  if (--job->wanted_helpers == 0) dfrt_list_remove(&run->splits, job);
  job->helpers++;
  dfrt_unlock(&run->lock);
  dfrt_worker_leave_python(worker);
  const uint64_t done = take_pieces(job);
  dfrt_acquire(&run->lock);
  run->stats.helped_pieces += done;
  if (--job->helpers == 0) dfrt_notify(&run->split_signal);
}
