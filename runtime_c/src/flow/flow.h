// The flow of messages through a graph: its queues, transactions and tasks.
//
// A stage is one call in the graph: its queues, and the tasks that it has cut from them. An ordering domain
// is a sequence of transactions with one origin. The flow's lock guards all of it. Every function here
// expects that lock held, unless it says otherwise.
#pragma once

#include "base/timer.h"
#include "base/tuning.h"
#include "flow/activity.h"
#include "flow/delivery.h"
#include "flow/description.h"
#include "memory/failure.h"
#include "memory/message.h"

typedef struct dfrt_flow dfrt_flow;
typedef struct dfrt_txn dfrt_txn;
typedef struct dfrt_stage dfrt_stage;
typedef struct dfrt_domain dfrt_domain;
typedef struct dfrt_cross_join dfrt_cross_join;
typedef struct dfrt_processor dfrt_processor;
typedef struct dflow_node dfrt_replica;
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
  dfrt_flow* flow;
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

  bool has_yielded;  // it is a generator, and is to be resumed
  int64_t backoff;   // the delay before a pending call is made again, or 0
  dfrt_timer retry;

  int64_t linger_until;    // for others to share its batch
  bool is_alone;           // its batch failed
  dfrt_task* next_member;  // of a batch; the batch's own task heads the chain
  uint32_t member_count;

  // Written by the running call, without the lock.
  dfrt_list* staged;
  dfrt_fault fault;
  void* host_state;  // see dfrt_call_host_state()
  int32_t status;    // stands in for a success
  bool has_raised;
  bool is_exception_unread;
  bool ends_source;
  int32_t exception_code;
  uint64_t exception_context_id;

  dfrt_list* ready;        // outputs, to be sent when the tasks before it are done
  dflow_msg* arguments[];  // one reference each, or NULL
};

struct dfrt_stage {
  dfrt_flow* flow;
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

  dfrt_timer timer;  // for the soonest of its deadlines
  int64_t flush_at;  // of a window
  bool has_asked_for_marker;

  dfrt_activity activity;
  int64_t since;
  int64_t time_spent[DFRT_LACKS_ROOM + 1];
  int64_t told_stall;      // the start of the last wait that was posted as one
  uint64_t last_trace_id;  // of what a queue proc read last
};

// Of two, the greater stands.
typedef enum dfrt_outcome { DFRT_FINISHED, DFRT_DROPPED, DFRT_FAILED } dfrt_outcome;

struct dfrt_txn {
  dfrt_link link;
  dfrt_list* list;  // that it is in; NULL once it has left the run
  dfrt_flow* flow;
  dfrt_domain* domain;
  uint64_t sequence;  // 0 until it is admitted; in the end, that of the last transaction made from it
  uint64_t trace_id;  // in a trace: the sequence of its first ancestor, or 0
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
  dfrt_timer timeout;
  struct dfrt_completions* completions;  // that hears of its answer, or NULL
  bool is_awaited;                       // streamed, and its caller is waiting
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

// Answered tickets, for a caller that waits for many at once.
typedef struct dfrt_completions {
  dfrt_link link;
  dfrt_flow* flow;
  dfrt_list answers;  // the events of their transactions
  dfrt_signal signal;
  int descriptor;  // an eventfd, or -1
  bool posts_events;
  bool is_posted;
  dfrt_event event;
} dfrt_completions;

// Hears of every admission and every timed call, in a traced run.
typedef struct dfrt_tracer {
  void (*admit)(const dfrt_txn* txn);
  void (*call)(const dfrt_task* task, const dfrt_span* span);
  dfrt_signal signal;
} dfrt_tracer;

typedef struct dfrt_counts {
  uint64_t pushed;
  uint64_t finished;
  uint64_t failed;
  uint64_t dropped;
  uint64_t most_in_flight;
} dfrt_counts;

struct dfrt_flow {
  dfrt_lock lock;  // also guards the scheduler and the replicas. It is never held in user code
  const dfrt_graph_desc* graph;
  dfrt_pool* pool;
  dfrt_timers timers;
  dfrt_stage* stages;
  dfrt_stream* streams;
  uint32_t stream_count;
  dfrt_tap tap;
  dfrt_tracer* tracer;  // or NULL
  dfrt_stream trigger;  // one None for each transaction
  dfrt_edge* outputs;
  dfrt_domain* input_domains;  // only the first, unless the inputs are fed alone
  dfrt_domain* domains;
  dfrt_stage* watched;  // stages whose readiness depends on others'
  dfrt_feeding feeding;
  bool is_answering;
  bool is_in_executor;
  uint64_t capacity;

