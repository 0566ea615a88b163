// Messages that are kept beyond their edge's bound, because holding their sender back could deadlock. They
// count against the memory limit, since no waiting would free them.
#include <inttypes.h>
#include <stdio.h>

#include "flow/internal.h"

bool dfrt_flow_is_crowded(const dfrt_flow* flow, uint64_t more_bytes) {
  const dfrt_pool_stats pool = dfrt_pool_read_stats(flow->pool);
  return pool.used_bytes + more_bytes > pool.limit / 2;
}

bool dfrt_buffer_message(dfrt_flow* flow, dflow_msg* msg) {
  if (!msg->is_buffered) flow->buffered_bytes += dfrt_weight_of(msg);
  msg->is_buffered = true;
  // The pool does not count headers, but it does count the messages that are within their bounds.
  const uint64_t limit = flow->buffering_limit;
  return flow->buffered_bytes <= limit / 2 ||
         (flow->buffered_bytes <= limit && dfrt_pool_read_stats(flow->pool).used_bytes <= limit);
}

void dfrt_discard(dfrt_flow* flow, dflow_msg* msg) {
  if (dfrt_unbuffer(flow, msg)->hop == NULL || flow->is_stopping) {
    dfrt_msg_release(msg);
    return;
  }
  dfrt_list_append(&flow->discarded, msg);
  dfrt_flow_revoke(flow);
}

DFRT_NOINLINE void dfrt_discard_all(dfrt_flow* flow, dfrt_list* messages) {
  while (messages->count > 0) dfrt_discard(flow, dfrt_list_pop(messages));
}

void dfrt_fail_for_cycle(const dfrt_edge* edge) {
  dfrt_flow* flow = edge->reader->flow;
  if (flow->is_stopping) return;
  char message[1536];
  snprintf(message, sizeof message,
           "what it had to keep of input %u has passed the memory_limit of %" PRIu64
           " bytes, since %s\n"
           "hint: read the inputs in step, or give a join align=df.Align(...) to drop what finds no partner",
           edge->index, flow->graph->memory_limit,
           edge->cycle != NULL ? edge->cycle : "it waits for the end of a transaction");
  dfrt_flow_fail(flow, dfrt_failure_create(DFLOW_E_MEMORY, edge->reader->desc->node, message, NULL));
}
