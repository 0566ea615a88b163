// The driver's side of executors. The run's lock guards all of it, and every function here expects it held.
//
// The files are listed below from the bottom up, and each uses only those before it.
#pragma once

#include "local/batch.h"
#include "local/call_api.h"
#include "local/concurrent.h"
#include "local/dispatch.h"
#include "local/interpreter.h"
#include "local/life_cycle.h"
#include "local/origin.h"
#include "local/processor.h"
#include "local/step.h"
#include "local/stopwatch.h"
#include "memory/arena.h"
#include "remote/attach.h"
#include "remote/transport/mailbox.h"
#include "remote/transport/shm.h"

typedef struct dfrt_executor_manager dfrt_executor_manager;
typedef struct dfrt_channel dfrt_channel;
typedef struct dfrt_forwarded_call dfrt_forwarded_call;
typedef struct dfrt_hop dfrt_hop;

struct dfrt_executor_manager {
  dfrt_flow* flow;
  dfrt_arena* arena;
  dfrt_buffer* doorbell_block;
  dfrt_worker* io_thread;  // it takes only the steps that run no user code and never wait
  bool is_driven;          // a thread is about to empty `ready`, so the I/O thread need not be woken
  atomic_bool is_woken;
  // Read without the lock, so none is freed before the run. One that was released is reused.
  _Atomic(dfrt_executor*) executors;
  _Atomic(dfrt_buffer*) released_refs;  // remote references whose executors have yet to be told
  dfrt_list ready;                      // pipelined and stepping replicas that have work
  dfrt_list busy_channels;              // those with slots in use
  uint64_t last_call_id;
  uint32_t last_mailbox;
  dfrt_table forwarded_calls;
};

static inline dfrt_executor_manager* dfrt_manager_of(dfrt_flow* flow) { return dfrt_run_of(flow)->manager; }

static inline dfrt_doorbell* dfrt_io_doorbell(const dfrt_executor_manager* manager) {
  return manager->doorbell_block->bytes;
}

// For work that only the I/O thread does. For any other, dfrt_manager_wake() can spare the wake-up.
static inline void dfrt_wake_io_thread(dfrt_executor_manager* manager) {
  atomic_store(&manager->is_woken, true);
  dfrt_doorbell_ring(dfrt_io_doorbell(manager));
}

// A decoded reply, which waits to be applied to its task.
typedef struct dfrt_reply {
  dfrt_record_kind kind;
  dfrt_reply_record record;
  dfrt_fault fault;
  dfrt_list outputs;
} dfrt_reply;

typedef struct dfrt_lane {
  dfrt_lane_memory* memory;
  dfrt_pipe pipe;
  dfrt_reply reply;
  dfrt_processor* processor;  // whose thread is blocked until `reply` comes, or NULL
  bool has_reply;
  uint64_t blocking_id;  // of the last blocking call; 0 once that has been told that it is cancelled
  dfrt_sent_reuses sent_reuses;
} dfrt_lane;

// A call that was sent ahead: a pipelined call, or a step.
typedef struct dfrt_slot {
  dfrt_task* task;  // NULL for a step, and once the call has been taken back
  uint64_t id;
  dfrt_forwarded_call* forwarded;  // or NULL
  uint32_t claim;                  // an index into the lane's claims
  bool was_suspended;
  bool is_revoked;
  bool is_recalled;
  bool is_cancelled;  // and the executor has been told so
  dfrt_reply reply;
} dfrt_slot;

