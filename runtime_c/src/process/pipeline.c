// Plain calls that are sent to an executor ahead of their turn.
//
// Waiting for each reply would cost two switches of process a message. So the node has a window of calls
// under way, and no thread waits for them: the pump collects the replies and sends more. A call that was sent
// can still be revoked until it begins, so timeouts, cancellations and suspension mean what they do on a
// thread.
#include "driver.h"

static uint64_t smaller(uint64_t first, uint64_t second) { return first < second ? first : second; }

static uint64_t window_of(const dflow_node* node) {
  const dfrt_channel* channel = node->channel;
  // Until one has returned, nothing is known of what they give.
  if (channel->answered == 0) return 1;
  uint64_t window = smaller(node->processors->desc->queue_depth, DFRT_MAX_CALLS_AHEAD);
  if (node->team->count > 1)
    window = smaller(window, 1 + DFRT_WORK_AHEAD_NS / (uint64_t)(channel->call_time + 1));
  const uint64_t size = channel->input_size + channel->output_size;
  if (size <= DFRT_INLINE_BYTES) return window;
  return smaller(window, 1 + node->run->graph->memory_limit / DFRT_MEMORY_AHEAD_DIVISOR / size);
}

static uint64_t first_uncollected(const dflow_node* node) { return node->channel->sent - node->calls_ahead; }

// A replica with calls under way leaves the next to one that has none.
static bool has_idle_rival(const dflow_node* node) {
  for (uint32_t place = 0; node->calls_ahead > 0 && place < node->team->count; place++) {
    const dflow_node* other = &node->team->nodes[place];
    if (other->calls_ahead == 0 && !other->is_down && other->worker == NULL &&
        other->processors->task == NULL)
      return true;
  }
  return false;
}

static bool can_send(const dfrt_processor* processor) {
  const dflow_node* node = processor->node;
  const dfrt_stage* stage = processor->stage;
  if (node->is_down || stage->held_count > 0 ||
      (node->calls_ahead > 0 && node->calls_ahead >= window_of(node)))
    return false;
  return dfrt_stage_next_task(stage, node) != NULL ||
         (dfrt_stage_can_prepare(stage) && !has_idle_rival(node));
}

bool dfrt_pipeline_has_work(const dfrt_processor* processor) {
  const dflow_node* node = processor->node;
  return processor->task != NULL || first_uncollected(node) < node->channel->answered || can_send(processor);
}

static void put_back(dfrt_task* task) {
  task->phase = DFRT_WAITING;
  task->stage->waiting_tasks++;
}

static void note_call_time(dflow_node* node, int64_t elapsed) {
  if (elapsed <= 0) return;
  // Quick to rise, since a wrong guess that way only costs a switch.
  int64_t* usual = &node->channel->call_time;
  *usual = elapsed > *usual ? elapsed : (*usual + elapsed) / 2;
}

static void collect(dfrt_processor* processor) {
  dflow_node* node = processor->node;
  dfrt_slot* slot = &node->channel->slots[first_uncollected(node) % DFRT_MAX_CALLS_AHEAD];
  if (--node->calls_ahead == 0) dfrt_list_remove(&node->run->hub->busy_channels, node->channel);
  dfrt_task* task = slot->task;
  if (slot->reply.kind == DFRT_NOT_BEGUN) {
    put_back(task);
  } else if (slot->reply.kind == DFRT_SKIPPED) {
    dfrt_task_dismiss(task, slot->was_suspended);
  } else {
    node->calls++;
    note_call_time(node, slot->reply.record.span.elapsed);
    dfrt_reply_apply(&slot->reply, task);
    task->status = slot->reply.record.status;
    if (task->has_raised) dfrt_call_note_exception(task);
    processor->task = task;
    dfrt_processor_conclude(processor, node->fault.code != DFLOW_OK || task->status != DFLOW_STATUS_OK);
  }
}

static bool is_portable(const dfrt_task* task) {
  for (uint32_t index = 0; index < task->argument_count; index++) {
    if (!dfrt_is_portable(task->arguments[index], false)) return false;
  }
  return true;
}

static void make_portable(dfrt_task* task, dfrt_worker* worker) {
  dfrt_worker_begin_call(worker, task->node, task, false);
  for (uint32_t index = 0; index < task->argument_count; index++) {
    if (!dfrt_make_portable(worker, task->node, task->arguments[index], false)) break;
  }
  dfrt_worker_end_call(worker);
}

