// What the flow's files offer each other. They are listed from the bottom up.
#pragma once

#include <stdlib.h>

#include "base/tuning.h"
#include "flow/flow.h"

#define DFRT_EACH_EDGE(edge, stream) \
  for (dfrt_edge* edge = (stream)->edges; edge != NULL; edge = edge->next_edge)
#define DFRT_EACH_OUTPUT_EDGE(edge, stage) \
  for (dfrt_edge* edge = (stage)->edges; edge != NULL; edge = edge->next_of_sender)
#define DFRT_TXN_IN_PARTITION(link) ((link) != NULL ? DFRT_CONTAINER(dfrt_txn, partition_link, link) : NULL)

static inline uint32_t dfrt_stage_scope(const dfrt_stage* stage) {
  return (uint32_t)(stage - stage->flow->stages) + 1;
}
static inline dfrt_gauge* dfrt_gauge_of(const dfrt_edge* edge, const dfrt_txn* txn) {
  return &txn->gauges[edge->number];
}
// What a message counts as against the memory limit, while it is set aside.
static inline uint64_t dfrt_weight_of(const dflow_msg* msg) { return sizeof *msg + msg->payload.size; }

static inline int64_t dfrt_flow_now(dfrt_flow* flow) {
  return flow->now != 0 ? flow->now : (flow->now = dfrt_coarse_now());
}

// Whether the domain's overflow policy drops a waiting transaction for a newer one.
static inline bool dfrt_newest_wins(const dfrt_domain* domain) {
  const dfrt_overflow policy = domain->flow->graph->overflow;
  return domain->is_counted && (policy == DFRT_DROP_OLDEST || policy == DFRT_LATEST);
}

// Of an open transaction.
static inline dfrt_txn* dfrt_predecessor(const dfrt_txn* txn) {
  if (txn->flow->order == DFRT_ORDER_RUN) return (dfrt_txn*)txn->link.previous;
  return txn->flow->order == DFRT_ORDER_STREAM ? DFRT_TXN_IN_PARTITION(txn->partition_link.previous) : NULL;
}
static inline dfrt_txn* dfrt_successor(const dfrt_txn* txn) {
  if (txn->flow->order == DFRT_ORDER_RUN) return (dfrt_txn*)txn->link.next;
  return txn->flow->order == DFRT_ORDER_STREAM ? DFRT_TXN_IN_PARTITION(txn->partition_link.next) : NULL;
}

// NULL if the transaction is, or has not come to the stage, or has passed it.
static inline dfrt_activation* dfrt_activation_at(const dfrt_stage* stage, const dfrt_txn* txn) {
  dfrt_activation* activation = txn != NULL ? txn->slots[stage->slot] : NULL;
  return activation != &dfrt_passed ? activation : NULL;
}
// True also if there is no such transaction.
static inline bool dfrt_has_passed(const dfrt_stage* stage, const dfrt_txn* txn) {
  return txn == NULL || txn->slots[stage->slot] == &dfrt_passed;
}

// Accepts NULL.
static inline void dfrt_mark_activation(dfrt_activation* activation) {
  if (activation == NULL || activation->is_dirty) return;
  activation->is_dirty = true;
  DFRT_CHAIN_APPEND(activation->stage->flow->dirty_activations, activation, next_dirty);
  dfrt_mark_flow(activation->stage->flow);
}

static inline void dfrt_wake_stage(dfrt_stage* stage) {
  if (stage->is_woken) return;
  stage->is_woken = stage->flow->lock.has_deferred_work = true;
  DFRT_CHAIN_APPEND(stage->flow->woken_stages, stage, next_woken);
}

// Whether a caller is pulling this output alone, and it has no sample to give.
static inline bool dfrt_output_is_starved(const dfrt_edge* output) {
  return output->pullers > 0 && output->queue.count == 0;
}

// Once a caller has stopped waiting, unread results are no longer set aside for it. They then hold their
// senders back, which may complete a deadlock or starve a batch, and only a drain looks for those.
static inline void dfrt_note_waiter_gone(dfrt_flow* flow) {
  if (flow->watched != NULL || flow->has_generators) dfrt_mark_flow(flow);
}

// One participant is done with the transaction.
static inline void dfrt_txn_end_once(dfrt_txn* txn) {
  if (--txn->open_count > 0) return;
  DFRT_CHAIN_APPEND(txn->flow->ended_txns, txn, next_ended);
  dfrt_mark_flow(txn->flow);
}

// Moves an activation or a task to a list, or out of any for NULL.
#define DFRT_MOVE_TO(item, target)                                               \
  do {                                                                           \
    if ((item)->list != NULL) dfrt_list_remove((item)->list, item);              \
    if (((item)->list = (target)) != NULL) dfrt_list_append((item)->list, item); \
  } while (0)

