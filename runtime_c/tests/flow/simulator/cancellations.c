// What a call that is under way may bring about, as in src/local: it times out, or cancels the transactions
// before its own.
#include "simulator.h"

// Below a queue proc or a cross-domain join, a cancellation reaches no request.
static void disturb(const dfrt_txn* txn) { sim.histories[txn->meta.trans_id].is_disturbed = true; }

static void time_out(void* subject) {
  dfrt_task* task = subject;
  TRACE("call %u: times out\n", index_of(task->stage));
  DFRT_EACH_SERVED(each, task) disturb(each->txn);
  dfrt_task_time_out(task, "simulated");
  DFRT_EACH_SERVED(each, task)
  EXPECT(each->txn->is_flush_marker ? each->activation == NULL
                                    : each->txn->is_answered || each->txn->phase > DFRT_TXN_OPEN);
  EXPECT(dfrt_task_is_cancelled(task));
}

static void cancel_earlier(void* subject) {
  dfrt_task* task = subject;
  const uint32_t index = task->member_count > 0 ? below(task->member_count) : 0;
  const dfrt_task* member = task->member_count > 0 ? task->next_member : task;
  EACH(skipped, index) member = member->next_member;
  const dfrt_txn* txn = member->txn;
  if (txn->phase != DFRT_TXN_OPEN || txn->is_cancelled) return;
  TRACE("call %u: cancels those before #%d\n", index_of(task->stage), (int)txn->sequence);
  const size_t before = sim.flow.cancelled_txns;
  size_t expected = 0;
  DFRT_EACH(dfrt_txn, other, &txn->domain->open) {
    if (other->partition != txn->partition || other->sequence >= txn->sequence || other->is_blank) continue;
    disturb(other);
    expected += !other->is_cancelled;
  }
  dfrt_task_cancel_earlier(task, index);
  EXPECT(!txn->is_cancelled && sim.flow.cancelled_txns == before + expected);
}

void propose_cancellations(const processor* calling) {
  dfrt_task* task = calling->task;
  if (task == NULL || calling->stage->kind != DFRT_PLAIN || !chance(sim.cancellations) || !chance(30)) return;
  if (!task->is_overdue) propose(8, time_out, task);
  propose(8, cancel_earlier, task);
}
