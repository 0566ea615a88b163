#include "local/dispatch.h"

#include "local/open_call.h"

bool dfrt_origin_has_work(const dfrt_processor* processor) {
  const dfrt_stage* stage = processor->stage;
  const dfrt_domain* domain = &stage->own_domain;
  if (processor->is_cut_off && processor->block == DFRT_FOR_INPUT) return true;
  switch (processor->block) {
    case DFRT_FOR_INPUT: {
      const dfrt_edge* edge = &stage->inputs[stage->awaited_input].edge;
      return edge->queue.count > 0 || dfrt_inlet_has_ended(edge);
    }
    case DFRT_FOR_ROOM:
      return dfrt_domain_has_room(domain, processor->task->lead->meta.stream_id);
    case DFRT_FOR_REPLICA:
      return true;
    case DFRT_NOT_BLOCKED:
      break;
  }
  if (domain->is_exhausted) return false;
  return stage->kind == DFRT_SOURCE ? dfrt_source_may_go_on(stage) : domain->waiting.count == 0;
}

bool dfrt_processor_has_work(const dfrt_processor* processor) {
  const dfrt_stage* stage = processor->stage;
  const dfrt_replica* replica = processor->replica;
  if (!replica->is_serving || replica->flow->tap.is_full) return false;
  if (replica->desc->has_loop) return dfrt_open_calls_have_work(processor);
  if (processor->task != NULL && dfrt_timer_is_set(&processor->task->retry)) return false;
  if (replica->is_pipelined || replica->is_stepping) return replica->backend->has_work(replica);
  if (replica->is_down && !processor->is_cut_off && processor->block == DFRT_NOT_BLOCKED) return false;
  if (dfrt_is_origin(stage)) return dfrt_origin_has_work(processor);
  if (processor->task == NULL && stage->exceptions.count > 0) return true;
  const dfrt_task* task = processor->task;
  if (task == NULL) return dfrt_stage_has_work(stage, replica->place);
  return !task->has_yielded || dfrt_task_may_resume(task);
}

// The sequence number of the transaction that the processor's work is for, or 0 for work that cannot wait.
static uint64_t urgency_of(const dfrt_processor* processor) {
  const dfrt_stage* stage = processor->stage;
  // A source or queue proc ranks behind every transaction that had been admitted when it last ran.
  if (dfrt_is_origin(stage)) return processor->sequence_at_step + 1;
  if (processor->due_calls.count > 0 || (processor->task == NULL && stage->exceptions.count > 0)) return 0;
  const dfrt_open_call* paused = dfrt_list_first(&processor->paused_calls);
  const dfrt_task* task = paused != NULL ? paused->task : processor->task;
  if (task != NULL && task->member_count > 0) task = task->next_member;
  const dfrt_txn* txn = task != NULL ? task->txn : dfrt_stage_next_txn(stage, processor->replica->place);
  return txn != NULL ? txn->sequence : 0;
}

void dfrt_processor_rest(dfrt_processor* processor) {
  if (processor->state == DFRT_PROC_ERROR) return;
  if (processor->replica->is_down) {
    processor->state = DFRT_INIT_FLOW_FUNC;
  } else if (processor->task != NULL || processor->open_count + processor->replica->calls_ahead > 0) {
    processor->state = DFRT_CALL_FLOW_FUNC;
  } else {
    processor->state = processor->replica->is_suspended ? DFRT_SUSPEND : DFRT_READY;
  }
}

dfrt_processor* dfrt_replica_next_processor(const dfrt_replica* replica, const dfrt_worker* worker) {
  dfrt_processor* first = replica->processors;
  if (first != NULL && first->next_of_node == NULL) return dfrt_processor_has_work(first) ? first : NULL;

  // Choose the oldest transaction, and within it the proc that the graph calls first. Sources take turns.
  dfrt_processor* chosen = NULL;
  uint64_t oldest = 0;
  for (dfrt_processor* each = first; each != NULL; each = each->next_of_node) {
    if ((each->own_worker != NULL && each->own_worker != worker) || !dfrt_processor_has_work(each)) continue;
    const uint64_t urgency = urgency_of(each);
    if (chosen == NULL || urgency < oldest) {
      oldest = urgency;
      chosen = each;
    }
  }
  return chosen;
}

DFRT_NOINLINE DFRT_HOT static void enqueue(dfrt_replica* replica, bool is_urgent) {
  if (replica->runnable.list != NULL || replica->worker != NULL || replica->flow->is_stopping) return;
  // A pipelined replica has a task only while that waits to be packed or copied, which is its own worker's
  // job.
  if (replica->is_stepping || (replica->is_pipelined && replica->processors->task == NULL)) {
    if (dfrt_processor_has_work(replica->processors)) replica->backend->schedule(replica);
  } else if (replica->own_worker != NULL) {
    if (!replica->is_serving) return;
    DFRT_EACH_PROCESSOR(each, replica) {
      if (each->own_worker->is_idle && dfrt_processor_has_work(each)) dfrt_worker_wake(each->own_worker);
    }
  } else if (dfrt_replica_next_processor(replica, NULL) != NULL) {
    dfrt_make_ready(replica->scheduler, &replica->runnable, is_urgent);
  }
}

// The newest work goes first, so that a message moves on while it is in the cache. Full queues keep this from
// starving a node.
void dfrt_schedule(dfrt_replica* replica) { enqueue(replica, true); }

// A slow replica keeps its worker, and the stages below get another. A quick replica's worker follows its
// message, but first clears any backlog, which would keep inline calls from passing through the stage.
void dfrt_schedule_after_step(dfrt_replica* replica) {
  enqueue(replica, replica->runnable.slow_credit > 0 || replica->processors->stage->is_called_inline);
}

// One replica is enough: before it begins its call, it finds another for whatever is left.
void dfrt_schedule_stage(dfrt_stage* stage) {
  if (stage->replica_count == 1) {
    dfrt_schedule(stage->replicas);
    return;
  }
  // Replicas take turns, so that light loads are spread too.
  for (uint32_t turn = 1; turn <= stage->replica_count; turn++) {
    const uint32_t place = (stage->last_replica + turn) % stage->replica_count;
    // One that holds a generator is scheduled for that, and may have no room to resume it by the time it
    // runs.
    if (stage->replicas[place].worker != NULL || stage->processors[place].task != NULL ||
        !dfrt_processor_has_work(&stage->processors[place]))
      continue;
    dfrt_schedule(&stage->replicas[place]);
    return;
  }
}

void dfrt_schedule_other_replicas(const dfrt_replica* replica) {
  if (replica->set->count == 1) return;
  DFRT_EACH_PROCESSOR(each, replica) dfrt_schedule_stage(each->stage);
}

static void schedule_woken(dfrt_stage* stage) {
  // A replica that has work of its own cannot leave it to another. Nor is an event loop sure to answer, since
  // a call may be blocking it.
  for (uint32_t place = 0; stage->replica_count > 1 && place < stage->replica_count; place++) {
    dfrt_replica* replica = &stage->replicas[place];
    if (stage->processors[place].task != NULL || stage->pinned[place].count > 0 || replica->is_pipelined ||
        stage->node->has_loop)
      dfrt_schedule(replica);
  }
  dfrt_schedule_stage(stage);
}

DFRT_NOINLINE void dfrt_advance(dfrt_flow* flow) {
  dfrt_drain(flow);
  for (dfrt_stage* stage; (stage = dfrt_next_woken(flow)) != NULL;) schedule_woken(stage);
  flow->lock.has_deferred_work = flow->needs_attention;
}
