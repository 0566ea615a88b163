// The driver's books of a message that a chain's executors pass to each other.
//
// Each of them still replies to the driver. Those replies come late, by several ways and so in any order, and
// wait in their legs. Each stage cuts its tasks from its queue as ever; but a task whose message is on a trip
// has been sent already, and only takes its leg's reply. So order, failures and statistics need nothing new.
#include "remote/driver/chain.h"

#define EACH_TRIP(trip, manager)                                      \
  for (uint32_t handle = 0; handle < (manager)->trips.size; handle++) \
    for (dfrt_trip* trip = dfrt_table_get(&(manager)->trips, handle); trip != NULL; trip = NULL)
#define EACH_OPEN_LEG(leg, trip) \
  for (dfrt_leg* leg = (trip)->legs + (trip)->next; leg < (trip)->legs + (trip)->leg_count; leg++)

dfrt_trip* dfrt_trip_begin(const dfrt_task* task, dfrt_stamp* stamp) {
  dfrt_run* run = task->stage->run;
  uint32_t count = 0;
  for (const dfrt_stage* each = task->stage->follower; each != NULL; each = each->follower) count++;
  dfrt_trip* trip = malloc(sizeof *trip + count * sizeof(dfrt_leg));
  const uint32_t handle = trip != NULL ? dfrt_table_add(&run->manager->trips, trip) : DFRT_NO_HANDLE;
  if (handle == DFRT_NO_HANDLE) {
    free(trip);
    return dfrt_need(run, NULL);
  }
  *trip = (dfrt_trip){.number = stamp->number, .handle = handle, .leg_count = count, .txn = task->txn};
  const dfrt_stage* stage = task->stage;
  EACH_OPEN_LEG(leg, trip) {
    stage = stage->follower;
    *leg = (dfrt_leg){.trip = trip,
                      .replica = &stage->replicas[task->replica->place],
                      .slot = {.number = trip->number, .trip = trip}};
    leg->replica->channel->open_legs++;
  }
  stamp->trip = handle;
  stamp->hop_count = (uint16_t)count;
  return trip;
}

void dfrt_trip_put_route(const dfrt_trip* trip, dfrt_pipe* pipe) {
  for (const dfrt_leg* leg = trip->legs; leg < trip->legs + trip->leg_count; leg++) {
    const dfrt_channel* channel = leg->replica->channel;
    dfrt_put(pipe, &(dfrt_hop){channel->executor->mailbox->id, channel->handle}, sizeof(dfrt_hop));
  }
}

static void end(dfrt_executor_manager* manager, dfrt_trip* trip) {
  EACH_OPEN_LEG(leg, trip) {
    leg->replica->channel->open_legs--;
    dfrt_reply_clear(&leg->slot.reply);
  }
  free(dfrt_table_take(&manager->trips, trip->handle));
}

void dfrt_trip_discard(dfrt_run* run, dflow_msg* msg) {
  end(run->manager, msg->leg->trip);
  msg->leg = NULL;
}

void dfrt_trip_go_on(dfrt_slot* slot) {
  dfrt_trip* trip = slot->trip;
  const dfrt_task* task = slot->task;
  dfrt_replica* replica = task->replica;
  const dfrt_passing passing = slot->reply.kind == DFRT_REPLY ? slot->reply.record.passing : DFRT_NOT_PASSED;
  if (trip->next < trip->leg_count && slot == &trip->legs[trip->next].slot) {
    replica->channel->open_legs--;
    trip->next++;
  }
  if (passing == DFRT_CANNOT_PASS) {
    replica->channel->cannot_pass = true;
    dfrt_chain_close(task->stage);
  }
  if (passing == DFRT_PASSED && replica->fault.code == DFLOW_OK) {
    ((dflow_msg*)dfrt_list_first(task->staged))->leg = &trip->legs[trip->next];
  } else {
    end(replica->run->manager, trip);
  }
}

void dfrt_trip_meet(dfrt_task* task) {
  dfrt_leg* leg = task->arguments[0]->leg;
  dfrt_replica* replica = task->replica = leg->replica;
  task->arguments[0]->leg = NULL;
  leg->slot.task = task;
  dfrt_list_append(&replica->channel->legs, leg);
  if (replica->calls_ahead++ == 0) replica->processors->entered_at = dfrt_coarse_now();
  dfrt_schedule(replica);
}

void dfrt_trip_receive(dfrt_channel* channel, dfrt_reply* reply) {
  const dfrt_stamp stamp = reply->record.stamp;
  dfrt_trip* trip = dfrt_table_get(&channel->executor->manager->trips, stamp.trip);
  // Its transaction may have been given up further up the chain.
  if (trip == NULL || trip->number != stamp.number || stamp.leg > trip->leg_count) {
    dfrt_reply_clear(reply);
    return;
  }
  dfrt_leg* leg = &trip->legs[stamp.leg - 1];
  leg->slot.reply = *reply;
  leg->has_reply = true;
  if (leg->slot.task != NULL) dfrt_schedule(channel->replica);
}

void dfrt_trips_void(dfrt_channel* channel, uint64_t horizon, const char* obituary) {
  EACH_TRIP(trip, channel->replica->run->manager) {
    EACH_OPEN_LEG(leg, trip) {
      if (leg->replica != channel->replica || leg->has_reply || trip->number > horizon) continue;
      dfrt_slot_cut_off(&leg->slot, obituary != NULL && dfrt_channel_may_have_begun(channel, trip->number),
                        obituary);
      leg->has_reply = true;
    }
  }
  dfrt_schedule(channel->replica);
}

void dfrt_trips_revoke(dfrt_executor_manager* manager) {
  EACH_TRIP(trip, manager) {
    EACH_OPEN_LEG(leg, trip) {
      if (leg->has_reply || leg->replica->channel->executor == NULL) continue;
      const dfrt_task as_it_will_be = {.stage = leg->replica->processors->stage, .txn = trip->txn};
      dfrt_slot_revoke(&leg->slot, leg->replica, &as_it_will_be, NULL);
    }
  }
}

void dfrt_trips_clear(dfrt_replica* replica) {
  replica->channel->legs = (dfrt_list){0};
  EACH_TRIP(trip, replica->run->manager) {
    EACH_OPEN_LEG(leg, trip) {
      if (leg->replica != replica || !leg->has_reply) continue;
      dfrt_slot_abandon(&leg->slot, replica);
    }
  }
}

void dfrt_trips_free(dfrt_executor_manager* manager) {
  EACH_TRIP(trip, manager) {
    EACH_OPEN_LEG(leg, trip) dfrt_reply_clear(&leg->slot.reply);
    free(trip);
  }
  free(manager->trips.entries);
}
