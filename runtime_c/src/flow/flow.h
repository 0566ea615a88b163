// The flow of messages through a graph. It decides which calls are made, with what, and where their results
// go. It has no threads and runs no user code: the later layers take tasks from it, call them, and give them
// back.
//
// - A stage is one call in the graph. An ordering domain is a sequence of transactions with one origin, and
// the stages that
//   they pass.
// - Every edge of a domain carries each of its transactions: any number of messages, and then an end.
// - An activation is one transaction at one stage. It cuts tasks from its input queues, and publishes their
// outputs in order.
// - A transaction has one predecessor: the last admitted, the last of its stream, or none. At a stage, it
// begins once its
//   predecessor has begun its last call, and publishes once its predecessor has published.
// - A change only marks what it affects as dirty. dfrt_drain() then does all that has become possible.
//
// Every function expects the flow's lock, unless it says otherwise. If one cannot allocate, it fails the run.
#pragma once

#include "flow/state.h"

#define DFRT_EACH_STAGE(stage, flow) \
  for (dfrt_stage* stage = (flow)->stages; stage < (flow)->stages + (flow)->graph->call_count; stage++)

static inline bool dfrt_is_origin(const dfrt_stage* stage) {
  return stage->kind == DFRT_SOURCE || stage->kind == DFRT_QUEUE;
}
// Whether the flow itself does the work of such a stage.
static inline bool dfrt_is_built_in(dfrt_stage_kind kind) { return kind >= DFRT_GATHER; }
static inline bool dfrt_is_batched(const dfrt_stage* stage) { return stage->node->batch_size > 0; }
// How many of a stage's tasks one replica runs at once.
static inline uint32_t dfrt_calls_per_replica(const dfrt_node_desc* node) {
  return node->has_loop && node->concurrency > 0 ? node->concurrency : 1;
}
static inline bool dfrt_runs_all_it_can(const dfrt_stage* stage) {
  return stage->running.count >= (size_t)stage->replica_count * dfrt_calls_per_replica(stage->node);
}

// The tasks that a call is made for: a batch's members, or else its own.
#define DFRT_EACH_SERVED(each, task)                                                            \
  for (dfrt_task* each = (task)->member_count > 0 ? (task)->next_member : (task); each != NULL; \
       each = (task)->member_count > 0 ? each->next_member : NULL)

// ---- Building

// Both need no lock. After DFLOW_E_GRAPH_SHAPE or DFLOW_E_MEMORY too, dfrt_flow_free() frees what was made.
dflow_code dfrt_flow_build(dfrt_flow* flow, const dfrt_graph_desc* graph);
void dfrt_flow_free(dfrt_flow* flow);
// How many unpublished tasks the stage needs to keep its replicas busy.
size_t dfrt_default_max_tasks(const dfrt_stage* stage);
// Connects the stages, once their kinds are known; and again if the inputs turn out to be fed alone.
void dfrt_wire(dfrt_flow* flow);
void dfrt_flow_start(dfrt_flow* flow);

// ---- Draining

// Does all that has become possible. Afterwards, dfrt_next_woken() gives each stage that may have new work
// for a replica.
void dfrt_drain(dfrt_flow* flow);
static inline dfrt_stage* dfrt_next_woken(dfrt_flow* flow) {
  dfrt_stage* stage = flow->woken_stages.first;
  if (stage == NULL) return NULL;
  flow->woken_stages.first = stage->next_woken;
  stage->is_woken = false;
  return stage;
}

// Each of these sees to it that the flow is drained before the lock is released.
static inline void dfrt_mark_flow(dfrt_flow* flow) {
  flow->has_changes = flow->lock.has_deferred_work = true;
}
static inline void dfrt_mark_stage(dfrt_stage* stage) {
  if (stage->is_dirty) return;
  stage->is_dirty = true;
  DFRT_CHAIN_APPEND(stage->flow->dirty_stages, stage, next_dirty);
  dfrt_mark_flow(stage->flow);
}
static inline void dfrt_mark_domain(dfrt_domain* domain) {
  if (domain->is_dirty) return;
  domain->is_dirty = true;
  DFRT_CHAIN_APPEND(domain->flow->dirty_domains, domain, next_dirty);
  dfrt_mark_flow(domain->flow);
}
// Marks everything. A drain that then finds work to do has found a lost wake-up.
void dfrt_mark_everything(dfrt_flow* flow);

