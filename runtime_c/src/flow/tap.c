// A second header for each message that the graph sends, for the host to write down on a thread of its own.
//
// A dump must be whole and its backlog bounded, so a full tap keeps calls from starting, as a slow node
// would. Refusing room in the queues would do too, but batches and joins would take that for
// backpressure, and decide otherwise than without a dump.
#include "flow/internal.h"

uint64_t dfrt_tap_limit(const dfrt_flow* flow) {
  const uint64_t share = flow->graph->memory_limit / DFRT_TAP_MEMORY_DIVISOR;
  return share < DFRT_TAP_BYTES ? share : DFRT_TAP_BYTES;
}

static bool is_of_the_graph(const dfrt_flow* flow, const dfrt_stream* stream) {
  return (uintptr_t)stream - (uintptr_t)flow->streams < flow->stream_count * sizeof *stream;
}

DFRT_NOINLINE void dfrt_tap_copy(dfrt_flow* flow, const dfrt_stream* stream, const dflow_msg* msg,
                                 const dfrt_txn* txn) {
  dfrt_tap* tap = &flow->tap;
  dflow_msg* copy = is_of_the_graph(flow, stream) ? dfrt_need(flow, dfrt_msg_clone(flow->pool, msg)) : NULL;
  if (copy == NULL) return;
  copy->output = (uint32_t)(stream - flow->streams);
  copy->sequence = txn->sequence;
  if (txn->is_blank) copy->marks |= DFRT_MARK_OF_FLUSH;
  if (copy->marks & DFRT_MARK_EMPTY) {
    copy->own_meta = DFRT_META_LABELS;
    dfrt_msg_inherit(copy, &txn->meta, txn->extras);
  }
  dfrt_list_append(&tap->messages, copy);
  tap->waiting_bytes += sizeof *copy + copy->payload.size;
  tap->is_full = tap->waiting_bytes + tap->taken_bytes > dfrt_tap_limit(flow);
  // Otherwise its reader comes by the clock, and costs the sender no system call.
  if (tap->waiting_bytes > dfrt_tap_limit(flow) / 4) dfrt_notify(&tap->signal);
}
