// An executor's side. Each replica that it hosts is a run of its own, which loads, starts and closes the
// replica as any run does, but takes its calls from the driver.
//
// uplink.c is at the bottom. serve.c and the two transports use it, and not each other. serve.c also uses
// cancellation.c, and open_calls.c uses serve.c.
#pragma once

#include "remote/transport/shm.h"

// Who will read the output that a lane is encoding. This is the `side` of the lane's codec.
typedef struct dfrt_readers {
  const dfrt_task* task;
  bool has_driver;
  bool is_here;       // every reader is in this executor
  uint32_t follower;  // the mailbox to which it is forwarded, or 0
} dfrt_readers;

// The state of the thread that serves one lane.
typedef struct dfrt_hosted_lane {
  dfrt_worker* worker;
  dfrt_replica* replica;
  uint32_t channel;
  dfrt_lane_memory* memory;
  dfrt_pipe pipe;
  dfrt_codec codec;
  dfrt_kept_reuses kept_reuses;
  uint32_t waiting_records;  // in `pipe`
  uint64_t failed_sequence;  // of the last transaction with a failed call
  dfrt_readers readers;
  bool has_credit;  // for a call that `is_on_credit`
  bool cannot_forward;
  bool is_closed;
  bool is_dying;  // its call has timed out and has been answered, and the process is about to end
} dfrt_hosted_lane;

// A call that is under way, as `dfrt_task.hosted` points to it.
typedef struct dfrt_hosted_call {
  dfrt_hosted_lane* lane;
  const dfrt_call_record* record;
  bool is_abort;  // it closes a generator
} dfrt_hosted_call;

// How an executor reaches the driver: see shm_transport.c and mailbox_transport.c.
typedef struct dfrt_uplink_transport {
  dfrt_codec codec;       // how payloads are lent; each lane has a copy, with its own pool and side
  int64_t last_words_ns;  // how long the records that have been flushed may take to leave the process

  // These are called with the uplink's lock.
  bool (*may_forward)(uint64_t id);
  // Called for each record, once it is complete.
  void (*commit)(bool is_forwarded);
  // Sends the records in the uplink's pipe. Unless the thread is idle, it may wait for more.
  void (*send)(bool is_idle);
  void (*send_now)(void);
  // Called when a thread has run out of calls.
  void (*go_idle)(void);

  // These are called without it.
  // Called for each call in turn. Begins it, and returns true, if it is wanted and was not revoked.
  bool (*claim)(const dfrt_hosted_lane* lane, const dfrt_call_record* call, bool is_wanted);
  bool (*is_revoked)(const dfrt_hosted_lane* lane, const dfrt_call_record* call);
  bool (*is_cancelled)(const dfrt_hosted_lane* lane, const dfrt_call_record* call);
  // Asks for the records that did not fit into the lane's ring.
  void (*refill)(const dfrt_hosted_lane* lane);
  // Lets the driver know that the replica's close() comes next; and then that it has returned.
  void (*begin_closing)(const dfrt_hosted_lane* lane);
  void (*close)(uint32_t channel);
} dfrt_uplink_transport;

// The process's one connection to the driver.
extern struct dfrt_uplink {
  const dfrt_uplink_transport* transport;
  char* base;           // what offsets count from: the arena, or NULL on another host
  unsigned fork_count;  // differs from dfrt_fork_count in a forked child
  dfrt_lock lock;       // guards the rest, and the transport's state
  dfrt_pipe* pipe;
  dfrt_table remote_refs;
} dfrt_uplink;

// How many more calls this thread has waiting, or DFRT_IDLE. A thread that is not idle sends its returned
// leases with its next record, and may request leases for all those calls at once.
extern _Thread_local uint32_t dfrt_backlog;
#define DFRT_IDLE UINT32_MAX

static inline void* dfrt_uplink_address(uint64_t offset) {
  return (void*)((uintptr_t)dfrt_uplink.base + offset);
}