// buffering.c
// Counts a message that is kept beyond its edge's bound. False if that passes the memory limit.
bool dfrt_buffer_message(dfrt_flow* flow, dflow_msg* msg);
static inline dflow_msg* dfrt_unbuffer(dfrt_flow* flow, dflow_msg* msg) {
  if (!msg->is_buffered) return msg;
  flow->buffered_bytes -= dfrt_weight_of(msg);
  msg->is_buffered = false;
  return msg;
}
// Releases a message that no call will get.
void dfrt_discard(dfrt_flow* flow, dflow_msg* msg);
void dfrt_discard_all(dfrt_flow* flow, dfrt_list* messages);
// Fails the run, because the edge has had to buffer too much to break its deadlock.
void dfrt_fail_for_cycle(const dfrt_edge* edge);

// Has the stage looked at again by this time.
static inline void dfrt_stage_timer_fired(dfrt_timer* timer) {
  dfrt_mark_stage(DFRT_CONTAINER(dfrt_stage, timer, timer));
}
static inline void dfrt_stage_wake_by(dfrt_stage* stage, int64_t deadline) {
  if (!dfrt_timer_is_set(&stage->timer) || deadline < stage->timer.deadline)
    dfrt_timer_set(&stage->flow->timers, &stage->timer, deadline, dfrt_stage_timer_fired);
}

static inline void dfrt_edge_count(dfrt_edge* edge, uint64_t queued) {
  edge->arrivals++;
  edge->queued_sum += queued;
  if (queued > edge->most_queued) edge->most_queued = queued;
}

static inline void dfrt_stream_count(dfrt_stream* stream, const dflow_msg* msg) {
  stream->messages++;
  // What a fused chain passes on is not what this edge stands for.
  if ((stream->is_fused = msg->host_kind == DFRT_HOST_FUSED)) return;
  stream->bytes += msg->payload.size;
  stream->type = msg->payload.type;
  stream->dtype = msg->payload.dtype;
  stream->rank = msg->payload.rank;
  for (int32_t axis = 0; axis < stream->rank; axis++) stream->shape[axis] = msg->shape[axis];
}

// tap.c
void dfrt_tap_copy(dfrt_flow* flow, const dfrt_stream* stream, const dflow_msg* msg, const dfrt_txn* txn);

// partition.c
dfrt_partition* dfrt_partition_find(const dfrt_domain* domain, int64_t stream_id);
// The gauges that a transaction of this stream would have, if it came now.
dfrt_gauge* dfrt_gauges_for(const dfrt_domain* domain, int64_t stream_id);
// Makes a new transaction one of this stream's.
bool dfrt_partition_join(dfrt_txn* txn, int64_t stream_id);
void dfrt_partition_leave(dfrt_txn* txn);
// Puts a waiting transaction before `next`, or last for NULL; and takes it out again.
void dfrt_partition_enqueue(dfrt_txn* txn, dfrt_txn* next);
void dfrt_partition_dequeue(dfrt_txn* txn);
// Has admission look at the partition again, if it has a transaction waiting.
void dfrt_partition_offer_turn(dfrt_partition* partition);
void dfrt_partition_take_turn(dfrt_partition* partition);
void dfrt_partition_end_turn(dfrt_partition* partition);
// Ends one of the transaction's `place_holds`.
void dfrt_release_place(dfrt_txn* txn);

