// What the flow keeps. flow.h says what it does, and defines the words. The flow's lock guards every field,
// unless one says otherwise.
#pragma once

#include "base/histogram.h"
#include "base/map.h"
#include "base/timer.h"
#include "flow/activity.h"
#include "flow/delivery.h"
#include "flow/description.h"
#include "memory/failure.h"
#include "memory/message.h"

typedef struct dfrt_flow dfrt_flow;
typedef struct dfrt_txn dfrt_txn;
typedef struct dfrt_stage dfrt_stage;
typedef struct dfrt_domain dfrt_domain;
typedef struct dfrt_stream dfrt_stream;
typedef struct dfrt_activation dfrt_activation;
typedef struct dfrt_object dfrt_object;
typedef struct dfrt_session dfrt_session;
typedef struct dfrt_cross_join dfrt_cross_join;
typedef struct dflow_call dfrt_task;

#define DFRT_NO_INPUT UINT32_MAX
#define DFRT_ANY_PLACE UINT32_MAX
#define DFRT_OPEN_GATE UINT64_MAX

// ---- Edges

typedef enum dfrt_edge_kind {
  DFRT_TO_STAGE,   // of the same domain. Its messages wait in the reader's activations
  DFRT_TO_INLET,   // of a queue proc or a cross-domain join, where they leave their domain
  DFRT_TO_OUTPUT,  // of the graph
} dfrt_edge_kind;

// What one edge holds of the transactions that keep their order among themselves: all of them under "run",
// one stream's under "stream", and a single one under "none". `queue_depth` bounds each gauge. One bound for
// all would deadlock, since the two branches of a join could fill with different transactions.
typedef struct dfrt_gauge {
  size_t load;              // messages
  size_t data;              // those of them that are more than marks; only counted at a join that may give up
  bool is_tight;            // memory is short, so the bound is 1
  bool is_over;             // its sender may be waiting for room
  bool may_pass;            // one more result, at an output, to break a deadlock
  dfrt_activation* sender;  // that is waiting for that room, or NULL
  dfrt_list paused;  // the subscriptions of the generators that are waiting for it too; see subscription.h
  // These two are kept only for a stage's first input.
  size_t tasks;             // that the reader has cut, and not yet published
  dfrt_activation* reader;  // whose turn it is, if it is waiting for something
} dfrt_gauge;

// The way from one stream to one reader.
typedef struct dfrt_edge {
  dfrt_edge_kind kind;
  dfrt_stream* stream;
  struct dfrt_edge* next_edge;  // of the same stream
  struct dfrt_edge* next_of_sender;
  dfrt_stage* reader;  // NULL for an output
  uint32_t index;      // which of its reader's inputs, or of the graph's outputs
  uint32_t number;     // in its domain; see dfrt_txn.gauges
  uint32_t slot;       // of an inlet; see dfrt_txn.slots
  size_t capacity;
  size_t allowance;  // added to the capacity, to break a deadlock; see waits.c
  char* cycle;       // that deadlock, in words
  bool is_tight;
  bool is_full;        // by the bound that all its transactions share
  bool has_set_aside;  // of an output: samples beyond its bound, for a caller behind them
  bool may_give_up;    // its reader is a join with df.Align
  dfrt_list queue;     // of an inlet or an output
  size_t unmatched;    // transactions that a cross-domain join keeps
  uint32_t pullers;    // callers that wait for this output alone

  size_t queued;  // over all the activations of its reader
  uint64_t arrivals;
  uint64_t queued_sum;  // over those arrivals
  uint64_t most_queued;
  uint64_t dropped;
  int64_t full_since;
  int64_t full_ns;
} dfrt_edge;

struct dfrt_stream {
  dfrt_edge* edges;
  dfrt_stage* sender;  // NULL where transactions enter a domain
  dfrt_domain* domain;
  uint64_t depth;  // how many transactions the longest path to here holds
  uint64_t slack;  // how many of those may be waiting for a batch to fill
  bool is_remote;  // it has readers, and only executors run them; fixed before the start
  bool is_below_generator;
  bool has_windows;  // its messages are windows, or were made from them
  bool feeds_join;
  bool has_ended;  // in the transaction that is entering its domain
  uint64_t visit;