// How the driver reaches an executor: see shm_transport.c and mailbox_transport.c.
typedef struct dfrt_transport {
  dfrt_codec codec;  // how payloads are lent; each executor has a copy, with its own pool and side
  bool forwards_calls;
  // Announces a channel that has just been attached.
  void (*open)(dfrt_channel* channel);
  // Sends the records in the lane's pipe.
  void (*send)(dfrt_channel* channel, dfrt_lane* lane);
  // Whether the executor has begun the call.
  bool (*is_claimed)(const dfrt_channel* channel, const dfrt_slot* slot);
  // Tells the executor that `slot->is_revoked` has changed.
  void (*revoke)(dfrt_channel* channel, const dfrt_slot* slot);
  // Revokes the call unless it has begun. Returns true if it is known at once that it had not; another host
  // says so later, with DFRT_RECALL.
  bool (*recall)(dfrt_channel* channel, const dfrt_slot* slot);
  // Lets a call see that it is cancelled. Unless it is a blocking call, it has been revoked before.
  void (*cancel)(dfrt_channel* channel, dfrt_lane* lane, dfrt_cancel_record record);
  // Repairs what an executor's death may have left half done.
  void (*recover)(dfrt_executor_manager* manager);
} dfrt_transport;

// It outlives its process: a restart is a new incarnation of the same executor.
struct dfrt_executor {
  dfrt_executor* next;
  dfrt_executor_manager* manager;
  const dfrt_transport* transport;
  dfrt_codec codec;
  dfrt_table channels;
  uint32_t incarnation;
  uint64_t completed_calls;
  bool is_released;
  bool has_timed_out;  // its process is ending itself, since a call has outlived its call_timeout

  // For shared memory.
  dfrt_buffer* block;  // holds `memory`
  dfrt_uplink_memory* memory;
  dfrt_pipe pipe;
  dfrt_table leases;
  dfrt_lease_request wanted;

  // For another host.
  dfrt_mailbox mailbox;
  int64_t clock_offset;  // how far its monotonic clock is ahead of the driver's
  bool is_journal_lost;  // so any call that it was sent may have begun
};

#define DFRT_EACH_CHANNEL(channel, executor) DFRT_EACH_IN_TABLE(dfrt_channel, channel, &(executor)->channels)

static inline void dfrt_executor_set_transport(dfrt_executor* executor, const dfrt_transport* transport) {
  executor->transport = transport;
  executor->codec = transport->codec;
  executor->codec.pool = executor->manager->flow->pool;
  executor->codec.side = executor;
}

// The driver's end of one replica in an executor.
struct dfrt_channel {
  dfrt_link link;  // in `busy_channels`
  dfrt_replica* replica;
  dfrt_executor* executor;  // NULL while no process has the replica
  uint32_t handle;
  dfrt_buffer* block;  // holds the lanes' memory
  dfrt_signal signal;
  bool has_opened;  // in any process so far
  bool is_closing;
  bool is_lost;        // its executor will not be started again
  dfrt_fault refusal;  // why its first start failed
  char* exit_reason;   // of its last executor

  // A ring of the calls that were sent ahead, which only calls.c moves: collected <= answered <= sent.
  dfrt_slot* slots;
  uint64_t slot_mask;
  uint64_t sent;
  uint64_t answered;
  uint64_t collected;
  bool is_draining;  // the executor may be skipping batches, so none is sent until all are back

  // For recall.c.
  dfrt_timer recall_timer;
  uint64_t watched;  // the place of the call that it has seen running
  int64_t watched_since;

  // For frozen.c.
  int64_t silent_since;  // when it was first seen to await a reply, if none has come since; else 0
  bool is_frozen;

  // What credit.c reckons with.
  bool has_answered;
  int64_t call_time;    // a moving estimate
  uint64_t input_size;  // of the last call
  uint64_t output_size;

  // For another host.
  uint64_t begun_id;    // of the call that is running, or 0
  uint64_t credit;      // its share of the run's
  uint64_t open_hops;   // of forwarded calls that will come here, or have come and are not yet collected
  dfrt_list hops;       // those of them that have a task, in order
  bool cannot_forward;  // a call has given something other than one plain message

  uint32_t lane_count;
  dfrt_lane lanes[];
};

static inline dfrt_slot* dfrt_slot_at(const dfrt_channel* channel, uint64_t place) {
  return &channel->slots[place & channel->slot_mask];
}

static inline bool dfrt_slot_may_have_begun(const dfrt_channel* channel, const dfrt_slot* slot) {
  return channel->executor->is_journal_lost || channel->executor->transport->is_claimed(channel, slot);
}

