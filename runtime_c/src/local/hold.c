#include "local/hold.h"

#include "local/call_api.h"
#include "local/replica.h"

dflow_hold* dfrt_hold(dflow_call* call) {
  dfrt_flow* flow = call->stage->flow;
  dfrt_acquire(&flow->lock);
  dfrt_txn* txn = call->stage->kind == DFRT_WINDOW && call->activation != NULL ? call->txn : NULL;
  if (txn != NULL) txn->holds++;
  dfrt_unlock(&flow->lock);
  return (dflow_hold*)txn;
}

// Not through dfrt_txn_fail(), which would close the generator that is still giving the transaction's other
// items. A graph with a window is always pulled, so this is where its failures go in the end.
static void report(const dfrt_replica* replica, dfrt_txn* txn, dflow_code code, const char* message) {
  dfrt_failure* failure = dfrt_need(replica->flow, dfrt_failure_create(code, replica->index, message, NULL));
  if (failure == NULL) return;
  failure->has_trans_id = true;
  failure->trans_id = txn->meta.trans_id;
  dfrt_output_add_failure(txn, failure);
}

void dfrt_settle(dflow_call* call, dflow_hold* hold, dflow_code code, const char* message) {
  dfrt_replica* replica = call != NULL ? call->replica : dfrt_current_node();
  dfrt_flow* flow = replica->flow;
  dfrt_txn* txn = (dfrt_txn*)hold;
  const dfrt_outcome outcome = code == DFLOW_OK     ? DFRT_FINISHED
                               : dfrt_is_drop(code) ? DFRT_DROPPED
                                                    : DFRT_FAILED;
  dfrt_acquire(&flow->lock);
  replica->dropped += outcome == DFRT_DROPPED;
  replica->errors += outcome == DFRT_FAILED;
  if (txn != NULL && !flow->is_stopping && outcome == DFRT_FAILED) report(replica, txn, code, message);
  if (txn != NULL && !flow->is_stopping) dfrt_txn_release_hold(txn, outcome);
  dfrt_unlock(&flow->lock);
}
