// Snapshots of what a run has done and is waiting for. Safe from any thread.
#pragma once

#include "flow/activity.h"
#include "local/state.h"
#include "run/control.h"

typedef struct dfrt_run_stats {
  uint64_t pushed;
  uint64_t finished;
  uint64_t failed;
  uint64_t dropped;
  uint64_t workers;
  uint64_t wakeups;
  uint64_t helped_pieces;  // of parallel loops
  uint64_t rescues;        // by the watchdog; each is a bug
  uint64_t live_buffers;
  uint64_t live_messages;
  uint64_t used_bytes;
  uint64_t cached_bytes;
  uint64_t allocations;
  uint64_t copies;  // by callers
  uint64_t copied_bytes;
  uint64_t most_in_flight;
  uint64_t waiting;    // for admission
  uint64_t in_flight;  // admitted, and not yet ended
  // From a transaction's call to its result, in seconds; 0 until one has finished.
  double median_latency;
  double p99_latency;
  double max_latency;
  // After a stop: the replicas that have got as far as their close(), and those that are still in it.
  uint64_t closes_begun;
  uint64_t closes_under_way;
  double elapsed;         // from the start to now, or to the stop
  double active_time;     // of that, with a transaction under way
  double active_span;     // from the first such moment to the last
  double idle_for;        // since then
  double unadmitted_for;  // that a caller's transaction has waited; -1 if none does
  bool is_tap_full;
  bool is_stopping;
  bool is_answering;  // each transaction has a result: no source, window, queue proc or input fed alone
  bool is_fed_alone;
  bool is_input_closed;
} dfrt_run_stats;

typedef struct dfrt_node_stats {
  dfrt_state state;
  uint64_t calls;
  uint64_t errors;
  uint64_t retries;  // members of failed batches that were tried again alone
  uint64_t dropped;
  uint64_t timeouts;       // calls that outlived call_timeout
  uint64_t overdue_calls;  // those of them that are still running
  uint64_t down_replicas;  // whose executor is starting
  uint64_t busy_replicas;  // in their own code
  uint64_t hung_replicas;  // those of them that an overdue call keeps from all other work
  uint64_t queued;
  uint64_t open_calls;  // on its replicas' event loops
  uint64_t streams;     // that have an object, if it is per stream
  uint64_t copies;
  uint64_t copied_bytes;
  double min_call_time;
  double median_call_time;
  double mean_call_time;
  double p99_call_time;
  double max_call_time;
  double busy_time;    // over all its replicas, with the calls that are under way
  double loop_time;    // for which its replicas' event loops ran code, and did not wait for events
  double cpu_share;    // of its long calls, or -1 if it has had none
  double sleep_share;  // of a sample of those: neither on a core nor waiting for one. -1 if that is unknown
} dfrt_node_stats;

typedef struct dfrt_call_stats {
  dfrt_activity activity;
  double activity_age;
  double input_wait_time;
  double room_wait_time;
  int64_t awaited_input;  // or -1
  // Of the replica that has been in its call the longest; the age is -1 if none is in one.
  double call_age;
  uint32_t replica;
  bool is_pending;
  bool is_down;  // its executor is starting
  bool is_lingering;
  bool has_trans_id;  // that it is working on or waiting with
  uint64_t trans_id;
} dfrt_call_stats;

typedef struct dfrt_edge_stats {
  uint64_t messages;
  uint64_t bytes;
  uint64_t dropped;
  uint64_t queued;
  uint64_t capacity;
  uint64_t max_queued;
  double mean_queued;  // as a message arrives, with it
  double room_wait_time;
  double full_for;  // or -1 if it has room
  bool is_fused;
  // Of the last message.
  int32_t type;
  dflow_dtype dtype;
  int32_t rank;
  int64_t shape[DFLOW_MAX_RANK];
} dfrt_edge_stats;

const char* dfrt_state_name(dfrt_state state);
dfrt_run_stats dfrt_read_run_stats(dfrt_run* run);
dfrt_node_stats dfrt_read_node_stats(dfrt_run* run, uint32_t node);
// All at one moment. The edges are the inputs of each call in order, and then the graph's outputs.
dfrt_run_stats dfrt_read_stats(dfrt_run* run, dfrt_node_stats* nodes, dfrt_call_stats* calls,
                               dfrt_edge_stats* edges);
// The pthread that is in this replica's Python code, or 0.
uint64_t dfrt_busy_python_thread(dfrt_run* run, uint32_t node, uint32_t replica);
// The pthread of this replica's event loop, or 0 if it has none in this process.
uint64_t dfrt_loop_thread(dfrt_run* run, uint32_t node, uint32_t replica);
bool dfrt_has_begun_to_close(dfrt_run* run, uint32_t node, uint32_t replica);