  uint64_t messages;
  uint64_t bytes;
  bool is_fused;
  // Of the last message.
  int32_t type;
  dflow_dtype dtype;
  int32_t rank;
  int64_t shape[DFLOW_MAX_RANK];
};

typedef struct dfrt_input {
  dfrt_edge edge;
  bool is_optional;
  bool is_list;
} dfrt_input;

// ---- Tasks

typedef enum dfrt_phase { DFRT_WAITING, DFRT_RUNNING, DFRT_DONE } dfrt_phase;

// What one call takes and gives. It is also the ABI's handle for the call.
struct dflow_call {
  dfrt_link link;
  dfrt_list* list;  // the stage's waiting or running tasks, or NULL
  dfrt_list* home;  // the free tasks of the stage that made it
  dfrt_stage* stage;
  dfrt_txn* txn;                // pinned. NULL for a batch, a source, a queue proc or an exception
  dfrt_activation* activation;  // NULL for those too, and once it has been abandoned
  dfrt_task* next_task;         // of that activation
  dfrt_phase phase;
  uint32_t place;         // the replica that must run it, or DFRT_ANY_PLACE
  dflow_node* replica;    // that runs it. The flow never looks at this
  uint64_t serial;        // rises with each task that its stage cuts
  dflow_msg* lead;        // what its outputs inherit from; borrowed from the arguments, or its own
  dflow_msg* own_lead;    // of a batch, a list with each member's metadata and verdict
  dfrt_item item;         // that it is called for
  dfrt_lineage* lineage;  // that item as the parent of its outputs, or NULL
  uint32_t argument_count;
  bool is_for_item;
  bool is_abandoned;   // its transaction has ended without it, so what it gives is discarded
  bool has_published;  // any of a generator's items
  bool has_yielded;    // it is a generator, and is to be resumed
  bool is_closer;      // it closes its session's object
  bool is_held;        // it waits for an earlier task of its session, in none of its stage's lists
  bool ends_outputs;   // only closers can follow it in its activation
  dflow_flush flush;
  uint32_t incarnation;   // of the executor that it was sent to, if it has a session; else 0
  dfrt_session* session;  // until it is completed, if its node is per stream
  dfrt_link session_link;
  int64_t time;  // of a window's call

  int64_t backoff;  // the delay before a pending call is made again, or 0
  dfrt_timer retry;

  dfrt_timer timeout;               // of the call or step under way, if its node has a call_timeout
  bool is_overdue;                  // it has outlived that, so the run no longer waits for it
  struct dfrt_call_handle* handle;  // see call_handle.h; or NULL
  struct dfrt_hosted_call* hosted;  // in an executor, while the call is under way

  int64_t linger_until;    // for others to share its batch
  dfrt_task* next_member;  // of a batch; the batch's own task heads the chain
  uint32_t member_count;
  bool is_alone;  // its batch failed

  // Written by the running call, without the lock.
  bool has_raised;
  bool is_exception_unread;
  bool ends_source;
  int32_t status;  // stands in for a success
  int32_t exception_code;
  uint64_t exception_context_id;
  dfrt_list* staged;
  dfrt_fault fault;
  void* host_state;  // see dfrt_call_host_state()

  struct dfrt_open_call* open_call;        // on a replica with an event loop. The flow never looks at this
  struct dfrt_subscription* subscription;  // of that call; see subscription.h

  dfrt_list* ready;        // outputs, to be published when the tasks before it have been
  dflow_msg* arguments[];  // one reference each, or NULL
};

// ---- Activations

// What keeps an activation from having its next task cut.
typedef enum dfrt_need_kind {
  DFRT_NEEDS_TURN,     // its predecessor has not begun its last call
  DFRT_NEEDS_INPUT,    // the stage's only input is empty, or nothing has come yet
  DFRT_NEEDS_PARTNER,  // one of several inputs is empty
  DFRT_NEEDS_PERMIT,   // of an object that serves other transactions, or of a gate
  DFRT_NEEDS_SLOT,     // too many tasks before it are unpublished
  DFRT_NEEDS_ROOM,
  DFRT_NEEDS_REPLICA,
  DFRT_NEEDS_NOTHING,  // its next task is unlikely to need a call, so the drain cuts it
  DFRT_ALL_CUT,
} dfrt_need_kind;

