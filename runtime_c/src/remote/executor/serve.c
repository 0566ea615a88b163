// One thread of a hosted replica: it reads its lane, runs each call and replies.
//
// Unless a comment says otherwise, functions here hold the run's lock, which only this replica's threads use.
#include "local/batch.h"
#include "local/call.h"
#include "local/interpreter.h"
#include "local/stopwatch.h"
#include "remote/executor/executor.h"

static _Thread_local dfrt_hosted_lane* own_lane;

static bool has_data(const void* ring) { return dfrt_ring_has_data(ring); }

static void count_waiting_records(dfrt_hosted_lane* self) {
  dfrt_pipe rest = self->pipe;
  dfrt_record record;
  dfrt_cursor body;
  for (self->waiting_records = 0; dfrt_pipe_next(&rest, &record, &body);) self->waiting_records++;
}

void dfrt_hosted_read_ring(dfrt_hosted_lane* self) {
  if (self->pipe.is_broken)
    dfrt_uplink_die("the executor has run out of memory, or a UDF has overwritten its ring");
  if (dfrt_ring_read(&self->memory->ring, &self->pipe)) dfrt_uplink.transport->refill(self);
}

static dfrt_record_kind next_record(dfrt_hosted_lane* self, dfrt_cursor* body) {
  dfrt_record record;
  while (!dfrt_pipe_next(&self->pipe, &record, body)) {
    if (!self->pipe.is_broken && !has_data(&self->memory->ring)) {
      dfrt_unlock(&self->replica->flow->lock);
      dfrt_worker_leave_python(self->worker);
      dfrt_uplink_go_idle();
      dfrt_doorbell_await(&self->memory->doorbell, has_data, &self->memory->ring);
      dfrt_acquire(&self->replica->flow->lock);
    }
    dfrt_hosted_read_ring(self);
    count_waiting_records(self);
  }
  dfrt_backlog = --self->waiting_records;
  return record.kind;
}

// Records a fault and returns NULL if there is no memory, or the payload was lost.
static dflow_msg* get_message(dfrt_hosted_lane* self, dfrt_cursor* body) {
  dflow_msg* msg;
  const dflow_code code = dfrt_get_message(body, &self->codec, &msg);
  if (code == DFLOW_E_VERSION) dfrt_uplink_die("a UDF has overwritten the executor's ring");
  if (msg != NULL && msg->host_kind == DFRT_HOST_UNSTACKED) msg = dfrt_batch_stack(self->replica, msg);
  if (code == DFLOW_E_EXECUTOR_DIED) {
    dfrt_replica_fail(self->replica, code, DFRT_LOST_PAYLOAD, NULL);
  } else if (msg == NULL) {
    dfrt_replica_fail(self->replica, DFLOW_E_MEMORY, "memory_limit leaves no room for its input", NULL);
  }
  return msg;
}

static bool keeps_objects(const dfrt_task* task, uint32_t output) {
  const bool* by_output = task->stage->desc->keeps_objects;
  return by_output != NULL && by_output[output];
}

static bool has_portable_outputs(const dfrt_task* task) {
  for (uint32_t output = 0; output < task->stage->desc->output_count; output++) {
    DFRT_EACH(dflow_msg, msg, &task->staged[output]) {
      if (!dfrt_is_portable(task->replica, msg, keeps_objects(task, output))) return false;
    }
  }
  return true;
}

void dfrt_hosted_make_portable(dfrt_hosted_lane* self, dfrt_task* task) {
  dfrt_replica* replica = self->replica;
  dfrt_fault* fault = &task->fault;
  if (fault->code == DFLOW_OK && has_portable_outputs(task)) return;
  dfrt_begin_call(self->worker, replica, task, true);
  for (uint32_t output = 0; output < task->stage->desc->output_count; output++) {
    DFRT_EACH(dflow_msg, msg, &task->staged[output]) {
      if (fault->code == DFLOW_OK)
        dfrt_make_portable(self->worker, replica, msg, keeps_objects(task, output));
    }
  }
  if (fault->cause != NULL && fault->cause->size == 0) {
    dfrt_worker_enter_python(self->worker, false);
    dfrt_buffer* live = fault->cause;
    fault->cause = dfrt_the_interpreter->pack_cause(replica, fault->message, live);
    dfrt_buffer_release(live);
  }
  dfrt_worker_end_call(self->worker);
  if (fault->code != DFLOW_OK) dfrt_task_discard_staged(task);
}

