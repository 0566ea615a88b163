#include "observe/stalls.h"

int64_t dfrt_unadmitted_since(const dfrt_run* run) {
  int64_t since = DFRT_NEVER;
  for (const dfrt_domain* domain = run->flow.domains; domain != NULL && domain->origin == NULL;
       domain = domain->next_of_flow) {
    if (domain->waiting.count > 0 && domain->waiting_since < since) since = domain->waiting_since;
  }
  return since;
}

bool dfrt_is_in_call(const dfrt_processor* processor) {
  const dfrt_replica* replica = processor->replica;
  return !replica->is_down && !replica->is_retired &&
         (processor->is_in_code || processor->is_polling || replica->calls_ahead > 0 ||
          (processor->task != NULL && processor->task->backoff > 0));
}

const dfrt_processor* dfrt_longest_in_call(const dfrt_stage* stage) {
  const dfrt_processor* longest = NULL;
  for (const dfrt_processor* each = stage->processors; each < stage->processors + stage->replica_count;
       each++) {
    if (dfrt_is_in_call(each) && (longest == NULL || each->entered_at < longest->entered_at)) longest = each;
  }
  return longest;
}

// Since when the stage has been stuck. A source that waits for data, or an idle stage, is not stuck.
static int64_t stuck_since(const dfrt_stage* stage) {
  const dfrt_processor* calling = stage->kind != DFRT_SOURCE ? dfrt_longest_in_call(stage) : NULL;
  if (calling != NULL) return calling->entered_at;
  const bool is_held_up = stage->activity == DFRT_LACKS_PARTNER || stage->activity == DFRT_LACKS_ROOM ||
                          (stage->activity == DFRT_WORKS && stage->replicas->is_down);
  return is_held_up ? stage->since : DFRT_NEVER;
}

// Whether a wait has lasted long enough and has not been reported. If it has yet to, lowers `soonest` to the
// time left.
static bool is_new_stall(dfrt_run* run, int64_t since, int64_t* told, int64_t* soonest) {
  if (since == DFRT_NEVER || since == *told) return false;
  const int64_t left = since + dfrt_nanoseconds(run->flow.graph->stall_time) - dfrt_coarse_now();
  if (left > 0 && left + run->flow.coarse_margin < *soonest) *soonest = left + run->flow.coarse_margin;
  if (left <= 0) *told = since;
  return left <= 0;
}

static void watch(dfrt_timer* timer) {
  dfrt_run* run = DFRT_CONTAINER(dfrt_run, stall_timer, timer);
  dfrt_flow* flow = &run->flow;
  int64_t soonest = dfrt_nanoseconds(flow->graph->stall_time);
  bool is_due = false;
  if (flow->has_started) {
    is_due = is_new_stall(run, dfrt_unadmitted_since(run), &run->told_stall, &soonest);
    DFRT_EACH_STAGE(stage, flow)
    is_due |= is_new_stall(run, stuck_since(stage), &stage->told_stall, &soonest);
  }
  if (is_due && !run->is_stall_posted) {
    run->is_stall_posted = true;
    run->stall_event.kind = DFRT_EVENT_STALL;
    dfrt_post_event(flow, &run->stall_event);
  }
  // Looking more often than the coarse clock moves would find nothing new.
  const int64_t delay = (int64_t)dfrt_larger((uint64_t)soonest, (uint64_t)flow->coarse_margin);
  if (soonest != DFRT_NEVER) dfrt_timer_set(&flow->timers, timer, dfrt_now() + delay, watch);
}

void dfrt_watch_for_stalls(dfrt_run* run) {
  if (run->flow.graph->stall_time != 0) watch(&run->stall_timer);
}
