// A chain is plain calls on other hosts, each of which reads only the one before it, and is its only reader.
// The run's lock guards it all, and every function expects it.
#ifndef DFRT_CHAIN_H_
#define DFRT_CHAIN_H_

#include "remote/driver/driver.h"

// One node's call in a trip, after the first.
struct dfrt_hop {
  dfrt_link link;  // in its channel's list, once it has its task
  dfrt_forwarded_call* forwarded;
  dfrt_replica* replica;
  dfrt_slot slot;
  bool has_reply;
};

// One message's way through a chain. It belongs in turn to the first call's slot, to that call's output, to
// the next call's leg, and so on.
struct dfrt_forwarded_call {
  uint64_t id;
  uint32_t handle;
  uint32_t hop_count;
  uint32_t next;  // the first leg that is not over
  dfrt_txn* txn;
  dfrt_hop hops[];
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
dfrt_forwarded_call* dfrt_forwarded_begin(const dfrt_task* task, dfrt_call_tag* tag);
void dfrt_forwarded_put_route(const dfrt_forwarded_call* forwarded, dfrt_pipe* pipe);
// When the slot's reply has been applied to its task. Hands the trip to the output, or ends it.
void dfrt_forwarded_advance(dfrt_slot* slot);
// Takes the reply.
void dfrt_forwarded_receive(dfrt_channel* channel, dfrt_reply* reply);
// Its legs up to this number will get no reply. There is an obituary if that is because its executor has
// died.
void dfrt_forwarded_abandon(dfrt_channel* channel, uint64_t fence, const char* exit_reason);
void dfrt_forwarded_revoke(dfrt_executor_manager* manager);
// When its executor has let go of the node, in a run that has halted.
void dfrt_forwarded_clear(dfrt_replica* replica);
void dfrt_forwarded_free(dfrt_executor_manager* manager);

#endif  // DFRT_CHAIN_H_
