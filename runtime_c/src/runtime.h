// How a host program builds, watches and ends a run. Private; cffi reads this file after the preprocessor.
// What goes in and out of a run is in exchange.h.
//
// Every function is safe from any thread. Timeouts are seconds, and a negative one is none.
#ifndef DFRT_RUNTIME_H_
#define DFRT_RUNTIME_H_

#include <dflow/udf.h>

typedef struct dfrt_run dfrt_run;

typedef struct dfrt_attr {
  const char* name;
  dflow_attr_value value;
} dfrt_attr;

typedef struct dfrt_node_desc {
  const char* name;
  const char* library;  // an absolute path
  const char* factory;
  const dfrt_attr* attrs;
  uint32_t attr_count;
  bool catches_exceptions;
  void* host;  // for the interpreter's side of a Python node
} dfrt_node_desc;

// Streams are numbered: the graph's inputs first, then the outputs of each call in order.
typedef struct dfrt_input_desc {
  uint32_t stream;
  bool is_optional;  // a missing message becomes None, where it would skip the call
} dfrt_input_desc;

// A call without inputs is made once for each transaction.
typedef struct dfrt_call_desc {
  uint32_t node;
  const char* proc;
  const dfrt_input_desc* inputs;  // only of streams that come before this call
  uint32_t input_count;
  uint32_t output_count;
  uint32_t queue_depth;
  void* host;
} dfrt_call_desc;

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
} dfrt_graph_desc;

// The states of a processor, which is one call of one node.
#define DFRT_STATES(X)                                   \
  X(DFRT_INIT, "Init")                                   \
  X(DFRT_INIT_FLOW_FUNC, "InitFlowFunc")                 \
  X(DFRT_READY, "Ready")                                 \
  X(DFRT_PREPARE_INPUT_DATA, "PrepareInputData")         \
  X(DFRT_CALL_FLOW_FUNC, "CallFlowFunc")                 \
  X(DFRT_CALL_FLOW_FUNC_PROC_EXP, "CallFlowFuncProcExp") \
  X(DFRT_REPUBLISH_OUTPUT_DATA, "RepublishOutputData")   \
  X(DFRT_SCHEDULE_FINISH, "ScheduleFinish")              \
  X(DFRT_SUSPEND, "Suspend")                             \
  X(DFRT_PROC_ERROR, "ProcError")

#define DFRT_STATE_ENUMERATOR(state, name) state,
typedef enum dfrt_state { DFRT_STATES(DFRT_STATE_ENUMERATOR) } dfrt_state;

typedef struct dfrt_run_stats {
  uint64_t pushed;
  uint64_t finished;
  uint64_t failed;
  uint64_t dropped;
  uint64_t workers;
  uint64_t wakeups;
  uint64_t rescues;  // by the watchdog; each is a bug
  uint64_t live_buffers;
  uint64_t live_messages;
  uint64_t used_bytes;
  uint64_t cached_bytes;
  uint64_t allocations;
  bool is_stopping;
} dfrt_run_stats;

typedef struct dfrt_node_stats {
  dfrt_state state;
  uint64_t calls;
  uint64_t errors;
  uint64_t dropped;
  uint64_t queued;
  double mean_call_time;
  bool is_busy;     // in its own code
  uint64_t thread;  // the pthread of the worker that it is busy on, or 0
} dfrt_node_stats;

const char* dfrt_code_name(dflow_code code);
const char* dfrt_state_name(dfrt_state state);
const char* dfrt_dtype_name(dflow_dtype dtype);

// Begins to load and initialise the nodes; see dfrt_await_start(). DFLOW_E_GRAPH_SHAPE or DFLOW_E_MEMORY if
// there is no run.
dflow_code dfrt_run_create(const dfrt_graph_desc* graph, dfrt_run** run);
void dfrt_run_close_input(dfrt_run* run);
void dfrt_run_suspend(dfrt_run* run, uint32_t node, bool is_suspended);
// Gives up every transaction, and closes each node as soon as it is out of its own code. Does not wait.
void dfrt_run_stop(dfrt_run* run);
// After a stop: true once every node is closed and every thread has ended.
bool dfrt_run_join(dfrt_run* run, double timeout);
// For a run that cannot be joined: frees the loader from it. The run and its description must then be leaked.
void dfrt_run_abandon(dfrt_run* run);
// After a join, when no ticket is left.
void dfrt_run_destroy(dfrt_run* run);

// Queues an event that marks the events so far. False if there is no memory, or no event will be read again.
bool dfrt_post_barrier(dfrt_run* run, uint64_t token);

dfrt_run_stats dfrt_read_run_stats(dfrt_run* run);
dfrt_node_stats dfrt_read_node_stats(dfrt_run* run, uint32_t node);
uint64_t dfrt_unread_samples(dfrt_run* run, uint32_t output);
// How many transactions the graph's longest path holds.
uint64_t dfrt_run_capacity(const dfrt_run* run);
bool dfrt_is_own_thread(const dfrt_run* run);

#endif  // DFRT_RUNTIME_H_
