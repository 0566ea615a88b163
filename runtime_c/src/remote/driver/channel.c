// One replica that an executor runs, as the driver sees it: calls out, and replies in.
#include "remote/driver/chain.h"

dfrt_channel* dfrt_channel_create(dfrt_replica* replica) {
  // Only the executor will know how many procs take queues, and so need a thread.
  uint32_t lane_count = 0;
  DFRT_EACH_PROCESSOR(each, replica) lane_count += each->desc->input_count > 0 || lane_count == 0;
  const size_t slot_count = !replica->is_pipelined      ? 0
                            : replica->desc->is_distant ? DFRT_MAX_REMOTE_CALLS
                                                        : DFRT_MAX_CALLS_AHEAD;
  dfrt_channel* channel =
      calloc(1, sizeof *channel + lane_count * sizeof(dfrt_lane) + slot_count * sizeof(dfrt_slot));
  if (channel == NULL) return NULL;
  channel->replica = replica;
  channel->lane_count = lane_count;
  channel->slots = (dfrt_slot*)(channel->lanes + lane_count);
  channel->slot_mask = slot_count - 1;
  // Slow, until it has shown otherwise.
  channel->call_time = DFRT_WORK_AHEAD_NS + 1;
  return channel;
}

void dfrt_channel_free(dfrt_channel* channel) {
  if (channel == NULL) return;
  atomic_fetch_sub(&channel->replica->run->credit, channel->credit);
  dfrt_channel_detach(channel);
  dfrt_fault_clear(&channel->refusal);
  free(channel->exit_reason);
  free(channel);
}

void dfrt_channel_interrupt(dfrt_channel* channel) { dfrt_notify(&channel->signal); }

void dfrt_channel_detach(dfrt_channel* channel) {
  if (channel->executor != NULL) dfrt_table_take(&channel->executor->channels, channel->handle);
  if (channel->block != NULL) dfrt_arena_give(channel->block);
  channel->executor = NULL;
  channel->block = NULL;
  channel->begun_id = 0;
  channel->replica->is_down = true;
  for (dfrt_lane* lane = channel->lanes; lane < channel->lanes + channel->lane_count; lane++) {
    dfrt_pipe_reset(&lane->pipe, NULL);
    memset(lane->reuse_ids, 0, sizeof lane->reuse_ids);
  }
  dfrt_notify(&channel->signal);
}

void dfrt_lane_flush(dfrt_channel* channel, dfrt_lane* lane) {
  if (lane->pipe.start == lane->pipe.end && !lane->pipe.is_broken) return;
  if (channel->executor->mailbox == NULL) {
    dfrt_pipe_flush(&lane->pipe);
    dfrt_doorbell_ring(&lane->memory->doorbell);
  } else if (!lane->pipe.is_broken) {
    dfrt_executor_mail(channel->executor, DFRT_FOR_LANE, channel->handle, (uint32_t)(lane - channel->lanes),
                       lane->pipe.bytes, lane->pipe.end);
    lane->pipe.end = 0;
  }
  if (lane->pipe.is_broken) dfrt_run_fail_for_memory(channel->replica->run);
}

void dfrt_lane_send(dfrt_channel* channel, dfrt_lane* lane, dfrt_record_kind kind, const void* body,
                    size_t size) {
  dfrt_pipe_begin(&lane->pipe, (uint16_t)kind, 0, 0);
  if (size > 0) dfrt_put(&lane->pipe, body, size);
  dfrt_pipe_end(&lane->pipe);
  dfrt_lane_flush(channel, lane);
}

static void put_lead(dfrt_pipe* pipe, const dfrt_codec* codec, const dfrt_task* task) {
  const dflow_msg *lead = task->lead, *members = dfrt_call_members(task);
  dflow_msg bare = {
      .meta = lead->meta, .extras = lead->extras, .payload = {.type = DFLOW_MSG_NONE, .rank = -1}};
  dfrt_put_message(pipe, codec, members != NULL ? members : &bare);
}

// Another host keeps a message that a join reuses, so its payload crosses the network once.
static void put_argument(const dfrt_channel* channel, dfrt_lane* lane, uint32_t input, const dflow_msg* msg) {
  const dfrt_codec* codec = &channel->executor->codec;
  if (msg->reuse != NULL && channel->replica->desc->is_distant) {
    uint64_t* last_id = &lane->reuse_ids[input % DFRT_REMEMBERED_INPUTS];
    if (*last_id == msg->reuse->id) {
      const dflow_msg repeated = {.host_kind = DFRT_HOST_REPEATED,
                                  .reuse = msg->reuse,
                                  .payload = {.type = DFLOW_MSG_NONE, .rank = -1}};
      dfrt_put_message(&lane->pipe, codec, &repeated);
      return;
    }
    *last_id = msg->reuse->id;
  }
  dfrt_put_message(&lane->pipe, codec, msg);
}