// One input of an activation.
typedef struct dfrt_port {
  dfrt_list queue;
  dflow_msg* whole;  // a message that is no item, kept to go with each item of the other inputs
  bool has_ended;
  bool is_ancestor;  // another input's items descend from its items
} dfrt_port;

// How far an activation has come in labelling one output.
typedef struct dfrt_labeller {
  uint32_t next_label;
  uint32_t childless_count;  // since the last label
  bool has_items;
  bool is_relabelled;  // its items no longer have the labels of those that they came from
  dfrt_list unsorted;
} dfrt_labeller;

// The state of one transaction at one stage, from its first message there until it has published its end.
struct dfrt_activation {
  dfrt_link link;
  dfrt_list* list;  // of its stage, which follows from `need`; or NULL
  dfrt_list* home;
  dfrt_activation* next_dirty;
  dfrt_stage* stage;
  dfrt_txn* txn;
  dfrt_need_kind need;
  dfrt_activation** waiting_in;  // the field of a gauge that points to it, or NULL
  bool is_dirty;
  bool has_turn;
  bool has_begun;
  bool is_cut;      // all its tasks have been
  bool is_closing;  // all but its closers have been
  bool has_failed;
  bool has_seen_items;
  bool is_mixed;  // a merge's items are of several scopes
  bool has_sent_end;
  bool is_evicted;    // from a join's cache, so it gives up on its next set
  bool is_abandoned;  // its tasks have been, since it was cancelled
  bool keeps_slot;  // though it has no task left, so that cancelled transactions cannot pile up behind a hung
                    // one
  uint32_t pinned_count;  // of its tasks, those that wait for one particular replica
  dfrt_task* first_task;
  dfrt_task* last_task;
  uint64_t failed_serial;  // of its first task that failed, or 0
  uint64_t first_wanted;   // the position before which df.Align has given up
  dfrt_timer timer;        // for giving up
  dfrt_list gathered;
  uint64_t gathered_bytes;  // of those that are charged
  dfrt_list ending;         // the sessions that it is to close
  dfrt_labeller* outputs;
  dfrt_port ports[];
};

// ---- Domains

// The transactions of one domain that have one stream_id.
typedef struct dfrt_partition {
  dfrt_entry entry;
  dfrt_link link;      // while it has a turn at admission
  dfrt_timer parking;  // while it holds too many places for one; the deadline is how many
  dfrt_domain* domain;
  dfrt_list waiting;  // these two link `dfrt_txn.partition_link`
  dfrt_list open;
  dfrt_list unmatched;      // what its transactions have waiting in cross-domain joins; see cross_join.c
  dfrt_list idle_sessions;  // that are to be sent a flush marker once none is waiting
  size_t users;
  size_t places;   // that it holds of `max_in_flight`
  size_t waiters;  // callers that its unread results must not hold up
  bool has_turn;
  dfrt_gauge gauges[];  // under "stream"
} dfrt_partition;

struct dfrt_domain {
  dfrt_link link;  // while it waits for a place of `max_in_flight`
  dfrt_flow* flow;
  dfrt_domain* next_of_flow;
  dfrt_domain* next_dirty;
  dfrt_stream* streams;  // where its transactions enter
  uint32_t stream_count;
  dfrt_edge* edges;            // of all those, and of the flow's trigger if that is this domain's
  dfrt_stage* origin;          // NULL for the graph's inputs
  const dfrt_domain* id_root;  // the domain in which its transactions got their ids; it may be this one
  dfrt_object* objects;
  uint32_t participants;  // stages, inlets and outputs, which must each end every transaction
  uint32_t stage_count;   // which have the first slots
  uint32_t slot_count;
  uint32_t edge_count;
  dfrt_gauge* gauges;     // under "run"; otherwise they stay empty
  dfrt_list free_blocks;  // for a transaction's slots and gauges
  bool has_trigger;
  bool has_sessions;
  bool has_outputs;  // of the graph
  bool is_counted;   // in the run's statistics, and subject to its overflow policy and admission limits
  bool is_dirty;
  bool is_capped;
  bool has_opened;

