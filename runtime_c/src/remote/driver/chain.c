// When a chain's executors send to each other directly, and how much.
//
// A node must get its calls in order, and so not by two ways at once. So a chain is open, and all its
// messages go on trips; or it is closed, and each goes through the driver. It closes at once when a member is
// suspended, replaced or lost, and opens only when it is empty.
#include "remote/driver/chain.h"

#define EACH_MEMBER(member, head) \
  for (const dfrt_stage* member = (head); member != NULL; member = member->follower)

static bool may_follow(const dfrt_stage* leader, const dfrt_stage* stage) {
  const dfrt_node_desc *first = leader->replicas->desc, *second = stage->replicas->desc;
  if (!leader->replicas->is_pipelined || !stage->replicas->is_pipelined || !first->is_distant ||
      !second->is_distant || leader->desc->output_count != 1 || stage->input_count != 1 ||
      first->balance > DFRT_BALANCE_STREAM || leader->replica_count != stage->replica_count) {
    return false;
  }
  // Replica i sends to replica i, which must be where the driver would have sent it.
  return stage->replica_count == 1 || (second->balance == DFRT_BALANCE_NONE && !second->is_pinned) ||
         (first->balance == second->balance && first->is_pinned == second->is_pinned);
}

void dfrt_find_chains(dfrt_run* run) {
  for (dfrt_stage* stage = run->stages; stage < run->stages + run->graph->call_count; stage++) {
    const dfrt_edge* edge = stage->desc->output_count > 0 ? stage->outputs->edges : NULL;
    if (edge == NULL || edge->next_edge != NULL || edge->reader == NULL || !may_follow(stage, edge->reader))
      continue;
    if (stage->chain_head == NULL) stage->chain_head = stage;
    if (++stage->chain_head->follower_count > DFRT_MAX_FOLLOWERS) continue;
    stage->follower = edge->reader;
    stage->follower->chain_head = stage->chain_head;
  }
}

static bool is_fit(const dfrt_stage* head) {
  EACH_MEMBER(member, head) {
    DFRT_EACH_REPLICA(replica, member->replicas->set) {
      if (!replica->is_pipelined || replica->is_down || replica->is_suspended ||
          replica->channel->cannot_forward || member->is_gated)
        return false;
    }
  }
  return true;
}

static bool is_empty(const dfrt_stage* head) {
  EACH_MEMBER(member, head) {
    const dfrt_edge* edge = &member->inputs->edge;
    if (member->tasks.count > 0 || (member != head && edge->queue.count + edge->held.count > 0)) return false;
  }
  return true;
}

void dfrt_chain_try_to_open(dfrt_stage* head) {
  if (head->chain_head == head && !head->is_chain_open) head->is_chain_open = is_empty(head) && is_fit(head);
}

bool dfrt_chain_is_draining(const dfrt_stage* head) {
  return head->chain_head == head && !head->is_chain_open && !is_empty(head) && is_fit(head);
}

void dfrt_chain_close(dfrt_stage* member) {
  dfrt_stage* head = member->chain_head;
  if (head == NULL) return;
  head->is_chain_open = false;
  DFRT_EACH_REPLICA(replica, head->replicas->set) dfrt_schedule(replica);
}

bool dfrt_stage_expects_forwarded_calls(const dfrt_stage* stage) {
  for (uint32_t place = 0; stage->chain_head != NULL && place < stage->replica_count; place++) {
    if (stage->replicas[place].channel->open_hops > 0) return true;
  }
  return false;
}

// Of the node, or of its open chain: how many calls its queues hold, and how many it takes to fill a parcel.
typedef struct allowance {
  uint64_t queued;
  uint64_t filling;
} allowance;