// One replica's part in a forwarded call, after the first replica's.
struct dfrt_hop {
  dfrt_link link;  // in its channel's `hops`
  dfrt_replica* replica;
  dfrt_slot slot;
  bool has_reply;
};

// One message's way along a chain. Its owner is first the slot of the first call, then that call's output,
// then the next hop, and so on.
struct dfrt_forwarded_call {
  uint64_t id;
  uint32_t handle;
  uint32_t hop_count;
  uint32_t next;  // the first hop that has not been collected
  dfrt_txn* txn;
  dfrt_hop hops[];
};

#define DFRT_EACH_OPEN_HOP(hop, forwarded)                    \
  for (dfrt_hop* hop = (forwarded)->hops + (forwarded)->next; \
       hop < (forwarded)->hops + (forwarded)->hop_count; hop++)
#define DFRT_EACH_IN_CHAIN(member, head) \
  for (const dfrt_stage* member = (head); member != NULL; member = member->follower)

// Whether the replica's only proc is a generator or a source; see steps.c.
static inline bool dfrt_takes_steps(const dfrt_replica* replica) {
  const dfrt_processor* only = replica->processors;
  return only != NULL && only->next_of_node == NULL && !replica->desc->catches_exceptions &&
         !replica->desc->has_loop &&
         (only->stage->kind == DFRT_SOURCE || (only->stage->kind == DFRT_PLAIN && only->desc->is_generator));
}

// reply.c
// Returns false if the record is corrupt.
bool dfrt_reply_decode(dfrt_reply* reply, dfrt_channel* channel, dfrt_record_kind kind, dfrt_cursor* body);
// Makes up the reply to a call that will get none. If the call had begun, it fails with `exit_reason`.
// Otherwise it will be sent again.
void dfrt_reply_cut_off(dfrt_reply* reply, const dfrt_task* task, bool was_begun, const char* exit_reason);
// After that: if the executor was killed for being frozen, a call that had begun has timed out instead.
void dfrt_reply_blame_freeze(dfrt_reply* reply, const dfrt_channel* channel);
// Moves the outputs and the fault to the task.
void dfrt_reply_apply(dfrt_reply* reply, dfrt_task* task);
void dfrt_reply_clear(dfrt_reply* reply);
// Clears a reply that will not be collected because the run has halted, and reports its fault.
void dfrt_slot_abandon(dfrt_slot* slot, dfrt_replica* replica);

// channel.c. The first four are entries of the backend; see sched/backend.h.
bool dfrt_channel_create(dfrt_replica* replica);
void dfrt_channel_free(dfrt_replica* replica);
void dfrt_channel_interrupt(dfrt_replica* replica);
bool dfrt_channel_has_begun_to_close(const dfrt_replica* replica);
void dfrt_channel_detach(dfrt_channel* channel);
void dfrt_lane_flush(dfrt_channel* channel, dfrt_lane* lane);
void dfrt_lane_send(dfrt_channel* channel, dfrt_lane* lane, dfrt_record_kind kind, const void* body,
                    size_t size);
// Encodes a call, without flushing it. Records a fault and returns false if an argument is a remote reference
// whose executor has died, or if its session's object was in one.
bool dfrt_lane_put_call(dfrt_channel* channel, dfrt_lane* lane, dfrt_task* task, dfrt_call_record record,
                        const dfrt_forwarded_call* forwarded);

// remote_ref.c
// Returns NULL if there is no memory.
dfrt_buffer* dfrt_remote_ref_create(dfrt_executor* executor, const dfrt_lease* lease);
// Tells the executors which remote references have been released.
void dfrt_remote_refs_flush(dfrt_executor_manager* manager);

// chain.c
void dfrt_find_chains(dfrt_run* run);
// Has the messages of the stage's chain, if it is in one, go through the driver until the chain is empty and
// fit again.
void dfrt_chain_close(dfrt_stage* member);
// Called before the stage takes its next message. It does nothing unless the stage is a chain's head.
void dfrt_chain_try_to_open(dfrt_stage* head);
// Whether the stage heads a chain that will open once it is empty, and so must take no more messages.
bool dfrt_chain_is_draining(const dfrt_stage* head);

