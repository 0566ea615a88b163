// The parts of a run. One lock guards them all, unless a field says otherwise.
//
// A stage is one call in the graph: its queues, and the tasks that it has cut from them. A node is one
// replica of a UDF, a team is all of them, and a processor runs one stage's tasks on one node. An order is a
// sequence of transactions with one origin.
#ifndef DFRT_PARTS_H_
#define DFRT_PARTS_H_

#include <pthread.h>

#include "base/sync.h"
#include "base/tuning.h"
#include "local/interpreter.h"
#include "local/loader.h"
#include "run/exchange.h"

typedef struct dfrt_stage dfrt_stage;
typedef struct dfrt_domain dfrt_domain;
typedef struct dfrt_processor dfrt_processor;
typedef struct dfrt_cross_join dfrt_cross_join;
typedef struct dfrt_worker dfrt_worker;
typedef struct dfrt_replica_set dfrt_replica_set;
typedef struct dfrt_executor_manager dfrt_executor_manager;
typedef struct dfrt_channel dfrt_channel;
typedef struct dfrt_forwarded_call dfrt_forwarded_call;
typedef struct dfrt_hop dfrt_hop;
typedef struct dfrt_trace dfrt_trace;
typedef struct dflow_call dfrt_task;

// One stretch in a node's code.
typedef struct dfrt_span {
  int64_t start;
  int64_t elapsed;
  int64_t cpu;        // or -1
  int64_t run_delay;  // how long it was ready to run without a core, or -1
  uint32_t process;
  uint32_t thread;
} dfrt_span;

// Of one node's present code, over its replicas.
typedef struct dfrt_timings {
  int64_t earlier_total;  // of the code that it replaced
  uint64_t count;
  int64_t total;
  int64_t least;
  int64_t most;
  int64_t cpu;
  int64_t total_with_cpu;  // of the calls whose CPU time was read
  int64_t sleep;
  int64_t total_with_sleep;  // of the calls whose run delay was read too
  dfrt_copies copies;        // written without the lock
  uint64_t buckets[DFRT_BUCKET_COUNT];
} dfrt_timings;

// A bounded queue from one stream to one reader.
typedef struct dfrt_edge {
  dfrt_list queue;
  dfrt_list held;  // found the queue full; their sender waits until they have been republished, in order
  uint64_t capacity;
  size_t data_count;  // of the queue's messages, at a join that may give up
  struct dfrt_stream* stream;
  struct dfrt_edge* next_edge;  // of the same stream
  dfrt_stage* reader;           // NULL for an output of the graph
  bool is_tight;                // memory is short, so it holds one message
  bool leaves_domain;           // it leads to a junction or a queue proc
  uint64_t skipped_txns;        // that the reader gave up waiting for
  uint32_t output;              // of the graph
  uint32_t pullers;             // callers that wait for this output alone

  uint64_t arrivals;
  uint64_t queued_sum;  // over those
  uint64_t most_queued;
  uint64_t dropped;
  int64_t held_since;
  int64_t held_ns;
} dfrt_edge;

static inline size_t dfrt_edge_capacity(const dfrt_edge* edge) { return edge->is_tight ? 1 : edge->capacity; }

typedef struct dfrt_stream {
  dfrt_edge* edges;
  dfrt_stage* sender;  // NULL where transactions enter an order
  dfrt_domain* domain;
  uint64_t depth;  // how many transactions the longest path to here holds
  bool is_remote;  // it has readers, and only executors run them; fixed before the start
  uint64_t slack;  // how many of those may be waiting for a batch to fill

  // In the transaction that is being sent.
  uint32_t next_label;
  bool has_items;
  bool is_relabelled;  // its items no longer have the labels of those that they came from
  bool has_ended;
  dfrt_list unsorted;

  uint64_t messages;
  uint64_t bytes;
  bool is_fused;
  // Of the last.
  int32_t type;
  dflow_dtype dtype;
  int32_t rank;
  int64_t shape[DFLOW_MAX_RANK];
} dfrt_stream;

// An input of a stage, with how far it has come in the open transaction.
typedef struct dfrt_input {
  dfrt_edge edge;
  bool is_optional;
  bool is_list;
  bool has_ended;
  dflow_msg* whole;  // a message that is not an item, kept to go with each item of the other inputs
} dfrt_input;

struct dfrt_domain {
  dfrt_run* run;
  dfrt_domain* next_of_run;
  dfrt_stream* streams;  // where its transactions enter
  uint32_t stream_count;
  bool has_trigger;
  bool has_outputs;    // of the graph
  bool is_counted;     // in the run's statistics, and subject to its overflow policy
  dfrt_stage* origin;  // NULL for the graph's inputs
  dfrt_cross_join* cross_join;
  uint32_t participants;  // stages and edges that must each end every transaction

