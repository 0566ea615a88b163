// A run: a flow, the threads that serve it, and the replica sets of its nodes. The flow's lock guards it all.
#pragma once

#include "local/replica.h"
#include "run/control.h"

// What a run tells the code that manages its executors, if it has any. All but free() are called with the
// lock.
typedef struct dfrt_executor_hooks {
  bool (*start)(dfrt_run* run);  // false if the system has no thread
  void (*wired)(dfrt_run* run);
  // Sends the calls that have become possible from this thread, which saves waking another.
  void (*drive)(dfrt_run* run);
  // Revokes pipelined calls that have not begun and are no longer wanted.
  void (*revoke)(dfrt_run* run);
  // Has the stage's calls go through the driver, and not from executor to executor, since it is being
  // suspended or replaced.
  void (*stop_forwarding)(dfrt_stage* stage);
  // The run has halted, has closed a replica set since, or is over.
  void (*closing)(dfrt_run* run);
  void (*free)(dfrt_run* run);
} dfrt_executor_hooks;

// From when new code is asked for until the caller knows what became of it.
typedef struct dfrt_replacement {
  dfrt_replica_set* successor;
  dfrt_replica_set* predecessor;  // once they have changed places
} dfrt_replacement;

struct dfrt_run {
  dfrt_flow flow;
  dfrt_scheduler scheduler;
  dfrt_list replica_sets;
  dfrt_replica_set** serving;  // by node
  dfrt_timings* timings;       // by node
  dfrt_replacement replacement;
  dfrt_list completion_queues;
  bool has_begun;
  // The first thread that pulled, and how many have: 0, 1, or 2 for more.
  pthread_t first_puller;
  uint32_t pulling_threads;

  const dfrt_backend* local_backend;
  const dfrt_backend* loop_backend;  // for a local replica that has an event loop
  // These three are NULL unless a node is remote.
  const dfrt_backend* remote_backend;
  const dfrt_executor_hooks* executors;
  struct dfrt_executor_manager* manager;
  _Atomic uint64_t credit;  // how many more calls may be on their way to other hosts; read without the lock

  dfrt_timer watchdog;
  uint64_t sequence_at_watch;
  int64_t last_busy;
  uint64_t rescues;

  dfrt_timer stall_timer;
  dfrt_event stall_event;
  bool is_stall_posted;
  int64_t told_stall;  // the start of the last wait for admission that was reported
};

#define DFRT_EVERY_REPLICA(replica, run)                              \
  DFRT_EACH(dfrt_replica_set, set_of_##replica, &(run)->replica_sets) \
  DFRT_EACH_REPLICA(replica, set_of_##replica)

static inline dfrt_run* dfrt_run_of(dfrt_flow* flow) { return DFRT_CONTAINER(dfrt_run, flow, flow); }

static inline bool dfrt_has_live_replicas(const dfrt_run* run) {
  DFRT_EACH(dfrt_replica_set, set, &run->replica_sets) {
    if (set->live_count > 0) return true;
  }
  return false;
}