// What a reply must carry in order to be forwarded as a call.
typedef struct route {
  uint64_t sequence;
  const void* hops;
} route;

// Only a single plain message can be forwarded as one call. After any other output this lane stops
// forwarding, since later messages would overtake that one on its way through the driver.
static dfrt_forwarding prepare_to_forward(dfrt_hosted_lane* self, const dfrt_task* task, int32_t status) {
  dflow_msg* msg = dfrt_list_first(task->staged);
  if (msg == NULL || status != DFLOW_STATUS_OK) return DFRT_NOT_FORWARDED;
  self->cannot_forward |= task->staged->count > 1 || msg->marks & (DFRT_MARK_PLACED | DFRT_MARK_SKIP);
  if (self->cannot_forward) return DFRT_CANNOT_FORWARD;
  // The driver fills in its own copy too, so it must still know which fields the UDF has set.
  const uint32_t own_meta = msg->own_meta;
  dfrt_msg_inherit(msg, &task->lead->meta, task->lead->extras);
  msg->own_meta = own_meta;
  return DFRT_FORWARDED;
}

static void put_outputs(dfrt_hosted_lane* self, dfrt_pipe* pipe, const dfrt_task* task, uint32_t follower) {
  const dfrt_call_desc* desc = task->stage->desc;
  for (uint32_t output = 0; output < desc->output_count; output++) {
    const bool bypasses = desc->bypasses_driver != NULL && desc->bypasses_driver[output];
    self->readers = (dfrt_readers){task, !bypasses, bypasses && keeps_objects(task, output), follower};
    self->codec.copied_bytes =
        self->readers.is_here ? DFRT_INLINE_BYTES : dfrt_uplink.transport->codec.copied_bytes;
    DFRT_EACH(dflow_msg, msg, &task->staged[output]) {
      dfrt_put(pipe, &output, sizeof output);
      dfrt_put_message(pipe, &self->codec, msg);
    }
  }
}

// Encodes a reply with the task's staged outputs and its fault, and then releases both.
static void put_reply(dfrt_hosted_lane* self, dfrt_record_kind kind, dfrt_task* task,
                      dfrt_reply_record record, route onward) {
  dfrt_fault* fault = &task->fault;
  const uint32_t output_count = task->stage->desc->output_count;
  dfrt_hosted_make_portable(self, task);
  for (uint32_t output = 0; output < output_count; output++)
    record.output_count += (uint32_t)task->staged[output].count;
  const bool has_member_faults = dfrt_members_have_faults(task);
  record.output_count += has_member_faults;
  dfrt_copies* copies = &self->replica->timings->copies;
  if (atomic_load_explicit(&copies->count, memory_order_relaxed) > 0) {
    record.copies = atomic_exchange(&copies->count, 0);
    record.copied_bytes = atomic_exchange(&copies->bytes, 0);
  }
  record.fault_code = fault->code;
  record.message_size = fault->message != NULL ? strlen(fault->message) : 0;
  record.cause_size = fault->cause != NULL ? fault->cause->size : 0;
  record.has_raised = task->has_raised;
  record.ends_source = task->ends_source;
  record.has_timed_out = task->is_overdue;
  record.exception_code = task->exception_code;
  record.exception_context_id = task->exception_context_id;

  if (record.tag.hops_left > 0) record.forwarding = (uint8_t)prepare_to_forward(self, task, record.status);

  dfrt_pipe* pipe = dfrt_uplink_begin(kind, self->channel, self->worker->lane);
  if (record.forwarding == DFRT_FORWARDED && !dfrt_uplink.transport->may_forward(record.tag.id))
    record.forwarding = DFRT_NOT_FORWARDED;
  dfrt_put(pipe, &record, sizeof record);
  if (fault->message != NULL) dfrt_put(pipe, fault->message, record.message_size);
  if (fault->cause != NULL) dfrt_put(pipe, fault->cause->bytes, record.cause_size);
  dfrt_route_entry next = {0};
  if (record.forwarding == DFRT_FORWARDED) {
    memcpy(&next, onward.hops, sizeof next);
    dfrt_put(pipe, &onward.sequence, sizeof onward.sequence);
    dfrt_put(pipe, onward.hops, record.tag.hops_left * sizeof next);
  }
  put_outputs(self, pipe, task, next.mailbox);
  if (has_member_faults) {
    dfrt_put(pipe, &(uint32_t){DFRT_MEMBERS_OUTPUT}, sizeof(uint32_t));
    dfrt_put_message(pipe, &self->codec, dfrt_call_members(task));
  }
  dfrt_uplink_end(record.forwarding == DFRT_FORWARDED);
  dfrt_task_discard_staged(task);
  if (fault->code != DFLOW_OK) dfrt_fault_clear(fault);
  task->has_raised = false;
}

