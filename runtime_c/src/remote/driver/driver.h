// The driver's side of executors. The run's lock guards it all, and every function expects it.
#ifndef DFRT_DRIVER_H_
#define DFRT_DRIVER_H_

#include "memory/arena.h"
#include "remote/transport/mail.h"

struct dfrt_executor_manager {
  dfrt_run* run;
  dfrt_arena* arena;
  dfrt_buffer* doorbell_block;
  dfrt_worker io_thread;  // it takes only the steps that run no user code and never wait
  bool has_thread;
  bool is_driven;
  atomic_bool is_woken;
  // Read without the lock. None is freed before the run, and one that was released is used again.
  _Atomic(dfrt_executor*) executors;
  _Atomic(dfrt_buffer*) forgotten;  // resident objects, which may be let go of on any thread
  dfrt_list ready;
  dfrt_list busy_channels;  // with calls that were sent ahead

  // Of executors on other hosts.
  uint32_t last_mailbox;
  uint64_t last_call_id;  // of a call
  dfrt_table forwarded_calls;
};

static inline dfrt_doorbell* dfrt_io_doorbell(const dfrt_executor_manager* manager) {
  return manager->doorbell_block->bytes;
}

struct dfrt_executor {
  dfrt_executor* next;
  dfrt_executor_manager* manager;
  dfrt_buffer* block;
  dfrt_uplink_memory* memory;
  dfrt_pipe pipe;
  dfrt_codec codec;
  dfrt_table leases;
  dfrt_table channels;
  uint32_t incarnation;
  uint64_t completed_calls;
  dfrt_lease_request wanted;
  bool is_released;

  dfrt_mailbox* mailbox;  // its own, while it is on another host; else NULL
  dfrt_mailbox own_mailbox;
  int64_t clock_lead;
  bool is_untraceable;
};

#define DFRT_EACH_CHANNEL(channel, executor)                                                     \
  for (uint32_t handle = 0; handle < (executor)->channels.size; handle++)                        \
    for (dfrt_channel* channel = dfrt_table_get(&(executor)->channels, handle); channel != NULL; \
         channel = NULL)

// A record that is waiting for the thread that asked.
typedef struct dfrt_reply {
  dfrt_record_kind kind;
  dfrt_reply_record record;
  dfrt_fault fault;
  dfrt_list outputs;
} dfrt_reply;

#define DFRT_REMEMBERED_INPUTS 8

typedef struct dfrt_lane {
  dfrt_lane_memory* memory;
  dfrt_pipe pipe;
  dfrt_reply reply;
  dfrt_processor* processor;  // that is waiting for the reply, or NULL
  bool has_reply;
  uint64_t reuse_ids[DFRT_REMEMBERED_INPUTS];  // of the reused message that each input was last sent
} dfrt_lane;

typedef struct dfrt_slot {
  dfrt_task* task;
  uint64_t id;                     // of a call to another host
  dfrt_forwarded_call* forwarded;  // or NULL
  bool was_suspended;
  bool is_revoked;
  dfrt_reply reply;
} dfrt_slot;

struct dfrt_channel {
  dfrt_link link;  // while it is busy
  dfrt_replica* replica;
  dfrt_executor* executor;  // NULL while no process has it
  uint32_t handle;
  dfrt_buffer* block;
  dfrt_signal signal;
  bool has_opened;  // in some process
  bool is_closing;
  bool is_lost;        // its executor will not be started again
  dfrt_fault refusal;  // why it did not open at first
  char* exit_reason;   // of its last executor

  // Calls that were sent ahead, by their number. Those up to `answered` have their replies.
  dfrt_slot* slots;
  uint64_t slot_mask;
  uint64_t sent;
  uint64_t answered;
  uint64_t collected;
  bool has_answered;
  int64_t call_time;    // of late
  uint64_t input_size;  // of the last call
  uint64_t output_size;

  // On another host.
  uint64_t begun_id;  // of the call that it is in, or 0
  uint64_t credit;    // its part of the run's
  uint64_t open_hops;
  dfrt_list hops;       // of those, the ones that have their tasks
  bool cannot_forward;  // it has given several messages for one call

  uint32_t lane_count;
  dfrt_lane lanes[];
};

static inline dfrt_slot* dfrt_slot_of(const dfrt_channel* channel, uint64_t place) {
  return &channel->slots[place & channel->slot_mask];
}

// executor.c
// Reads and acts on all that it has sent.
void dfrt_executor_listen(dfrt_executor* executor);
void dfrt_executor_read(dfrt_executor* executor, dfrt_pipe* records);
// A buffer that stands for what has stayed there, or NULL.
dfrt_buffer* dfrt_executor_name_remote_ref(dfrt_executor* executor, const dfrt_lease* lease);
// Answers DFRT_BORROW, and releases the lock meanwhile.
void dfrt_executor_lend(dfrt_executor* executor);
// Takes the resident buffer.
void dfrt_executor_forget(dfrt_buffer* remote_ref);
// Whether it can read the message: an object is only where it was left.
bool dfrt_executor_can_read(const dfrt_executor* executor, const dflow_msg* msg);
// Gives back its memory; its struct stays.
void dfrt_executor_clear(dfrt_executor* executor);

// hosts/distant.c
void dfrt_executor_mail(dfrt_executor* executor, dfrt_record_kind kind, uint32_t channel, uint32_t lane,
                        const void* body, size_t size);

// channel.c
// False if the record makes no sense.
bool dfrt_channel_receive(dfrt_channel* channel, const dfrt_record* record, dfrt_cursor* body);
// Parts it from its executor.
void dfrt_channel_detach(dfrt_channel* channel);
// Whether its executor had begun to close the node; and whether it was in any of its code.
bool dfrt_channel_was_closing(const dfrt_channel* channel);
bool dfrt_channel_is_in_code(const dfrt_channel* channel);
// Before it is parted from a dead one: settles each call that was under way.
void dfrt_channel_cut_off(dfrt_channel* channel, const char* exit_reason);
bool dfrt_channel_may_have_begun(const dfrt_channel* channel, uint64_t id);
void dfrt_slot_cut_off(dfrt_slot* slot, bool was_begun, const char* exit_reason);
void dfrt_lane_flush(dfrt_channel* channel, dfrt_lane* lane);
void dfrt_lane_send(dfrt_channel* channel, dfrt_lane* lane, dfrt_record_kind kind, const void* body,
                    size_t size);
// Writes a call, to be flushed. False, with a fault, if an argument has died with an executor.
bool dfrt_lane_put_call(dfrt_channel* channel, dfrt_lane* lane, const dfrt_task* task,
                        dfrt_call_record record, const dfrt_forwarded_call* forwarded);
// Moves it into the task and its node's fault.
void dfrt_reply_apply(dfrt_reply* reply, dfrt_task* task);
void dfrt_reply_clear(dfrt_reply* reply);

// pipeline.c
// How many calls the node's own queue lets it have under way.
uint64_t dfrt_pipeline_window(const dfrt_replica* replica);
// Tells its executor whether the call is still wanted: by the claim, or without one by mail.
void dfrt_slot_revoke(dfrt_slot* slot, dfrt_replica* replica, const dfrt_task* task, atomic_uint* claim);
// For a reply that will not be collected.
void dfrt_slot_abandon(dfrt_slot* slot, dfrt_replica* replica);
// When its executor has let go of the node.
void dfrt_pipeline_clear(dfrt_replica* replica);

#endif  // DFRT_DRIVER_H_