// room.c
// Whether the edge has room for the transaction, by its gauge; and by the bound that all transactions share.
// `coming` is 1 for one that is yet to be admitted, and 0 for a stage, which waits only once it has sent more
// than fits.
bool dfrt_weigh_room(const dfrt_edge* edge, const dfrt_gauge* gauges, const dfrt_txn* txn, size_t coming);
bool dfrt_weigh_shared_room(const dfrt_edge* edge, size_t coming);
// What counts against the shared bound.
static inline size_t dfrt_shared_load(const dfrt_edge* edge) {
  const dfrt_stage* reader = edge->reader;
  if (edge->kind != DFRT_TO_STAGE) return edge->queue.count + edge->unmatched;
  return reader->ready.count + reader->passing.count + (dfrt_is_batched(reader) ? 0 : reader->waiting.count);
}
// The same two questions, answered at once for an edge that holds next to nothing.
static inline bool dfrt_edge_has_room(const dfrt_edge* edge, const dfrt_gauge* gauges, const dfrt_txn* txn,
                                      size_t coming) {
  return (edge->kind == DFRT_TO_STAGE && gauges[edge->number].load + coming <= 1) ||
         dfrt_weigh_room(edge, gauges, txn, coming);
}
static inline bool dfrt_edge_has_shared_room(const dfrt_edge* edge, size_t coming) {
  return (edge->kind != DFRT_TO_INLET && dfrt_shared_load(edge) + coming <= 1) ||
         dfrt_weigh_shared_room(edge, coming);
}
// How many messages count against that room, for an open transaction.
size_t dfrt_own_load(const dfrt_edge* edge, const dfrt_txn* txn);
// The first of the stage's output edges that has no such room, or NULL.
static inline dfrt_edge* dfrt_own_obstacle(const dfrt_stage* stage, const dfrt_txn* txn) {
  DFRT_EACH_OUTPUT_EDGE(edge, stage) {
    if (!dfrt_edge_has_room(edge, txn->gauges, txn, 0)) return edge;
  }
  return NULL;
}
static inline dfrt_edge* dfrt_shared_obstacle(const dfrt_stage* stage) {
  if (!stage->has_shared_bounds) return NULL;
  DFRT_EACH_OUTPUT_EDGE(edge, stage) {
    if (!dfrt_edge_has_shared_room(edge, 0)) return edge;
  }
  return NULL;
}
// Whether the reader waits for a partner or a permit. What the edge takes beyond its bound meanwhile counts
// against the memory limit.
bool dfrt_waits_elsewhere(const dfrt_edge* edge, const dfrt_gauge* gauges, const dfrt_txn* txn);
// Whether a caller is waiting for something behind the unread results of this streamed transaction; or of
// this output.
bool dfrt_is_in_the_way(const dfrt_txn* txn);
bool dfrt_output_is_in_the_way(const dfrt_edge* output);
// Whether samples that were set aside, or unread failures, keep out a transaction that will be pulled.
bool dfrt_outputs_hold_back(const dfrt_domain* domain);
// Has whatever sends to the edge look again, for room by this transaction's gauge; or for NULL, by the shared
// bound.
void dfrt_wake_sender(const dfrt_edge* edge, const dfrt_txn* txn);
// The same for every transaction.
void dfrt_wake_all_senders(const dfrt_edge* edge);
// Has all of the stage's blocked activations and paused generators look again.
void dfrt_wake_blocked(const dfrt_stage* stage);
// For an activation that may now take more than its bounds. Accepts NULL.
void dfrt_wake_held_senders(const dfrt_activation* reader);
// Whether the edge itself is within the shared bound, whatever lies below it.
bool dfrt_is_within_shared(const dfrt_edge* edge, size_t coming);
void dfrt_edge_set_full(dfrt_edge* edge, bool is_full);
// Each of these follows a change in what it measures, and wakes the sender if there may be room for it now.
void dfrt_gauge_update(dfrt_edge* edge, const dfrt_txn* txn);
void dfrt_edge_update(dfrt_edge* edge);
// How full a join's cache is: its data messages, but at least half of all, so that marks stay bounded too.
static inline size_t dfrt_gauge_cached(const dfrt_gauge* gauge) {
  return dfrt_larger(gauge->data, gauge->load / 2);
}

// outcome.c
static inline void dfrt_txn_worsen(dfrt_txn* txn, dfrt_outcome outcome) {
  if (outcome > txn->outcome) txn->outcome = outcome;
}
// Marks its activations, and their stages.
void dfrt_txn_wake_stages(const dfrt_txn* txn);
// Fails it on behalf of the stage's node.
void dfrt_txn_fail_at(dfrt_txn* txn, dfrt_stage* stage, dflow_code code, const char* message);

// output.c
void dfrt_output_receive(dfrt_edge* edge, dflow_msg* msg);
// Lets the transaction's samples be pulled, now that none before it can fail any more.
void dfrt_output_release(dfrt_txn* txn);

// transaction.c
void dfrt_txn_accept(dfrt_txn* txn);
void dfrt_txn_answer(dfrt_txn* txn, dflow_code code);
// Once every participant has ended it.
void dfrt_txn_close(dfrt_txn* txn);
void dfrt_txn_abort(dfrt_txn* txn);
// Cancels it, even if only another domain still holds it. Returns whether run.cancel() counts it.
bool dfrt_txn_cancel(dfrt_txn* txn);