bool dfrt_lane_put_call(dfrt_channel* channel, dfrt_lane* lane, const dfrt_task* task,
                        dfrt_call_record record, const dfrt_forwarded_call* forwarded) {
  const dfrt_executor* executor = channel->executor;
  record.lead = record.argument_count = record.is_resumed ? 0 : task->argument_count;
  channel->input_size = 0;
  for (uint32_t index = 0; index < record.argument_count; index++) {
    channel->input_size += task->arguments[index]->payload.size;
    if (task->arguments[index] == task->lead) record.lead = index;
    if (dfrt_executor_can_read(executor, task->arguments[index])) continue;
    dfrt_replica_fail(channel->replica, DFLOW_E_EXECUTOR_DIED, channel->exit_reason, NULL);
    return false;
  }
  record.proc = dfrt_task_processor(task)->ordinal;
  record.has_exception = task->is_exception_unread;
  record.exception_code = task->exception_code;
  record.exception_context_id = task->exception_context_id;
  atomic_store_explicit(&lane->memory->claims[record.claim], 0, memory_order_relaxed);

  dfrt_pipe* pipe = &lane->pipe;
  dfrt_pipe_begin(pipe, DFRT_CALL, 0, 0);
  dfrt_put(pipe, &record, sizeof record);
  if (forwarded != NULL) dfrt_forwarded_put_route(forwarded, pipe);
  if (record.lead == record.argument_count) put_lead(pipe, &executor->codec, task);
  for (uint32_t index = 0; index < record.argument_count; index++)
    put_argument(channel, lane, index, task->arguments[index]);
  dfrt_pipe_end(pipe);
  return true;
}

void dfrt_reply_clear(dfrt_reply* reply) {
  dfrt_fault_clear(&reply->fault);
  dfrt_msg_release_all(&reply->outputs);
}

