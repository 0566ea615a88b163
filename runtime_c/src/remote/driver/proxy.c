// Blocking calls. A proxy stands in for the code of a replica that an executor runs: the replica's own worker
// sends one call and waits for the reply, so the rest of the runtime sees an ordinary UDF.
#include "remote/driver/driver.h"

static dfrt_lane* lane_of(const dfrt_task* task) {
  return &task->replica->channel->lanes[dfrt_task_processor(task)->own_worker->lane];
}

static void wait_on_channel(dfrt_channel* channel) {
  dfrt_wait(&channel->signal, &channel->replica->flow->lock, DFRT_NEVER);
}

bool dfrt_proxy_open(dfrt_replica* replica) {
  dfrt_channel* channel = replica->channel;
  while (!channel->has_opened && channel->refusal.code == DFLOW_OK && dfrt_replica_is_wanted(replica))
    dfrt_sleep(&channel->signal, &replica->flow->lock, DFRT_NEVER);
  replica->fault = channel->refusal;
  channel->refusal = (dfrt_fault){0};
  return channel->has_opened && dfrt_replica_is_wanted(replica);
}

void dfrt_proxy_close(dfrt_replica* replica) {
  dfrt_channel* channel = replica->channel;
  dfrt_unlock(&replica->flow->lock);
  dfrt_worker_leave_python(replica->own_worker);
  dfrt_acquire(&replica->flow->lock);
  channel->is_closing = true;
  for (uint32_t index = 0; index < channel->lane_count && channel->executor != NULL; index++)
    dfrt_lane_send(channel, &channel->lanes[index], DFRT_CLOSE, NULL, 0);
  while (channel->executor != NULL) dfrt_sleep(&channel->signal, &replica->flow->lock, DFRT_NEVER);
  dfrt_calls_clear(replica);
}

static dfrt_reply await_reply(const dfrt_task* task) {
  dfrt_channel* channel = task->replica->channel;
  dfrt_lane* lane = lane_of(task);
  lane->processor = dfrt_task_processor(task);
  // The lock has been released since the task was last found to be wanted.
  dfrt_lane_update_cancellation(channel, lane);
  while (!lane->has_reply) wait_on_channel(channel);
  const dfrt_reply reply = lane->reply;
  lane->reply = (dfrt_reply){0};
  lane->has_reply = false;
  lane->processor = NULL;
  return reply;
}

static dfrt_reply cut_off(const dfrt_channel* channel) {
  dfrt_reply reply;
  dfrt_reply_cut_off(&reply, NULL, true, channel->exit_reason != NULL ? channel->exit_reason : "");
  return reply;
}

// If the executor dies before it begins the call, the call is sent again after the restart.
static dfrt_reply send_call(dfrt_task* task) {
  dfrt_replica* replica = task->replica;
  dfrt_channel* channel = replica->channel;
  const dfrt_processor* processor = dfrt_task_processor(task);
  dfrt_lane* lane = lane_of(task);
  for (;;) {
    while (replica->is_down && dfrt_replica_is_wanted(replica) && !processor->is_cut_off)
      wait_on_channel(channel);
    dfrt_call_record record = {.claim = DFRT_BLOCKING_CLAIM, .is_resumed = task->has_yielded};
    const uint64_t window = dfrt_takes_steps(replica) ? dfrt_step_window(replica, &record.item_limit) : 0;
    if (replica->is_down || processor->is_cut_off || !dfrt_lane_put_call(channel, lane, task, record, NULL))
      return cut_off(channel);
    const uint64_t earlier_steps = channel->sent;
    // A source that has just had nothing to give is likely to have nothing again.
    if (window > 0 && !processor->is_polling) dfrt_steps_send(task, 1, 1 + window, record.item_limit);
    dfrt_lane_flush(channel, lane);
    const dfrt_reply reply = await_reply(task);
    dfrt_calls_discard(channel, earlier_steps);
    if (reply.kind != DFRT_NOT_BEGUN) return reply;
  }
}

