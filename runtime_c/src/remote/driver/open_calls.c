// The open calls of a replica whose event loop is in an executor. See local/open_call.h.
//
// Replies come in any order, and name their call by its handle. A generator makes a window of steps ahead.
// Its replies wait with its call, and the replica's own worker takes each when a thread would have made that
// step, and sends credit for one more.
#include "local/call_timeout.h"
#include "remote/driver/driver.h"

typedef struct waiting_reply {
  dfrt_link link;
  dfrt_reply reply;
} waiting_reply;

static dfrt_channel* channel_of(const dfrt_open_call* call) { return call->processor->replica->channel; }

// Takes what the reply holds.
static void add_reply(dfrt_open_call* call, dfrt_reply* reply) {
  dfrt_replica* replica = call->processor->replica;
  waiting_reply* waiting = dfrt_need(replica->flow, malloc(sizeof *waiting));
  if (waiting == NULL) {
    dfrt_reply_clear(reply);
    return;
  }
  waiting->reply = *reply;
  dfrt_list_append(&call->replies, waiting);
  call->has_last_reply = !reply->record.has_yielded && !reply->record.is_interim;
  if (call->is_running) dfrt_open_call_set_due(call, true);
  dfrt_schedule(replica);
}

static void tell_executor(dfrt_open_call* call, dfrt_record_kind kind) {
  dfrt_channel* channel = channel_of(call);
  const dfrt_call_record record = {.tag.id = call->id};
  if (!call->has_last_reply) dfrt_lane_send(channel, channel->lanes, kind, &record, sizeof record);
  dfrt_open_call_set_due(call, call->replies.count > 0);
}

// Pickling or copying releases the lock.
static void make_portable(dfrt_task* task, dfrt_worker* worker) {
  for (uint32_t index = 0; task->fault.code == DFLOW_OK && index < task->argument_count; index++) {
    if (dfrt_is_portable(task->replica, task->arguments[index], false)) continue;
    dfrt_begin_call(worker, task->replica, task, false);
    dfrt_make_portable(worker, task->replica, task->arguments[index], false);
    dfrt_worker_leave_python(worker);
    dfrt_worker_end_call(worker);
  }
}

static bool send_call(dfrt_open_call* call) {
  dfrt_channel* channel = channel_of(call);
  call->id = ++channel->executor->manager->last_call_id;
  dfrt_call_record record = {.tag = {.id = call->id, .forwarded = call->handle}, .claim = DFRT_NO_CLAIM};
  record.window = dfrt_open_call_window(call->processor, &record.item_limit);
  if (!dfrt_lane_put_call(channel, channel->lanes, call->task, record, NULL)) return false;
  dfrt_lane_flush(channel, channel->lanes);
  return true;
}

void dfrt_open_calls_start_step(dfrt_open_call* call, dfrt_worker* worker) {
  dfrt_task* task = call->task;
  if (task->has_yielded) {
    tell_executor(call, DFRT_RESUME);
    return;
  }
  make_portable(task, worker);
  if (task->fault.code == DFLOW_OK && (task->replica->is_down || task->replica->flow->is_stopping)) {
    dfrt_concurrent_put_back(call);
  } else if (task->fault.code != DFLOW_OK || !send_call(call)) {
    task->status = DFLOW_STATUS_OK;
    dfrt_concurrent_conclude(call, DFLOW_STATUS_OK);
  }
}

void dfrt_open_calls_cancel(dfrt_open_call* call, dfrt_worker* worker) {
  (void)worker;
  dfrt_channel* channel = channel_of(call);
  const dfrt_cancel_record record = {call->id, dfrt_claim_of_open_call(call->handle), true};
  if (!call->has_last_reply) channel->executor->transport->cancel(channel, channel->lanes, record);
  tell_executor(call, DFRT_ABORT);
}

void dfrt_open_calls_take_reply(dfrt_open_call* call) {
  waiting_reply* waiting = dfrt_list_pop(&call->replies);
  dfrt_reply reply = waiting->reply;
  free(waiting);
  if (reply.kind == DFRT_NOT_BEGUN) {
    dfrt_concurrent_put_back(call);
    return;
  }
  if (reply.record.is_interim) {
    dfrt_call_time_out(call->task);
    dfrt_open_call_set_due(call, call->replies.count > 0 || dfrt_open_call_is_unwanted(call));
    return;
  }
  // That its executor was killed for it is no further failure.
  if (reply.kind == DFRT_CUT_OFF && call->task->is_overdue) dfrt_fault_clear(&reply.fault);
  dfrt_reply_apply(&reply, call->task);
  call->task->status = reply.record.has_yielded ? DFRT_STATUS_YIELDED : DFLOW_STATUS_OK;
  if (dfrt_concurrent_conclude(call, reply.record.status) && call->is_running && call->replies.count > 0)
    dfrt_open_call_set_due(call, true);
}

bool dfrt_open_calls_receive(dfrt_channel* channel, dfrt_cursor* body) {
  dfrt_reply reply = {0};
  if (!dfrt_reply_decode(&reply, channel, DFRT_REPLY, body)) return false;
  dfrt_open_call* call = dfrt_table_get(&channel->replica->open_calls, reply.record.tag.forwarded);
  if (call == NULL || call->id != reply.record.tag.id || call->has_last_reply) {
    dfrt_reply_clear(&reply);
    return false;
  }
  channel->silent_since = 0;
  channel->executor->completed_calls +=
      !reply.record.has_yielded && !reply.record.is_interim && call->processor->stage->kind != DFRT_SOURCE;
  add_reply(call, &reply);
  return true;
}

void dfrt_open_calls_cut_off(dfrt_channel* channel, const char* exit_reason) {
  const uint64_t last_begun_id =
      channel->executor->is_journal_lost ? UINT64_MAX : atomic_load(&channel->lanes->memory->last_begun_id);
  DFRT_EACH_OPEN_CALL(call, channel->replica) {
    // One without an id is still being pickled.
    if (call->id == 0 || call->has_last_reply) continue;
    dfrt_reply reply;
    dfrt_reply_cut_off(&reply, NULL, call->id <= last_begun_id, exit_reason);
    dfrt_reply_blame_freeze(&reply, channel);
    add_reply(call, &reply);
  }
}

void dfrt_open_calls_clear(dfrt_replica* replica) {
  DFRT_EACH_OPEN_CALL(call, replica) {
    bool is_open = true;
    call->is_cancelled = true;
    while (is_open && call->replies.count > 0) {
      is_open = call->replies.count > 1 || !call->has_last_reply;
      dfrt_open_calls_take_reply(call);
    }
    if (!is_open) continue;
    dfrt_unsubscribe(&call->subscription);
    dfrt_task_free_with_members(call->task);
    dfrt_open_call_free(call);
  }
}
