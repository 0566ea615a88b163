// One thread of a hosted node: it reads its lane, makes each call and replies.
#include "guest.h"

typedef struct lane {
  dfrt_worker* worker;
  dflow_node* node;
  dfrt_lane_memory* memory;
  dfrt_pipe pipe;
  dfrt_codec codec;
  uint32_t waiting_records;  // that have been taken from the ring
  uint64_t failed_sequence;
  bool is_closed;
} lane;

static _Thread_local lane* own_lane;

// Everything here runs with the run's lock, which only a node's threads share, unless it says otherwise.

static bool has_news(const void* ring) { return dfrt_ring_has_news(ring); }

static void count_waiting_records(lane* self) {
  dfrt_pipe rest = self->pipe;
  dfrt_record record;
  dfrt_cursor body;
  for (self->waiting_records = 0; dfrt_pipe_next(&rest, &record, &body);) self->waiting_records++;
}

static dfrt_record_kind next_record(lane* self, dfrt_cursor* body) {
  dfrt_record record;
  while (!dfrt_pipe_next(&self->pipe, &record, body)) {
    if (self->pipe.is_broken)
      dfrt_uplink_give_up("the executor has run out of memory, or a UDF has overwritten its ring");
    if (!has_news(&self->memory->ring)) {
      dfrt_unlock(&self->node->run->lock);
      dfrt_worker_leave_python(self->worker);
      dfrt_uplink_set_backlog(DFRT_IDLE);
      dfrt_bell_await(&self->memory->bell, has_news, &self->memory->ring, DFRT_SPIN_NS);
      dfrt_acquire(&self->node->run->lock);
    }
    if (dfrt_pipe_fill(&self->pipe)) {
      dfrt_uplink_begin(DFRT_ROOM, 0, 0);
      dfrt_uplink_end();
      dfrt_uplink_flush();
    }
    count_waiting_records(self);
  }
  dfrt_uplink_set_backlog(--self->waiting_records);
  return record.kind;
}

// NULL if memory_limit has no room for it.
static dflow_msg* get_message(lane* self, dfrt_cursor* body) {
  dflow_msg* msg;
  if (dfrt_get_message(body, &self->codec, &msg) == DFLOW_E_VERSION)
    dfrt_uplink_give_up("a UDF has overwritten the executor's ring");
  return msg;
}

static bool keeps_objects(const dfrt_task* task, uint32_t output) {
  const bool* by_output = task->stage->desc->keeps_objects;
  return by_output != NULL && by_output[output];
}

static bool has_portable_outputs(const dfrt_task* task) {
  for (uint32_t output = 0; output < task->stage->desc->output_count; output++) {
    DFRT_EACH(dflow_msg, msg, &task->staged[output]) {
      if (!dfrt_is_portable(msg, keeps_objects(task, output))) return false;
    }
  }
  return true;
}

static void make_reply_portable(lane* self, dfrt_task* task) {
  dflow_node* node = self->node;
  dfrt_fault* fault = &node->fault;
  if (fault->code == DFLOW_OK && has_portable_outputs(task)) return;
  dfrt_worker_begin_call(self->worker, node, task, true);
  for (uint32_t output = 0; output < task->stage->desc->output_count; output++) {
    DFRT_EACH(dflow_msg, msg, &task->staged[output]) {
      if (fault->code == DFLOW_OK) dfrt_make_portable(self->worker, node, msg, keeps_objects(task, output));
    }
  }
  if (fault->cause != NULL && fault->cause->size == 0) {
    dfrt_worker_enter_python(self->worker, false);
    dfrt_buffer* live = fault->cause;
    fault->cause = dfrt_get_interpreter()->pack_cause(node, fault->message, live);
    dfrt_buffer_release(live);
  }
  dfrt_worker_end_call(self->worker);
  if (fault->code != DFLOW_OK) dfrt_task_discard_staged(task);
}