void dfrt_reply_apply(dfrt_reply* reply, dfrt_task* task) {
  const dfrt_reply_record* record = &reply->record;
  dfrt_replica* replica = task->replica;
  dfrt_note_remote_span(task, &record->span);
  if (record->copies > 0) {
    dfrt_copies* copies = &replica->run->timings[replica->index].copies;
    atomic_fetch_add(&copies->count, record->copies);
    atomic_fetch_add(&copies->bytes, record->copied_bytes);
  }
  task->ends_source = record->ends_source;
  if (record->has_raised)
    dfrt_api()->raise_exception(task, record->exception_code, record->exception_context_id);
  if (reply->fault.code != DFLOW_OK) {
    dfrt_replica_fail(replica, reply->fault.code, reply->fault.message,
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

static bool get_reply(dfrt_channel* channel, dfrt_record_kind kind, dfrt_cursor* body, dfrt_reply* reply) {
  const dfrt_codec* codec = &channel->executor->codec;
  reply->kind = kind;
  bool is_sound = dfrt_get(body, &reply->record, sizeof reply->record) && get_fault(body, codec->pool, reply);
  if (is_sound && reply->record.forwarding == DFRT_FORWARDED)
    is_sound =
        dfrt_take(body, sizeof(uint64_t) + reply->record.tag.hops_left * sizeof(dfrt_route_entry)) != NULL;
  if (reply->record.span.start > 0) reply->record.span.start -= channel->executor->clock_lead;
  uint64_t size = 0;
  for (uint32_t count = 0, output = 0; is_sound && count < reply->record.output_count; count++) {
    dflow_msg* msg = NULL;
    const dflow_code code =
        dfrt_get(body, &output, sizeof output) ? dfrt_get_message(body, codec, &msg) : DFLOW_E_VERSION;
    is_sound = code != DFLOW_E_VERSION;
    const char* problem =
        code == DFLOW_E_MEMORY ? "memory_limit leaves no room for its output" : DFRT_LOST_PAYLOAD;
    if (code != DFLOW_OK && reply->fault.code == DFLOW_OK)
      reply->fault = (dfrt_fault){code, strdup(problem), NULL};
    if (msg == NULL) continue;
    msg->output = output;
    size += msg->payload.size;
    dfrt_list_append(&reply->outputs, msg);
  }
  // A skipped output says nothing of the next.
  if (size > 0) channel->output_size = size;
  if (!is_sound) dfrt_reply_clear(reply);
  return is_sound;
}

// Whether a new executor would get further than this one did. A source would only give its items again.
static bool is_progress(const dfrt_processor* processor, const dfrt_reply* reply) {
  const dfrt_stage_kind kind = processor->stage->kind;
  if (reply->kind == DFRT_SKIPPED || reply->kind == DFRT_DEQUEUE || kind == DFRT_SOURCE) return false;
  return kind == DFRT_QUEUE || !reply->record.has_yielded;
}

static bool is_for_a_hop(const dfrt_channel* channel, dfrt_cursor body) {
  dfrt_call_tag tag;
  return channel->executor->mailbox != NULL && dfrt_get(&body, &tag, sizeof tag) && tag.hop > 0;
}

static bool receive_for_a_hop(dfrt_channel* channel, const dfrt_record* record, dfrt_cursor* body) {
  dfrt_reply reply = {0};
  if (!get_reply(channel, record->kind, body, &reply)) return false;
  channel->executor->completed_calls += is_progress(channel->replica->processors, &reply);
  dfrt_forwarded_receive(channel, &reply);
  return true;
}

static bool receive_reply(dfrt_channel* channel, const dfrt_record* record, dfrt_cursor* body) {
  dfrt_replica* replica = channel->replica;
  dfrt_lane* lane = &channel->lanes[record->lane];
  channel->has_answered = true;
  channel->begun_id = 0;
  if (is_for_a_hop(channel, *body)) return receive_for_a_hop(channel, record, body);
  if (replica->is_pipelined ? channel->answered == channel->sent : lane->processor == NULL || lane->has_reply)
    return false;
  dfrt_reply* reply = replica->is_pipelined ? &dfrt_slot_of(channel, channel->answered)->reply : &lane->reply;
  if (!get_reply(channel, record->kind, body, reply)) return false;
  if (!replica->is_pipelined && (record->kind != DFRT_REPLY || reply->record.has_yielded))
    lane->processor->is_under_way = true;
  channel->executor->completed_calls +=
      is_progress(replica->is_pipelined ? replica->processors : lane->processor, reply);
  if (replica->is_pipelined) {
    channel->answered++;
    dfrt_schedule(replica);
  } else {
    lane->has_reply = true;
    dfrt_notify(&channel->signal);
  }
  return true;
}

static bool receive_fault(dfrt_channel* channel, dfrt_record_kind kind, dfrt_cursor* body) {
  dfrt_replica* replica = channel->replica;
  dfrt_reply reply = {0};
  if (!get_reply(channel, kind, body, &reply)) return false;
  const dfrt_fault* fault = &reply.fault;
  if (kind == DFRT_NOT_OPENED && !channel->has_opened) {
    channel->refusal = reply.fault;
    dfrt_notify(&channel->signal);
    return true;
  }
  replica->errors++;
  dfrt_failure* failure =
      dfrt_failure_create(fault->code, replica->index, fault->message != NULL ? fault->message : "",
                          dfrt_buffer_retain(fault->cause));
  if (kind == DFRT_NOT_OPENED) {
    dfrt_replica_set_fail(replica->set, failure);
  } else {
    dfrt_post_failure(replica->run, DFRT_EVENT_UNSEEN, failure);
  }
  dfrt_reply_clear(&reply);
  return true;
}

static bool receive_opening(dfrt_channel* channel, dfrt_cursor* body) {
  dfrt_replica* replica = channel->replica;
  DFRT_EACH_PROCESSOR(each, replica) {
    uint8_t takes_queues;
    if (!dfrt_get(body, &takes_queues, sizeof takes_queues)) return false;
    if (channel->has_opened) continue;
    each->proc = &dfrt_proxy_factory.procs[takes_queues != 0];
    replica->is_pipelined &= !takes_queues;
  }
  channel->has_opened = true;
  replica->is_down = false;
  DFRT_EACH_PROCESSOR(each, replica) {
    if (replica->is_serving) dfrt_processor_rest(each);
  }
  dfrt_notify(&channel->signal);
  dfrt_schedule(replica);
  dfrt_advance(replica->run);
  return true;
}

bool dfrt_channel_receive(dfrt_channel* channel, const dfrt_record* record, dfrt_cursor* body) {
  switch (record->kind) {
    case DFRT_REPLY:
    case DFRT_SKIPPED:
    case DFRT_DEQUEUE:
    case DFRT_SEND:
      return receive_reply(channel, record, body);
    case DFRT_OPENED:
      return receive_opening(channel, body);
    case DFRT_NOT_OPENED:
    case DFRT_LATE_FAULT:
      return receive_fault(channel, record->kind, body);
    case DFRT_LOG: {
      int32_t level;
      if (!dfrt_get(body, &level, sizeof level) || body->left == 0 || body->at[body->left - 1] != 0)
        return false;
      dfrt_post_log(channel->replica->run, channel->replica->index, level, body->at);
      return true;
    }
    case DFRT_BEGIN:
      atomic_store(channel->lanes[record->lane].memory->claims, DFRT_BEGUN);
      return dfrt_get(body, &channel->begun_id, sizeof channel->begun_id);
    case DFRT_FENCE: {
      uint64_t fence;
      if (!dfrt_get(body, &fence, sizeof fence)) return false;
      if (!channel->replica->run->is_stopping) dfrt_forwarded_abandon(channel, fence, NULL);
      return true;
    }
    case DFRT_CLOSING:
      atomic_store(&channel->lanes->memory->is_closing, true);
      return true;
    case DFRT_CLOSED:
      channel->is_lost = true;
      dfrt_channel_detach(channel);
      return true;
    default:
      return false;
  }
}

static bool is_claimed(const dfrt_channel* channel, const dfrt_lane* lane, uint64_t claim) {
  return channel->executor->is_untraceable ||
         atomic_load(&lane->memory->claims[claim % DFRT_MAX_CALLS_AHEAD]) & DFRT_BEGUN;
}

bool dfrt_channel_may_have_begun(const dfrt_channel* channel, uint64_t id) {
  return channel->executor->is_untraceable || channel->begun_id == id;
}

// Of the first call that has no reply.
static bool has_begun(const dfrt_channel* channel) {
  return channel->executor->mailbox != NULL
             ? dfrt_channel_may_have_begun(channel, dfrt_slot_of(channel, channel->answered)->id)
             : is_claimed(channel, channel->lanes, channel->answered);
}

bool dfrt_channel_was_closing(const dfrt_channel* channel) {
  return atomic_load(&channel->lanes->memory->is_closing);
}

// The executor is told to close while it may still be in a call.
bool dfrt_channel_has_begun_to_close(const dfrt_channel* channel) {
  return channel->executor == NULL || dfrt_channel_was_closing(channel);
}

bool dfrt_channel_is_in_code(const dfrt_channel* channel) {
  for (const dfrt_lane* lane = channel->lanes; lane < channel->lanes + channel->lane_count; lane++) {
    if (lane->processor != NULL && !lane->has_reply && is_claimed(channel, lane, 0)) return true;
  }
  return channel->replica->is_down || dfrt_channel_was_closing(channel) || channel->begun_id != 0 ||
         (channel->answered < channel->sent && has_begun(channel));
}

static void make_reply(dfrt_reply* reply, const dfrt_task* task, bool was_begun, const char* exit_reason) {
  *reply = (dfrt_reply){.kind = was_begun ? DFRT_CUT_OFF : DFRT_NOT_BEGUN};
  if (!was_begun) return;
  reply->fault = (dfrt_fault){DFLOW_E_EXECUTOR_DIED, strdup(exit_reason), NULL};
  if (task != NULL) dfrt_note_fatal_span(task);
}

void dfrt_slot_cut_off(dfrt_slot* slot, bool was_begun, const char* exit_reason) {
  make_reply(&slot->reply, slot->task, was_begun, exit_reason);
}

void dfrt_channel_cut_off(dfrt_channel* channel, const char* exit_reason) {
  free(channel->exit_reason);
  channel->exit_reason = strdup(exit_reason);
  for (; channel->answered < channel->sent; channel->answered++)
    dfrt_slot_cut_off(dfrt_slot_of(channel, channel->answered), has_begun(channel), exit_reason);
  if (channel->open_hops > 0 && !channel->replica->run->is_stopping)
    dfrt_forwarded_abandon(channel, UINT64_MAX, exit_reason);
  for (dfrt_lane* lane = channel->lanes; lane < channel->lanes + channel->lane_count; lane++) {
    if (lane->processor == NULL || lane->has_reply) continue;
    make_reply(&lane->reply, lane->processor->task, is_claimed(channel, lane, 0), exit_reason);
    lane->has_reply = true;
  }
  DFRT_EACH_PROCESSOR(each, channel->replica) each->is_cut_off |= each->is_under_way;
}
