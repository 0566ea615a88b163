// Flow control: how many pipelined calls or steps a replica, or an open chain, may have in flight.
#include "remote/driver/driver.h"

// The limit that follows from the replica's own queue depth, speed and message sizes.
static uint64_t call_window(const dfrt_replica* replica) {
  const dfrt_channel* channel = replica->channel;
  // The size of the outputs is unknown until a call has returned.
  if (!channel->has_answered) return 1;
  uint64_t window = dfrt_smaller(replica->processors->desc->queue_depth, channel->slot_mask + 1);
  // Another host would sit idle for a round trip unless its next call is already there.
  const uint64_t least = replica->desc->is_cross_host ? 2 : 1;
  if (replica->set->count > 1)
    window = dfrt_smaller(window, least + DFRT_WORK_AHEAD_NS / (uint64_t)(channel->call_time + 1));
  const uint64_t size = channel->input_size + channel->output_size;
  if (size <= DFRT_INLINE_BYTES) return window;
  if (replica->desc->is_cross_host) window = dfrt_smaller(window, least + DFRT_REMOTE_AHEAD_BYTES / size);
  return dfrt_smaller(window, 1 + replica->flow->graph->memory_limit / DFRT_MEMORY_AHEAD_DIVISOR / size);
}

// The limits of a replica on another host, or of the open chain that it heads. The larger one applies.
typedef struct allowance {
  uint64_t queued;   // the sum of the call windows
  uint64_t filling;  // how many calls it takes to fill a message batch
} allowance;

static allowance allowance_of(const dfrt_replica* replica) {
  const dfrt_stage* head = replica->processors->stage;
  uint64_t queued = 0, most = 0, journaled = 0, size = replica->channel->input_size + 1, slowest = 1;
  bool is_shallow = false;
  DFRT_EACH_IN_CHAIN(member, head) {
    const dfrt_channel* channel = member->replicas[replica->place].channel;
    queued += call_window(channel->replica);
    most += DFRT_REMOTE_CALLS_PER_NODE;
    is_shallow |= member->desc->queue_depth < DFRT_DEEP_QUEUE || !channel->has_answered;
    size += channel->output_size;
    journaled += DFRT_JOURNAL_HEADER_BYTES + dfrt_smaller(channel->output_size, DFRT_REMOTE_INLINE_BYTES);
    if ((uint64_t)channel->call_time > slowest) slowest = (uint64_t)channel->call_time;
    if (!head->is_chain_open) break;
  }
  const uint64_t room =
      dfrt_smaller(DFRT_REMOTE_AHEAD_BYTES, replica->flow->graph->memory_limit / DFRT_MEMORY_AHEAD_DIVISOR);
  const uint64_t fitting = dfrt_smaller(room / size, DFRT_JOURNAL_AHEAD_BYTES / journaled);
  const uint64_t filling = dfrt_smaller(dfrt_smaller(most, DFRT_REMOTE_AHEAD_NS / slowest), fitting);
  return (allowance){dfrt_smaller(queued, DFRT_MAX_REMOTE_CALLS),
                     is_shallow ? 0 : dfrt_smaller(filling, DFRT_MAX_REMOTE_CALLS)};
}

bool dfrt_has_idle_sibling(const dfrt_replica* replica) {
  for (uint32_t place = 0; replica->calls_ahead > 0 && place < replica->set->count; place++) {
    const dfrt_replica* other = &replica->set->replicas[place];
    if (other->calls_ahead == 0 && !other->is_down && other->worker == NULL &&
        other->processors->task == NULL)
      return true;
  }
  return false;
}