// Writes the record, with all that the task has staged and its node's fault, and lets go of those.
static void put_reply(lane* self, dfrt_record_kind kind, dfrt_task* task, dfrt_reply_record record) {
  dfrt_fault* fault = &self->node->fault;
  const uint32_t output_count = task->stage->desc->output_count;
  make_reply_portable(self, task);
  for (uint32_t output = 0; output < output_count; output++)
    record.output_count += (uint32_t)task->staged[output].count;
  dfrt_copies* copies = &self->node->run->timings->copies;
  if (atomic_load_explicit(&copies->count, memory_order_relaxed) > 0) {
    record.copies = atomic_exchange(&copies->count, 0);
    record.copied_bytes = atomic_exchange(&copies->bytes, 0);
  }
  record.fault_code = fault->code;
  record.message_size = fault->message != NULL ? strlen(fault->message) : 0;
  record.cause_size = fault->cause != NULL ? fault->cause->size : 0;
  record.has_raised = task->has_raised;
  record.ends_source = task->ends_source;
  record.exception_code = task->exception_code;
  record.exception_context_id = task->exception_context_id;

  dfrt_pipe* pipe = dfrt_uplink_begin(kind, self->node->run->graph->address.channel, self->worker->lane);
  dfrt_put(pipe, &record, sizeof record);
  if (fault->message != NULL) dfrt_put(pipe, fault->message, record.message_size);
  if (fault->cause != NULL) dfrt_put(pipe, fault->cause->bytes, record.cause_size);
  for (uint32_t output = 0; output < output_count; output++) {
    DFRT_EACH(dflow_msg, msg, &task->staged[output]) {
      dfrt_put(pipe, &output, sizeof output);
      dfrt_put_message(pipe, &self->codec, msg);
    }
  }
  dfrt_uplink_end();
  dfrt_task_discard_staged(task);
  if (fault->code != DFLOW_OK) dfrt_fault_clear(fault);
  task->has_raised = false;
}

static dfrt_processor* get_call(lane* self, dfrt_cursor* body, dfrt_call_record* record) {
  const dflow_node* node = self->node;
  if (!dfrt_get(body, record, sizeof *record) || record->proc >= node->run->graph->call_count)
    dfrt_uplink_give_up("a UDF has overwritten the executor's ring");
  return node->run->stages[record->proc].processors;
}

static void fill_task(lane* self, dfrt_processor* processor, const dfrt_call_record* record,
                      dfrt_cursor* body) {
  if (processor->task == NULL && (processor->task = dfrt_task_create(processor->stage)) == NULL)
    dfrt_uplink_give_up("the executor has run out of memory");
  dfrt_task* task = processor->task;
  task->node = self->node;
  bool is_whole = true;
  if (record->lead == record->argument_count) {
    dflow_msg* lead = get_message(self, body);
    if ((is_whole = lead != NULL)) {
      dfrt_msg_release(task->own_lead);
      task->lead = task->own_lead = lead;
    }
  }
  if (!record->is_resumed) task->argument_count = record->argument_count;
  for (uint32_t index = 0; index < record->argument_count; index++) {
    is_whole &= (task->arguments[index] = get_message(self, body)) != NULL;
    if (index == record->lead) task->lead = task->arguments[index];
  }
  task->is_exception_unread = record->has_exception;
  task->exception_code = record->exception_code;
  task->exception_context_id = record->exception_context_id;
  if (!is_whole)
    dfrt_node_fail(self->node, DFLOW_E_MEMORY, "memory_limit leaves no room for its input", NULL);
}

// One that was sent ahead has others behind it, and so is retried here and not by the driver. False if it was
// revoked meanwhile.
static bool call_until_done(lane* self, dfrt_processor* processor, const dfrt_call_record* record) {
  for (;;) {
    // So that an interrupt finds its thread.
    self->node->worker = self->worker;
    const dfrt_verdict verdict = dfrt_call(processor, self->worker);
    self->node->worker = NULL;
    if (verdict != DFRT_PENDING || record->sequence == 0) return true;
    dfrt_run* run = self->node->run;
    dfrt_unlock(&run->lock);
    dfrt_worker_leave_python(self->worker);
    dfrt_acquire(&run->lock);
    dfrt_sleep(&self->worker->signal, &run->lock, processor->retry_at);
    if (atomic_load(&self->memory->claims[record->claim]) & DFRT_REVOKED) return false;
  }
}

static void end_task(dfrt_processor* processor) {
  if (!processor->has_yielded) {
    dfrt_task_free(processor->task);
    processor->task = NULL;
  }
  // With the loans of its arguments, so that their next reader finds them private.
  dfrt_uplink_flush();
}

static void make_call(lane* self, dfrt_cursor* body) {
  dflow_node* node = self->node;
  dfrt_call_record record;
  dfrt_processor* processor = get_call(self, body, &record);
  fill_task(self, processor, &record, body);
  dfrt_task* task = processor->task;
  const uint64_t steps_before = node->steps;
  unsigned unclaimed = 0;
  // On a thread, the items that follow a failed one in its transaction would not be called either.
  bool is_made = (record.sequence == 0 || record.sequence != self->failed_sequence) &&
                 atomic_compare_exchange_strong(&self->memory->claims[record.claim], &unclaimed, DFRT_BEGUN);
  if (is_made && node->fault.code == DFLOW_OK) is_made = call_until_done(self, processor, &record);
  if (!is_made) {
    dfrt_task_discard_staged(task);
    dfrt_fault_clear(&node->fault);
  }
  const int32_t status = task->status == DFRT_STATUS_YIELDED ? DFLOW_STATUS_OK : task->status;
  make_reply_portable(self, task);
  if (is_made && (node->fault.code != DFLOW_OK || status != DFLOW_STATUS_OK))
    self->failed_sequence = record.sequence;
  put_reply(self, is_made ? DFRT_REPLY : DFRT_SKIPPED, task,
            (dfrt_reply_record){.status = status,
                                .span = node->steps != steps_before ? processor->span : (dfrt_span){0},
                                .has_yielded = processor->has_yielded});
  end_task(processor);
}

