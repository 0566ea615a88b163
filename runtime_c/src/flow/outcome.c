// How a transaction fails, and which of several failures stands.
#include "flow/internal.h"

static bool comes_before(const dfrt_failure* first, const dfrt_failure* second) {
  if (dfrt_is_drop(first->code) != dfrt_is_drop(second->code)) return dfrt_is_drop(second->code);
  return first->node != second->node ? first->node < second->node : first->label < second->label;
}

void dfrt_txn_fail(dfrt_txn* txn, dfrt_failure* failure) {
  dfrt_txn_worsen(txn, dfrt_is_drop(failure->code) ? DFRT_DROPPED : DFRT_FAILED);
  dfrt_failure* loser = txn->failure;
  if (loser == NULL || comes_before(failure, loser)) {
    txn->failure = failure;
  } else {
    loser = failure;
  }
  if (loser != NULL && !dfrt_is_drop(loser->code)) {
    dfrt_post_failure(txn->flow, DFRT_EVENT_NOTICE, loser);
  } else {
    dfrt_failure_release(loser);
  }
  // Its generators are to be closed, also those that are waiting for room.
  if (txn->slots != NULL) dfrt_txn_wake_stages(txn);
}

void dfrt_txn_wake_stages(const dfrt_txn* txn) {
  for (uint32_t slot = 0; slot < txn->domain->stage_count; slot++) {
    dfrt_activation* activation = txn->slots[slot];
    if (activation == NULL || activation == &dfrt_passed) continue;
    dfrt_mark_activation(activation);
    dfrt_mark_stage(activation->stage);
  }
}

void dfrt_txn_fail_at(dfrt_txn* txn, dfrt_stage* stage, dflow_code code, const char* message) {
  if (stage != NULL) ++*(dfrt_is_drop(code) ? &stage->dropped : &stage->errors);
  dfrt_failure* failure = dfrt_need(
      txn->flow, dfrt_failure_create(code, stage != NULL ? stage->desc->node : DFRT_NO_NODE, message, NULL));
  if (failure == NULL) return;
  failure->has_trans_id = true;
  failure->trans_id = txn->meta.trans_id;
  dfrt_txn_fail(txn, failure);
}