  dfrt_list waiting;  // for admission
  dfrt_list open;     // admitted, and not yet ended by every participant
  dfrt_map partitions;
  dfrt_partition* recent;  // kept even while it is empty, since the next transaction is likely to be its
  dfrt_list turns;         // under "stream", partitions that may be able to admit one
  dfrt_timers parked;
  dfrt_list idle_sessions;  // that are to be sent a flush marker
  dfrt_txn* entering;       // partly sent
  size_t patient_count;     // of those that are waiting
  size_t hurried;           // transactions after which no more are coming for now
  uint64_t last_trans_id;
  int64_t waiting_since;  // by the coarse clock, of the first that is waiting or of the last admission
  bool has_dropped_seg;   // which the next transaction to be admitted takes over

  uint32_t window_levels;  // how many windows its longest path has
  uint32_t closing_level;
  bool is_flushing;
  bool has_flushed;
  bool is_exhausted;  // its origin has no more
  bool has_ended;
  uint64_t visit;
};

// ---- Stages

// What the flow knows of one stream's object, at a node with per="stream".
struct dfrt_session {
  dfrt_entry entry;
  dfrt_link link;
  dfrt_list* list;  // an activation's `ending`, some `idle_sessions`, or NULL
  dfrt_list tasks;  // its unfinished ones, oldest first; this links `session_link`
  dfrt_timer idle;
  dfrt_stage* stage;  // of its last task
  size_t users;       // its unfinished tasks, and the activation that is to close it
  uint32_t place;
  uint32_t incarnation;    // of the executor that has its object, or 0
  uint64_t lost_sequence;  // of the transaction that was told of the object's loss
  bool may_have_object;
  bool is_due;  // it has been idle, and a flush marker is on its way
  dfrt_stream_name name;
};

// The sessions of a node that has an object for each stream.
typedef struct dfrt_sessions {
  dfrt_map by_stream;
  dfrt_stage* stages;  // the node's
  uint32_t next_place;
  size_t counts[];  // by place
} dfrt_sessions;

struct dfrt_stage {
  dfrt_flow* flow;
  const dfrt_call_desc* desc;
  const dfrt_node_desc* node;
  dfrt_stage_kind kind;
  dfrt_domain* domain;  // NULL for a source or a queue proc
  uint32_t slot;
  uint32_t replica_count;
  dfrt_input* inputs;
  uint32_t input_count;  // a plain call without inputs reads the flow's trigger
  dfrt_stream* outputs;
  dfrt_edge* edges;  // of all those
  dfrt_stage* next_of_node;
  dfrt_stage* next_watched;
  dfrt_stage* next_dirty;
  dfrt_stage* next_woken;
  bool is_dirty;
  bool is_woken;
  bool is_simple;          // a plain call with one input, one replica and at most one output
  bool has_shared_bounds;  // on an output; see room.c
  bool is_one_of_several;  // procs of its node
  bool is_starved;         // nothing more can come to fill its batch

  // Its activations, by what they need.
  dfrt_list ready;
  dfrt_list passing;
  dfrt_list awaiting;  // a partner
  dfrt_list blocked;   // by a permit, a slot or room
  dfrt_list free_activations;

  dfrt_list waiting;  // tasks that any replica may run
  dfrt_list* pinned;  // by place, those that one must
  size_t waiting_count;
  dfrt_list running;
  dfrt_list exceptions;  // tasks that deliver one
  dfrt_list free_tasks;
  size_t max_tasks;
  uint64_t last_serial;

  // Of a class with several replicas; see affinity.c. The last two are used only in `first_in_domain`.
  dfrt_stage* first_in_domain;  // of its node's stages
  uint32_t affinity_slot;
  uint64_t* backlogs;  // by place; holds nothing between two choices of a replica

  dfrt_object* object;     // if its node serves only so many transactions at a time
  uint64_t last_sequence;  // the highest that it has begun
  uint64_t gate;           // the highest that it may begin, while its code is being replaced
  dfrt_timer timer;

