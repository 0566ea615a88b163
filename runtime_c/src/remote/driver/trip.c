// The driver's books of a message that a chain's executors pass to each other.
//
// Each of them still replies to the driver. Those replies come late, by several ways and so in any order, and
// wait in their legs. Each stage cuts its tasks from its queue as ever; but a task whose message is on a trip
// has been sent already, and only takes its leg's reply. So order, failures and statistics need nothing new.
#include "remote/driver/chain.h"

#define EACH_FORWARDED_CALL(forwarded, manager)                                                \
  for (uint32_t handle = 0; handle < (manager)->forwarded_calls.size; handle++)                \
    for (dfrt_forwarded_call* forwarded = dfrt_table_get(&(manager)->forwarded_calls, handle); \
         forwarded != NULL; forwarded = NULL)
#define EACH_OPEN_HOP(hop, forwarded)                         \
  for (dfrt_hop* hop = (forwarded)->hops + (forwarded)->next; \
       hop < (forwarded)->hops + (forwarded)->hop_count; hop++)

dfrt_forwarded_call* dfrt_forwarded_begin(const dfrt_task* task, dfrt_call_tag* tag) {
  dfrt_run* run = task->stage->run;
  uint32_t count = 0;
  for (const dfrt_stage* each = task->stage->follower; each != NULL; each = each->follower) count++;
  dfrt_forwarded_call* forwarded = malloc(sizeof *forwarded + count * sizeof(dfrt_hop));
  const uint32_t handle =
      forwarded != NULL ? dfrt_table_add(&run->manager->forwarded_calls, forwarded) : DFRT_NO_HANDLE;
  if (handle == DFRT_NO_HANDLE) {
    free(forwarded);
    return dfrt_need(run, NULL);
  }
  *forwarded = (dfrt_forwarded_call){.id = tag->id, .handle = handle, .hop_count = count, .txn = task->txn};
  const dfrt_stage* stage = task->stage;
  EACH_OPEN_HOP(hop, forwarded) {
    stage = stage->follower;
    *hop = (dfrt_hop){.forwarded = forwarded,
                      .replica = &stage->replicas[task->replica->place],
                      .slot = {.id = forwarded->id, .forwarded = forwarded}};
    hop->replica->channel->open_hops++;
  }
  tag->forwarded = handle;
  tag->hops_left = (uint16_t)count;
  return forwarded;
}

void dfrt_forwarded_put_route(const dfrt_forwarded_call* forwarded, dfrt_pipe* pipe) {
  for (const dfrt_hop* hop = forwarded->hops; hop < forwarded->hops + forwarded->hop_count; hop++) {
    const dfrt_channel* channel = hop->replica->channel;
    dfrt_put(pipe, &(dfrt_route_entry){channel->executor->mailbox->id, channel->handle},
             sizeof(dfrt_route_entry));
  }
}

static void end(dfrt_executor_manager* manager, dfrt_forwarded_call* forwarded) {
  EACH_OPEN_HOP(hop, forwarded) {
    hop->replica->channel->open_hops--;
    dfrt_reply_clear(&hop->slot.reply);
  }
  free(dfrt_table_take(&manager->forwarded_calls, forwarded->handle));
}

void dfrt_hop_discard(dfrt_run* run, dflow_msg* msg) {
  end(run->manager, msg->hop->forwarded);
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
  if (forwarding == DFRT_FORWARDED && replica->fault.code == DFLOW_OK) {
    ((dflow_msg*)dfrt_list_first(task->staged))->hop = &forwarded->hops[forwarded->next];
  } else {
    end(replica->run->manager, forwarded);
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
  EACH_FORWARDED_CALL(forwarded, channel->replica->run->manager) {
    EACH_OPEN_HOP(hop, forwarded) {
      if (hop->replica != channel->replica || hop->has_reply || forwarded->id > fence) continue;
      dfrt_slot_cut_off(&hop->slot,
                        exit_reason != NULL && dfrt_channel_may_have_begun(channel, forwarded->id),
                        exit_reason);
      hop->has_reply = true;
    }
  }
  dfrt_schedule(channel->replica);
}

void dfrt_forwarded_revoke(dfrt_executor_manager* manager) {
  EACH_FORWARDED_CALL(forwarded, manager) {
    EACH_OPEN_HOP(hop, forwarded) {
      if (hop->has_reply || hop->replica->channel->executor == NULL) continue;
      const dfrt_task as_it_will_be = {.stage = hop->replica->processors->stage, .txn = forwarded->txn};
      dfrt_slot_revoke(&hop->slot, hop->replica, &as_it_will_be, NULL);
    }
  }
}

void dfrt_forwarded_clear(dfrt_replica* replica) {
  replica->channel->hops = (dfrt_list){0};
  EACH_FORWARDED_CALL(forwarded, replica->run->manager) {
    EACH_OPEN_HOP(hop, forwarded) {
      if (hop->replica != replica || !hop->has_reply) continue;
      dfrt_slot_abandon(&hop->slot, replica);
    }
  }
}

void dfrt_forwarded_free(dfrt_executor_manager* manager) {
  EACH_FORWARDED_CALL(forwarded, manager) {
    EACH_OPEN_HOP(hop, forwarded) dfrt_reply_clear(&hop->slot.reply);
    free(forwarded);
  }
  free(manager->forwarded_calls.entries);
}