  dfrt_signal life_signal;  // for the start, the end and the join
  bool has_started;
  bool is_input_closed;
  bool is_replacing;
  bool has_unwanted_calls;  // some that were sent ahead to an executor may have to be revoked
  // A stop only sets `is_stopping`. The halt, which frees every transaction, follows just before the lock is
  // released. So code must look at `is_stopping` before it touches a transaction only if it has let go of the
  // lock meanwhile.
  bool is_stopping;
  bool is_halted;
  bool has_ended;           // every domain has, and every transaction has finished
  bool has_nothing_wanted;  // or only cancelled ones are left
  bool is_over;             // joined or abandoned
  dfrt_failure* failure;
  dfrt_failure* spare_failure;  // made while there was memory, to say that there is none

  dfrt_list held_txns;  // past their own domain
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

  dfrt_signal event_signal;
  dfrt_list events;
  size_t unread_logs;
  uint64_t suppressed_logs;

  uint32_t pid;
  int64_t coarse_margin;  // a call that seems longer than this by the coarse clock is really long
  // The flow is loaded while it has a transaction.
  int64_t started_at;
  int64_t stopped_at;
  int64_t coarse_stopped_at;
  int64_t first_loaded_at;
  int64_t load_changed_at;
  int64_t active_ns;

  dfrt_counts stats;
  dfrt_hint hints[DFRT_HINT_COUNT];  // by sequence
};

#define DFRT_EACH_STAGE(stage, flow) \
  for (dfrt_stage* stage = (flow)->stages; stage < (flow)->stages + (flow)->graph->call_count; stage++)

static inline bool dfrt_is_origin(const dfrt_stage* stage) {
  return stage->kind == DFRT_SOURCE || stage->kind == DFRT_QUEUE;
}

// flow.c
void dfrt_flow_stop(dfrt_flow* flow);
// Takes the failure, and stops.
void dfrt_flow_fail(dfrt_flow* flow, dfrt_failure* failure);
static inline void dfrt_flow_fail_for_memory(dfrt_flow* flow) { dfrt_flow_fail(flow, NULL); }
// Passes on what was allocated; for NULL, it fails the run.
static inline void* dfrt_need(dfrt_flow* flow, void* allocated) {
  if (allocated == NULL) dfrt_flow_fail_for_memory(flow);
  return allocated;
}
// The flow's part of the halt: empties the queues and gives up every transaction.
void dfrt_flow_halt(dfrt_flow* flow);
// Has the calls that were sent ahead checked before the lock is released, so that unwanted ones do not start.
static inline void dfrt_flow_revoke(dfrt_flow* flow) {
  flow->has_unwanted_calls = flow->lock.has_deferred_work = true;
}
// Does what has become possible through a change elsewhere. Whoever takes the lock to make a change ends with
// this.
void dfrt_advance(dfrt_flow* flow);
// Whether all that dfrt_advance() could do is to admit a transaction, when an input's queue has room again.
static inline bool dfrt_flow_is_simple(const dfrt_flow* flow) {
  return flow->is_answering && !flow->is_input_closed && flow->watched == NULL && !flow->is_replacing &&
         flow->graph->overflow == DFRT_BLOCK;
}
// Whether the pool would be more than half full. The rest is left for what the nodes make. No lock.
bool dfrt_flow_is_crowded(const dfrt_flow* flow, uint64_t more_bytes);

// completions.c
void dfrt_completions_add(dfrt_txn* txn);
void dfrt_completions_remove(dfrt_txn* txn);

// tap.c
uint64_t dfrt_tap_limit(const dfrt_flow* flow);
void dfrt_tap_copy(dfrt_flow* flow, const dfrt_stream* stream, const dflow_msg* msg, const dfrt_txn* txn);

// clocks.c
void dfrt_start_clocks(dfrt_flow* flow);
// When the flow has got its only transaction, or finished its last, in this domain.
void dfrt_note_load(const dfrt_domain* domain);
// The input that a queue proc waits for, or that a join lacks while it has others; or UINT32_MAX.
uint32_t dfrt_awaited_input(const dfrt_stage* stage);
// After what may have changed it.
void dfrt_stage_note_activity(dfrt_stage* stage);
void dfrt_stage_change_activity(dfrt_stage* stage, dfrt_activity activity, int64_t now);
static inline void dfrt_stage_set_activity(dfrt_stage* stage, dfrt_activity activity) {
  if (activity != stage->activity && !stage->flow->is_stopping)
    dfrt_stage_change_activity(stage, activity, dfrt_coarse_now());
}

// event.c
void dfrt_post_event(dfrt_flow* flow, dfrt_event* event);
// Takes the failure.
void dfrt_post_failure(dfrt_flow* flow, dfrt_event_kind kind, dfrt_failure* failure);
void dfrt_post_log(dfrt_flow* flow, uint32_t node, int32_t level, const char* text);

// edge.c
// Takes the message, and gives it to each of the stream's readers.
void dfrt_stream_send(dfrt_flow* flow, dfrt_stream* stream, dflow_msg* msg, dfrt_txn* txn);
// Sends a message that is nothing but these marks.
void dfrt_stream_send_marks(dfrt_flow* flow, dfrt_stream* stream, uint32_t marks, uint32_t label,
                            dfrt_txn* txn);
// For a message that goes to the stream's only reader without being queued.
void dfrt_edge_count_passage(dfrt_edge* edge, const dflow_msg* msg);
bool dfrt_stream_has_room(const dfrt_flow* flow, const dfrt_stream* stream);
dflow_msg* dfrt_edge_pop(dfrt_flow* flow, dfrt_edge* edge);
// True if it moved anything.
bool dfrt_edge_republish(dfrt_flow* flow, dfrt_edge* edge);
static inline bool dfrt_edge_has_ended(const dfrt_edge* edge) {
  return edge->queue.count == 0 && edge->stream->domain->has_ended;
}
// How full an aligner's cache is. The mark that ends a generator's items is no set, but nor may marks pile
// up.
static inline size_t dfrt_edge_cached(const dfrt_edge* edge) {
  return edge->data_count > edge->queue.count / 2 ? edge->data_count : edge->queue.count / 2;
}
void dfrt_edge_clear(dfrt_edge* edge);

// join.c
// The first input that the stage is waiting for, or NULL.
const dfrt_input* dfrt_join_missing(const dfrt_stage* stage);
const dfrt_txn* dfrt_join_oldest(const dfrt_stage* stage);
// When it will give up on its oldest set of messages.
int64_t dfrt_join_deadline(const dfrt_stage* stage);
bool dfrt_join_is_ready(const dfrt_stage* stage);
// When ready: fills the task. False if there is no call to make, though the task may have outputs or end its
// transaction.
bool dfrt_join_prepare(dfrt_stage* stage, dfrt_task* task);
// When the transaction that it is reading is over.
void dfrt_join_reset(dfrt_stage* stage);

// task.c
dfrt_task* dfrt_task_create(dfrt_stage* stage);
// A lead with no data, for a task that has no argument to be one.
bool dfrt_task_set_own_lead(dfrt_task* task, const dflow_meta* meta, dfrt_buffer* extras);
void dfrt_task_release_arguments(dfrt_task* task);
void dfrt_task_discard_staged(dfrt_task* task);
// What the call has staged inherits its metadata, and becomes ready.
void dfrt_task_commit(dfrt_task* task);
void dfrt_task_finish(dfrt_task* task);
void dfrt_task_free(dfrt_task* task);

// stage.c
bool dfrt_stage_can_prepare(const dfrt_stage* stage);
// Cuts the next task from the queues.
void dfrt_stage_prepare(dfrt_stage* stage);
// The oldest waiting task that this replica may take, or NULL.
dfrt_task* dfrt_stage_next_task(const dfrt_stage* stage, const dfrt_replica* replica);
// Whether a message that came now would be called on without waiting behind others.
bool dfrt_stage_is_idle(const dfrt_stage* stage);
// Sends what the oldest tasks have ready, and lets go of those that are done.
void dfrt_stage_publish(dfrt_stage* stage);
// Has the stage looked at again by this time.
void dfrt_stage_wake_by(dfrt_stage* stage, int64_t deadline);
// Whether a gated stage has come to the place where its code changes.
bool dfrt_stage_is_at_gate(const dfrt_stage* stage);
void dfrt_stage_arm_timers(dfrt_stage* stage);
void dfrt_stage_clear(dfrt_stage* stage);

// batch.c
bool dfrt_batch_is_ready(const dfrt_stage* stage, const dfrt_replica* replica);
// A task for the call, with the members that it stands for.
dfrt_task* dfrt_batch_collect(dfrt_stage* stage, dfrt_replica* replica);
// These three need no lock, and record a fault where they fail.
bool dfrt_batch_pack(dfrt_task* batch);
// Whether each result is a sequence, of whatever length.
bool dfrt_batch_check_kinds(dfrt_task* batch);
bool dfrt_batch_split(dfrt_task* batch);
// Takes a list of like tensors. NULL if there is no memory.
dflow_msg* dfrt_batch_stack(dfrt_replica* replica, dflow_msg* list);

// members.c
// Makes the list of its members a batch's lead. Records a fault where it fails.
bool dfrt_members_create(dfrt_task* batch);
// Whether the call is a batch in which a member has a fault of its own.
bool dfrt_members_have_faults(const dfrt_task* task);
// Takes the list that an executor has sent back, with its faults.
void dfrt_members_adopt(dfrt_task* batch, dflow_msg* members);
// Finishes each member, or has it wait for another call. `failure` is the whole batch's, or NULL.
void dfrt_members_conclude(dfrt_task* batch, dfrt_failure* failure, bool may_retry);

// stall.c
// The order in which backpressure, or the end of the stream, has stopped what would come by this edge; or
// NULL.
const dfrt_domain* dfrt_stalled_domain(const dfrt_edge* edge);
// Whether nothing will come by one edge until the other is read.
bool dfrt_is_stalled_behind(const dfrt_edge* awaited, const dfrt_edge* full);

// balance.c
// The replica that must run the task, or NULL for any.
dfrt_replica* dfrt_choose_replica(const dfrt_stage* stage, const dfrt_task* task);
// No lock. Records a fault where it fails.
bool dfrt_apply_balance(dfrt_task* task, dflow_msg* msg, const dflow_balance* balance);
void dfrt_sort_by_label(dfrt_list* messages);

// transaction.c
// One that is waiting in the order, for the caller to fill.
dfrt_txn* dfrt_txn_create(dfrt_domain* domain);
void dfrt_txn_move(dfrt_txn* txn, dfrt_list* list);
void dfrt_txn_assign_id(dfrt_txn* txn);
void dfrt_txn_answer(dfrt_txn* txn, dflow_code code);
// Takes the failure. Of several, the first in the graph stands, so that timing does not choose.
void dfrt_txn_fail(dfrt_txn* txn, dfrt_failure* failure);
// One participant is done with it. This and the next may free it.
void dfrt_txn_end_once(dfrt_txn* txn);
void dfrt_txn_release_hold(dfrt_txn* txn, dfrt_outcome outcome);
// Its ticket gets this code, and no further call starts for it.
void dfrt_txn_give_up(dfrt_txn* txn, dflow_code code);
dfrt_failure* dfrt_txn_take_failure(dfrt_txn* txn);
void dfrt_txn_drop_ticket(dfrt_txn* txn);
void dfrt_txn_set_timeout(dfrt_txn* txn, int64_t deadline);
void dfrt_abort_txns(dfrt_flow* flow);

// admission.c
bool dfrt_domain_has_room(const dfrt_domain* domain);
// For the newest waiting transaction, once it is filled: admits it, keeps it, or drops by the overflow
// policy.
void dfrt_domain_offer(dfrt_domain* domain);
// A transaction that is sent piece by piece: opened, then messages with their marks, then sealed.
void dfrt_domain_open(dfrt_txn* txn);
void dfrt_domain_send(dfrt_domain* domain, uint32_t stream, dflow_msg* msg);
void dfrt_domain_seal(dfrt_domain* domain);
// True if it did anything.
bool dfrt_domain_advance(dfrt_domain* domain);

// cross_join.c
dfrt_cross_join* dfrt_cross_join_create(dfrt_stage* stage);
dfrt_edge* dfrt_cross_join_edge(dfrt_cross_join* cross_join, uint32_t input);
bool dfrt_cross_join_advance(dfrt_cross_join* cross_join);
// An input that its oldest set lacks, or UINT32_MAX.
uint32_t dfrt_cross_join_missing(const dfrt_cross_join* cross_join);
// False if it has no set.
bool dfrt_cross_join_oldest(const dfrt_cross_join* cross_join, uint64_t* trans_id);
void dfrt_cross_join_clear(dfrt_cross_join* cross_join);
// Accepts NULL.
void dfrt_cross_join_free(dfrt_cross_join* cross_join);

// output.c
// `msg` is NULL to ask about the next sample.
bool dfrt_output_has_room(const dfrt_flow* flow, const dfrt_edge* edge, const dflow_msg* msg);
void dfrt_output_receive(dfrt_flow* flow, dfrt_edge* edge, dflow_msg* msg);
void dfrt_output_receive_failure(dfrt_flow* flow, dfrt_failure* failure);
// Whether samples that were set aside, or unread failures, keep out a transaction that will be pulled.
bool dfrt_outputs_hold_back(const dfrt_domain* domain);
void dfrt_republish_outputs(dfrt_flow* flow);
void dfrt_add_waiter_behind(dfrt_flow* flow);
// Takes the next sample or failure that can be pulled, if there is one.
bool dfrt_output_take(dfrt_flow* flow, uint32_t output, dflow_msg** sample, dfrt_failure** failure);