void dfrt_hosted_reply(dfrt_hosted_lane* self, dfrt_task* task, dfrt_reply_record record) {
  put_reply(self, DFRT_REPLY, task, record, (route){0});
}

static dfrt_processor* get_call(dfrt_hosted_lane* self, dfrt_cursor* body, dfrt_call_record* record) {
  const dfrt_replica* replica = self->replica;
  if (!dfrt_get(body, record, sizeof *record) || record->proc >= replica->flow->graph->call_count)
    dfrt_uplink_die("a UDF has overwritten the executor's ring");
  return replica->flow->stages[record->proc].processors;
}

// Fails as get_message() does.
static dflow_msg* get_argument(dfrt_hosted_lane* self, dfrt_cursor* body) {
  dflow_msg* msg = get_message(self, body);
  if (msg != NULL) msg->own_meta = 0;
  return msg;
}

static void fill_task(dfrt_hosted_lane* self, dfrt_processor* processor, const dfrt_call_record* record,
                      dfrt_cursor* body) {
  if (processor->task == NULL) processor->task = dfrt_uplink_need(dfrt_task_create(processor->stage));
  dfrt_task* task = processor->task;
  task->replica = self->replica;
  if (record->lead == record->argument_count) {
    dflow_msg* lead = get_message(self, body);
    if (lead != NULL) {
      dfrt_msg_release(task->own_lead);
      task->lead = task->own_lead = lead;
    }
  }
  if (!record->is_resumed) task->argument_count = record->argument_count;
  for (uint32_t index = 0; index < record->argument_count; index++) {
    task->arguments[index] = get_argument(self, body);
    if (index == record->lead) task->lead = task->arguments[index];
  }
  dfrt_task_adopt_fault(task);
  task->is_closer = record->is_closer;
  task->is_exception_unread = record->has_exception;
  task->exception_code = record->exception_code;
  task->exception_context_id = record->exception_context_id;
}

dfrt_task* dfrt_hosted_get_task(dfrt_hosted_lane* self, dfrt_cursor* body, dfrt_call_record* record) {
  dfrt_processor* processor = get_call(self, body, record);
  fill_task(self, processor, record, body);
  dfrt_task* task = processor->task;
  processor->task = NULL;
  return task;
}

// A pipelined call that is pending is retried here, since a retry by the driver would put it behind later
// calls. Returns false if it was revoked meanwhile.
static bool call_until_done(dfrt_hosted_lane* self, dfrt_processor* processor,
                            const dfrt_call_record* record) {
  for (;;) {
    // This lets an interrupt find the thread.
    self->replica->worker = self->worker;
    processor->task->hosted = &(dfrt_hosted_call){.lane = self, .record = record};
    const dfrt_verdict verdict = dfrt_call(processor, self->worker);
    dfrt_hosted_call_end(processor->task);
    self->replica->worker = NULL;
    if (verdict != DFRT_PENDING || record->tag.id == 0 || record->item_limit > 0) return true;
    dfrt_flow* flow = self->replica->flow;
    dfrt_unlock(&flow->lock);
    dfrt_worker_leave_python(self->worker);
    dfrt_acquire(&flow->lock);
    dfrt_sleep(&self->worker->signal, &flow->lock, processor->task->retry.deadline);
    if (dfrt_uplink.transport->is_revoked(self, record)) return false;
  }
}

