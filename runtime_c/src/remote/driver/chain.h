// A chain is plain calls on other hosts, each of which reads only the one before it, and is its only reader.
// The run's lock guards it all, and every function expects it.
#ifndef DFRT_CHAIN_H_
#define DFRT_CHAIN_H_

#include "remote/driver/driver.h"

// One node's call in a trip, after the first.
struct dfrt_leg {
  dfrt_link link;  // in its channel's list, once it has its task
  dfrt_trip* trip;
  dfrt_replica* replica;
  dfrt_slot slot;
  bool has_reply;
};

// One message's way through a chain. It belongs in turn to the first call's slot, to that call's output, to
// the next call's leg, and so on.
struct dfrt_trip {
  uint64_t number;
  uint32_t handle;
  uint32_t leg_count;
  uint32_t next;  // the first leg that is not over
  dfrt_txn* txn;
  dfrt_leg legs[];
};

// chain.c
// Before a member takes its next message.
void dfrt_chain_try_to_open(dfrt_stage* head);
// Whether it begins a chain that will open once it is empty, and so must take no more.
bool dfrt_chain_is_draining(const dfrt_stage* head);
// Whether the node may be sent another call. In an open chain, that is a trip, and the credit is the chain's.
bool dfrt_chain_has_credit(const dfrt_replica* replica);
// When this member's step may have freed credit, or emptied the chain.
void dfrt_chain_note_step(dfrt_replica* replica);
// When an executor has gone.
void dfrt_chains_recover(dfrt_executor_manager* manager);

// trip.c
// Fills in the stamp. NULL if the run has failed for lack of memory.
dfrt_trip* dfrt_trip_begin(const dfrt_task* task, dfrt_stamp* stamp);
void dfrt_trip_put_route(const dfrt_trip* trip, dfrt_pipe* pipe);
// When the slot's reply has been applied to its task. Hands the trip to the output, or ends it.
void dfrt_trip_go_on(dfrt_slot* slot);
// Takes the reply.
void dfrt_trip_receive(dfrt_channel* channel, dfrt_reply* reply);
// Its legs up to this number will get no reply. There is an obituary if that is because its executor has
// died.
void dfrt_trips_void(dfrt_channel* channel, uint64_t horizon, const char* obituary);
void dfrt_trips_revoke(dfrt_executor_manager* manager);
// When its executor has let go of the node, in a run that has halted.
void dfrt_trips_clear(dfrt_replica* replica);
void dfrt_trips_free(dfrt_executor_manager* manager);

#endif  // DFRT_CHAIN_H_