  dfrt_sessions* sessions;     // of its node, if that is per stream
  dfrt_stage* last_of_object;  // that node's last stage in this domain, which closes the objects

  dfrt_domain own_domain;  // of a source, a queue proc or a cross-domain join
  dfrt_cross_join* cross_join;
  dfrt_edge* inlets;       // of that join
  uint32_t awaited_input;  // that a queue proc is waiting for, or DFRT_NO_INPUT
  bool awaits_room;        // a queue proc does
  int64_t next_stream_id;  // that it awaits room for
  uint64_t last_trace_id;  // of what it read last

  uint32_t window_level;
  dfrt_map deadlines;  // of a window, by stream_id
  dfrt_list due;

  // What the flow itself has done for its node.
  uint64_t calls;
  uint64_t errors;
  uint64_t dropped;
  dfrt_activity activity;
  int64_t since;
  int64_t time_spent[DFRT_LACKS_ROOM + 1];
  uint64_t visit;

  // The rest belongs to the later layers.
  dflow_node* replicas;
  struct dfrt_processor* processors;  // one for each replica
  uint32_t last_replica;              // to be called
  dfrt_fusion fusion;
  dfrt_stage* first_fused;               // of its chain
  struct dfrt_processor* inline_reader;  // see local/inline_call.h
  bool calls_inline;
  bool is_called_inline;
  // Of a chain on other hosts; see remote/driver/chain.c. The last two are its head's.
  dfrt_stage* chain_head;
  dfrt_stage* follower;
  uint32_t follower_count;
  bool is_chain_open;
  int64_t told_stall;  // the start of the last wait that was reported as one
};

// When a window's stream is to be flushed.
typedef struct dfrt_deadline {
  dfrt_entry entry;
  dfrt_link link;  // while it is due
  bool is_due;
  dfrt_timer timer;
  dfrt_stage* stage;
} dfrt_deadline;

// A transaction's place in the line for an object.
typedef struct dfrt_grant {
  dfrt_link link;
  dfrt_txn* txn;
  uint32_t place;  // or DFRT_ANY_PLACE, until it is held
  uint32_t stages_left;
  bool is_held;
} dfrt_grant;

// A node whose procs feed each other, within one domain. Each replica is granted to `concurrency`
// transactions at a time.
struct dfrt_object {
  dfrt_object* next_of_domain;
  dfrt_stage* stages;  // the node's; those whose `object` is this one count
  uint32_t stage_count;
  uint32_t slot;
  dfrt_list waiting;  // grants that any replica may give
  struct dfrt_line {
    dfrt_list holders;
    dfrt_list waiting;
  } lines[];  // by place
};

// ---- Transactions

// Of two outcomes, the greater stands.
typedef enum dfrt_outcome { DFRT_FINISHED, DFRT_DROPPED, DFRT_FAILED } dfrt_outcome;

typedef enum dfrt_txn_phase {
  DFRT_TXN_NEW,
  DFRT_TXN_WAITING,  // for admission
  DFRT_TXN_OPEN,
  DFRT_TXN_HELD,  // it has ended in its own domain, but a window or another domain will decide its outcome
  DFRT_TXN_FINISHED,
} dfrt_txn_phase;

enum { DFRT_OWN_SLOTS = 8 };

// What a caller waits for through a completion queue: a ticket's answer or next sample, or a sample to pull.
typedef struct dfrt_watch {
  dfrt_link link;
  struct dfrt_completions* queue;  // NULL once the token has been taken
  uint64_t token;
  bool is_announced;  // it is in the queue
  bool is_for_pull;   // it is allocated, and not part of a transaction
} dfrt_watch;

// In a transaction's slot for a stage: it has published its end there.
extern dfrt_activation dfrt_passed;

