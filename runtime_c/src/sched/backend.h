// Where a replica's code runs: on this process's threads, in an executor, or here on behalf of a driver.
//
// The layers below remote/ reach executors only through this table. Entries expect the run's lock, unless
// they say otherwise, and those marked optional may be NULL.
#pragma once

#include "sched/worker.h"

struct dfrt_open_call;

typedef struct dfrt_backend {
  bool needs_own_worker;
  // Optional, and without the lock: make and free `replica->channel`.
  bool (*create)(dflow_node* replica);
  void (*destroy)(dflow_node* replica);

  // Begins to bring the replica up. False if the system has no thread for that.
  bool (*load)(dflow_node* replica);
  // On the replica's own worker, if it has one; both may release the lock. close() follows if open() returned
  // true.
  bool (*open)(dflow_node* replica, dfrt_worker* worker);
  void (*close)(dflow_node* replica, dfrt_worker* worker);
  // Optional. Begins to destroy the replica, and later calls dfrt_replica_closed(). False if there is nothing
  // to destroy.
  bool (*unload)(dflow_node* replica);
  // Optional. Wakes whoever waits on behalf of a replica that is no longer wanted.
  void (*interrupt)(dflow_node* replica);
  // Optional. Whether a replica that was told to close has got as far as its close().
  bool (*has_begun_to_close)(const dflow_node* replica);
  // Optional. Takes the place of an own worker's usual wait for calls, until the replica is to close.
  void (*serve)(dfrt_worker* worker);

  // These four are called without the lock. cancel() ends a generator that has yielded.
  void (*cancel)(dflow_call* task);
  // From inside a queue proc: waits for an input, and sends an output, which it takes.
  dflow_code (*dequeue)(dflow_call* task, uint32_t input, double timeout, dflow_msg** msg);
  dflow_code (*send)(dflow_call* task, uint32_t output, dflow_msg* msg);
  // Optional. Sends a log line elsewhere than to this run's host.
  void (*log)(const dflow_node* replica, int32_t level, const char* text);

  // Optional. Stops a call that has outlived its call_timeout, and may release the lock.
  void (*stop_call)(dflow_call* task);
  // Only where the transactions are another process's: these stand in for those of flow/cancellation.c.
  bool (*is_cancelled)(dflow_call* task);
  int64_t (*caller_deadline)(dflow_call* task);
  void (*cancel_earlier)(dflow_call* task, uint32_t member);

  // Only for a pipelined or stepping replica, which is sent calls before the last has returned. No worker
  // waits for those, so the backend says when there is something to send or collect, does it, and finds the
  // thread.
  bool (*has_work)(const dflow_node* replica);
  void (*step)(dflow_node* replica, dfrt_worker* worker);
  void (*schedule)(dflow_node* replica);

  // Only for a replica with an event loop; see local/open_call.h. All may release the lock.
  // Where its calls are scheduled: these begin a call's next step, and ask a call to end. Neither waits.
  void (*start_step)(struct dfrt_open_call* call, dfrt_worker* worker);
  void (*cancel_call)(struct dfrt_open_call* call, dfrt_worker* worker);
  // Where its calls are scheduled but not made: acts on the first reply of a call that has one.
  void (*take_reply)(struct dfrt_open_call* call);
  // Where its calls are made: does one piece of the work that the loop was woken for, or returns false.
  bool (*poll)(dfrt_worker* worker);
  // The same: acts on the end of a step, and returns whether a generator is to make its next at once.
  bool (*end_step)(struct dfrt_open_call* call, int32_t status, dfrt_worker* worker);
} dfrt_backend;