static allowance allowance_of(const dfrt_replica* replica) {
  const dfrt_stage* head = replica->processors->stage;
  uint64_t queued = 0, most = 0, journaled = 0, size = replica->channel->input_size + 1, slowest = 1;
  bool is_shallow = false;
  EACH_MEMBER(member, head) {
    const dfrt_channel* channel = member->replicas[replica->place].channel;
    queued += dfrt_pipeline_window(channel->replica);
    most += DFRT_REMOTE_CALLS_PER_NODE;
    is_shallow |= member->desc->queue_depth < DFRT_DEEP_QUEUE || !channel->has_answered;
    size += channel->output_size;
    journaled += DFRT_JOURNAL_HEADER_BYTES + dfrt_smaller(channel->output_size, DFRT_REMOTE_INLINE_BYTES);
    if ((uint64_t)channel->call_time > slowest) slowest = (uint64_t)channel->call_time;
    if (!head->is_chain_open) break;
  }
  const uint64_t room =
      dfrt_smaller(DFRT_REMOTE_AHEAD_BYTES, replica->run->graph->memory_limit / DFRT_MEMORY_AHEAD_DIVISOR);
  const uint64_t fitting = dfrt_smaller(room / size, DFRT_JOURNAL_AHEAD_BYTES / journaled);
  const uint64_t filling = dfrt_smaller(dfrt_smaller(most, DFRT_REMOTE_AHEAD_NS / slowest), fitting);
  return (allowance){dfrt_smaller(queued, DFRT_MAX_REMOTE_CALLS),
                     is_shallow ? 0 : dfrt_smaller(filling, DFRT_MAX_REMOTE_CALLS)};
}

bool dfrt_chain_has_credit(const dfrt_replica* replica) {
  const allowance allowed = allowance_of(replica);
  const dfrt_channel* channel = replica->channel;
  const dfrt_stage* last = replica->processors->stage;
  if (!last->is_chain_open) return replica->calls_ahead < dfrt_larger(allowed.queued, allowed.filling);
  // A slow head must not collect what the whole chain may hold. A quick one's count says nothing, since its
  // replies come by way of the others.
  const bool is_slow = !channel->has_answered || channel->call_time > DFRT_REMOTE_AHEAD_NS;
  if (is_slow && replica->calls_ahead >= dfrt_pipeline_window(replica)) return false;
  while (last->follower != NULL) last = last->follower;
  return last->replicas[replica->place].channel->open_hops < dfrt_larger(allowed.queued, allowed.filling);
}

void dfrt_chain_note_step(dfrt_replica* replica) {
  dfrt_stage *stage = replica->processors->stage, *head = stage->chain_head;
  const allowance allowed = allowance_of(replica);
  stage->max_tasks = stage->replica_count *
                     dfrt_larger(dfrt_larger(allowed.queued, allowed.filling), stage->desc->queue_depth);
  if (head == NULL || head == stage) {
    // So that map() reads far enough ahead to use it.
    const uint64_t extra = allowed.filling - dfrt_smaller(allowed.filling, allowed.queued);
    atomic_fetch_add_explicit(&replica->run->credit, extra - replica->channel->credit, memory_order_relaxed);
    replica->channel->credit = extra;
  }
  if (head != NULL) {
    DFRT_EACH_REPLICA(each, head->replicas->set) dfrt_schedule(each);
  }
}

// It may have had calls to pass on, and other executors' replies. Each that is left stops passing on or
// accepting what is on its way, and says so in order behind the calls that it has; then the driver knows
// which to send itself.
void dfrt_chains_recover(dfrt_executor_manager* manager) {
  dfrt_run* run = manager->run;
  const uint64_t fence = manager->last_call_id;
  for (dfrt_executor* executor = manager->executors; executor != NULL; executor = executor->next) {
    if (executor->mailbox == NULL || executor->is_released) continue;
    dfrt_executor_mail(executor, DFRT_FENCE, 0, 0, &fence, sizeof fence);
    DFRT_EACH_CHANNEL(channel, executor) {
      if (channel->open_hops > 0) dfrt_lane_send(channel, channel->lanes, DFRT_FENCE, &fence, sizeof fence);
    }
  }
  for (uint32_t index = 0; index < run->graph->call_count; index++) dfrt_chain_close(&run->stages[index]);
}