// Much may have happened while it was being made portable.
static void send(dfrt_processor* processor) {
  dflow_node* node = processor->node;
  dfrt_channel* channel = node->channel;
  dfrt_task* task = processor->task;
  const uint32_t claim = channel->sent % DFRT_MAX_CALLS_AHEAD;
  const bool is_unwanted = dfrt_task_is_unwanted(task, false) || dfrt_node_discards(node, task);
  if (node->fault.code == DFLOW_OK && (node->is_down || is_unwanted)) {
    put_back(task);
  } else if (node->fault.code != DFLOW_OK ||
             !dfrt_lane_put_call(channel, channel->lanes, task,
                                 (dfrt_call_record){.claim = claim, .sequence = task->txn->sequence})) {
    dfrt_processor_conclude(processor, true);
    return;
  } else {
    channel->slots[claim].task = task;
    channel->slots[claim].was_suspended = false;
    channel->sent++;
    if (node->calls_ahead++ == 0) {
      dfrt_list_append(&node->run->hub->busy_channels, channel);
      processor->entered_at = dfrt_coarse_now();
    }
    processor->stage->last_replica = node->place;
  }
  processor->task = NULL;
}

void dfrt_pipeline_step(dfrt_processor* processor, dfrt_worker* worker) {
  dflow_node* node = processor->node;
  dfrt_channel* channel = node->channel;
  dfrt_run* run = node->run;
  const bool may_wait = worker == node->own_worker;
  if (processor->task != NULL) {
    if (!may_wait) return;
    make_portable(processor->task, worker);
    if (!run->is_stopping) send(processor);
  }
  // The next has begun, if there is one.
  if (first_uncollected(node) < channel->answered) processor->entered_at = dfrt_coarse_now();
  while (!run->is_stopping && first_uncollected(node) < channel->answered) collect(processor);
  dfrt_processor_publish(processor);
  while (!run->is_stopping && processor->task == NULL && can_send(processor)) {
    processor->task = dfrt_processor_claim(processor);
    if (processor->task != NULL && !run->is_stopping && is_portable(processor->task)) send(processor);
  }
  if (channel->executor != NULL) dfrt_lane_flush(channel, channel->lanes);
  dfrt_processor_publish(processor);
  if (processor->stage->reads_entry) dfrt_advance(run);
}

void dfrt_pipeline_revoke(dfrt_run* run) {
  if (run->hub == NULL) return;
  DFRT_EACH(dfrt_channel, channel, &run->hub->busy_channels) {
    for (uint64_t number = channel->answered; number < channel->sent; number++) {
      dfrt_slot* slot = &channel->slots[number % DFRT_MAX_CALLS_AHEAD];
      atomic_uint* claim = &channel->lanes->memory->claims[number % DFRT_MAX_CALLS_AHEAD];
      // In a halted run, its transaction is gone.
      const bool is_discarded = !run->is_stopping && dfrt_node_discards(channel->node, slot->task);
      slot->was_suspended |= is_discarded;
      if (run->is_stopping || is_discarded || dfrt_task_is_unwanted(slot->task, false)) {
        atomic_fetch_or(claim, DFRT_REVOKED);
      } else if (slot->was_suspended) {
        // Resumed, perhaps before its turn.
        atomic_fetch_and(claim, DFRT_BEGUN);
      }
    }
  }
}

void dfrt_pipeline_clear(dflow_node* node) {
  dfrt_run* run = node->run;
  if (node->calls_ahead > 0) dfrt_list_remove(&run->hub->busy_channels, node->channel);
  // Their tasks are in the stage's list.
  for (; node->calls_ahead > 0; node->calls_ahead--) {
    dfrt_slot* slot = &node->channel->slots[first_uncollected(node) % DFRT_MAX_CALLS_AHEAD];
    const dfrt_fault* fault = &slot->reply.fault;
    node->calls += slot->reply.kind == DFRT_REPLY;
    if (slot->reply.kind == DFRT_REPLY && fault->code != DFLOW_OK && fault->message != NULL) {
      node->errors++;
      dfrt_post_late_failure(slot->task, dfrt_failure_create(fault->code, node->index, fault->message,
                                                             dfrt_buffer_retain(fault->cause)));
    }
    dfrt_reply_clear(&slot->reply);
  }
}
