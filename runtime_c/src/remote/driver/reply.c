// Replies from executors: decoding them, and applying them to tasks.
#include "local/call_timeout.h"
#include "remote/driver/driver.h"

void dfrt_reply_clear(dfrt_reply* reply) {
  dfrt_fault_clear(&reply->fault);
  dfrt_msg_release_all(&reply->outputs);
}

static bool get_fault(dfrt_cursor* body, dfrt_pool* pool, dfrt_reply* reply) {
  const dfrt_reply_record* record = &reply->record;
  if (record->fault_code == DFLOW_OK) return true;
  const char* message = dfrt_take(body, record->message_size);
  const void* cause = dfrt_take(body, record->cause_size);
  if (message == NULL || cause == NULL || dfrt_code_name(record->fault_code) == NULL) return false;
  reply->fault =
      (dfrt_fault){record->fault_code, strndup(message, record->message_size),
                   record->cause_size > 0 ? dfrt_cause_copy(pool, cause, record->cause_size) : NULL};
  return true;
}

bool dfrt_reply_decode(dfrt_reply* reply, dfrt_channel* channel, dfrt_record_kind kind, dfrt_cursor* body) {
  const dfrt_codec* codec = &channel->executor->codec;
  reply->kind = kind;
  bool is_valid = dfrt_get(body, &reply->record, sizeof reply->record) && get_fault(body, codec->pool, reply);
  if (is_valid && reply->record.forwarding == DFRT_FORWARDED)
    is_valid =
        dfrt_take(body, sizeof(uint64_t) + reply->record.tag.hops_left * sizeof(dfrt_route_entry)) != NULL;
  if (reply->record.span.start > 0) reply->record.span.start -= channel->executor->clock_offset;
  if (is_valid && reply->record.is_dying) {
    channel->executor->has_timed_out = true;
    // Its other calls are better kept here, where another replica can take them.
    channel->replica->is_down = true;
  }
  uint64_t size = 0;
  for (uint32_t count = 0, output = 0; is_valid && count < reply->record.output_count; count++) {
    dflow_msg* msg = NULL;
    const dflow_code code =
        dfrt_get(body, &output, sizeof output) ? dfrt_get_message(body, codec, &msg) : DFLOW_E_VERSION;
    is_valid = code != DFLOW_E_VERSION;
    const char* problem =
        code == DFLOW_E_MEMORY ? "memory_limit leaves no room for its output" : DFRT_LOST_PAYLOAD;
    if (code != DFLOW_OK && reply->fault.code == DFLOW_OK)
      reply->fault = (dfrt_fault){code, strdup(problem), NULL};
    if (msg == NULL) continue;
    msg->output = output;
    size += dfrt_wire_size(msg);
    dfrt_list_append(&reply->outputs, msg);
  }
  // A reply without a payload says nothing about the size of the next.
  if (size > 0) channel->output_size = size;
  if (!is_valid) dfrt_reply_clear(reply);
  return is_valid;
}

void dfrt_reply_cut_off(dfrt_reply* reply, const dfrt_task* task, bool was_begun, const char* exit_reason) {
  *reply = (dfrt_reply){.kind = was_begun ? DFRT_CUT_OFF : DFRT_NOT_BEGUN};
  if (!was_begun) return;
  reply->fault = (dfrt_fault){DFLOW_E_EXECUTOR_DIED, strdup(exit_reason), NULL};
  if (task != NULL) dfrt_note_fatal_span(task);
}

void dfrt_reply_blame_freeze(dfrt_reply* reply, const dfrt_channel* channel) {
  reply->record.has_timed_out = reply->kind == DFRT_CUT_OFF && channel->is_frozen;
  if (reply->record.has_timed_out) dfrt_fault_clear(&reply->fault);
}

void dfrt_reply_apply(dfrt_reply* reply, dfrt_task* task) {
  const dfrt_reply_record* record = &reply->record;
  dfrt_replica* replica = task->replica;
  dfrt_note_remote_span(task, &record->span);
  if (record->copies > 0) {
    dfrt_copies* copies = &replica->timings->copies;
    atomic_fetch_add(&copies->count, record->copies);
    atomic_fetch_add(&copies->bytes, record->copied_bytes);
  }
  task->ends_source = record->ends_source;
  if (record->has_timed_out) dfrt_call_time_out(task);
  if (record->has_raised)
    dfrt_api()->raise_exception(task, record->exception_code, record->exception_context_id);
  if (reply->fault.code != DFLOW_OK) {
    dfrt_fault_set(&task->fault, reply->fault.code, reply->fault.message,
                   dfrt_buffer_retain(reply->fault.cause));
    dfrt_fault_clear(&reply->fault);
  }
  for (dflow_msg* msg; (msg = dfrt_list_pop(&reply->outputs)) != NULL;) {
    if (msg->output < task->stage->desc->output_count) {
      dfrt_list_append(&task->staged[msg->output], msg);
    } else if (msg->output == DFRT_MEMBERS_OUTPUT) {
      dfrt_members_adopt(task, msg);
    } else {
      dfrt_msg_release(msg);
    }
  }
}

void dfrt_slot_abandon(dfrt_slot* slot, dfrt_replica* replica) {
  const dfrt_fault* fault = &slot->reply.fault;
  replica->calls += slot->reply.kind == DFRT_REPLY && !replica->processors->desc->is_generator;
  if (slot->reply.kind == DFRT_REPLY && fault->code != DFLOW_OK && fault->message != NULL) {
    replica->errors++;
    dfrt_failure* failure =
        dfrt_failure_create(fault->code, replica->index, fault->message, dfrt_buffer_retain(fault->cause));
    if (slot->task != NULL) {
      dfrt_post_late_failure(slot->task, failure);
    } else {
      dfrt_post_failure(replica->flow, DFRT_EVENT_NOTICE, failure);
    }
  }
  dfrt_reply_clear(&slot->reply);
  if (slot->task != NULL) dfrt_task_free_with_members(slot->task);
  slot->task = NULL;
}
