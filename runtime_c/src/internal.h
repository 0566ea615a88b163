// The parts of a run, and what each source file offers the others.
//
// One lock guards a whole run. It is held for bookkeeping only, never around user code or while waiting for
// the interpreter, and every function below expects it held unless it says otherwise.
#ifndef DFRT_INTERNAL_H_
#define DFRT_INTERNAL_H_

#include <pthread.h>

#include "exchange.h"
#include "interpreter.h"
#include "loader.h"
#include "sync.h"
#include "tuning.h"

// A processor makes one call at a time, so it serves as the ABI's handle for that call.
typedef struct dflow_call dfrt_processor;

// A bounded queue from one stream to one reader.
typedef struct dfrt_edge {
  dfrt_list queue;
  dfrt_list held;  // found the queue full; their sender waits until they have been republished, in order
  uint32_t capacity;
  dfrt_processor* sender;       // NULL for an input of the graph
  dfrt_processor* reader;       // NULL for an output of the graph
  uint32_t output;              // which one
  uint32_t pullers;             // callers that wait for this output alone
  struct dfrt_edge* next_edge;  // of the same stream
} dfrt_edge;

typedef struct dfrt_stream {
  dfrt_edge* edges;
  dfrt_processor* sender;
  uint64_t depth;       // how many transactions the longest path to here holds
  dfrt_list staged;     // set by the running call, and not guarded by the lock
  uint32_t next_label;  // in the sender's open transaction
} dfrt_stream;

// An input of a processor, with how far it has come in the open transaction.
typedef struct dfrt_input {
  dfrt_edge edge;
  bool is_optional;
  bool has_ended;
  dflow_msg* whole;  // a message that is not an item, kept to go with each item of the other inputs
} dfrt_input;

// An exception on its way to a processor that catches them.
typedef struct dfrt_exception {
  dfrt_link link;
  int32_t code;
  uint64_t context_id;
  dflow_msg* lead;
} dfrt_exception;

struct dflow_call {
  dflow_node* node;
  const dfrt_call_desc* desc;
  const dflow_proc* proc;
  dfrt_processor* next_of_node;
  dfrt_state state;
  dfrt_input* inputs;
  uint32_t input_count;  // at least one: a call without inputs reads the run's trigger
  dfrt_stream* outputs;
  size_t held_count;  // over all its outputs
  dfrt_list exceptions;

  // The open transaction.
  dfrt_txn* txn;
  bool has_seen_items;
  bool has_failed;

  // The call that is prepared, running or pending.
  dflow_msg** arguments;  // one reference each, or NULL
  dflow_msg* lead;        // borrowed from them
  bool is_for_item;
  uint32_t label;
  bool lacks_memory;
  bool is_last;  // of its transaction
  dfrt_exception* exception;
  bool is_exception_unread;
  bool has_raised;
  int32_t raised_code;
  uint64_t raised_context_id;
  int64_t retry_at;  // DFRT_NEVER unless it waits to be called again
  int64_t backoff;
};

// Why a node's code failed. Written by the thread that runs that code, without the lock.
typedef struct dfrt_fault {
  dflow_code code;
  char* message;
  dfrt_buffer* cause;
} dfrt_fault;

typedef struct dfrt_worker {
  dfrt_link link;  // while idle
  struct dfrt_worker* next_of_run;
  dfrt_run* run;
  pthread_t thread;
  dfrt_signal signal;
  dflow_node* own_node;  // if it serves only that one
  dflow_node* calling;
  bool is_idle;
  bool is_brisk;  // it will look at the ready list within microseconds
  bool is_in_python;
  bool has_been_in_python;
  uint64_t calls;
  uint64_t calls_at_tick;
} dfrt_worker;

struct dflow_node {
  dfrt_link link;  // while in the ready list
  dfrt_run* run;
  uint32_t index;
  const dfrt_node_desc* desc;
  dflow_params params;
  dfrt_processor* processors;

  dfrt_job job;
  dfrt_library* library;
  const dflow_factory* factory;
  void* self;
  bool is_created;
  int64_t retry_at;  // DFRT_NEVER unless its Init waits to be called again
  int64_t backoff;