// credit.c
// Whether the replica has calls in flight, while another of its set has none.
bool dfrt_has_idle_sibling(const dfrt_replica* replica);
// Whether the replica may be sent another call.
bool dfrt_has_credit(const dfrt_replica* replica);
// How many steps its generator or source may be sent ahead, and the size of the largest item for which that
// holds.
uint64_t dfrt_step_window(const dfrt_replica* replica, uint64_t* item_limit);
// The same for each generator of a replica with an event loop.
uint32_t dfrt_open_call_window(const dfrt_processor* processor, uint64_t* item_limit);
void dfrt_note_call_time(dfrt_channel* channel, int64_t elapsed);
// Called after a step of a replica on another host, which may have freed credit or emptied its chain.
void dfrt_credit_update(dfrt_replica* replica);

// forwarding.c
// For a task whose message has been forwarded to its executor already; and for such a message that will get
// no task.
void dfrt_hop_attach(dfrt_task* task);
void dfrt_hop_discard(dfrt_flow* flow, dflow_msg* msg);
// Completes the tag. Returns NULL, and fails the run, if there is no memory.
dfrt_forwarded_call* dfrt_forwarded_begin(const dfrt_task* task, dfrt_call_tag* tag);
// Called once the slot's reply has been applied. Hands the forwarded call to the task's output, or frees it.
void dfrt_forwarded_advance(dfrt_slot* slot);
// Stores the reply in its hop, and consumes it.
void dfrt_forwarded_receive(dfrt_channel* channel, dfrt_reply* reply);
// Gives up on the channel's unanswered hops with ids up to `fence`. `exit_reason` is set if its executor
// died.
void dfrt_forwarded_abandon(dfrt_channel* channel, uint64_t fence, const char* exit_reason);
// Abandons the replies in the hops of a replica that has closed.
void dfrt_forwarded_clear(dfrt_replica* replica);
void dfrt_forwarded_free(dfrt_executor_manager* manager);

// cancellation.c
// These tell the executor, once, that a call is cancelled: one that was sent ahead, and a lane's blocking
// call if that is.
void dfrt_slot_cancel(dfrt_channel* channel, dfrt_slot* slot);
void dfrt_lane_update_cancellation(dfrt_channel* channel, dfrt_lane* lane);
void dfrt_blocking_calls_cancel(dfrt_executor_manager* manager);
// Acts on DFRT_CANCEL_EARLIER.
void dfrt_cancel_earlier_receive(dfrt_channel* channel, dfrt_lane* lane, dfrt_cancel_earlier_record record);

// calls.c
// Whether the call is unwanted, or is for a suspended node; for a batch, whether that holds for any member.
bool dfrt_call_is_unwanted(dfrt_task* task);
// Whether a generator is unwanted, or a source is to stop.
bool dfrt_steps_are_unwanted(const dfrt_task* task);
// Encodes a pipelined call, without flushing it. Returns false if its replica has a fault or the run failed.
bool dfrt_calls_send(dfrt_task* task);
// The same for a step of a generator or a source, which cannot fail.
void dfrt_calls_send_step(dfrt_task* task, uint64_t item_limit);
// Matches a reply to its call. Returns false if the record is corrupt, or no call is waiting.
bool dfrt_calls_receive(dfrt_channel* channel, const dfrt_record* record, dfrt_cursor* body);
// Whether the oldest pipelined call has its reply. If so, dfrt_calls_collect() removes it.
bool dfrt_calls_have_reply(const dfrt_channel* channel);
dfrt_slot* dfrt_calls_collect(dfrt_channel* channel);
// Whether the executor may have begun a call that it has not answered.
bool dfrt_calls_are_running(const dfrt_channel* channel);
// Gives every unanswered call a reply, after the executor's death and before the channel is detached.
void dfrt_calls_cut_off(dfrt_channel* channel, const char* exit_reason);
void dfrt_calls_revoke_steps(dfrt_channel* channel);
void dfrt_calls_revoke(dfrt_run* run);
// Abandons the calls before this place, which have all been answered or never will be.
void dfrt_calls_discard(dfrt_channel* channel, uint64_t end);
// Abandons all the calls of a replica that has closed.
void dfrt_calls_clear(dfrt_replica* replica);

