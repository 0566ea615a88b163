#include "local/open_call.h"

static void move_to(dfrt_open_call* call, dfrt_list* list) {
  dfrt_processor* processor = call->processor;
  if (call->list != NULL) dfrt_list_remove(call->list, call);
  if ((call->list = list) != NULL) dfrt_list_append(list, call);
  dfrt_subscription_set_paused(&call->subscription, list == &processor->paused_calls);
  // Statistics and stall reports show the processor as being in its oldest step.
  const dfrt_open_call* oldest = dfrt_list_first(&processor->running_calls);
  if ((processor->is_in_code = oldest != NULL)) processor->entered_at = oldest->entered_at;
}

static void set_running(dfrt_open_call* call, bool is_running) {
  call->processor->replica->running_steps += (uint32_t)is_running - (uint32_t)call->is_running;
  call->is_running = is_running;
}

dfrt_open_call* dfrt_open_call_create(dfrt_processor* processor, dfrt_task* task) {
  dfrt_replica* replica = processor->replica;
  dfrt_open_call* call = malloc(sizeof *call);
  const uint32_t handle = call != NULL ? dfrt_table_add(&replica->open_calls, call) : DFRT_NO_HANDLE;
  if (handle == DFRT_NO_HANDLE) {
    free(call);
    return NULL;
  }
  *call = (dfrt_open_call){.processor = processor, .task = task, .handle = handle};
  processor->open_count++;
  replica->open_count++;
  return task->open_call = call;
}

void dfrt_open_call_free(dfrt_open_call* call) {
  dfrt_replica* replica = call->processor->replica;
  dfrt_unsubscribe(&call->subscription);
  set_running(call, false);
  move_to(call, NULL);
  dfrt_table_take(&replica->open_calls, call->handle);
  call->processor->open_count--;
  replica->open_count--;
  dfrt_timer_cancel(&replica->flow->timers, &call->grace);
  dfrt_failure_release(call->refusal);
  free(call);
}

void dfrt_open_call_run(dfrt_open_call* call) {
  dfrt_stage* stage = call->processor->stage;
  call->entered_at = dfrt_coarse_now();
  set_running(call, true);
  move_to(call, &call->processor->running_calls);
  if (!stage->flow->is_stopping) dfrt_stage_set_activity(stage, DFRT_WORKS, call->entered_at);
}

void dfrt_open_call_pause(dfrt_open_call* call) {
  set_running(call, false);
  move_to(call, &call->processor->paused_calls);
}

void dfrt_open_call_set_due(dfrt_open_call* call, bool is_due) {
  dfrt_list* list = is_due ? &call->processor->due_calls : &call->processor->running_calls;
  if (call->list != list) move_to(call, list);
}

bool dfrt_open_call_is_unwanted(const dfrt_open_call* call) {
  return !call->is_cancelled && (call->refusal != NULL || dfrt_task_is_cancelled(call->task));
}

static bool may_begin_step(const dfrt_replica* replica) {
  return replica->running_steps < dfrt_calls_per_replica(replica->desc);
}

bool dfrt_open_call_may_resume(const dfrt_open_call* call) {
  const dfrt_stage* stage = call->processor->stage;
  return may_begin_step(call->processor->replica) &&
         (stage->kind == DFRT_SOURCE ? dfrt_source_may_go_on(stage) : dfrt_task_may_resume(call->task));
}

dfrt_open_call* dfrt_next_to_resume(const dfrt_processor* processor) {
  if (processor->paused_calls.count == 0 || !may_begin_step(processor->replica)) return NULL;
  const dfrt_stage* stage = processor->stage;
  // Dropping news that came to nothing changes nothing that the processor may do.
  dfrt_subscription* subscription = dfrt_news_first_with_room((dfrt_news*)&processor->news);
  if (subscription != NULL) return DFRT_CONTAINER(dfrt_open_call, subscription, subscription);
  if (stage->kind != DFRT_SOURCE && !(dfrt_stage_is_contended(stage) && dfrt_stage_has_room(stage)))
    return NULL;
  DFRT_EACH(dfrt_open_call, call, &processor->paused_calls) {
    if (dfrt_open_call_may_resume(call)) return call;
  }
  return NULL;
}

// Executors share a burst evenly, where one of them could take it all. Replicas on threads share the GIL
// anyway, and one whose loop is blocked must not be waited for.
static bool has_less_busy_sibling(const dfrt_processor* processor) {
  const dfrt_stage* stage = processor->stage;
  if (!processor->replica->desc->is_remote || stage->pinned[processor->replica->place].count > 0)
    return false;
  for (uint32_t place = 0; place < stage->replica_count; place++) {
    const dfrt_processor* other = &stage->processors[place];
    if (other->open_count < processor->open_count && !other->replica->is_down &&
        may_begin_step(other->replica))
      return true;
  }
  return false;
}

bool dfrt_may_open_call(const dfrt_processor* processor) {
  const dfrt_replica* replica = processor->replica;
  const dfrt_stage* stage = processor->stage;
  if (replica->is_down || !may_begin_step(replica)) return false;
  if (stage->kind == DFRT_SOURCE)
    return processor->open_count == 0 && !stage->own_domain.is_exhausted && dfrt_source_may_go_on(stage);
  return processor->open_count < dfrt_calls_per_replica(replica->desc) &&
         dfrt_stage_has_work(stage, replica->place) && !has_less_busy_sibling(processor);
}

// A source has one call at most, and no transaction that could give news of it.
static dfrt_open_call* unwanted_source_call(const dfrt_processor* processor) {
  if (processor->stage->kind != DFRT_SOURCE) return NULL;
  dfrt_open_call* call = dfrt_list_first(processor->paused_calls.count > 0 ? &processor->paused_calls
                                                                           : &processor->running_calls);
  return call != NULL && dfrt_open_call_is_unwanted(call) ? call : NULL;
}

void dfrt_find_unwanted_calls(dfrt_processor* processor) {
  dfrt_open_call* call = unwanted_source_call(processor);
  if (call != NULL) dfrt_open_call_set_due(call, true);
  for (dfrt_subscription* subscription; (subscription = dfrt_news_take_setback(&processor->news)) != NULL;) {
    call = DFRT_CONTAINER(dfrt_open_call, subscription, subscription);
    if (dfrt_open_call_is_unwanted(call)) dfrt_open_call_set_due(call, true);
  }
}

bool dfrt_open_calls_have_work(const dfrt_processor* processor) {
  return processor->due_calls.count + processor->news.setbacks.count > 0 ||
         unwanted_source_call(processor) != NULL || dfrt_may_open_call(processor) ||
         dfrt_next_to_resume(processor) != NULL;
}