  dfrt_list waiting;   // for admission
  dfrt_list open;      // admitted, and not yet ended by every participant
  dfrt_txn* entering;  // partly sent
  uint64_t last_trans_id;
  int64_t waiting_since;  // by the coarse clock, of the first that is waiting or of the last admission

  bool has_dropped_seg;  // which the next transaction to be admitted takes over
  bool wants_marker;
  uint32_t window_levels;  // how many windows its longest path has
  uint32_t closing_level;
  bool is_flushing;
  bool has_flushed;
  bool is_exhausted;  // its origin has no more
  bool has_ended;
};

typedef enum dfrt_phase { DFRT_WAITING, DFRT_RUNNING, DFRT_DONE } dfrt_phase;

// What one call takes and gives. It is the ABI's handle for the call.
struct dflow_call {
  dfrt_link link;
  dfrt_stage* stage;
  dfrt_list* home;  // the free tasks of the stage that made it
  dfrt_phase phase;
  dfrt_replica* replica;  // the replica that must run it, or that does; else NULL
  dfrt_txn* txn;
  dflow_msg* lead;       // what its outputs inherit from; borrowed from the arguments, or its own
  dflow_msg* own_lead;   // of a batch, a list with each member's metadata and verdict
  dfrt_buffer* context;  // its transaction's, which a halt may free while the call runs
  uint32_t argument_count;
  uint32_t label;
  bool is_for_item;
  bool is_last;  // of its transaction
  bool has_failed;
  bool is_excused;  // as its transaction was, when the run halted
  dflow_flush flush;
  int64_t time;  // of a window's call

  int64_t linger_until;    // for others to share its batch
  bool is_alone;           // its batch failed
  dfrt_task* next_member;  // of a batch; the batch's own task heads the chain
  uint32_t member_count;

  // Written by the running call, without the lock.
  dfrt_list* staged;
  int32_t status;  // stands in for a success
  bool has_raised;
  bool is_exception_unread;
  bool ends_source;
  int32_t exception_code;
  uint64_t exception_context_id;

  dfrt_list* ready;        // outputs, to be sent when the tasks before it are done
  dflow_msg* arguments[];  // one reference each, or NULL
};

struct dfrt_stage {
  dfrt_run* run;
  const dfrt_call_desc* desc;
  dfrt_stage_kind kind;
  dfrt_replica* replicas;
  dfrt_processor* processors;  // one for each of those
  uint32_t replica_count;
  uint32_t last_replica;  // to be called
  dfrt_stage* next_watched;
  dfrt_stage* next_of_node;
  bool is_gated;  // its code is about to be replaced
  dfrt_fusion fusion;
  dfrt_stage* first_fused;  // of its chain

  // See relay.c.
  bool calls_inline;
  bool is_called_inline;
  dfrt_processor* inline_reader;

  // Of a chain on other hosts; see hosts/chain.c. The last two are its head's.
  dfrt_stage* chain_head;
  dfrt_stage* follower;
  uint32_t follower_count;
  bool is_chain_open;

  dfrt_input* inputs;
  uint32_t input_count;  // a plain call without inputs reads the run's trigger
  dfrt_stream* outputs;
  size_t held_count;  // over all its outputs
  dfrt_cross_join* cross_join;
  dfrt_domain own_domain;  // of a source, a queue proc or a junction
  uint32_t window_level;
  bool reads_entry;  // of its order

  // The transaction that it is reading.
  dfrt_txn* txn;
  uint64_t last_sequence;  // that it has read to the end
  bool has_seen_items;
  bool has_failed;
  uint32_t first_wanted_label;
  dfrt_list gathered;
  uint64_t gathered_bytes;  // of those that are charged

  dfrt_list tasks;  // in order
  dfrt_list free_tasks;
  size_t max_tasks;
  size_t waiting_tasks;
  const dfrt_txn* failed_txn;  // whose further outputs are discarded
  dfrt_list exceptions;        // tasks that deliver one

  int64_t flush_at;  // of a window
  bool has_asked_for_marker;

  dfrt_activity activity;
  int64_t since;
  int64_t time_spent[DFRT_LACKS_ROOM + 1];
  int64_t told_stall;  // the start of the last wait that was posted as one
  uint64_t last_flow;  // of what a queue proc read last
};

typedef enum dfrt_block { DFRT_NOT_BLOCKED, DFRT_FOR_INPUT, DFRT_FOR_ROOM, DFRT_FOR_REPLICA } dfrt_block;