  dfrt_worker* own_worker;
  dfrt_worker* worker;  // that has it now
  bool is_scheduled;
  bool is_loading;    // the loader has a job for it, to bring it up or down
  bool is_on_loader;  // and is in that job
  bool is_retired;
  bool is_suspended;
  uint32_t slow_credit;
  dfrt_fault fault;

  uint64_t calls;
  uint64_t errors;
  uint64_t dropped;
  uint64_t timed_calls;
  int64_t timed_ns;
};

struct dfrt_txn {
  dfrt_link link;  // in the run's waiting, open or free list
  dfrt_run* run;
  dfrt_delivery delivery;
  uint64_t sequence;  // 0 until it is admitted
  uint32_t meta_fields;
  dflow_meta meta;
  dfrt_buffer* extras;
  dfrt_list inputs;  // until it is admitted
  int64_t deadline;
  uint32_t open_count;  // processors and outputs that have yet to end it
  bool is_in_run;
  bool has_ticket;
  bool is_answered;
  bool is_cancelled;
  bool is_excused;
  dflow_code code;
  dfrt_list results;
  dfrt_failure* failure;
  dfrt_signal signal;
  dfrt_event event;
  bool is_announced;  // that event is queued
};

struct dfrt_run {
  dfrt_lock lock;
  const dfrt_graph_desc* graph;
  dfrt_pool* pool;
  dflow_node* nodes;
  dfrt_processor* processors;
  dfrt_stream* streams;
  dfrt_stream trigger;  // one None for each transaction
  dfrt_edge* outputs;
  uint64_t capacity;

  dfrt_signal life_signal;  // for the start, the end and the join
  uint32_t starting_nodes;
  uint32_t live_nodes;
  uint32_t live_threads;
  bool is_input_closed;
  bool is_stopping;
  bool has_ended;           // the input was closed and every transaction finished
  bool has_nothing_wanted;  // or only cancelled ones are left
  bool is_over;             // joined or abandoned
  dfrt_failure* failure;
  dfrt_failure* spare_failure;  // made while there was memory, to say that there is none

  dfrt_list waiting;  // transactions, for admission
  dfrt_list open;     // admitted and unfinished, in order
  dfrt_list free_txns;
  uint64_t last_sequence;
  uint64_t last_trans_id;
  size_t open_cancelled;
  size_t open_exceptions;

  dfrt_signal pull_signal;
  dfrt_list unread_failures;
  uint64_t unread_bytes;
  size_t waiters_behind;  // callers that unread samples must not hold up

  dfrt_list ready;  // nodes
  dfrt_list idle_workers;
  dfrt_worker* workers;
  uint32_t brisk_count;
  uint32_t brisk_in_call_count;  // those that could turn out to block

  pthread_t control_thread;
  bool has_control_thread;
  dfrt_signal control_signal;
  int64_t next_timer;
  bool is_ticking;

  dfrt_signal event_signal;
  dfrt_list events;
  size_t unread_logs;
  uint64_t suppressed_logs;

  dfrt_run_stats stats;
};

// graph.c; no lock.
dflow_code dfrt_graph_build(dfrt_run* run);
void dfrt_graph_free(dfrt_run* run);

// run.c
void dfrt_run_halt(dfrt_run* run);
// Takes the failure, and halts.
void dfrt_run_fail(dfrt_run* run, dfrt_failure* failure);
static inline void dfrt_run_fail_for_memory(dfrt_run* run) { dfrt_run_fail(run, NULL); }
void dfrt_run_check_end(dfrt_run* run);

// failure.c; no lock. Takes the cause. NULL if there is no memory, and whoever takes a failure then fails the
// run.
dfrt_failure* dfrt_failure_create(dflow_code code, uint32_t node, const char* message, dfrt_buffer* cause);
dfrt_failure* dfrt_failure_retain(dfrt_failure* failure);
// Clears the node's fault. `code` and `status` speak for it where it recorded none.
dfrt_failure* dfrt_failure_from_fault(dflow_node* node, dflow_code code, const char* step, int32_t status);
void dfrt_node_failf(dflow_node* node, dflow_code code, const char* format, ...)
    __attribute__((format(printf, 3, 4)));

