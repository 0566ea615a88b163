// Acts on each record that an executor sends. Every handler returns false if the record is corrupt.
#include "remote/driver/driver.h"

static bool receive_fault(dfrt_channel* channel, dfrt_record_kind kind, dfrt_cursor* body) {
  dfrt_replica* replica = channel->replica;
  dfrt_reply reply = {0};
  if (!dfrt_reply_decode(&reply, channel, kind, body)) return false;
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
    dfrt_post_failure(replica->flow, DFRT_EVENT_UNSEEN, failure);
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
  dfrt_advance(replica->flow);
  return true;
}

static bool receive_for_channel(dfrt_channel* channel, const dfrt_record* record, dfrt_cursor* body) {
  switch (record->kind) {
    case DFRT_REPLY:
      return channel->replica->desc->has_loop ? dfrt_open_calls_receive(channel, body)
                                              : dfrt_calls_receive(channel, record, body);
    case DFRT_SKIPPED:
    case DFRT_DEQUEUE:
    case DFRT_SEND:
      return dfrt_calls_receive(channel, record, body);
    case DFRT_OPENED:
      return receive_opening(channel, body);
    case DFRT_NOT_OPENED:
    case DFRT_LATE_FAULT:
      return receive_fault(channel, record->kind, body);
    case DFRT_LOG: {
      int32_t level;
      if (!dfrt_get(body, &level, sizeof level) || body->left == 0 || body->at[body->left - 1] != 0)
        return false;
      dfrt_post_log(channel->replica->flow, channel->replica->index, level, body->at);
      return true;
    }
    case DFRT_BEGIN:
      if (!dfrt_get(body, &channel->begun_id, sizeof channel->begun_id)) return false;
      if (channel->replica->desc->has_loop) {
        atomic_store(&channel->lanes->memory->last_begun_id, channel->begun_id);
        channel->begun_id = 0;
      } else if (channel->begun_id == 0)
        atomic_store(&channel->lanes[record->lane].memory->claims[DFRT_BLOCKING_CLAIM], DFRT_BEGUN);
      return true;
    case DFRT_RECALL: {
      uint64_t id;
      if (!dfrt_get(body, &id, sizeof id)) return false;
      dfrt_recall_confirm(channel, id);
      return true;
    }
    case DFRT_CANCEL_EARLIER: {
      dfrt_cancel_earlier_record request;
      if (!dfrt_get(body, &request, sizeof request)) return false;
      dfrt_cancel_earlier_receive(channel, &channel->lanes[record->lane], request);
      return true;
    }
    case DFRT_FENCE: {
      uint64_t fence;
      if (!dfrt_get(body, &fence, sizeof fence)) return false;
      if (!channel->replica->flow->is_stopping) dfrt_forwarded_abandon(channel, fence, NULL);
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

static bool receive(dfrt_executor* executor, const dfrt_record* record, dfrt_cursor* body) {
  switch (record->kind) {
    case DFRT_REQUEST_LEASES:
      return dfrt_get(body, &executor->wanted, sizeof executor->wanted);
    case DFRT_RETURN_LEASE: {
      uint32_t handle;
      dfrt_buffer* buffer =
          dfrt_get(body, &handle, sizeof handle) ? dfrt_table_take(&executor->leases, handle) : NULL;
      dfrt_buffer_release(buffer);
      return buffer != NULL;
    }
    case DFRT_ROOM:
      DFRT_EACH_CHANNEL(channel, executor) {
        for (uint32_t lane = 0; lane < channel->lane_count; lane++)
          dfrt_lane_flush(channel, &channel->lanes[lane]);
      }
      return true;
    default: {
      dfrt_channel* channel = dfrt_table_get(&executor->channels, record->channel);
      return channel != NULL && record->lane < channel->lane_count &&
             receive_for_channel(channel, record, body);
    }
  }
}

void dfrt_dispatch_records(dfrt_executor* executor, dfrt_pipe* pipe) {
  dfrt_record record;
  for (dfrt_cursor body; dfrt_pipe_next(pipe, &record, &body);)
    pipe->is_broken = !receive(executor, &record, &body);
  if (!pipe->is_broken) return;
  dfrt_flow_fail(executor->manager->flow,
                 dfrt_failure_create(
                     DFLOW_E_EXECUTOR_DIED, DFRT_NO_NODE,
                     "an executor sent what makes no sense: a UDF has written outside its buffers", NULL));
}