bool dfrt_has_credit(const dfrt_replica* replica) {
  if (!replica->desc->is_cross_host || dfrt_is_batched(replica->processors->stage))
    return replica->calls_ahead == 0 || replica->calls_ahead < call_window(replica);
  const allowance allowed = allowance_of(replica);
  const dfrt_channel* channel = replica->channel;
  const dfrt_stage* last = replica->processors->stage;
  if (!last->is_chain_open) return replica->calls_ahead < dfrt_larger(allowed.queued, allowed.filling);
  // A slow head must not queue up the whole chain's allowance. A quick head is not limited by its own count,
  // since its replies arrive late, by way of the other members.
  const bool is_slow = !channel->has_answered || channel->call_time > DFRT_REMOTE_AHEAD_NS;
  if (is_slow && replica->calls_ahead >= call_window(replica)) return false;
  while (last->follower != NULL) last = last->follower;
  return last->replicas[replica->place].channel->open_hops < dfrt_larger(allowed.queued, allowed.filling);
}

// The items that are made ahead wait for the queues that they go to, so the shortest of those sets the limit.
static uint64_t depth_below(const dfrt_stage* stage) {
  const dfrt_stream* streams = stage->outputs;
  uint64_t depth = UINT64_MAX;
  for (uint32_t output = 0; output < stage->desc->output_count; output++) {
    for (const dfrt_edge* edge = streams[output].edges; edge != NULL; edge = edge->next_edge)
      depth = dfrt_smaller(depth, edge->reader != NULL ? edge->reader->desc->queue_depth : edge->capacity);
  }
  return depth != UINT64_MAX ? depth : stage->desc->queue_depth;
}

uint64_t dfrt_step_window(const dfrt_replica* replica, uint64_t* item_limit) {
  const dfrt_channel* channel = replica->channel;
  uint64_t window = dfrt_smaller(depth_below(replica->processors->stage), DFRT_MAX_CALLS_AHEAD);
  uint64_t room = replica->flow->graph->memory_limit / DFRT_MEMORY_AHEAD_DIVISOR;
  if (replica->desc->is_cross_host) {
    if (window >= DFRT_DEEP_QUEUE) window = dfrt_larger(window, allowance_of(replica).filling);
    room = dfrt_smaller(room, DFRT_REMOTE_AHEAD_BYTES);
  }
  if (channel->output_size * window > room) window = room / channel->output_size;
  *item_limit = window > 0 ? dfrt_larger(room / window, 1) : UINT64_MAX;
  return window;
}

uint32_t dfrt_open_call_window(const dfrt_processor* processor, uint64_t* item_limit) {
  const dfrt_replica* replica = processor->replica;
  // A step that is made ahead is not counted against `concurrency`, which several procs share.
  const uint64_t window = replica->processors->next_of_node != NULL
                              ? 0
                              : dfrt_smaller(depth_below(processor->stage), DFRT_MAX_CALLS_AHEAD);
  const uint64_t calls = processor->stage->kind == DFRT_SOURCE ? 1 : dfrt_calls_per_replica(replica->desc);
  *item_limit =
      replica->flow->graph->memory_limit / DFRT_MEMORY_AHEAD_DIVISOR / calls / dfrt_larger(window, 1);
  return (uint32_t)window;
}

void dfrt_note_call_time(dfrt_channel* channel, int64_t elapsed) {
  if (elapsed <= 0) return;
  // The estimate rises at once and falls slowly, since one that is too high costs only a context switch.
  channel->call_time = elapsed > channel->call_time ? elapsed : (channel->call_time + elapsed) / 2;
}

void dfrt_credit_update(dfrt_replica* replica) {
  dfrt_stage *stage = replica->processors->stage, *head = stage->chain_head;
  if (dfrt_is_batched(stage)) return;
  const allowance allowed = allowance_of(replica);
  stage->max_tasks = stage->replica_count *
                     dfrt_larger(dfrt_larger(allowed.queued, allowed.filling), stage->desc->queue_depth);
  dfrt_stage_update_slots(stage);
  if (head == NULL || head == stage) {
    // Publish the extra credit, so that map() reads far enough ahead to use it.
    const uint64_t extra = allowed.filling - dfrt_smaller(allowed.filling, allowed.queued);
    atomic_fetch_add_explicit(&dfrt_run_of(replica->flow)->credit, extra - replica->channel->credit,
                              memory_order_relaxed);
    replica->channel->credit = extra;
  }
  if (head != NULL) {
    DFRT_EACH_REPLICA(each, head->replicas->set) dfrt_schedule(each);
  }
}
