// The calls of a replica that has an event loop, of which many are open at once.
//
// A step is a call up to its result, or a generator up to its next item. An open call is running while a step
// is under way, and paused while a generator waits for room. No thread waits for a step. concurrent.c
// schedules the steps, in the driver. event_loop.c makes them, there or in an executor.
//
// `concurrency` bounds the open calls of each proc, and the running steps of all a replica's procs together.
// One bound on all open calls would let paused generators keep out the proc that reads their items.
//
// Every function expects the run's lock.
#pragma once

#include "local/replica.h"

typedef struct dfrt_open_call {
  dfrt_link link;
  dfrt_list* list;  // one of its processor's three
  dfrt_processor* processor;
  dfrt_task* task;
  dfrt_subscription subscription;  // in the driver, unless it is a source's
  uint32_t handle;                 // in its replica's table
  bool is_running;
  bool is_cancelled;      // it has been asked to end, and runs until it has
  dfrt_failure* refusal;  // of a generator's item; it stands once the generator has been closed
  int64_t entered_at;     // of its step, by the coarse clock
  int64_t step_start;     // the same by the precise clock, where the step is made
  int64_t cancelled_at;   // when its task was told, where the step is made; or 0
  dfrt_timer grace;       // in an executor, once it has timed out

  // For an executor's call; see remote/driver/open_calls.c.
  uint64_t id;
  dfrt_list replies;    // in the driver
  bool has_last_reply;  // the same
  uint32_t credit;      // in the executor: how many more steps it may begin
  uint32_t window;
  uint32_t reserve;  // how much of its credit it must keep, until the driver has caught up
  uint64_t item_limit;
} dfrt_open_call;

#define DFRT_EACH_OPEN_CALL(call, replica) DFRT_EACH_IN_TABLE(dfrt_open_call, call, &(replica)->open_calls)

// Opens a call for a task that the processor's replica has taken, as paused. NULL if there is no memory.
dfrt_open_call* dfrt_open_call_create(dfrt_processor* processor, dfrt_task* task);
// Leaves its task alone, which may have been freed once it was unsubscribed.
void dfrt_open_call_free(dfrt_open_call* call);
// These note that a step begins, that the call now waits for room, and that it needs its worker.
void dfrt_open_call_run(dfrt_open_call* call);
void dfrt_open_call_pause(dfrt_open_call* call);
void dfrt_open_call_set_due(dfrt_open_call* call, bool is_due);

// Whether the call is to be cancelled, and has not been yet.
bool dfrt_open_call_is_unwanted(const dfrt_open_call* call);
// Whether a paused call may make its next step.
bool dfrt_open_call_may_resume(const dfrt_open_call* call);
// The first such call, or NULL.
dfrt_open_call* dfrt_next_to_resume(const dfrt_processor* processor);
// Whether the processor may open another call.
bool dfrt_may_open_call(const dfrt_processor* processor);
// Makes the calls due that have become unwanted.
void dfrt_find_unwanted_calls(dfrt_processor* processor);
bool dfrt_open_calls_have_work(const dfrt_processor* processor);
