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

typedef enum dfrt_balance {
  DFRT_BALANCE_NONE,
  DFRT_BALANCE_STREAM,
  DFRT_BALANCE_SCATTER,
  DFRT_BALANCE_GATHER
} dfrt_balance;

typedef enum dfrt_overflow { DFRT_BLOCK, DFRT_DROP_NEWEST, DFRT_DROP_OLDEST, DFRT_LATEST } dfrt_overflow;

typedef enum dfrt_stage_kind {
  DFRT_PLAIN,
  DFRT_SOURCE,
  DFRT_QUEUE,
  DFRT_WINDOW,
  DFRT_GATHER,
  DFRT_MERGE
} dfrt_stage_kind;

// Zeros are defaults.
typedef struct dfrt_node_desc {
  const char* name;
  const char* library;  // an absolute path; NULL for a gather or a merge
  const char* factory;
  const dfrt_attr* attrs;
  uint32_t attr_count;
  bool catches_exceptions;
  bool is_stateless;
  uint32_t replicas;
  dfrt_balance balance;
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
  void* packer;          // the interpreter's, for objects that leave the process
  void* context;         // the interpreter's, for calls whose transaction brings none
  dfrt_address address;  // in an executor, where a run is one node that takes its calls from the driver
  bool is_tapped;        // see dfrt_tap_take()
  bool is_traced;        // see dfrt_trace_write()
  double stall_time;     // see DFRT_EVENT_STALL; 0 for never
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
  uint64_t helped_pieces;  // of split calls
  uint64_t rescues;        // by the watchdog; each is a bug
  uint64_t live_buffers;
  uint64_t live_messages;
  uint64_t used_bytes;
  uint64_t cached_bytes;
  uint64_t allocations;
  uint64_t copies;  // by callers
  uint64_t copied_bytes;
  uint64_t most_in_flight;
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
  uint64_t queued;
  uint64_t copies;
  uint64_t copied_bytes;
  double min_call_time;
  double median_call_time;
  double mean_call_time;
  double p99_call_time;
  double max_call_time;
  double busy_time;    // over all its replicas, with the calls that are under way
  double cpu_share;    // of its long calls, or -1 if it has had none
  double sleep_share;  // of a sample of those: neither on a core nor waiting for one. -1 if that is unknown
  bool is_busy;        // in its own code
} dfrt_node_stats;

// What a call of the graph is doing. A join that has some of its inputs lacks a partner.
typedef enum dfrt_activity {
  DFRT_WORKS,
  DFRT_LACKS_INPUT,
  DFRT_LACKS_PARTNER,
  DFRT_LACKS_ROOM
} dfrt_activity;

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

// Of tuning.h, what tests change, in nanoseconds. Each run takes a copy when it is created.
typedef struct dfrt_tuning {
  int64_t watchdog;
  int64_t slow_call;
  int64_t trivial_call;
} dfrt_tuning;
extern dfrt_tuning dfrt_next_tuning;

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

// Loads what `graph` has for this node, beside the code that is serving. `graph` is wired as the run's is.
// One at a time; see dfrt_await_replacement(). DFLOW_E_GRAPH_SHAPE for a source or a queue proc.
dflow_code dfrt_replace_begin(dfrt_run* run, uint32_t node, const dfrt_graph_desc* graph);
// Gives up, unless the new code is serving, and says whether it is.
bool dfrt_replace_end(dfrt_run* run);
// Whether a node of this description is still open.
bool dfrt_is_in_use(dfrt_run* run, const dfrt_node_desc* desc);

// Executors. The host starts and watches their processes, and the runtime does the rest.
typedef struct dfrt_executor dfrt_executor;
// The memfd that each must map.
int dfrt_arena_descriptor(const dfrt_run* run);
// NULL if there is no memory, or the run is over.
dfrt_executor* dfrt_executor_create(dfrt_run* run);
uint64_t dfrt_executor_offset(const dfrt_executor* executor);
// Has it run a replica, at first and after each death. No address if that is not wanted any more.
dfrt_address dfrt_executor_host(dfrt_executor* executor, const dfrt_node_desc* desc, uint32_t replica);
// How many calls its present process has got through.
uint64_t dfrt_executor_completed_calls(dfrt_executor* executor);
// Once its process is gone. Without a `reason`, that is no failure in a run that has stopped. False if none
// of its nodes waits for a new process.
bool dfrt_executor_reap(dfrt_executor* executor, const char* reason, bool may_restart);
// After it is buried for good.
void dfrt_executor_release(dfrt_executor* executor);