// uplink.c. These are safe from any thread.
void dfrt_uplink_connect(const dfrt_uplink_transport* transport, dfrt_pipe* pipe);
// The lock is held from the first of these to the second. Releasing a message in between would deadlock.
dfrt_pipe* dfrt_uplink_begin(dfrt_record_kind kind, uint32_t channel, uint32_t lane);
void dfrt_uplink_end(bool is_forwarded);
void dfrt_uplink_flush(void);
// The same, without waiting for more records to share the trip.
void dfrt_uplink_flush_now(void);
// Writes and flushes one record.
void dfrt_uplink_send(dfrt_record_kind kind, uint32_t channel, const void* body, size_t size);
void dfrt_uplink_go_idle(void);
// Returns a new reference, or NULL.
dfrt_buffer* dfrt_uplink_get_remote_ref(uint32_t handle);
void dfrt_uplink_release_remote_ref(uint32_t handle);
// Ends the process. The driver sees a death like any other.
_Noreturn void dfrt_uplink_die(const char* reason);
// Returns its argument, or ends the process for lack of memory if that is NULL.
void* dfrt_uplink_need(void* allocated);

// cancellation.c, with the run's lock. The first five are entries of the backends; see sched/backend.h.
void dfrt_hosted_stop_call(dfrt_task* task);
void dfrt_hosted_stop_open_call(dfrt_task* task);
bool dfrt_hosted_is_cancelled(dfrt_task* task);
int64_t dfrt_hosted_caller_deadline(dfrt_task* task);
void dfrt_hosted_cancel_earlier(dfrt_task* task, uint32_t member);
// Called when the task's code has returned. It does not return itself if the call has been stopped.
void dfrt_hosted_call_end(dfrt_task* task);

static inline uint64_t dfrt_call_id(const dfrt_call_record* call) {
  return call->tag.id != 0 ? call->tag.id : call->blocking_id;
}

// Entries of the backend; see sched/backend.h. The log is uplink.c's, and the rest are serve.c's.
void dfrt_hosted_serve(dfrt_worker* worker);
dflow_code dfrt_hosted_dequeue(dfrt_task* task, uint32_t input, double timeout, dflow_msg** msg);
dflow_code dfrt_hosted_send(dfrt_task* task, uint32_t output, dflow_msg* msg);
void dfrt_hosted_log(const dfrt_replica* replica, int32_t level, const char* text);
// What open_calls.c uses of serve.c, with the run's lock.
// Sets the worker's lane up, has it served, and then stops the replica.
void dfrt_hosted_with_lane(dfrt_worker* worker, void (*serve_lane)(dfrt_hosted_lane*));
// Moves what is in the lane's ring into its pipe.
void dfrt_hosted_read_ring(dfrt_hosted_lane* lane);
// Decodes a DFRT_CALL into a new task, which has a fault if an argument was lost.
dfrt_task* dfrt_hosted_get_task(dfrt_hosted_lane* lane, dfrt_cursor* body, dfrt_call_record* record);
// Pickles or copies what a task has staged, and its fault.
void dfrt_hosted_make_portable(dfrt_hosted_lane* lane, dfrt_task* task);
// Encodes a reply with the task's staged outputs and its fault, and then releases both.
void dfrt_hosted_reply(dfrt_hosted_lane* lane, dfrt_task* task, dfrt_reply_record record);
void dfrt_hosted_release_ref(dfrt_hosted_lane* lane, dfrt_cursor* body);
// open_calls.c: entries of the backend for a replica with an event loop.
void dfrt_hosted_serve_loop(dfrt_worker* worker);
bool dfrt_hosted_poll(dfrt_worker* worker);
bool dfrt_hosted_end_step(struct dfrt_open_call* call, int32_t status, dfrt_worker* worker);
// shm_transport.c: how the executor's pool gets its large buffers from the driver. No lock.
dfrt_buffer* dfrt_local_executor_lease(dfrt_pool* pool, uint64_t size, uint64_t* used_bytes);
