// A second header for each message that the graph sends, for the host to write down on a thread of its own.
//
// A dump must be whole and its backlog bounded, so a full tap keeps calls from starting, as a slow node
// would. Refusing room in the queues would do too, but batches and junctions would take that for
// backpressure, and decide otherwise than without a dump.
#include "internal.h"

static uint64_t limit_of(const dfrt_run* run) {
  const uint64_t share = run->graph->memory_limit / DFRT_TAP_MEMORY_DIVISOR;
  return share < DFRT_TAP_BYTES ? share : DFRT_TAP_BYTES;
}

static bool is_of_the_graph(const dfrt_run* run, const dfrt_stream* stream) {
  return (uintptr_t)stream - (uintptr_t)run->streams < run->stream_count * sizeof *stream;
}

void dfrt_tap_copy(dfrt_run* run, const dfrt_stream* stream, const dflow_msg* msg, const dfrt_txn* txn) {
  dfrt_tap* tap = &run->tap;
  dflow_msg* copy = is_of_the_graph(run, stream) ? dfrt_need(run, dfrt_msg_clone(run->pool, msg)) : NULL;
  if (copy == NULL) return;
  copy->output = (uint32_t)(stream - run->streams);
  copy->sequence = txn->sequence;
  if (txn->is_flush_marker) copy->marks |= DFRT_MARK_OF_FLUSH;
  if (copy->marks & DFRT_MARK_EMPTY) {
    copy->own_meta = DFRT_META_LABELS;
    dfrt_msg_inherit(copy, &txn->meta, txn->extras);
  }
  dfrt_list_append(&tap->messages, copy);
  tap->waiting_bytes += sizeof *copy + copy->payload.size;
  tap->is_full = tap->waiting_bytes + tap->taken_bytes > limit_of(run);
  // Otherwise its reader comes by the clock, and costs the sender no system call.
  if (tap->waiting_bytes > limit_of(run) / 4) dfrt_notify(&tap->signal);
}

static void let_calls_start(dfrt_run* run) {
  if (!run->tap.is_full) return;
  run->tap.is_full = false;
  DFRT_EVERY_REPLICA(replica, run) dfrt_schedule(replica);
  dfrt_advance(run);
}

dflow_code dfrt_tap_take(dfrt_run* run, double timeout, dfrt_list* messages) {
  dfrt_tap* tap = &run->tap;
  dfrt_acquire(&run->lock);
  tap->taken_bytes = 0;
  if (tap->waiting_bytes <= limit_of(run)) let_calls_start(run);
  if (tap->waiting_bytes <= limit_of(run) / 4 && tap->is_open && !run->is_stopping)
    dfrt_sleep(&tap->signal, &run->lock, dfrt_deadline_in(timeout));
  *messages = tap->messages;
  tap->messages = (dfrt_list){0};
  tap->taken_bytes = tap->waiting_bytes;
  tap->waiting_bytes = 0;
  const bool has_ended = messages->count == 0 && (run->is_stopping || !tap->is_open);
  dfrt_unlock(&run->lock);
  return has_ended ? DFLOW_E_CLOSED : DFLOW_OK;
}

void dfrt_tap_close(dfrt_run* run) {
  dfrt_acquire(&run->lock);
  run->tap.is_open = false;
  dfrt_msg_release_all(&run->tap.messages);
  let_calls_start(run);
  dfrt_unlock(&run->lock);
}