// An executor on another host has a mailbox at each end, in place of shared memory; see hosts/mail.h.
typedef struct dfrt_mailbox dfrt_mailbox;
// Before each of its processes, which gets a new id.
dfrt_mailbox* dfrt_executor_use_mailbox(dfrt_executor* executor);
uint32_t dfrt_mailbox_id(const dfrt_mailbox* mailbox);
// Makes a parcel due within this time, for what the host has to send itself.
void dfrt_mailbox_flush_within(dfrt_mailbox* mailbox, double delay);
// By how many nanoseconds its monotonic clock is ahead of the driver's.
void dfrt_executor_set_clock(dfrt_executor* executor, int64_t lead);
// Its records, in order, after their enclosures.
void dfrt_executor_deliver(dfrt_executor* executor, const char* bytes, uint64_t size);
// Before it is buried without its last records: any call that it was sent may have begun.
void dfrt_executor_lose_track(dfrt_executor* executor);
// Fails the start of its nodes that have never run.
void dfrt_executor_refuse(dfrt_executor* executor, const char* code, const char* message);

// In such an executor, once, in place of dfrt_local_executor_connect(). The logbook is a count of bytes, and
// a ring of its last records.
dfrt_mailbox* dfrt_remote_executor_connect(uint32_t id, void* logbook, uint64_t size);
// The driver's records; and another executor's, some of which are calls for this one.
void dfrt_remote_executor_deliver(const char* bytes, uint64_t size);
void dfrt_remote_executor_deliver_forwarded(const char* bytes, uint64_t size);
// The offset of a dfrt_address, which the driver does not know.
uint64_t dfrt_remote_executor_address(uint32_t channel);

// In an executor, once. It takes the arena's descriptor. A forked child closes `lifeline`.
bool dfrt_local_executor_connect(int arena, uint64_t offset, int lifeline, int driver_pid);
// Reports a failure to start or, if `is_late`, to close. `cause` is a packed exception, or empty.
void dfrt_hosted_fail(uint32_t channel, bool is_late, const char* code, const char* message,
                      const char* cause, uint64_t cause_size);
void dfrt_hosted_close(uint32_t channel);

// Ends the copying of messages, and discards those that were not taken.
void dfrt_tap_close(dfrt_run* run);

typedef struct dfrt_trace_result {
  int error;  // an errno, or 0
  uint64_t lost_events;
} dfrt_trace_result;

// Once, in a traced run. Writes until the run is over or the file fails, which for -1 is at once. `names` are
// those of the calls and then that of the graph, each as it would stand between quotes in JSON.
dfrt_trace_result dfrt_trace_write(dfrt_run* run, int file, const char* const* names);

// Queues an event that marks the events so far. False if there is no memory, or no event will be read again.
bool dfrt_post_barrier(dfrt_run* run, uint64_t token);

dfrt_run_stats dfrt_read_run_stats(dfrt_run* run);
dfrt_node_stats dfrt_read_node_stats(dfrt_run* run, uint32_t node);
// All at one moment. The edges are the inputs of each call in order, and then the graph's outputs.
dfrt_run_stats dfrt_read_stats(dfrt_run* run, dfrt_node_stats* nodes, dfrt_call_stats* calls,
                               dfrt_edge_stats* edges);
// The pthread that is in this replica's Python code, or 0.
uint64_t dfrt_busy_python_thread(dfrt_run* run, uint32_t node, uint32_t replica);
bool dfrt_has_begun_to_close(dfrt_run* run, uint32_t node, uint32_t replica);
// Once started: how many transactions the graph's longest path may come to hold.
uint64_t dfrt_run_capacity(const dfrt_run* run);
bool dfrt_is_own_thread(const dfrt_run* run);

// What this process may use, given the machine, its affinity and its cgroups. /proc and /sys are looked for
// under `root`, which is "" except in tests.
typedef struct dfrt_cpus {
  uint32_t count;    // threads that can compute at once: its cores, or its quota rounded up if that is less
  double quota;      // in CPUs, or infinity
  bool is_rationed;  // the quota is less than its cores could give
} dfrt_cpus;
dfrt_cpus dfrt_usable_cpus(const char* root);
uint64_t dfrt_usable_memory(const char* root);
uint64_t dfrt_default_memory_limit(void);

// For UDFs that use the C ABI from Python.
const dflow_api* dfrt_api(void);
// The node and the call whose code this thread is running, or NULL.
dflow_node* dfrt_current_node(void);
dflow_call* dfrt_current_call(void);
// Borrowed. NULL past the last.
dflow_msg* dfrt_call_argument(const dflow_call* call, uint32_t index);
uint32_t dfrt_call_input_count(const dflow_call* call);
// What the call returns in place of a success.
void dfrt_call_set_status(dflow_call* call, int32_t status);

#endif  // DFRT_RUNTIME_H_