// Has the run look at its own state before the lock is released.
static inline void dfrt_flow_alert(dfrt_flow* flow) {
  flow->needs_attention = flow->lock.has_deferred_work = true;
}
// The same, so that calls that were sent ahead do not start if they have become unwanted.
static inline void dfrt_flow_revoke(dfrt_flow* flow) {
  flow->has_unwanted_calls = true;
  dfrt_flow_alert(flow);
}

// ---- Failing and stopping

void dfrt_flow_stop(dfrt_flow* flow);
// Takes the failure, and stops. NULL stands for a lack of memory.
void dfrt_flow_fail(dfrt_flow* flow, dfrt_failure* failure);
static inline void dfrt_flow_fail_for_memory(dfrt_flow* flow) { dfrt_flow_fail(flow, NULL); }
// Passes on what was allocated. For NULL, it fails the run.
static inline void* dfrt_need(dfrt_flow* flow, void* allocated) {
  if (allocated == NULL) dfrt_flow_fail_for_memory(flow);
  return allocated;
}
// After a stop: ends every transaction, and abandons the tasks that are running.
void dfrt_flow_halt(dfrt_flow* flow);
// Whether the pool would be more than half full. The rest is left for what the nodes make. No lock.
bool dfrt_flow_is_crowded(const dfrt_flow* flow, uint64_t more_bytes);

void dfrt_post_event(dfrt_flow* flow, dfrt_event* event);
// Takes the failure.
void dfrt_post_failure(dfrt_flow* flow, dfrt_event_kind kind, dfrt_failure* failure);
void dfrt_post_log(dfrt_flow* flow, uint32_t node, int32_t level, const char* text);

// ---- Transactions

// Returns a new transaction, for the caller to fill and then offer or open.
dfrt_txn* dfrt_txn_create(dfrt_domain* domain);
// Admits it, keeps it waiting, or drops one by the overflow policy or `max_waiting`.
void dfrt_domain_offer(dfrt_txn* txn);
// Has it given up at the deadline, unless it has its answer by then.
void dfrt_txn_set_timeout(dfrt_txn* txn, int64_t deadline);
// Answers its ticket with `code` and counts it as dropped. No further call starts for it, and running ones
// are abandoned.
void dfrt_txn_give_up(dfrt_txn* txn, dflow_code code);
// Gives up every waiting and open transaction of the stream, and returns how many.
uint64_t dfrt_flow_cancel_stream(dfrt_flow* flow, int64_t stream_id);
// Says that no more are coming for now, so that batches do not wait until this one has finished.
void dfrt_txn_hurry(dfrt_txn* txn);
// Takes the failure. Of several, the first in the graph stands, so that timing does not choose.
void dfrt_txn_fail(dfrt_txn* txn, dfrt_failure* failure);
// Ends one of `holds`. It may finish the transaction.
void dfrt_txn_release_hold(dfrt_txn* txn, dfrt_outcome outcome);
void dfrt_txn_unpin(dfrt_txn* txn);
dfrt_failure* dfrt_txn_take_failure(dfrt_txn* txn);
void dfrt_txn_drop_ticket(dfrt_txn* txn);
void dfrt_flow_close_input(dfrt_flow* flow);

// ---- Sources and queue procs

// Whether a transaction of this stream would be admitted now.
bool dfrt_domain_has_room(const dfrt_domain* domain, int64_t stream_id);
// A transaction that is sent piece by piece: opened, then sent its messages, which are taken, and then
// sealed.
void dfrt_domain_open(dfrt_txn* txn);
void dfrt_domain_send(dfrt_domain* domain, uint32_t stream, dflow_msg* msg);
void dfrt_domain_seal(dfrt_domain* domain);
// Takes the first message of a queue proc's input. With its last, the transaction gets this outcome.
dflow_msg* dfrt_inlet_take(dfrt_edge* inlet, dfrt_outcome outcome);
static inline bool dfrt_inlet_has_ended(const dfrt_edge* inlet) {
  return inlet->queue.count == 0 && inlet->stream->domain->has_ended;
}