// session.c
// Gives a node that is per stream its table; and, once the stages have their domains, each its part in
// closing.
bool dfrt_sessions_create(dfrt_stage* first);
void dfrt_sessions_wire(dfrt_stage* stage);
dfrt_session* dfrt_session_find(const dfrt_stage* stage, int64_t stream_id);
// For the stream of this message. dfrt_session_use() must follow.
dfrt_session* dfrt_session_create(dfrt_stage* stage, const dflow_msg* first);
// Once its last user has released it, a session is idle; or gone, if it has no object.
void dfrt_session_use(dfrt_session* session, dfrt_stage* stage);
void dfrt_session_release(dfrt_session* session);
dfrt_session* dfrt_sessions_pop(dfrt_list* list);
// Once the partition has no transaction waiting.
void dfrt_sessions_request_markers(dfrt_partition* partition);
// Lets go of the sessions that a cancelled activation was to close.
void dfrt_sessions_keep(dfrt_activation* activation);
// An object with several procs serves one transaction of its stream at a time, which passes the last of them
// only once it has passed the others. dfrt_session_pass() follows each pass.
bool dfrt_session_has_permit(const dfrt_stage* stage, const dfrt_txn* txn);
bool dfrt_others_have_passed(const dfrt_activation* activation);
void dfrt_session_pass(const dfrt_stage* passed, const dfrt_txn* txn);
// Whether a waiting transaction has an EOS that some session may need.
bool dfrt_may_end_a_session(const dfrt_txn* txn);

// task.c
// Whether a task must wait for an earlier one of its session, where an event loop would let them overlap.
bool dfrt_session_holds_back(const dfrt_task* task);
// Releases a task's session, and lets the task that it held back go on.
void dfrt_session_leave(dfrt_task* task);
// Makes the activation's next task; and puts it behind the others that the activation has yet to publish.
dfrt_task* dfrt_task_create_for(dfrt_activation* activation);
void dfrt_task_append(dfrt_task* task);
void dfrt_task_release_arguments(dfrt_task* task);
// Makes a task wait for a replica; and takes it out of the waiting ones.
void dfrt_task_enqueue(dfrt_task* task);
void dfrt_task_dequeue(dfrt_task* task);

// balance.c
// The replica that the transaction's stream or id asks for at this stage, or DFRT_ANY_PLACE.
uint32_t dfrt_place_by_id(const dfrt_stage* stage, const dflow_meta* meta);
// The replica that must run the task, or DFRT_ANY_PLACE.
uint32_t dfrt_choose_place(const dfrt_task* task);
void dfrt_sort_by_label(dfrt_list* messages);

// affinity.c
// Gives each class with several replicas a slot in the domain's transactions.
void dfrt_lay_out_affinities(dfrt_domain* domain);
// The replica of the task's class that serves its transaction. The first call chooses it.
uint32_t dfrt_affine_place(const dfrt_task* task);
// The place with the least of the stage's `backlogs`, which the caller has filled in.
uint32_t dfrt_least_backlog(const dfrt_stage* stage, const dfrt_txn* txn);

// object.c
// Finds the domain's objects whose procs feed each other.
void dfrt_find_objects(dfrt_domain* domain);
void dfrt_free_objects(dfrt_domain* domain);
// Puts a transaction that is being admitted in line for each of them.
void dfrt_request_grants(dfrt_txn* txn);
// Gives the replicas that are free to the oldest transactions that may have any.
void dfrt_grant_free_replicas(dfrt_object* object);
// When it has passed one of an object's stages.
void dfrt_grant_pass(dfrt_object* object, dfrt_txn* txn);
// Whether a transaction that has not passed this stage holds its object, or could have it at once.
bool dfrt_object_lets_more_in(const dfrt_stage* stage);

// activation.c
// Makes the transaction's activation at the stage, unless it has one.
dfrt_activation* dfrt_activate(dfrt_stage* stage, dfrt_txn* txn);
// Finds out what it needs now, and files it accordingly. Accepts NULL.
void dfrt_activation_update(dfrt_activation* activation);
// The first input that is empty and has not ended, or DFRT_NO_INPUT.
uint32_t dfrt_missing_input(const dfrt_activation* activation);
// The deadline that a window must flush for before the activation's next item, or NULL.
dfrt_deadline* dfrt_due_deadline(const dfrt_activation* activation);
// Drops its tasks. Those that are running stay with their replicas.
void dfrt_activation_abandon(dfrt_activation* activation);
void dfrt_activation_free(dfrt_activation* activation);

// edge.c
// Takes the message, and gives it to each of the stream's readers.
void dfrt_stream_send(dfrt_stream* stream, dflow_msg* msg, dfrt_txn* txn);
// Drops what a queue proc has yet to read of this stream. Returns how many transactions that cancels.
uint64_t dfrt_cancel_unread(dfrt_edge* inlet, int64_t stream_id);
// Sends a message that is nothing but these marks. `item` is NULL unless it is a gap.
void dfrt_stream_send_marks(dfrt_stream* stream, uint32_t marks, const dfrt_item* item, dfrt_txn* txn);