static void abort_call(lane* self, dfrt_cursor* body) {
  dfrt_call_record record;
  dfrt_processor* processor = get_call(self, body, &record);
  dfrt_call_abort(processor, self->worker);
  put_reply(self, DFRT_REPLY, processor->task, (dfrt_reply_record){0});
  end_task(processor);
}

static void forget(lane* self, dfrt_cursor* body) {
  uint32_t resident;
  if (dfrt_get(body, &resident, sizeof resident)) dfrt_uplink_forget(resident);
  // Where its finaliser can run.
  dfrt_unlock(&self->node->run->lock);
  dfrt_worker_enter_python(self->worker, true);
  dfrt_acquire(&self->node->run->lock);
}

// Until the driver answers a request, or closes the lane.
static void serve(lane* self, dfrt_cursor* body) {
  while (!self->is_closed) {
    const dfrt_record_kind kind = next_record(self, body);
    if (kind == DFRT_ANSWER) return;
    if (kind == DFRT_CALL) make_call(self, body);
    if (kind == DFRT_ABORT) abort_call(self, body);
    if (kind == DFRT_FORGET) forget(self, body);
    self->is_closed = kind == DFRT_CLOSE;
  }
}

static void announce(const dflow_node* node) {
  dfrt_pipe* pipe = dfrt_uplink_begin(DFRT_OPENED, node->run->graph->address.channel, 0);
  DFRT_EACH_PROCESSOR(each, node) dfrt_put(pipe, &(uint8_t){each->stage->kind == DFRT_QUEUE}, 1);
  dfrt_uplink_end();
  dfrt_uplink_flush();
}

void dfrt_guest_serve(dfrt_worker* worker) {
  dflow_node* node = worker->own_node;
  dfrt_run* run = node->run;
  // Its memory is the driver's to give back if the node does not open.
  while (node->team->starting_count > 0 && !run->is_stopping)
    dfrt_sleep(&run->life_signal, &run->lock, DFRT_NEVER);
  if (run->is_stopping) return;
  dfrt_lane_memory* memory =
      (dfrt_lane_memory*)dfrt_uplink_address(run->graph->address.offset) + worker->lane;
  lane self = {worker, node, memory, .pipe.ring = &memory->ring, .codec = dfrt_uplink_codec(run->pool)};
  own_lane = &self;
  if (worker->lane == 0) announce(node);
  dfrt_cursor body;
  serve(&self, &body);
  own_lane = NULL;
  atomic_store(&memory->is_closing, true);
  dfrt_uplink_set_backlog(DFRT_IDLE);
  dfrt_pipe_reset(&self.pipe, NULL);
  dfrt_run_halt(run);
}

// From inside a queue proc, without the lock. The node's other procs are called while it waits.
static dflow_code request(dfrt_task* task, dfrt_record_kind kind, dfrt_reply_record record, dflow_msg** msg) {
  lane* self = own_lane;
  dfrt_processor* processor = dfrt_task_processor(task);
  dfrt_leave_code(processor, self->worker);
  record.span = processor->span;
  put_reply(self, kind, task, record);
  dfrt_uplink_flush();
  self->node->worker = NULL;
  dfrt_cursor body;
  serve(self, &body);
  dflow_code code = DFLOW_E_CLOSED;
  if (!self->is_closed) dfrt_get(&body, &code, sizeof code);
  if (code == DFLOW_OK && msg != NULL) {
    *msg = get_message(self, &body);
    if (*msg == NULL) dfrt_uplink_give_up("memory_limit leaves the executor no room for a message");
    dfrt_msg_inherit(task->lead, &(*msg)->meta, (*msg)->extras);
  }
  self->node->worker = self->worker;
  dfrt_enter_code(processor, self->worker, false);
  return code;
}

dflow_code dfrt_guest_dequeue(dfrt_task* task, uint32_t input, double timeout, dflow_msg** msg) {
  return request(task, DFRT_DEQUEUE, (dfrt_reply_record){.input = input, .timeout = timeout}, msg);
}

dflow_code dfrt_guest_send(dfrt_task* task, uint32_t output, dflow_msg* msg) {
  dfrt_list_append(&task->staged[output], msg);
  return request(task, DFRT_SEND, (dfrt_reply_record){0}, NULL);
}