struct dfrt_processor {
  dfrt_stage* stage;
  dfrt_replica* replica;
  dfrt_processor* next_of_node;
  const dfrt_call_desc* desc;
  uint32_t ordinal;  // among its node's
  const dflow_proc* proc;
  dfrt_worker* own_worker;  // if only that one may run it
  dfrt_state state;
  dfrt_task* task;  // that is running, has yielded, or is pending
  bool has_yielded;
  bool is_under_way;  // an executor is in the middle of that task
  bool is_cut_off;    // and has died
  int64_t retry_at;   // DFRT_NEVER unless it waits to be called again
  int64_t backoff;
  uint64_t sequence_at_step;
  dfrt_block block;  // of a queue proc, inside its call
  uint32_t blocked_input;

  bool is_in_code;
  bool is_polling;  // a source whose last call gave nothing
  int64_t entered_at;
  // Only the thread that runs it touches these.
  dfrt_span span;
  uint32_t weight;  // how many calls this one is timed for
};

// Why a node's code failed. Written by the thread that runs that code, without the lock.
typedef struct dfrt_fault {
  dflow_code code;
  char* message;
  dfrt_buffer* cause;
} dfrt_fault;

struct dfrt_worker {
  dfrt_link link;  // while idle
  dfrt_worker* next_of_run;
  dfrt_run* run;
  pthread_t thread;
  uint32_t tid;
  dfrt_signal signal;
  dfrt_replica* own_replica;  // if it serves only that one
  uint32_t lane;              // and which of its own workers it is
  dfrt_replica* calling;
  dfrt_task* task;  // of that call
  int64_t now;      // by the coarse clock, when it last entered or left a node's code
  bool has_ended;
  bool is_idle;
  bool is_nonblocking;  // it will look at the ready list within microseconds
  bool is_in_python;
  bool has_been_in_python;
  uint64_t calls;
  uint64_t calls_at_tick;
};

struct dflow_node {
  dfrt_link link;  // while in the ready list
  dfrt_run* run;
  dfrt_replica_set* set;
  uint32_t index;  // of its description
  uint32_t place;  // in its team
  const dfrt_node_desc* desc;
  dflow_params params;
  dfrt_processor* processors;

  dfrt_channel* channel;  // if an executor runs it
  bool is_pipelined;      // and is sent calls before the last has returned
  bool is_down;           // until that executor is ready
  uint32_t calls_ahead;

  dfrt_job job;
  dfrt_library* library;
  const dflow_factory* factory;
  void* self;
  bool is_created;
  int64_t retry_at;  // DFRT_NEVER unless its Init waits to be called again
  int64_t backoff;

  dfrt_worker* own_worker;  // the first, which attaches it
  uint32_t own_worker_count;
  dfrt_worker* worker;  // that has it now
  bool is_serving;
  bool is_scheduled;
  bool is_loading;    // the loader has a job for it, to bring it up or down
  bool is_on_loader;  // and is in that job
  bool has_begun_to_close;
  bool is_retired;
  bool is_suspended;
  uint32_t slow_credit;
  uint32_t lost_turns;  // in the ready list, to nodes of the other language
  dfrt_fault fault;

  uint64_t calls;
  uint64_t errors;
  uint64_t retries;
  uint64_t dropped;
  uint32_t untimed_calls;  // since the last sample
  bool is_trivial;         // that sample was
};

// The replicas of one node, with one version of its code.
struct dfrt_replica_set {
  dfrt_link link;
  dfrt_stage* stages;
  dfrt_processor* processors;  // stage by stage
  uint32_t count;
  uint32_t starting_count;
  uint32_t live_count;
  bool is_dismissed;
  dfrt_replica replicas[];
};

// From when new code is asked for until the caller knows what became of it.
typedef struct dfrt_replacement {
  dfrt_replica_set* successor;
  dfrt_replica_set* predecessor;  // once they have changed places
  dfrt_failure* failure;
} dfrt_replacement;

// Of two, the greater stands.
typedef enum dfrt_outcome { DFRT_FINISHED, DFRT_DROPPED, DFRT_FAILED } dfrt_outcome;

struct dfrt_txn {
  dfrt_link link;
  dfrt_list* list;  // that it is in; NULL once it has left the run
  dfrt_run* run;
  dfrt_domain* domain;
  uint64_t sequence;  // 0 until it is admitted; in the end, that of the last transaction made from it
  uint64_t flow;      // in a trace: the sequence of its first ancestor, or 0
  dfrt_delivery delivery;
  uint32_t open_count;  // participants that have yet to end it
  uint32_t holds;       // of junctions, queue procs, and transactions of other orders that were made from it
  dfrt_outcome outcome;
  bool has_trans_id;
  bool is_counted;
  bool is_accepted;
  bool is_patient;
  bool is_flush_marker;  // it has no data, and is sent for windows to go out in
  bool is_closing;
  bool is_raised;
  bool is_cancelled;
  bool is_excused;
  bool has_ticket;
  bool is_answered;
  bool is_announced;  // its event is queued
  dflow_code code;
  dflow_meta meta;
  dfrt_buffer* extras;
  dfrt_buffer* context;  // the host's snapshot of its caller's context, or NULL
  dfrt_list messages;    // until it is admitted, each with its stream in `output`; then its results
  dfrt_failure* failure;
  int64_t admitted;  // only in an order that has windows
  int64_t deadline;
  bool is_awaited;  // streamed, and its caller is waiting
  dfrt_signal signal;
  dfrt_txn** parents;  // that it holds; allocated
  uint32_t parent_count;
  dfrt_event event;
};