static void end_task(dfrt_processor* processor) {
  if (!processor->task->has_yielded) {
    dfrt_task_free(processor->task);
    processor->task = NULL;
  }
  // Flush only now, so that the arguments' leases go back with the reply and their next reader finds them
  // private.
  dfrt_uplink_flush();
}

// Whether a generator or a source has given what the driver took for granted when it sent the next step: one
// item, which is neither its last nor too large.
static bool is_usual_step(const dfrt_task* task, uint64_t item_limit) {
  uint64_t size = 0;
  bool goes_on = task->has_yielded;
  for (uint32_t output = 0; output < task->stage->desc->output_count; output++) {
    DFRT_EACH(dflow_msg, msg, &task->staged[output]) {
      size += dfrt_wire_size(msg);
      if (task->stage->desc->is_generator) continue;
      if ((msg->own_meta & DFLOW_META_FLAGS) && (msg->meta.flags & DFLOW_FLAG_EOS)) return false;
      goes_on = true;
    }
  }
  return goes_on && !task->ends_source && size <= item_limit;
}

static void make_call(dfrt_hosted_lane* self, dfrt_cursor* body) {
  dfrt_call_record record;
  dfrt_processor* processor = get_call(self, body, &record);
  const route onward = {record.sequence, dfrt_take(body, record.tag.hops_left * sizeof(dfrt_route_entry))};
  fill_task(self, processor, &record, body);
  dfrt_task* task = processor->task;
  processor->span = (dfrt_span){0};
  // Skip the items that follow a failed one in its transaction, as a thread would.
  const bool follows_failure = record.sequence != 0 && record.sequence == self->failed_sequence;
  const bool is_wanted = !record.is_void && !follows_failure && (self->has_credit || !record.is_on_credit);
  bool is_made = dfrt_uplink.transport->claim(self, &record, is_wanted);
  if (is_made && task->fault.code == DFLOW_OK) is_made = call_until_done(self, processor, &record);
  if (!is_made) {
    dfrt_task_discard_staged(task);
    dfrt_fault_clear(&task->fault);
  }
  const int32_t status = task->status == DFRT_STATUS_YIELDED ? DFLOW_STATUS_OK : task->status;
  dfrt_hosted_make_portable(self, task);
  const bool has_failed = task->fault.code != DFLOW_OK || status != DFLOW_STATUS_OK;
  if (is_made && has_failed) self->failed_sequence = record.sequence;
  self->has_credit = is_made && !has_failed && !dfrt_members_have_faults(task) &&
                     (record.item_limit == 0 || is_usual_step(task, record.item_limit));
  const dfrt_reply_record reply = {.tag = record.tag,
                                   .status = status,
                                   .span = processor->span,
                                   .has_yielded = task->has_yielded,
                                   .ends_credit = !self->has_credit};
  if (!record.is_void) put_reply(self, is_made ? DFRT_REPLY : DFRT_SKIPPED, task, reply, onward);
  end_task(processor);
}

static void abort_call(dfrt_hosted_lane* self, dfrt_cursor* body) {
  dfrt_call_record record;
  dfrt_processor* processor = get_call(self, body, &record);
  // The generator may have reached its end on credit.
  if (processor->task == NULL) fill_task(self, processor, &record, body);
  processor->task->hosted = &(dfrt_hosted_call){.lane = self, .record = &record, .is_abort = true};
  dfrt_call_abort(processor, self->worker);
  dfrt_hosted_call_end(processor->task);
  put_reply(self, DFRT_REPLY, processor->task, (dfrt_reply_record){0}, (route){0});
  end_task(processor);
}

void dfrt_hosted_release_ref(dfrt_hosted_lane* self, dfrt_cursor* body) {
  uint32_t remote_ref;
  if (dfrt_get(body, &remote_ref, sizeof remote_ref)) dfrt_uplink_release_remote_ref(remote_ref);
  // Enter Python, so that the object's finaliser can run.
  dfrt_unlock(&self->replica->flow->lock);
  dfrt_worker_enter_python(self->worker, true);
  dfrt_acquire(&self->replica->flow->lock);
}

