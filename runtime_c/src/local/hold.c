// Transactions whose outcome a window decides after they have ended.
//
// A held transaction goes through the graph as usual, and delays no other. Only its count as finished,
// dropped or failed waits. A run that halts finishes it like any other, so no hold is touched after that.
#include "internal.h"

dflow_hold* dfrt_hold(dflow_call* call) {
  dfrt_run* run = call->stage->run;
  dfrt_acquire(&run->lock);
  dfrt_txn* txn = call->stage->kind == DFRT_WINDOW && !run->is_stopping ? call->txn : NULL;
  if (txn != NULL) txn->holds++;
  dfrt_unlock(&run->lock);
  return (dflow_hold*)txn;
}

// Not through dfrt_txn_fail(), which would close the generator that is still giving the transaction's other
// items. A graph with a window is always pulled, so this is where its failures go in the end.
static void report(const dfrt_replica* replica, const dfrt_txn* txn, dflow_code code, const char* message) {
  dfrt_failure* failure = dfrt_need(replica->run, dfrt_failure_create(code, replica->index, message, NULL));
  if (failure == NULL) return;
  failure->has_trans_id = true;
  failure->trans_id = txn->meta.trans_id;
  failure->sequence = txn->sequence;
  dfrt_output_receive_failure(replica->run, failure);
}

void dfrt_settle(dflow_call* call, dflow_hold* hold, dflow_code code, const char* message) {
  dfrt_replica* replica = call != NULL ? call->replica : dfrt_current_node();
  dfrt_run* run = replica->run;
  dfrt_txn* txn = (dfrt_txn*)hold;
  const dfrt_outcome outcome = code == DFLOW_OK     ? DFRT_FINISHED
                               : dfrt_is_drop(code) ? DFRT_DROPPED
                                                    : DFRT_FAILED;
  dfrt_acquire(&run->lock);
  replica->dropped += outcome == DFRT_DROPPED;
  replica->errors += outcome == DFRT_FAILED;
  if (txn != NULL && !run->is_stopping && outcome == DFRT_FAILED) report(replica, txn, code, message);
  if (txn != NULL && !run->is_stopping) dfrt_txn_release_hold(txn, outcome);
  dfrt_unlock(&run->lock);
}