// admission.c
// Opens a transaction that has joined its partition, whether or not there is room; and sends all that it has
// too.
bool dfrt_txn_open(dfrt_txn* txn);
void dfrt_txn_admit(dfrt_txn* txn);
// Sends a flush marker for this stream. With `flags`, windows flush that stream. Without, they flush it if it
// is due.
void dfrt_send_flush_marker(dfrt_domain* domain, int64_t stream_id, uint32_t flags);
// Whether a window or a session of the domain acts on these flags.
static inline bool dfrt_needs_flags(const dfrt_domain* domain, uint32_t flags) {
  return flags != 0 && (domain->window_levels > 0 || (domain->has_sessions && (flags & DFLOW_FLAG_EOS)));
}
// Sends one behind a transaction that has such flags, in case that ends before they have had their effect.
void dfrt_back_up_flags(const dfrt_txn* txn);
// The entry edge that has no room for the domain's next transaction, or NULL.
const dfrt_edge* dfrt_domain_obstacle(const dfrt_domain* domain);
// Whether no transaction can be admitted until something inside the flow has moved.
bool dfrt_admission_is_blocked(const dfrt_domain* domain);
void dfrt_domain_advance(dfrt_domain* domain);

// window.c
// Decides whether a window's task flushes, and returns whether it needs a call.
bool dfrt_window_prepare(dfrt_task* task, bool has_call);
// Makes the task a flush for this deadline, between two items.
bool dfrt_window_flush_now(dfrt_task* task, dfrt_deadline* deadline);

// closer.c
// When a task is completed. Takes the failure, and returns it unless it has seen to it.
dfrt_failure* dfrt_session_end_call(dfrt_task* task, dfrt_failure* failure);
// Gives a task that needs a call its stream's session. False if it has failed.
bool dfrt_session_join(dfrt_task* task);
// For an activation's last task. If closers may follow, it leaves the activation closing instead of cut.
void dfrt_session_note_last(dfrt_task* task);
void dfrt_cut_closers(dfrt_activation* activation);

// cross_join.c
bool dfrt_cross_join_create(dfrt_stage* stage);
void dfrt_cross_join_advance(dfrt_stage* stage);
// An input that its oldest unmatched set lacks, with that set's id; or DFRT_NO_INPUT.
uint32_t dfrt_cross_join_missing(const dfrt_stage* stage, uint64_t* trans_id);
// Cancels the partition's transactions that wait there for a partner, and returns how many.
uint64_t dfrt_cancel_unmatched(dfrt_partition* partition);
void dfrt_cross_join_clear(dfrt_stage* stage);

// join.c
// Cuts the activation's next task. Returns it if it needs a call.
dfrt_task* dfrt_cut(dfrt_activation* activation);

// publish.c
// Lets the next transaction publish, and frees the activation.
void dfrt_activation_pass(dfrt_activation* activation);
// Sends what the activation's oldest tasks have ready. If that ends it, frees it and returns true.
bool dfrt_publish(dfrt_activation* activation);

// batch.c
bool dfrt_batch_is_ready(const dfrt_task* first);
// Whether another task may join those that wait for a batch.
static inline bool dfrt_batch_has_space(const dfrt_stage* stage) {
  return stage->waiting.count < stage->max_tasks;
}
// Makes a task for the call, whose members are `first` and those that can share its batch.
dfrt_task* dfrt_batch_collect(dfrt_task* first);

// stage.c
// Cuts the tasks that need no replica's asking.
void dfrt_stage_advance(dfrt_stage* stage);
// A closed gate could hold back a gated stage of an earlier domain, so it lets more through until that has
// drained.
void dfrt_move_gates(dfrt_flow* flow);

// waits.c
// dfrt_stage_obstacle(), looking at only so many of its running calls, oldest first.
const dfrt_edge* dfrt_stage_obstacle_among(const dfrt_stage* stage, size_t calls);
// Whether more could reach the stage without its doing anything.
bool dfrt_may_get_more(dfrt_stage* stage);
// If the stage waits for an input that is held back by the stage itself, lets an edge on that cycle grow.
void dfrt_break_deadlock(dfrt_stage* stage);
// Under "stream", a generator may hold its replica while its samples wait for a predecessor, which by way of
// an object, a gate or a shared bound waits for that replica. If nothing else can move, this lets one more
// sample through.
void dfrt_free_generators(dfrt_flow* flow);

// clocks.c
void dfrt_stage_note_activity(dfrt_stage* stage);
