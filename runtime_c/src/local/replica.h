// A replica is one instance of a node's UDF. A replica set is all of a node's replicas, with one version of
// its code. A processor runs one stage's tasks on one replica. The run's lock guards them all, unless a field
// says otherwise.
#pragma once

#include "base/table.h"
#include "flow/flow.h"
#include "flow/subscription.h"
#include "local/loader.h"
#include "local/state.h"
#include "local/timings.h"
#include "sched/backend.h"

typedef struct dflow_node dfrt_replica;
typedef struct dfrt_replica_set dfrt_replica_set;
typedef struct dfrt_processor dfrt_processor;

// What a queue proc is waiting for, inside its call.
typedef enum dfrt_block { DFRT_NOT_BLOCKED, DFRT_FOR_INPUT, DFRT_FOR_ROOM, DFRT_FOR_REPLICA } dfrt_block;

struct dfrt_processor {
  dfrt_stage* stage;
  dfrt_replica* replica;
  dfrt_processor* next_of_node;
  const dfrt_call_desc* desc;
  uint32_t ordinal;  // among its replica's processors
  const dflow_proc* proc;
  dfrt_worker* own_worker;  // if only that worker may run it
  dfrt_state state;
  dfrt_task* task;    // that is running, has yielded, or is pending
  bool is_under_way;  // an executor is in the middle of that task
  bool is_cut_off;    // that executor has died
  uint64_t sequence_at_step;
  dfrt_block block;

  // On a replica with an event loop, these take the place of `task`; see open_call.h.
  dfrt_list running_calls;  // in the order in which their steps began
  dfrt_list paused_calls;
  dfrt_list due_calls;  // that have a reply to be taken, or are to be cancelled
  uint32_t open_count;
  dfrt_news news;

  bool is_in_code;
  bool is_polling;  // it is a source whose last call gave nothing
  int64_t entered_at;
  // Only the thread that runs the call touches these.
  dfrt_span span;
  uint32_t weight;  // how many calls this one is timed for; 0 if it is not timed
};

// It is also the UDF ABI's handle for a node.
struct dflow_node {
  dfrt_runnable runnable;
  dfrt_flow* flow;
  dfrt_scheduler* scheduler;
  dfrt_replica_set* set;
  const dfrt_backend* backend;
  uint32_t index;  // of its node
  uint32_t place;  // in its set
  const dfrt_node_desc* desc;
  dflow_params params;
  dfrt_processor* processors;
  dfrt_timings* timings;  // its node's

  struct dfrt_channel* channel;  // the backend's own state, if an executor runs the replica
  bool is_pipelined;             // it is sent calls before the last has returned
  bool is_stepping;              // its executor is resuming its generator or source on credit
  bool is_down;                  // its executor is not ready
  uint32_t calls_ahead;

  // Only with an event loop.
  dfrt_table open_calls;
  uint32_t open_count;
  uint32_t running_steps;
  // The loop's thread writes these two without the lock.
  _Atomic int64_t loop_busy_since;  // 0 while it waits for events
  int64_t loop_busy_time;           // since a step last ended

  dfrt_job job;
  dfrt_library* library;
  const dflow_factory* factory;
  void* self;
  bool is_created;
  int64_t backoff;  // the delay before its Init is called again, or 0
  dfrt_timer retry;
  dfrt_fault fault;  // of its start or its close. A call's fault is its task's

  dfrt_worker* own_worker;  // the first of its own workers, which opens and closes it
  uint32_t own_worker_count;
  dfrt_worker* worker;  // that is running it now
  bool is_serving;
  bool is_loading;    // the loader has a job for it, to bring it up or down
  bool is_on_loader;  // and is in that job
  bool has_begun_to_close;
  bool is_retired;
  bool is_suspended;

  uint64_t calls;
  uint64_t errors;
  uint64_t retries;
  uint64_t dropped;
  uint64_t timeouts;
  uint32_t untimed_calls;  // since the last timed one
};

struct dfrt_replica_set {
  dfrt_link link;
  dfrt_stage* stages;
  dfrt_processor* processors;  // stage by stage
  uint32_t count;
  uint32_t starting_count;
  uint32_t live_count;
  bool is_installed;      // the node's stages use it
  bool is_dismissed;      // it is closing, though the run goes on
  dfrt_failure* failure;  // why new code could not start
  dfrt_replica replicas[];
};

#define DFRT_EACH_REPLICA(replica, set) \
  for (dfrt_replica* replica = (set)->replicas; replica < (set)->replicas + (set)->count; replica++)
#define DFRT_EACH_PROCESSOR(each, replica) \
  for (dfrt_processor* each = (replica)->processors; each != NULL; each = each->next_of_node)

static inline bool dfrt_replica_is_wanted(const dfrt_replica* replica) {
  return !replica->flow->is_stopping && !replica->set->is_dismissed;
}

// A suspended node discards its tasks, but still lets a flush marker through, and closes objects.
static inline bool dfrt_replica_discards(const dfrt_replica* replica, const dfrt_task* task) {
  return replica->is_suspended && !task->txn->is_flush_marker && !task->is_closer;
}

// Whether a source's next item would be admitted or dropped at once, or the source is to stop.
static inline bool dfrt_source_may_go_on(const dfrt_stage* stage) {
  return stage->flow->is_input_closed || stage->flow->graph->overflow != DFRT_BLOCK ||
         stage->own_domain.waiting.count == 0;
}

static inline dfrt_processor* dfrt_task_processor(const dfrt_task* task) {
  return &task->stage->processors[task->replica->place];
}

// Releases the lock for the replica's code, and enters or leaves the interpreter. dfrt_worker_end_call()
// follows.
void dfrt_begin_call(dfrt_worker* worker, dfrt_replica* replica, dfrt_task* task, bool is_quick);

// The rest need no lock.
// Tells dfrt_current_node() whose code the loader is running, or NULL.
void dfrt_set_current_replica(dfrt_replica* replica);
// Records a fault for the replica's call that this thread is in, or else for the replica. Takes the cause.
void dfrt_replica_fail(dfrt_replica* replica, dflow_code code, const char* message, dfrt_buffer* cause);
dfrt_fault* dfrt_current_fault(dfrt_replica* replica);
#define dfrt_replica_failf(replica, ...) dfrt_fault_setf(dfrt_current_fault(replica), __VA_ARGS__)
// Gives a task any fault that was recorded for its replica outside the call, as by a thread of the UDF's own.
void dfrt_task_adopt_fault(dfrt_task* task);