// Performs a queue proc's dequeue or send on its behalf, answers it, and returns its next reply.
static dfrt_reply serve_request(dfrt_task* task, dfrt_reply request) {
  dfrt_replica* replica = task->replica;
  dfrt_channel* channel = replica->channel;
  dfrt_processor* processor = dfrt_task_processor(task);
  dfrt_lane* lane = lane_of(task);
  dflow_msg* msg = dfrt_list_pop(&request.outputs);
  dfrt_reply_apply(&request, task);
  dfrt_unlock(&replica->flow->lock);

  dflow_code code = DFLOW_E_MEMORY;
  if (request.kind == DFRT_DEQUEUE) {
    code = dfrt_api()->dequeue(task, request.record.input, request.record.timeout, &msg);
  } else if (msg != NULL && msg->output < task->stage->desc->output_count) {
    code = dfrt_origin_send(task, msg->output, msg);
    msg = NULL;
  }
  const bool is_readable = msg == NULL || dfrt_make_portable(processor->own_worker, replica, msg, false);
  dfrt_worker_leave_python(processor->own_worker);

  dfrt_acquire(&replica->flow->lock);
  // Ending the stream makes the proc return, and the fault that is recorded then fails the run.
  if (!is_readable) code = DFLOW_E_CLOSED;
  if (!processor->is_cut_off) {
    dfrt_pipe_begin(&lane->pipe, DFRT_ANSWER, 0, 0);
    dfrt_put(&lane->pipe, &code, sizeof code);
    if (msg != NULL && is_readable) dfrt_put_message(&lane->pipe, &channel->executor->codec, msg);
    dfrt_pipe_end(&lane->pipe);
    dfrt_lane_flush(channel, lane);
  }
  dfrt_msg_release(msg);
  if (processor->is_cut_off) return cut_off(channel);
  // The proc has begun whatever the claim says, since another call may have reset that meanwhile.
  const dfrt_reply reply = await_reply(task);
  return reply.kind == DFRT_NOT_BEGUN ? cut_off(channel) : reply;
}

static int32_t call(void* self, const void* data, dflow_call* task, dflow_msg* const* inputs,
                    uint32_t count) {
  (void)self;
  (void)data;
  dfrt_replica* replica = task->replica;
  dfrt_processor* processor = dfrt_task_processor(task);
  for (uint32_t index = 0; !task->has_yielded && index < count; index++) {
    if (!dfrt_make_portable(processor->own_worker, replica, inputs[index], false)) return DFLOW_STATUS_FAILED;
  }
  dfrt_worker_leave_python(processor->own_worker);

  dfrt_acquire(&replica->flow->lock);
  dfrt_reply reply = send_call(task);
  while (reply.kind == DFRT_DEQUEUE || reply.kind == DFRT_SEND) reply = serve_request(task, reply);
  const int32_t status = dfrt_steps_apply(&reply, task);
  dfrt_unlock(&replica->flow->lock);
  return status;
}

void dfrt_proxy_abort(dfrt_task* task) {
  dfrt_replica* replica = task->replica;
  dfrt_processor* processor = dfrt_task_processor(task);
  dfrt_acquire(&replica->flow->lock);
  dfrt_steps_stop(replica);
  if (!processor->is_cut_off) {
    const dfrt_call_record record = {.proc = processor->ordinal, .lead = DFRT_NO_INPUT, .is_resumed = true};
    dfrt_calls_revoke_steps(replica->channel);
    dfrt_lane_send(replica->channel, lane_of(task), DFRT_ABORT, &record, sizeof record);
    dfrt_reply reply = await_reply(task);
    if (reply.kind == DFRT_REPLY) dfrt_reply_apply(&reply, task);
    dfrt_reply_clear(&reply);
  }
  dfrt_calls_discard(replica->channel, replica->channel->sent);
  processor->is_under_way = processor->is_cut_off = false;
  dfrt_unlock(&replica->flow->lock);
}

static const dflow_proc procs[] = {{.call = call}, {.call = call, .takes_queues = true}};
const dflow_factory dfrt_proxy_factory = {.procs = procs};
