// A graph as the host describes it to the runtime: plain data, which cffi and dflow-exec both fill in.
#pragma once

#include <dflow/udf.h>

typedef struct dfrt_attr {
  const char* name;
  dflow_attr_value value;
} dfrt_attr;

typedef enum dfrt_balance {
  DFRT_BALANCE_NONE,
  DFRT_BALANCE_STREAM,
  DFRT_BALANCE_SCATTER,
  DFRT_BALANCE_GATHER
} dfrt_balance;

typedef enum dfrt_overflow { DFRT_BLOCK, DFRT_DROP_NEWEST, DFRT_DROP_OLDEST, DFRT_LATEST } dfrt_overflow;

// Which earlier transactions a transaction waits its turn behind: all, those with its stream_id, or none.
typedef enum dfrt_order { DFRT_ORDER_RUN, DFRT_ORDER_STREAM, DFRT_ORDER_NONE } dfrt_order;

typedef enum dfrt_stage_kind {
  DFRT_PLAIN,
  DFRT_SOURCE,
  DFRT_QUEUE,
  DFRT_WINDOW,
  DFRT_GATHER,
  DFRT_MERGE,
  DFRT_SELECT
} dfrt_stage_kind;

// Zeros are defaults.
typedef struct dfrt_node_desc {
  const char* name;
  const char* library;  // an absolute path; NULL for a gather, a merge or a select
  const char* factory;
  const dfrt_attr* attrs;
  uint32_t attr_count;
  bool catches_exceptions;
  bool is_stateless;
  uint32_t replicas;
  // How many calls of each proc a replica with an event loop may have open; and how many transactions may be
  // inside an object whose procs feed each other.
  uint32_t concurrency;
  bool has_loop;        // each replica runs its calls as the tasks of an event loop; see local/open_call.h
  double call_timeout;  // in seconds; 0 for none
  dfrt_balance balance;
  bool is_per_stream;  // it has an object for each stream_id; see flow/session.c
  double idle_time;    // after which such an object is closed
  uint32_t batch_size;
  double batch_timeout;
  bool retries_batch;  // after a batch has failed, each member is called again alone
  uint32_t align_max_cache;
  double align_timeout;
  bool align_drops;
  void* const* hosts;          // the interpreter's side of a Python node, by replica
  void* models;                // the interpreter's, for run_model()
  const char* const* devices;  // by replica
  bool is_remote;              // executors run it; see dfrt_executor_host()
  bool is_cross_host;          // on other hosts
  bool is_pinned;              // its replica follows from the id, since it shares objects with other nodes
  uint32_t first_replica;      // in an executor, the number of its one replica
} dfrt_node_desc;

// Streams are numbered: the graph's inputs first, then the outputs of each call in order.
typedef struct dfrt_input_desc {
  uint32_t stream;
  bool is_optional;  // a missing message becomes None, where it would skip the call
  bool is_list;      // a batch is a list, where it would be stacked
} dfrt_input_desc;

// A call's place in a chain of native ones; see fusion.c. The first one's factory has the chain as its second
// proc.
typedef enum dfrt_fusion {
  DFRT_FUSION_NONE,
  DFRT_FUSION_FIRST,
  DFRT_FUSION_MIDDLE,
  DFRT_FUSION_LAST
} dfrt_fusion;

// A plain call without inputs is made once for each transaction.
typedef struct dfrt_call_desc {
  uint32_t node;
  const char* proc;
  const dfrt_input_desc* inputs;  // only of streams that come before this call
  uint32_t input_count;
  uint32_t output_count;
  uint32_t queue_depth;
  dfrt_stage_kind kind;
  bool is_generator;
  dfrt_fusion fusion;
  void* const* hosts;
  const bool* keeps_objects;    // in an executor, by output: all its readers are there too
  const bool* bypasses_driver;  // the same, on another host: no reader needs its bytes in the driver
} dfrt_call_desc;

// Where an executor finds the calls for one node.
typedef struct dfrt_address {
  uint64_t offset;  // in the arena; 0 for none
  uint32_t channel;
} dfrt_address;

// It must stay as it is, with all that it points to, until dfrt_run_destroy().
typedef struct dfrt_graph_desc {
  uint32_t input_count;
  const dfrt_node_desc* nodes;
  uint32_t node_count;
  const dfrt_call_desc* calls;
  uint32_t call_count;
  const uint32_t* outputs;
  uint32_t output_count;
  uint32_t output_depth;
  uint64_t memory_limit;
  dfrt_overflow overflow;
  dfrt_order order;
  uint64_t max_in_flight;  // 0 for the default
  bool limits_waiting;
  uint64_t max_waiting;
  void* packer;          // the interpreter's, for objects that leave the process
  void* context;         // the interpreter's, for calls whose transaction brings none
  dfrt_address address;  // in an executor, where a run is one node that takes its calls from the driver
  bool is_tapped;        // see dfrt_tap_take()
  bool is_traced;        // see dfrt_trace_write()
  double stall_time;     // see DFRT_EVENT_STALL; 0 for never
} dfrt_graph_desc;
