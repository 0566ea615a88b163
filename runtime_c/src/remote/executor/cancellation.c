// What a call in an executor knows of its transaction, and what becomes of a call that outlives its
// call_timeout.
//
// Such an executor ends itself, and the driver starts another. Only the executor knows when a call began, and
// a kill from the driver could strike just after the call had returned, in the middle of the next. The
// monitor thread does it, which needs no GIL. First it answers the call, so the driver learns of the timeout
// in its place among the replies.
//
// A task of an event loop can be cancelled instead. Its executor ends only if the task does not heed that, or
// the loop is blocked so that it cannot be told.
#include <signal.h>
#include <unistd.h>

#include "flow/call_handle.h"
#include "local/call_timeout.h"
#include "remote/executor/executor.h"

static void send_for(const dfrt_hosted_lane* lane, dfrt_record_kind kind, const void* body, size_t size) {
  dfrt_put(dfrt_uplink_begin(kind, lane->channel, lane->worker->lane), body, size);
  dfrt_uplink_end(false);
  dfrt_uplink_flush_now();
}

static void die(dfrt_flow* flow) {
  const int64_t end = dfrt_now() + dfrt_uplink.transport->last_words_ns;
  while (dfrt_now() < end) dfrt_sleep(&(dfrt_signal){0}, &flow->lock, end);
  kill(getpid(), SIGKILL);
}

void dfrt_hosted_stop_call(dfrt_task* task) {
  dfrt_hosted_lane* lane = task->hosted->lane;
  dfrt_flow* flow = task->stage->flow;
  const int64_t now = dfrt_now(),
                start = task->timeout.deadline - dfrt_nanoseconds(task->replica->desc->call_timeout);
  const dfrt_reply_record reply = {.tag = task->hosted->record->tag,
                                   .span = {start, now - start, -1, -1, flow->pid, lane->worker->tid},
                                   .ends_credit = true,
                                   .has_timed_out = true,
                                   .is_dying = true};
  lane->is_dying = true;
  send_for(lane, DFRT_REPLY, &reply, sizeof reply);
  die(flow);
}

static void send_interim_reply(const dfrt_hosted_call* call, bool is_dying) {
  const dfrt_reply_record reply = {
      .tag = call->record->tag, .has_timed_out = true, .is_interim = true, .is_dying = is_dying};
  send_for(call->lane, DFRT_REPLY, &reply, sizeof reply);
}

static void end_grace(dfrt_timer* timer) {
  dfrt_open_call* call = DFRT_CONTAINER(dfrt_open_call, grace, timer);
  const dfrt_replica* replica = call->processor->replica;
  const int64_t now = dfrt_now();
  const int64_t since = call->cancelled_at != 0 ? call->cancelled_at : now - dfrt_loop_blocked_time(replica);
  if (now < since + DFRT_CANCEL_GRACE_NS) {
    dfrt_timer_set(&replica->flow->timers, timer, since + DFRT_CANCEL_GRACE_NS, end_grace);
    return;
  }
  send_interim_reply(call->task->hosted, true);
  die(replica->flow);
}

void dfrt_hosted_stop_open_call(dfrt_task* task) {
  dfrt_open_call* call = task->open_call;
  send_interim_reply(task->hosted, false);
  dfrt_timer_set(&task->stage->flow->timers, &call->grace, dfrt_now() + DFRT_CANCEL_GRACE_NS, end_grace);
  if (call->is_cancelled) return;
  dfrt_open_call_set_due(call, true);
  dfrt_worker_wake(task->hosted->lane->worker);
}

void dfrt_hosted_call_end(dfrt_task* task) {
  const dfrt_hosted_lane* lane = task->hosted->lane;
  if (task->handle != NULL && dfrt_hosted_is_cancelled(task)) task->handle->is_cancelled = true;
  task->hosted = NULL;
  if (!lane->is_dying) return;
  // The call has had its answer, and no other may begin.
  dfrt_unlock(&lane->replica->flow->lock);
  dfrt_worker_leave_python(lane->worker);
  for (;;) pause();
}

bool dfrt_hosted_is_cancelled(dfrt_task* task) {
  const dfrt_hosted_call* call = task->hosted;
  if (call == NULL) return false;
  if (task->open_call == NULL)
    return call->is_abort || dfrt_uplink.transport->is_cancelled(call->lane, call->record);
  const dfrt_call_tag tag = call->record->tag;
  return task->open_call->is_cancelled ||
         atomic_load(&call->lane->memory->cancelled_ids[dfrt_claim_of_open_call(tag.forwarded)]) == tag.id;
}

int64_t dfrt_hosted_caller_deadline(dfrt_task* task) {
  return task->hosted != NULL && !task->hosted->is_abort ? task->hosted->record->deadline : DFRT_NEVER;
}

void dfrt_hosted_cancel_earlier(dfrt_task* task, uint32_t member) {
  const dfrt_hosted_call* call = task->hosted;
  if (call == NULL || call->is_abort || call->lane->is_dying) return;
  const dfrt_cancel_earlier_record record = {call->record->tag, member};
  send_for(call->lane, DFRT_CANCEL_EARLIER, &record, sizeof record);
}
