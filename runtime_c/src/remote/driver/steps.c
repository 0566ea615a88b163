// Credit for generators and sources. A step is one resumption of a generator, or one call of a source.
//
// The first step is a blocking call (proxy.c), and more are sent behind it. The replica is then stepping: the
// I/O thread takes each reply when a thread would have made that step, and sends another. Steps are sent on
// the assumption that each gives an ordinary item. After any other result the executor skips the rest, and
// the replica's own worker goes on with a blocking call. Replies wait in their slots, and so outlive the
// executor.
#include "remote/driver/driver.h"

void dfrt_steps_send(dfrt_task* task, uint64_t live, uint64_t window, uint64_t item_limit) {
  dfrt_channel* channel = task->replica->channel;
  if (task->replica->is_down || dfrt_task_processor(task)->is_cut_off || dfrt_steps_are_unwanted(task))
    return;
  const uint64_t first_id = task->lead->meta.trans_id;
  const bool is_source = task->stage->kind == DFRT_SOURCE;
  for (; live < window && channel->sent - channel->collected <= channel->slot_mask; live++) {
    if (is_source) task->lead->meta.trans_id = first_id + live;
    dfrt_calls_send_step(task, item_limit);
  }
  if (is_source) task->lead->meta.trans_id = first_id;
}

void dfrt_steps_stop(dfrt_replica* replica) {
  replica->is_stepping = false;
  replica->calls_ahead = 0;
  dfrt_runnable_withdraw(&replica->runnable);
}

static void note_steps_left(dfrt_replica* replica) {
  const dfrt_channel* channel = replica->channel;
  if (replica->calls_ahead == 0) replica->processors->entered_at = dfrt_coarse_now();
  replica->calls_ahead = channel->answered < channel->sent;
  if (channel->collected == channel->sent) dfrt_steps_stop(replica);
}

static int32_t apply(dfrt_reply* reply, dfrt_task* task) {
  dfrt_processor* processor = dfrt_task_processor(task);
  dfrt_note_call_time(task->replica->channel, reply->record.span.elapsed);
  dfrt_reply_apply(reply, task);
  if (reply->kind == DFRT_CUT_OFF || !reply->record.has_yielded)
    processor->is_under_way = processor->is_cut_off = false;
  if (reply->record.has_yielded) task->status = DFRT_STATUS_YIELDED;
  return reply->record.status;
}

static bool keeps_credit(const dfrt_reply* reply) {
  return reply->kind == DFRT_REPLY && !reply->record.ends_credit;
}

int32_t dfrt_steps_apply(dfrt_reply* reply, dfrt_task* task) {
  dfrt_replica* replica = task->replica;
  if (dfrt_takes_steps(replica) && (replica->is_stepping = keeps_credit(reply))) note_steps_left(replica);
  return apply(reply, task);
}

static bool is_cancelled(const dfrt_task* task) {
  return task->stage->kind != DFRT_SOURCE && dfrt_task_is_unwanted(task);
}

// A source that is to stop always has room, so it delivers all that it has made.
static bool may_take_reply(const dfrt_replica* replica) {
  const dfrt_processor* processor = replica->processors;
  return replica->channel->collected < replica->channel->answered && !replica->flow->tap.is_full &&
         (processor->stage->kind == DFRT_SOURCE ? dfrt_origin_has_work(processor)
                                                : dfrt_task_may_resume(processor->task));
}

bool dfrt_steps_have_work(const dfrt_replica* replica) {
  return is_cancelled(replica->processors->task) || may_take_reply(replica);
}

// A generator whose item was refused has to be closed, which is a blocking call.
bool dfrt_steps_need_worker(const dfrt_replica* replica) {
  const dfrt_channel* channel = replica->channel;
  const dfrt_reply* reply = &dfrt_slot_at(channel, channel->collected)->reply;
  return channel->collected < channel->answered && replica->processors->stage->kind != DFRT_SOURCE &&
         reply->kind == DFRT_REPLY && reply->record.has_yielded &&
         (reply->fault.code != DFLOW_OK || reply->record.status != DFLOW_STATUS_OK ||
          reply->record.has_raised);
}

static void take_reply(dfrt_processor* processor, dfrt_worker* worker) {
  dfrt_replica* replica = processor->replica;
  dfrt_task* task = processor->task;
  dfrt_reply* reply = &dfrt_calls_collect(replica->channel)->reply;
  if (!keeps_credit(reply)) dfrt_steps_stop(replica);
  if (reply->kind == DFRT_SKIPPED || reply->kind == DFRT_NOT_BEGUN) return;
  replica->calls += !task->has_yielded && !processor->is_polling;
  task->status = DFLOW_STATUS_OK;
  const bool is_source = processor->stage->kind == DFRT_SOURCE;
  if (is_source) dfrt_origin_begin_call(processor);
  const dfrt_verdict verdict = dfrt_judge(processor, apply(reply, task));
  if (is_source) {
    dfrt_origin_conclude(processor, verdict);
  } else {
    dfrt_processor_finish_call(processor, worker, verdict);
  }
}

void dfrt_steps_advance(dfrt_replica* replica, dfrt_worker* worker) {
  dfrt_processor* processor = replica->processors;
  dfrt_channel* channel = replica->channel;
  dfrt_flow* flow = replica->flow;
  for (; replica->is_stepping && !flow->is_stopping; dfrt_advance(flow)) {
    if (is_cancelled(processor->task)) {
      dfrt_steps_stop(replica);
    } else if (may_take_reply(replica) &&
               (worker == replica->own_worker || !dfrt_steps_need_worker(replica))) {
      take_reply(processor, worker);
    } else {
      break;
    }
  }
  if (!replica->is_stepping || flow->is_stopping) return;
  if (processor->stage->kind == DFRT_SOURCE) dfrt_origin_begin_call(processor);
  uint64_t item_limit;
  const uint64_t window = dfrt_step_window(replica, &item_limit);
  dfrt_steps_send(processor->task, channel->sent - channel->collected, window, item_limit);
  if (channel->executor != NULL) dfrt_lane_flush(channel, channel->lanes);
  note_steps_left(replica);
}
