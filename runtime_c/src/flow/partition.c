// Keeps each domain's transactions by stream_id, so that ordering, admission and cancellation by stream cost
// the same however many streams there are.
#include "flow/internal.h"

dfrt_partition* dfrt_partition_find(const dfrt_domain* domain, int64_t stream_id) {
  dfrt_partition* recent = domain->recent;
  return recent != NULL && recent->entry.key == (uint64_t)stream_id
             ? recent
             : dfrt_map_find(&domain->partitions, (uint64_t)stream_id);
}

dfrt_gauge* dfrt_gauges_for(const dfrt_domain* domain, int64_t stream_id) {
  dfrt_partition* partition =
      domain->flow->order == DFRT_ORDER_STREAM ? dfrt_partition_find(domain, stream_id) : NULL;
  return partition != NULL ? partition->gauges : domain->gauges;
}

static void release(dfrt_partition* partition) {
  if (partition != NULL && --partition->users == 0)
    dfrt_map_delete(&partition->domain->partitions, partition);
}

bool dfrt_partition_join(dfrt_txn* txn, int64_t stream_id) {
  dfrt_domain* domain = txn->domain;
  const bool has_gauges = domain->flow->order == DFRT_ORDER_STREAM;
  dfrt_partition* partition = dfrt_partition_find(domain, stream_id);
  if (partition == NULL) {
    const size_t size = sizeof *partition + has_gauges * domain->edge_count * sizeof(dfrt_gauge);
    if ((partition = dfrt_need(domain->flow, dfrt_map_add(&domain->partitions, (uint64_t)stream_id, size))) ==
        NULL)
      return false;
    partition->domain = domain;
  }
  if (partition != domain->recent) {
    release(domain->recent);
    domain->recent = partition;
    partition->users++;
  }
  partition->users++;
  txn->partition = partition;
  txn->gauges = has_gauges ? partition->gauges : domain->gauges;
  return true;
}

void dfrt_partition_leave(dfrt_txn* txn) {
  release(txn->partition);
  txn->partition = NULL;
}

void dfrt_partition_end_turn(dfrt_partition* partition) {
  if (partition->has_turn) dfrt_list_remove(&partition->domain->turns, &partition->link);
  partition->has_turn = false;
  dfrt_timer_cancel(&partition->domain->parked, &partition->parking);
}

void dfrt_partition_take_turn(dfrt_partition* partition) {
  dfrt_partition_end_turn(partition);
  partition->has_turn = true;
  dfrt_list_append(&partition->domain->turns, &partition->link);
}

DFRT_NOINLINE void dfrt_partition_offer_turn(dfrt_partition* partition) {
  if (partition->waiting.count == 0) return;
  dfrt_mark_domain(partition->domain);
  if (!partition->has_turn && partition->domain->flow->order == DFRT_ORDER_STREAM)
    dfrt_partition_take_turn(partition);
}

DFRT_NOINLINE void dfrt_partition_enqueue(dfrt_txn* txn, dfrt_txn* next) {
  txn->phase = DFRT_TXN_WAITING;
  txn->domain->patient_count += txn->is_patient;
  if (txn->domain->waiting.count == 0) txn->domain->waiting_since = dfrt_coarse_now();
  dfrt_list_insert_before(&txn->domain->waiting, next, txn);
  dfrt_list_insert_before(&txn->partition->waiting, next != NULL ? &next->partition_link : NULL,
                          &txn->partition_link);
  if (txn->partition->waiting.count == 1) dfrt_partition_offer_turn(txn->partition);
}

void dfrt_partition_dequeue(dfrt_txn* txn) {
  dfrt_domain* domain = txn->domain;
  txn->phase = DFRT_TXN_NEW;
  domain->patient_count -= txn->is_patient;
  dfrt_list_remove(&domain->waiting, txn);
  dfrt_list_remove(&txn->partition->waiting, &txn->partition_link);
  if (txn->partition->waiting.count == 0) {
    dfrt_partition_end_turn(txn->partition);
    dfrt_sessions_request_markers(txn->partition);
  }
  if (domain->waiting.count == 0 && domain->origin != NULL) dfrt_mark_stage(domain->origin);
}

void dfrt_release_place(dfrt_txn* txn) {
  if (txn->place_holds == 0 || --txn->place_holds > 0) return;
  dfrt_flow* flow = txn->flow;
  txn->partition->places--;
  flow->in_flight--;
  if (dfrt_timer_is_set(&txn->partition->parking)) dfrt_partition_offer_turn(txn->partition);
  DFRT_EACH(dfrt_domain, domain, &flow->capped_domains) dfrt_mark_domain(domain);
}
