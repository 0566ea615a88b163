// Finds chains, and decides when they are open. A chain is a line of plain calls on other hosts, where each
// is the only reader of the one before it and reads nothing else.
//
// A replica must get its calls in order, and so cannot get them by two routes at once. In an open chain,
// executors forward every message directly. In a closed one, every message goes through the driver. A chain
// closes at once when a member is suspended, replaced or lost, and opens only when it is empty.
#include "remote/driver/driver.h"

static bool may_follow(const dfrt_stage* leader, const dfrt_stage* stage) {
  const dfrt_node_desc *first = leader->replicas->desc, *second = stage->replicas->desc;
  if (dfrt_is_batched(leader) || dfrt_is_batched(stage) || !leader->replicas->is_pipelined ||
      !stage->replicas->is_pipelined || !first->is_cross_host || !second->is_cross_host ||
      leader->desc->output_count != 1 || stage->input_count != 1 || first->balance > DFRT_BALANCE_STREAM ||
      leader->replica_count != stage->replica_count) {
    return false;
  }
  // Only the driver knows where a stream's object is, and whether it is still there.
  if (first->is_per_stream || second->is_per_stream) return false;
  // Replica i sends to replica i, which must be where the driver would have sent it.
  return stage->replica_count == 1 || (second->balance == DFRT_BALANCE_NONE && !second->is_pinned) ||
         (first->balance == second->balance && first->is_pinned == second->is_pinned);
}

void dfrt_find_chains(dfrt_run* run) {
  const dfrt_flow* flow = &run->flow;
  // An executor makes its calls in the order in which they come, so under the other orders a slow one would
  // hold up the rest.
  if (flow->order != DFRT_ORDER_RUN) return;
  for (dfrt_stage* stage = flow->stages; stage < flow->stages + flow->graph->call_count; stage++) {
    const dfrt_edge* edge = stage->desc->output_count > 0 ? stage->outputs->edges : NULL;
    if (edge == NULL || edge->next_edge != NULL || edge->reader == NULL || !may_follow(stage, edge->reader))
      continue;
    if (stage->chain_head == NULL) stage->chain_head = stage;
    if (++stage->chain_head->follower_count > DFRT_MAX_FOLLOWERS) continue;
    stage->follower = edge->reader;
    stage->follower->chain_head = stage->chain_head;
  }
}

static bool can_open(const dfrt_stage* head) {
  DFRT_EACH_IN_CHAIN(member, head) {
    DFRT_EACH_REPLICA(replica, member->replicas->set) {
      if (!replica->is_pipelined || replica->is_down || replica->is_suspended ||
          replica->channel->cannot_forward || member->gate != DFRT_OPEN_GATE)
        return false;
    }
  }
  return true;
}

static bool is_empty(const dfrt_stage* head) {
  DFRT_EACH_IN_CHAIN(member, head) {
    // The head's queue does not count, since nothing in it has been sent anywhere.
    if (member->running.count + member->waiting_count +
                member->inputs->edge.stream->domain->gauges[member->inputs->edge.number].tasks >
            0 ||
        (member != head && member->inputs->edge.queued > 0))
      return false;
  }
  return true;
}

void dfrt_chain_try_to_open(dfrt_stage* head) {
  if (head->chain_head == head && !head->is_chain_open)
    head->is_chain_open = is_empty(head) && can_open(head);
}

bool dfrt_chain_is_draining(const dfrt_stage* head) {
  return head->chain_head == head && !head->is_chain_open && !is_empty(head) && can_open(head);
}

void dfrt_chain_close(dfrt_stage* member) {
  dfrt_stage* head = member->chain_head;
  if (head == NULL) return;
  head->is_chain_open = false;
  DFRT_EACH_REPLICA(replica, head->replicas->set) dfrt_schedule(replica);
}