struct dfrt_txn {
  dfrt_link link;
  dfrt_link partition_link;
  dfrt_flow* flow;
  dfrt_domain* domain;
  dfrt_partition* partition;
  dfrt_txn* next_ended;
  dfrt_txn_phase phase;
  uint32_t pins;      // tasks and others that point to it, and so keep its memory
  uint64_t sequence;  // 0 until it is admitted; in the end, that of the last transaction made from it
  uint64_t trace_id;  // the sequence of its first ancestor, or 0
  // While it is open: an activation for each stage, a grant for each object, and what each inlet has of it.
  void** slots;
  dfrt_gauge* gauges;  // by edge
  dfrt_delivery delivery;
  uint32_t open_count;   // participants that have yet to end it
  uint32_t holds;        // of windows, inlets, and transactions of other domains that were made from it
  uint32_t place_holds;  // itself while it is open, and what a merge has made of it
  uint32_t flush_flags;  // EOS and SEG, its own or its messages'
  dfrt_outcome outcome;
  dflow_code code;
  bool has_trans_id;
  bool is_counted;
  bool is_accepted;
  bool is_patient;
  bool is_blank;         // it enters with no data, so a gather gives nothing for it
  bool is_flush_marker;  // it is blank, has no id, and is sent for windows to go out in
  bool is_past_limit;    // it was admitted while unread samples had more than their share of memory
  bool is_closing;
  bool is_raised;
  bool is_cancelled;
  bool is_excused;
  bool is_hurried;
  bool is_merged;
  bool is_waiter;
  bool has_ticket;
  bool is_answered;
  dflow_meta meta;
  dfrt_buffer* extras;
  dfrt_buffer* context;  // the host's snapshot of its caller's context, or NULL
  dfrt_list messages;    // until it is admitted, each with its stream in `output`; then its results
  dfrt_failure* failure;
  dfrt_failure* overdue_call;  // for its caller, if a call_timeout is why it was given up
  int64_t born;                // or 0, if its latency is not measured
  int64_t admitted;            // only in a domain that has windows
  dfrt_timer timeout;
  dfrt_watch watch;
  dfrt_signal signal;
  dfrt_txn** parents;  // that it holds; allocated
  uint32_t parent_count;
  void* own_slots[DFRT_OWN_SLOTS];
};

// The watches that have news, for a caller that waits for many at once.
typedef struct dfrt_completions {
  dfrt_link link;
  dfrt_flow* flow;
  dfrt_list answers;
  dfrt_signal signal;
  int descriptor;                 // an eventfd, or -1
  struct dfrt_completions* heir;  // that gets its watches, once its own reader has gone; or NULL
  dfrt_posting posting;
  bool is_posted;
  dfrt_event event;
} dfrt_completions;

// ---- The flow

// One stretch of time in a node's code.
typedef struct dfrt_span {
  int64_t start;
  int64_t elapsed;
  int64_t cpu;        // or -1
  int64_t run_delay;  // how long it was ready to run without a core, or -1
  uint32_t process;
  uint32_t thread;
} dfrt_span;

// Hears of every admission and every timed call, in a traced run.
typedef struct dfrt_tracer {
  void (*admit)(const dfrt_txn* txn);
  void (*call)(const dfrt_task* task, const dfrt_span* span);
  dfrt_signal signal;
} dfrt_tracer;

typedef struct dfrt_tap {
  bool is_open;
  bool is_full;
  dfrt_list messages;
  uint64_t waiting_bytes;
  uint64_t taken_bytes;  // that the host is still writing
  dfrt_signal signal;
} dfrt_tap;

typedef struct dfrt_counts {
  uint64_t pushed;
  uint64_t finished;
  uint64_t failed;
  uint64_t dropped;
  uint64_t most_in_flight;
} dfrt_counts;

// Where a finished transaction and its first result were. They are only ever prefetched, so they may dangle.
typedef struct dfrt_hint {
  const void* txn;
  const void* result;
  const void* buffer;
} dfrt_hint;

enum { DFRT_HINT_COUNT = 128 };

typedef enum dfrt_feeding { DFRT_NOT_FED, DFRT_FED_WHOLE, DFRT_FED_ALONE } dfrt_feeding;

// A queue that is linked through one pointer of its members.
#define DFRT_CHAIN(type) \
  struct {               \
    type* first;         \
    type* last;          \
  }