// event.c
void dfrt_post_event(dfrt_run* run, dfrt_event* event);
// Takes the failure.
void dfrt_post_failure(dfrt_run* run, dfrt_event_kind kind, dfrt_failure* failure);
void dfrt_discard_events(dfrt_run* run);
// No lock.
void dfrt_log(dflow_node* node, int32_t level, const char* text);

// edge.c
// Takes the message, and gives it to each of the stream's readers.
void dfrt_stream_send(dfrt_run* run, dfrt_stream* stream, dflow_msg* msg, dfrt_txn* txn);
bool dfrt_stream_has_room(const dfrt_stream* stream);
dflow_msg* dfrt_edge_pop(dfrt_run* run, dfrt_edge* edge);
// True if it moved anything.
bool dfrt_edge_republish(dfrt_run* run, dfrt_edge* edge);
void dfrt_edge_clear(dfrt_edge* edge);

// aligner.c
bool dfrt_aligner_is_starved(const dfrt_processor* processor);
const dfrt_txn* dfrt_aligner_oldest(const dfrt_processor* processor);
// Unless starved: prepares the next call. False if there is none to make, though the transaction may have
// ended.
bool dfrt_aligner_prepare(dfrt_processor* processor);
// When the open transaction is over.
void dfrt_aligner_reset(dfrt_processor* processor);

// processor.c
bool dfrt_processor_has_work(const dfrt_processor* processor);
// Makes at most one call, and releases the lock around it.
void dfrt_processor_step(dfrt_processor* processor, dfrt_worker* worker);
void dfrt_processor_rest(dfrt_processor* processor);
void dfrt_processor_clear(dfrt_processor* processor);

// node.c
void dfrt_node_load(dflow_node* node);
// On the node's own worker; these release the lock around the node's code.
bool dfrt_node_attach(dflow_node* node, dfrt_worker* worker);
void dfrt_node_detach(dflow_node* node, dfrt_worker* worker);
// In a halted run: closes the node, unless a thread still has it.
void dfrt_node_retire(dflow_node* node);
// The processor with the oldest work, or NULL.
dfrt_processor* dfrt_node_next_processor(const dflow_node* node);

// scheduler.c
// Finds the node a thread, if it has work and no thread.
void dfrt_schedule(dflow_node* node);
void dfrt_ensure_worker(dfrt_run* run);
bool dfrt_start_worker(dfrt_run* run, dflow_node* own_node);
void dfrt_demote_blocked_workers(dfrt_run* run);
void dfrt_wake_all_workers(dfrt_run* run);
// Around a node's code: the first releases the lock, and the second takes it again.
void dfrt_worker_begin_call(dfrt_worker* worker, dflow_node* node, const dflow_msg* lead, bool is_quick);
void dfrt_worker_end_call(dfrt_worker* worker);
// No lock.
void dfrt_set_current_node(dflow_node* node);

// control.c
bool dfrt_start_control(dfrt_run* run);
void dfrt_arm_timer(dfrt_run* run, int64_t deadline);
void dfrt_arm_tick(dfrt_run* run);
// Doubles the backoff, arms the timer and returns its deadline.
int64_t dfrt_arm_retry(dfrt_run* run, int64_t* backoff);

// transaction.c
void dfrt_admit_waiting(dfrt_run* run);
// Takes the failure. Of several, that of the first node stands, so that timing does not choose.
void dfrt_txn_fail(dfrt_txn* txn, dfrt_failure* failure);
// One processor or output is done with it. The last such call may free it.
void dfrt_txn_end_once(dfrt_txn* txn);
void dfrt_expire_txns(dfrt_run* run, int64_t now);
void dfrt_abort_txns(dfrt_run* run);

// output.c
bool dfrt_output_has_room(const dfrt_run* run, const dfrt_edge* edge, const dflow_msg* msg);
void dfrt_output_receive(dfrt_run* run, dfrt_edge* edge, dflow_msg* msg);
void dfrt_output_receive_failure(dfrt_run* run, dfrt_failure* failure);
// Whether unread samples and failures keep a push out.
bool dfrt_outputs_hold_back_push(const dfrt_run* run);
void dfrt_add_waiter_behind(dfrt_run* run);

// api.c; no lock.
const dflow_api* dfrt_api(void);
const dfrt_interpreter* dfrt_get_interpreter(void);

#endif  // DFRT_INTERNAL_H_
