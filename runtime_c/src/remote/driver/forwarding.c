// Tracks forwarded calls: messages that the executors of an open chain pass directly to each other.
//
// Each executor still replies to the driver. Those replies take different routes and arrive in any order, so
// each waits in its hop. Stages make tasks from their queues as usual, but a task whose message was forwarded
// is not sent: it only takes its hop's reply. So ordering, failures and statistics need no special case.
#include "remote/driver/driver.h"

dfrt_forwarded_call* dfrt_forwarded_begin(const dfrt_task* task, dfrt_call_tag* tag) {
  dfrt_flow* flow = task->stage->flow;
  uint32_t count = 0;
  for (const dfrt_stage* each = task->stage->follower; each != NULL; each = each->follower) count++;
  dfrt_forwarded_call* forwarded = malloc(sizeof *forwarded + count * sizeof(dfrt_hop));
  const uint32_t handle =
      forwarded != NULL ? dfrt_table_add(&dfrt_manager_of(flow)->forwarded_calls, forwarded) : DFRT_NO_HANDLE;
  if (handle == DFRT_NO_HANDLE) {
    free(forwarded);
    return dfrt_need(flow, NULL);
  }
  *forwarded = (dfrt_forwarded_call){.id = tag->id, .handle = handle, .hop_count = count, .txn = task->txn};
  task->txn->pins++;
  dfrt_stage* stage = task->stage;
  DFRT_EACH_OPEN_HOP(hop, forwarded) {
    stage = stage->follower;
    // The stage's present code will get this call, so a gate must let it through.
    stage->last_sequence = task->txn->sequence;
    *hop = (dfrt_hop){.replica = &stage->replicas[task->replica->place],
                      .slot = {.id = forwarded->id, .forwarded = forwarded}};
    hop->replica->channel->open_hops++;
  }
  tag->forwarded = handle;
  tag->hops_left = (uint16_t)count;
  return forwarded;
}

static void end(dfrt_executor_manager* manager, dfrt_forwarded_call* forwarded) {
  DFRT_EACH_OPEN_HOP(hop, forwarded) {
    hop->replica->channel->open_hops--;
    dfrt_reply_clear(&hop->slot.reply);
  }
  dfrt_txn_unpin(forwarded->txn);
  free(dfrt_table_take(&manager->forwarded_calls, forwarded->handle));
}

void dfrt_hop_discard(dfrt_flow* flow, dflow_msg* msg) {
  end(dfrt_manager_of(flow), msg->hop->slot.forwarded);
  msg->hop = NULL;
}

void dfrt_forwarded_advance(dfrt_slot* slot) {
  dfrt_forwarded_call* forwarded = slot->forwarded;
  const dfrt_task* task = slot->task;
  dfrt_replica* replica = task->replica;
  const dfrt_forwarding forwarding =
      slot->reply.kind == DFRT_REPLY ? slot->reply.record.forwarding : DFRT_NOT_FORWARDED;
  if (forwarded->next < forwarded->hop_count && slot == &forwarded->hops[forwarded->next].slot) {
    replica->channel->open_hops--;
    forwarded->next++;
  }
  if (forwarding == DFRT_CANNOT_FORWARD) {
    replica->channel->cannot_forward = true;
    dfrt_chain_close(task->stage);
  }
  if (forwarding == DFRT_FORWARDED && task->fault.code == DFLOW_OK) {
    ((dflow_msg*)dfrt_list_first(task->staged))->hop = &forwarded->hops[forwarded->next];
  } else {
    end(dfrt_manager_of(replica->flow), forwarded);
  }
}

void dfrt_hop_attach(dfrt_task* task) {
  dfrt_hop* hop = task->arguments[0]->hop;
  dfrt_replica* replica = task->replica = hop->replica;
  task->arguments[0]->hop = NULL;
  hop->slot.task = task;
  dfrt_list_append(&replica->channel->hops, hop);
  if (replica->calls_ahead++ == 0) replica->processors->entered_at = dfrt_coarse_now();
  dfrt_schedule(replica);
}

void dfrt_forwarded_receive(dfrt_channel* channel, dfrt_reply* reply) {
  const dfrt_call_tag tag = reply->record.tag;
  dfrt_forwarded_call* forwarded =
      dfrt_table_get(&channel->executor->manager->forwarded_calls, tag.forwarded);
  // Its transaction may have been given up further up the chain.
  if (forwarded == NULL || forwarded->id != tag.id || tag.hop > forwarded->hop_count) {
    dfrt_reply_clear(reply);
    return;
  }
  dfrt_hop* hop = &forwarded->hops[tag.hop - 1];
  hop->slot.reply = *reply;
  hop->has_reply = true;
  if (hop->slot.task != NULL) dfrt_schedule(channel->replica);
}

void dfrt_forwarded_abandon(dfrt_channel* channel, uint64_t fence, const char* exit_reason) {
  DFRT_EACH_IN_TABLE(dfrt_forwarded_call, forwarded,
                     &dfrt_manager_of(channel->replica->flow)->forwarded_calls) {
    DFRT_EACH_OPEN_HOP(hop, forwarded) {
      if (hop->replica != channel->replica || hop->has_reply || forwarded->id > fence) continue;
      dfrt_reply_cut_off(&hop->slot.reply, hop->slot.task,
                         exit_reason != NULL && dfrt_slot_may_have_begun(channel, &hop->slot), exit_reason);
      hop->has_reply = true;
    }
  }
  dfrt_schedule(channel->replica);
}

void dfrt_forwarded_clear(dfrt_replica* replica) {
  replica->channel->hops = (dfrt_list){0};
  DFRT_EACH_IN_TABLE(dfrt_forwarded_call, forwarded, &dfrt_manager_of(replica->flow)->forwarded_calls) {
    DFRT_EACH_OPEN_HOP(hop, forwarded) {
      if (hop->replica == replica) dfrt_slot_abandon(&hop->slot, replica);
    }
  }
}

void dfrt_forwarded_free(dfrt_executor_manager* manager) {
  DFRT_EACH_IN_TABLE(dfrt_forwarded_call, forwarded, &manager->forwarded_calls) {
    DFRT_EACH_OPEN_HOP(hop, forwarded) dfrt_reply_clear(&hop->slot.reply);
    dfrt_txn_unpin(forwarded->txn);
    free(forwarded);
  }
  free(manager->forwarded_calls.entries);
}