// recall.c
// Sees to it that the calls which have been sent do not wait long behind a slow one.
void dfrt_recall_watch(dfrt_channel* channel);
// Acts on DFRT_RECALL.
void dfrt_recall_confirm(dfrt_channel* channel, uint64_t id);

// steps.c
// Encodes steps until `window` are on their way. `live` are already, and the first of them has the lead's id.
void dfrt_steps_send(dfrt_task* task, uint64_t live, uint64_t window, uint64_t item_limit);
// Applies the reply to a blocking call, and returns the call's status. The replica is stepping afterwards if
// more steps are on their way.
int32_t dfrt_steps_apply(dfrt_reply* reply, dfrt_task* task);
void dfrt_steps_stop(dfrt_replica* replica);
bool dfrt_steps_have_work(const dfrt_replica* replica);
// Whether the next reply can be taken only by the replica's own worker.
bool dfrt_steps_need_worker(const dfrt_replica* replica);
// Takes the replies that there is room for, and sends more steps.
void dfrt_steps_advance(dfrt_replica* replica, dfrt_worker* worker);

// open_calls.c, for a replica with an event loop. The first three are entries of its backend.
void dfrt_open_calls_start_step(dfrt_open_call* call, dfrt_worker* worker);
void dfrt_open_calls_cancel(dfrt_open_call* call, dfrt_worker* worker);
void dfrt_open_calls_take_reply(dfrt_open_call* call);
// These do for open calls what their namesakes in calls.c do for others.
bool dfrt_open_calls_receive(dfrt_channel* channel, dfrt_cursor* body);
void dfrt_open_calls_cut_off(dfrt_channel* channel, const char* exit_reason);
void dfrt_open_calls_clear(dfrt_replica* replica);

// pipeline.c. The first three are entries of the backend, and serve stepping replicas too.
bool dfrt_pipeline_has_work(const dfrt_replica* replica);
void dfrt_pipeline_step(dfrt_replica* replica, dfrt_worker* worker);
void dfrt_pipeline_schedule(dfrt_replica* replica);
// Has the I/O thread look at the run.
void dfrt_manager_wake(dfrt_executor_manager* manager);
// Steps the pipelined replicas that have work on this thread, which must not be in a step.
void dfrt_manager_drive(dfrt_run* run);

// proxy.c
// Stands in for the code of a replica that is not pipelined.
extern const dflow_factory dfrt_proxy_factory;
// Waits for the executor's Init. Returns false, perhaps with a fault, if the replica will not serve.
bool dfrt_proxy_open(dfrt_replica* replica);
void dfrt_proxy_close(dfrt_replica* replica);
void dfrt_proxy_abort(dfrt_task* task);

// dispatch.c
// Acts on every complete record in the pipe. A corrupt one fails the run.
void dfrt_dispatch_records(dfrt_executor* executor, dfrt_pipe* pipe);

// shm_transport.c. Nothing here uses mailbox_transport.c, which the host program selects.
extern const dfrt_transport dfrt_shm_transport;
// Dispatches whatever is in the executor's ring. The first is for the I/O thread, and the second for others.
void dfrt_shm_poll(dfrt_executor* executor);
void dfrt_shm_catch_up(dfrt_executor* executor);
// Answers the executor's request for leases, and releases the lock meanwhile.
void dfrt_shm_grant_leases(dfrt_executor* executor);

// executor.c
// Releases all that its process held, and starts a new incarnation.
void dfrt_executor_clear(dfrt_executor* executor);

// manager.c. The last three are the run's hooks; see run/run.h.
bool dfrt_manager_create(dfrt_run* run);
bool dfrt_manager_start(dfrt_run* run);
void dfrt_manager_note_closing(dfrt_run* run);
void dfrt_manager_free(dfrt_run* run);