// ---- Tasks

// Whether dfrt_stage_take() is worth calling for the replica at this place.
bool dfrt_stage_has_work(const dfrt_stage* stage, uint32_t place);
// The oldest task that has been cut and that the replica may run, or NULL.
dfrt_task* dfrt_stage_next_task(const dfrt_stage* stage, uint32_t place);
// Whether a whole batch is waiting that begins with this task.
bool dfrt_batch_is_full(const dfrt_task* first);
// The transaction that the replica's next task would be for, or NULL.
const dfrt_txn* dfrt_stage_next_txn(const dfrt_stage* stage, uint32_t place);
// Returns the replica's next task, or batch of tasks; or NULL. It is the replica's until it is completed or
// put back.
dfrt_task* dfrt_stage_take(dfrt_stage* stage, uint32_t place);
// After `max_tasks` has changed.
void dfrt_stage_update_slots(dfrt_stage* stage);
// Whether the bound that all transactions share lets the stage begin a call.
bool dfrt_stage_has_room(const dfrt_stage* stage);
// Whether no call should be made, or resumed, for the task, because its transaction was cancelled or has
// failed.
bool dfrt_task_is_unwanted(const dfrt_task* task);
// Makes what a generator has staged its next item.
void dfrt_task_yield(dfrt_task* task);
// Whether others wait for a replica that a generator may be holding.
bool dfrt_stage_is_contended(const dfrt_stage* stage);
// Whether there is room for a generator's next item.
bool dfrt_task_may_resume(const dfrt_task* task);
// Gives a task back with its staged outputs, or with a failure, which is taken. Every result comes back
// through this.
void dfrt_task_complete(dfrt_task* task, dfrt_failure* failure);
// Gives back an unwanted task, with no outputs.
void dfrt_task_give_up(dfrt_task* task);
// Gives back a task whose call was not made, to be taken again by the replica at this place.
void dfrt_task_put_back(dfrt_task* task, uint32_t place);
// For a plain task that has staged one whole message: if the stream's only reader would call it next, makes
// the task that reader's, with the message as its argument, and returns true.
bool dfrt_task_pass_on(dfrt_task* task);
// For a simple stage's task that has staged one whole message on its output, if it has one: completes and
// publishes it at once, if nothing is before it, and returns true.
bool dfrt_task_pass_out(dfrt_task* task);
// A quicker dfrt_stage_take() for a simple stage, which gives only a task that has been cut already.
dfrt_task* dfrt_take_handed_over(dfrt_stage* stage);
// Reports, and takes, the failure of a task that was abandoned.
void dfrt_post_late_failure(const dfrt_task* task, dfrt_failure* failure);

// A task that belongs to no transaction.
dfrt_task* dfrt_task_create(dfrt_stage* stage);
// Gives it a lead with no data.
bool dfrt_task_set_own_lead(dfrt_task* task, const dflow_meta* meta, dfrt_buffer* extras);
void dfrt_task_discard_staged(dfrt_task* task);
void dfrt_task_free(dfrt_task* task);
// For a task or a batch that its replica still has when the run has halted.
void dfrt_task_free_with_members(dfrt_task* task);

// Has a window called for this stream at the deadline, in place of any earlier request. DFRT_NEVER means
// never.
void dfrt_window_set_deadline(dfrt_stage* stage, int64_t stream_id, int64_t deadline);
// Gives an output its position in a scatter or a gather. No lock. Records a fault where it fails.
bool dfrt_apply_balance(dfrt_task* task, dflow_msg* msg, const dflow_balance* balance);

// Before a task that has a session is sent to this incarnation of an executor, which is not 0. Records a
// fault and returns false if its object was in an earlier one.
bool dfrt_session_may_send(dfrt_task* task, uint32_t incarnation);
// Drops the sessions of a node whose stages are drained, and whose replicas close their objects themselves.
void dfrt_sessions_forget(dfrt_stage* stage);