#define DFRT_CHAIN_APPEND(chain, item, next)                                                      \
  ((item)->next = NULL, *((chain).first != NULL ? &(chain).last->next : &(chain).first) = (item), \
   (chain).last = (item))

struct dfrt_flow {
  dfrt_lock lock;           // also guards the scheduler and the replicas. It is never held in user code
  bool has_changes;         // for the drain
  bool needs_attention;     // of the run, before the lock is released
  bool has_unwanted_calls;  // some that were sent ahead to an executor may have to be revoked
  // A stop only sets `is_stopping`. The halt, which ends every transaction, follows just before the lock is
  // released.
  bool is_stopping;
  bool is_halted;
  bool has_started;
  bool is_input_closed;
  bool is_replacing;
  dfrt_order order;
  DFRT_CHAIN(dfrt_activation) dirty_activations;
  DFRT_CHAIN(dfrt_stage) dirty_stages;
  DFRT_CHAIN(dfrt_domain) dirty_domains;
  DFRT_CHAIN(dfrt_txn) ended_txns;
  DFRT_CHAIN(dfrt_stage) woken_stages;
  dfrt_list discarded;  // messages that an executor has already forwarded, for the run to call back
  int64_t now;          // by the coarse clock, if it has been read in this drain; else 0

  const dfrt_graph_desc* graph;
  dfrt_pool* pool;
  dfrt_timers timers;
  dfrt_stage* stages;
  dfrt_stream* streams;
  uint32_t stream_count;
  dfrt_stream trigger;  // one None for each transaction
  dfrt_edge* outputs;
  dfrt_domain* input_domains;  // only the first, unless the inputs are fed alone
  dfrt_domain* domains;
  dfrt_stage* watched;  // batches, queue procs and cross-domain joins, whose waits depend on other stages'
  dfrt_feeding feeding;
  bool is_answering;
  bool is_in_executor;
  bool has_windows;
  bool has_sessions;
  bool has_generators;
  uint64_t capacity;  // how many transactions its longest path holds
  uint64_t visit;
  dfrt_map stream_numbers;  // for balance="stream"

  uint64_t default_max_in_flight;
  uint64_t in_flight;  // the places that are taken
  dfrt_list capped_domains;
  dfrt_list held_txns;
  dfrt_list free_txns;
  size_t live_txns;
  size_t cancelled_txns;
  size_t streamed_txns;
  size_t abandoned_tasks;  // that are not overdue
  size_t open_exceptions;
  uint64_t last_sequence;
  uint64_t buffering_limit;  // how much of the memory limit unread samples and the next field may take
  uint64_t buffered_bytes;   // of messages that are kept beyond their edge's bound

  dfrt_signal life_signal;  // for the start, the end and the join
  bool has_ended;           // every transaction has finished, and no call is running
  bool has_nothing_wanted;  // or only cancelled ones are left
  bool is_over;             // joined or abandoned
  dfrt_failure* failure;
  dfrt_failure* spare_failure;  // made while there was memory, to say that there is none

  dfrt_signal memory_signal;  // a transaction has ended
  dfrt_signal pull_signal;
  dfrt_list pull_watches;  // each counts as one of `pullers`
  dfrt_list unread_failures;
  dfrt_list unclaimed_failures;  // borrowed from tickets whose callers may never come for them
  uint64_t unread_bytes;
  uint64_t last_rank;
  // Callers that unread results must not hold up; see output.c.
  size_t pullers;
  size_t pushers;
  size_t waiters;
  size_t drainers;

  dfrt_signal event_signal;
  dfrt_list events;
  size_t unread_logs;
  uint64_t suppressed_logs;
  dfrt_tap tap;
  dfrt_tracer* tracer;  // or NULL

  uint32_t pid;
  int64_t coarse_margin;  // a call that seems longer than this by the coarse clock is really long
  // The flow is loaded while it has a transaction.
  int64_t started_at;
  int64_t stopped_at;
  int64_t coarse_stopped_at;
  int64_t first_loaded_at;
  int64_t load_changed_at;
  int64_t active_ns;
  int64_t last_latency;

  dfrt_counts stats;
  dfrt_hint hints[DFRT_HINT_COUNT];  // by sequence
  dfrt_histogram latencies;
};
