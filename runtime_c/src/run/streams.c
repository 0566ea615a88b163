#include "run/streams.h"

// The transactions of a partition are all of one stream, so any that a caller sent tells which.
static const dfrt_txn* first_sent(const dfrt_list* txns) {
  for (dfrt_link* link = txns->head; link != NULL; link = link->next) {
    const dfrt_txn* txn = DFRT_CONTAINER(dfrt_txn, partition_link, link);
    if (!txn->is_blank) return txn;
  }
  return NULL;
}

bool dfrt_is_number_taken(const dfrt_domain* domain, int64_t stream_id, const dfrt_stream_name* name) {
  const dfrt_partition* partition = dfrt_map_find(&domain->partitions, (uint64_t)stream_id);
  if (partition == NULL) return false;
  const dfrt_txn* txn = first_sent(&partition->waiting);
  if (txn == NULL) txn = first_sent(&partition->open);
  return txn != NULL && !dfrt_stream_names_equal(dfrt_stream_name_in(txn->extras, stream_id), name);
}

uint64_t dfrt_cancel_stream(dfrt_run* run, int64_t stream_id, const char* text, uint32_t size) {
  dfrt_stream_name name = {.number = stream_id};
  if (text != NULL && !dfrt_stream_name_set(&name, text, size)) return 0;
  dfrt_acquire(&run->flow.lock);
  bool is_taken = false;
  for (const dfrt_domain* domain = run->flow.domains; domain != NULL; domain = domain->next_of_flow)
    is_taken |=
        domain->origin == NULL && dfrt_is_number_taken(domain, name.number, text != NULL ? &name : NULL);
  const uint64_t count = is_taken ? 0 : dfrt_flow_cancel_stream(&run->flow, name.number);
  dfrt_unlock(&run->flow.lock);
  return count;
}