// Where a finished transaction and its first result were. Only ever prefetched, so they may dangle.
typedef struct dfrt_hint {
  const void* txn;
  const void* result;
  const void* buffer;
} dfrt_hint;

enum { DFRT_HINT_COUNT = 128 };

typedef struct dfrt_tap {
  bool is_open;
  bool is_full;
  dfrt_list messages;
  uint64_t waiting_bytes;
  uint64_t taken_bytes;  // that the host is still writing
  dfrt_signal signal;
} dfrt_tap;

typedef enum dfrt_feeding { DFRT_NOT_FED, DFRT_FED_WHOLE, DFRT_FED_ALONE } dfrt_feeding;

struct dfrt_run {
  dfrt_lock lock;
  const dfrt_graph_desc* graph;
  dfrt_tuning tuning;
  dfrt_pool* pool;
  dfrt_list replica_sets;
  dfrt_replica_set** serving;  // by description
  dfrt_replacement replacement;
  dfrt_executor_manager* manager;  // if it has executors
  bool is_in_executor;             // it is in one
  dfrt_stage* stages;
  dfrt_stream* streams;
  uint32_t stream_count;
  dfrt_tap tap;
  dfrt_stream trigger;  // one None for each transaction
  dfrt_edge* outputs;
  dfrt_domain* input_domains;  // only the first, unless they are fed alone
  dfrt_domain* domains;
  dfrt_stage* watched;  // stages whose readiness depends on others'
  dfrt_feeding feeding;
  bool is_answering;
  uint64_t capacity;
  _Atomic uint64_t credit;  // for calls on their way to other hosts; read without the lock

  dfrt_signal life_signal;  // for the start, the end and the join
  uint32_t starting_sets;
  uint32_t live_replicas;
  uint32_t live_threads;
  bool has_started;
  bool is_input_closed;
  bool is_stopping;
  bool has_ended;           // every order has, and every transaction has finished
  bool has_nothing_wanted;  // or only cancelled ones are left
  bool is_over;             // joined or abandoned
  dfrt_failure* failure;
  dfrt_failure* spare_failure;  // made while there was memory, to say that there is none

  dfrt_list held_txns;  // past their own order
  dfrt_list free_txns;
  size_t live_txns;
  size_t cancelled_txns;
  size_t open_exceptions;
  uint64_t last_sequence;

  dfrt_signal memory_signal;  // a transaction has ended
  dfrt_signal pull_signal;
  dfrt_list unread_failures;
  dfrt_list unclaimed_failures;  // borrowed from tickets whose callers may never come for them
  uint64_t unread_bytes;
  size_t puller_count;
  size_t waiters_behind;  // callers that unread samples must not hold up

  dfrt_list ready;  // nodes
  dfrt_list idle_workers;
  dfrt_worker* workers;
  uint32_t nonblocking_count;
  uint32_t nonblocking_in_call_count;  // those that could turn out to block
  uint32_t core_count;
  dfrt_list splits;  // that want helpers
  dfrt_signal split_signal;

  pthread_t monitor_thread;
  bool has_monitor_thread;
  dfrt_signal monitor_signal;
  int64_t next_timer;
  // When timers last fired. Deadlines pass by this clock, so that nothing becomes ready without being
  // scheduled.
  int64_t clock;
  bool is_ticking;

  dfrt_signal event_signal;
  dfrt_list events;
  size_t unread_logs;
  uint64_t suppressed_logs;

  dfrt_timings* timings;  // by description
  dfrt_trace* trace;      // or NULL
  uint32_t pid;
  int64_t coarse_margin;  // a call that seems longer by the coarse clock is long
  int64_t coarse_stopped_at;
  // The run is loaded while it has a transaction.
  int64_t started_at;
  int64_t stopped_at;
  int64_t first_loaded_at;
  int64_t load_changed_at;
  int64_t active_ns;
  dfrt_event stall_event;
  bool is_stall_posted;
  int64_t told_stall;

  dfrt_run_stats stats;
  dfrt_hint hints[DFRT_HINT_COUNT];  // by sequence
};

#endif  // DFRT_PARTS_H_