// Serves records until the driver answers a request, or closes the lane.
static void serve(dfrt_hosted_lane* self, dfrt_cursor* body) {
  while (!self->is_closed) {
    const dfrt_record_kind kind = next_record(self, body);
    if (kind == DFRT_ANSWER) return;
    if (kind == DFRT_CALL) make_call(self, body);
    if (kind == DFRT_ABORT) abort_call(self, body);
    if (kind == DFRT_RELEASE_REF) dfrt_hosted_release_ref(self, body);
    if (kind == DFRT_FENCE) dfrt_uplink_send(kind, self->channel, body->at, body->left);
    self->is_closed = kind == DFRT_CLOSE;
  }
}

static void announce(const dfrt_replica* replica) {
  dfrt_pipe* pipe = dfrt_uplink_begin(DFRT_OPENED, replica->flow->graph->address.channel, 0);
  DFRT_EACH_PROCESSOR(each, replica) dfrt_put(pipe, &(uint8_t){each->stage->kind == DFRT_QUEUE}, 1);
  dfrt_uplink_end(false);
  dfrt_uplink_flush();
}

void dfrt_hosted_with_lane(dfrt_worker* worker, void (*serve_lane)(dfrt_hosted_lane*)) {
  dfrt_replica* replica = worker->owner;
  dfrt_flow* flow = replica->flow;
  // Wait until the replica has opened. If it does not, the driver frees the lane's memory.
  while (replica->set->starting_count > 0 && !flow->is_stopping)
    dfrt_sleep(&flow->life_signal, &flow->lock, DFRT_NEVER);
  if (flow->is_stopping) return;
  dfrt_lane_memory* memory =
      (dfrt_lane_memory*)dfrt_uplink_address(flow->graph->address.offset) + worker->lane;
  dfrt_hosted_lane self = {.worker = worker,
                           .replica = replica,
                           .channel = flow->graph->address.channel,
                           .memory = memory,
                           .codec = dfrt_uplink.transport->codec};
  self.codec.pool = flow->pool;
  self.codec.side = &self.readers;
  self.codec.kept = &self.kept_reuses;
  own_lane = &self;
  if (worker->lane == 0) announce(replica);
  serve_lane(&self);
  own_lane = NULL;
  dfrt_kept_reuses_clear(&self.kept_reuses);
  dfrt_uplink.transport->begin_closing(&self);
  dfrt_uplink_go_idle();
  dfrt_pipe_clear(&self.pipe);
  dfrt_flow_stop(flow);
}

static void serve_in_order(dfrt_hosted_lane* self) { serve(self, &(dfrt_cursor){0}); }

void dfrt_hosted_serve(dfrt_worker* worker) { dfrt_hosted_with_lane(worker, serve_in_order); }

// Asks the driver to dequeue or send for a queue proc, which calls this without the lock. The replica's other
// procs are served while it waits.
static dflow_code request(dfrt_task* task, dfrt_record_kind kind, dfrt_reply_record record, dflow_msg** msg) {
  dfrt_hosted_lane* self = own_lane;
  dfrt_processor* processor = dfrt_task_processor(task);
  dfrt_leave_code(processor, self->worker);
  record.span = processor->span;
  put_reply(self, kind, task, record, (route){0});
  dfrt_uplink_flush();
  self->replica->worker = NULL;
  dfrt_cursor body;
  serve(self, &body);
  dflow_code code = DFLOW_E_CLOSED;
  if (!self->is_closed) dfrt_get(&body, &code, sizeof code);
  if (code == DFLOW_OK && msg != NULL) {
    *msg = get_message(self, &body);
    if (*msg == NULL)
      dfrt_uplink_die(self->replica->fault.message != NULL ? self->replica->fault.message : "");
    dfrt_msg_inherit(task->lead, &(*msg)->meta, (*msg)->extras);
  }
  self->replica->worker = self->worker;
  dfrt_enter_code(processor, self->worker, false);
  return code;
}

dflow_code dfrt_hosted_dequeue(dfrt_task* task, uint32_t input, double timeout, dflow_msg** msg) {
  return request(task, DFRT_DEQUEUE, (dfrt_reply_record){.input = input, .timeout = timeout}, msg);
}

dflow_code dfrt_hosted_send(dfrt_task* task, uint32_t output, dflow_msg* msg) {
  dfrt_list_append(&task->staged[output], msg);
  return request(task, DFRT_SEND, (dfrt_reply_record){0}, NULL);
}