// While a node's gate is closed, its stages begin no transaction later than the last that one of them has
// begun.
void dfrt_set_gates(dfrt_stage* first_of_node, bool is_closed);
// Whether every transaction before the closed gate has passed the stage.
bool dfrt_stage_is_drained(const dfrt_stage* stage);

// ---- Calls under way; see cancellation.c

// Whether nobody waits for what the call will give. For a batch, that must hold for every member.
bool dfrt_task_is_cancelled(dfrt_task* task);
// When the timeouts of the call's transactions will all have passed, or DFRT_NEVER.
int64_t dfrt_task_caller_deadline(dfrt_task* task);
// For a running call that has outlived its call_timeout: gives up its transactions, or ends its source. The
// replica still gives the task back when the call returns. `message` says why, for the callers.
void dfrt_task_time_out(dfrt_task* task, const char* message);
// Gives up the transactions of this one's stream that were admitted before it.
void dfrt_txn_cancel_earlier(dfrt_txn* txn);
// The same for the transaction of a call: for a batch, that of the member at this index, or of every member.
void dfrt_task_cancel_earlier(dfrt_task* task, uint32_t member);
#define DFRT_ALL_MEMBERS UINT32_MAX

// ---- Results

typedef enum dfrt_waiter {
  DFRT_PULLER,
  DFRT_PUSHER,   // without a timeout, while no other thread pulls
  DFRT_DRAINER,  // for the end of the stream, or for a gate
} dfrt_waiter;

// Around a caller's wait. Unread results that are in its way are set aside meanwhile.
void dfrt_begin_wait(dfrt_flow* flow, dfrt_waiter waiter);
void dfrt_end_wait(dfrt_flow* flow, dfrt_waiter waiter);
// The same, for a caller that waits for this transaction's results. It ends by itself when the transaction
// has its answer.
void dfrt_txn_set_waiter(dfrt_txn* txn, bool is_waiter);
// Puts the watch in its completion queue, unless it is there already; and takes it out, if it is.
void dfrt_watch_announce(dfrt_watch* watch);
void dfrt_watch_withdraw(dfrt_watch* watch);
// Wakes every caller that waits to pull, on a thread or through a watch.
void dfrt_wake_pullers(dfrt_flow* flow);
// Takes the next sample or failure that can be pulled, and says whether there was one.
bool dfrt_output_take(dfrt_flow* flow, uint32_t output, dflow_msg** sample, dfrt_failure** failure);
// Takes the first unread result of a streamed transaction.
dflow_msg* dfrt_txn_take_result(dfrt_txn* txn);
// Queues, and takes, a failure to be pulled.
void dfrt_output_add_failure(dfrt_txn* txn, dfrt_failure* failure);
// Takes the first such failure, or returns NULL.
dfrt_failure* dfrt_output_take_failure(dfrt_flow* flow);

// ---- Watching

// The edge whose lack of room keeps the stage from working, or NULL.
const dfrt_edge* dfrt_stage_obstacle(const dfrt_stage* stage);
// The input that a queue proc waits for, or that a join lacks while it has others; or DFRT_NO_INPUT.
uint32_t dfrt_awaited_input(const dfrt_stage* stage);
// The id of the transaction that it is waiting with. False if there is none.
bool dfrt_awaited_id(const dfrt_stage* stage, uint64_t* trans_id);
// How many messages an edge holds within its bound. Those beyond it count as still being their sender's.
size_t dfrt_edge_queued(const dfrt_edge* edge);
static inline void dfrt_stage_set_activity(dfrt_stage* stage, dfrt_activity activity, int64_t now) {
  if (activity == stage->activity) return;
  // A thread's reading of the clock may be older than another's.
  if (now < stage->since) now = stage->since;
  stage->time_spent[stage->activity] += now - stage->since;
  stage->activity = activity;
  stage->since = now;
}
uint64_t dfrt_tap_limit(const dfrt_flow* flow);
