// What each source file offers the others.
//
// The run's lock is held for bookkeeping only, never around user code or while waiting for the interpreter.
// Every function here expects it held unless it says otherwise. Any that sends a message or allocates may
// fail the run, which frees every transaction: after one, look at `is_stopping` before touching a transaction
// again.
#ifndef DFRT_INTERNAL_H_
#define DFRT_INTERNAL_H_

#include "base/tuning.h"
#include "parts.h"

// graph.c; no lock.
dflow_code dfrt_graph_build(dfrt_run* run);
void dfrt_graph_free(dfrt_run* run);

// team.c
// These two need no lock, until the team is in the run's list.
dfrt_replica_set* dfrt_replica_set_create(dfrt_run* run, const dfrt_graph_desc* graph, uint32_t index,
                                          dfrt_stage* stages);
void dfrt_replica_set_free(dfrt_replica_set* set);
// Gives it its stages.
void dfrt_replica_set_install(dfrt_replica_set* set);
void dfrt_replica_set_load(dfrt_replica_set* set);
void dfrt_replica_set_serve(dfrt_replica_set* set);
// Closes the nodes of one that has no tasks.
void dfrt_replica_set_dismiss(dfrt_replica_set* set);
#define DFRT_EACH_REPLICA(replica, set) \
  for (dfrt_replica* replica = (set)->replicas; replica < (set)->replicas + (set)->count; replica++)
#define DFRT_EVERY_REPLICA(replica, run)                              \
  DFRT_EACH(dfrt_replica_set, set_of_##replica, &(run)->replica_sets) \
  DFRT_EACH_REPLICA(replica, set_of_##replica)
#define DFRT_EACH_PROCESSOR(each, replica) \
  for (dfrt_processor* each = (replica)->processors; each != NULL; each = each->next_of_node)

// replace.c
// Whether a gated stage has come to the place where its code changes.
bool dfrt_stage_is_at_gate(const dfrt_stage* stage);
// Takes the failure. That of new code is only its caller's, and any other is the run's.
void dfrt_replica_set_fail(dfrt_replica_set* set, dfrt_failure* failure);

// wiring.c: once the nodes are loaded, and again if the inputs turn out to be fed alone.
void dfrt_wire(dfrt_run* run);

// run.c
void dfrt_run_begin(dfrt_run* run);
void dfrt_run_halt(dfrt_run* run);
// Takes the failure, and halts.
void dfrt_run_fail(dfrt_run* run, dfrt_failure* failure);
static inline void dfrt_run_fail_for_memory(dfrt_run* run) { dfrt_run_fail(run, NULL); }
// Passes on what was allocated; for NULL, it fails the run.
static inline void* dfrt_need(dfrt_run* run, void* allocated) {
  if (allocated == NULL) dfrt_run_fail_for_memory(run);
  return allocated;
}
// Does what has become possible through a change elsewhere. It ends everything that takes the lock to make
// one.
void dfrt_advance(dfrt_run* run);
// Whether all that it could do is to admit a transaction, when an input's queue has room again.
static inline bool dfrt_run_is_simple(const dfrt_run* run) {
  return run->is_answering && !run->is_input_closed && run->watched == NULL &&
         run->replacement.successor == NULL && run->graph->overflow == DFRT_BLOCK;
}

// failure.c; no lock. Takes the cause. NULL if there is no memory, and whoever takes a failure then fails the
// run.
dfrt_failure* dfrt_failure_create(dflow_code code, uint32_t node, const char* message, dfrt_buffer* cause);
dfrt_failure* dfrt_failure_retain(dfrt_failure* failure);
// Clears the node's fault. `code` and `status` speak for it where it recorded none.
dfrt_failure* dfrt_failure_from_fault(dfrt_replica* replica, dflow_code code, const char* step,
                                      int32_t status);
void dfrt_fault_clear(dfrt_fault* fault);
void dfrt_replica_failf(dfrt_replica* replica, dflow_code code, const char* format, ...)
    __attribute__((format(printf, 3, 4)));
static inline bool dfrt_is_drop(dflow_code code) {
  return code == DFLOW_E_SUSPENDED || code == DFLOW_E_DROPPED;
}

// event.c
void dfrt_post_event(dfrt_run* run, dfrt_event* event);
// Takes the failure.
void dfrt_post_failure(dfrt_run* run, dfrt_event_kind kind, dfrt_failure* failure);
void dfrt_post_log(dfrt_run* run, uint32_t node, int32_t level, const char* text);
void dfrt_discard_events(dfrt_run* run);
// No lock.
void dfrt_log(dfrt_replica* replica, int32_t level, const char* text);

// edge.c
// Takes the message, and gives it to each of the stream's readers.
void dfrt_stream_send(dfrt_run* run, dfrt_stream* stream, dflow_msg* msg, dfrt_txn* txn);
// Sends a message that is nothing but these marks.
void dfrt_stream_send_marks(dfrt_run* run, dfrt_stream* stream, uint32_t marks, uint32_t label,
                            dfrt_txn* txn);
// For a message that goes to the stream's only reader without being queued.
void dfrt_edge_count_passage(dfrt_edge* edge, const dflow_msg* msg);
bool dfrt_stream_has_room(const dfrt_run* run, const dfrt_stream* stream);
dflow_msg* dfrt_edge_pop(dfrt_run* run, dfrt_edge* edge);
// True if it moved anything.
bool dfrt_edge_republish(dfrt_run* run, dfrt_edge* edge);
static inline bool dfrt_edge_has_ended(const dfrt_edge* edge) {
  return edge->queue.count == 0 && edge->stream->domain->has_ended;
}
// How full an aligner's cache is. The mark that ends a generator's items is no set, but nor may marks pile
// up.
static inline size_t dfrt_edge_cached(const dfrt_edge* edge) {
  return edge->data_count > edge->queue.count / 2 ? edge->data_count : edge->queue.count / 2;
}
void dfrt_edge_clear(dfrt_edge* edge);

// timing.c
// Around a call or a part of one, as dfrt_worker_begin_call() and dfrt_worker_end_call().
void dfrt_enter_code(dfrt_processor* processor, dfrt_worker* worker, bool is_quick);
// The same, while the worker's clock is still right.
void dfrt_enter_code_again(dfrt_processor* processor, dfrt_worker* worker, bool is_quick);
// The part of that which is only bookkeeping.
void dfrt_note_entry(dfrt_processor* processor, const dfrt_worker* worker);
void dfrt_leave_code(dfrt_processor* processor, dfrt_worker* worker);
// Of a quick call: only those of C++ are sampled.
static inline bool dfrt_is_due_for_timing(const dfrt_replica* replica) {
  const uint32_t interval = replica->is_trivial ? DFRT_TIMED_TRIVIAL_CALL_INTERVAL : DFRT_TIMED_CALL_INTERVAL;
  return replica->untimed_calls + 1 >= interval || replica->factory->is_python ||
         replica->run->trace != NULL || replica->run->is_in_executor;
}
void dfrt_note_remote_span(const dfrt_task* task, const dfrt_span* span);
// Of a call whose executor has died in it.
void dfrt_note_fatal_span(const dfrt_task* task);
void dfrt_restart_timings(dfrt_timings* timings);
int64_t dfrt_timings_quantile(const dfrt_timings* timings, double fraction);
void dfrt_start_clocks(dfrt_run* run);
// When the run has got its only transaction, or finished its last, in this order.
void dfrt_note_load(const dfrt_domain* domain);
// After what may have changed it.
void dfrt_stage_note_activity(dfrt_stage* stage);
void dfrt_stage_change_activity(dfrt_stage* stage, dfrt_activity activity, int64_t now);
static inline void dfrt_stage_set_activity(dfrt_stage* stage, dfrt_activity activity) {
  if (activity != stage->activity && !stage->run->is_stopping)
    dfrt_stage_change_activity(stage, activity, dfrt_coarse_now());
}

// stats.c
dflow_code dfrt_code_of(const char* name);
// The input that a queue proc waits for, or that a join lacks while it has others; or UINT32_MAX.
uint32_t dfrt_awaited_input(const dfrt_stage* stage);
// Posts DFRT_EVENT_STALL if it is due. Gives how soon it could next be.
int64_t dfrt_watch_for_stalls(dfrt_run* run);

// trace.c
// No lock. free() frees it.
dfrt_trace* dfrt_trace_create(void);
void dfrt_trace_admission(const dfrt_txn* txn);
void dfrt_trace_call(const dfrt_task* task, const dfrt_span* span);
void dfrt_trace_wake(dfrt_trace* trace);

// tap.c
void dfrt_tap_copy(dfrt_run* run, const dfrt_stream* stream, const dflow_msg* msg, const dfrt_txn* txn);

// aligner.c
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
void dfrt_stage_arm_timers(dfrt_stage* stage);
void dfrt_stage_clear(dfrt_stage* stage);

// batch.c
bool dfrt_batch_is_ready(const dfrt_stage* stage, const dfrt_replica* replica);
// A task for the call, with the members that it stands for.
dfrt_task* dfrt_batch_collect(dfrt_stage* stage, dfrt_replica* replica);
// These three need no lock, and record a fault where they fail.
bool dfrt_batch_pack(dfrt_task* batch);
// Whether each result is a sequence, of whatever length.
bool dfrt_batch_check_kinds(const dfrt_task* batch);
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

// hold.c; no lock. These are dflow_api's hold() and settle().
dflow_hold* dfrt_hold(dflow_call* call);
void dfrt_settle(dflow_call* call, dflow_hold* hold, dflow_code code, const char* message);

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
bool dfrt_apply_balance(dfrt_replica* replica, dflow_msg* msg, const dflow_balance* balance);
void dfrt_sort_by_label(dfrt_list* messages);

// processor.c
bool dfrt_processor_has_work(const dfrt_processor* processor);
// The sequence number of the transaction that its work is for; 0 for what cannot wait.
uint64_t dfrt_processor_urgency(const dfrt_processor* processor);
// Makes at most one call, and releases the lock around it. A relay may go on to others, and then the worker
// has the node of the processor that this gives.
dfrt_processor* dfrt_processor_step(dfrt_processor* processor, dfrt_worker* worker);
// Moves it to the state that it waits in.
void dfrt_processor_rest(dfrt_processor* processor);
void dfrt_processor_clear(dfrt_processor* processor);
// The steps of a plain call, for one that is made elsewhere: the next task, if it is to be called; its end,
// after a call or in place of one; and the sending of what is done.
dfrt_task* dfrt_processor_claim(dfrt_processor* processor);
void dfrt_processor_conclude(dfrt_processor* processor, bool has_faulted);
// Takes the failure.
void dfrt_task_fail(dfrt_task* task, dfrt_failure* failure);
void dfrt_task_dismiss(dfrt_task* task, bool is_suspended);
void dfrt_processor_publish(dfrt_processor* processor);
bool dfrt_task_is_unwanted(const dfrt_task* task, bool has_yielded);

// call.c. These release the lock around the node's code.
typedef enum dfrt_verdict { DFRT_RETURNED, DFRT_YIELDED, DFRT_PENDING, DFRT_FAULTED } dfrt_verdict;
// Calls the processor's task, or resumes it.
dfrt_verdict dfrt_call(dfrt_processor* processor, dfrt_worker* worker);
// Its two halves. The first needs the worker's clock to be right, and gives the status for the second.
int32_t dfrt_invoke(dfrt_processor* processor, dfrt_worker* worker);
dfrt_verdict dfrt_judge(dfrt_processor* processor, int32_t status);
// The node's code alone. No lock.
int32_t dfrt_call_proc(const dflow_proc* proc, dfrt_task* task, dfrt_fusion role);
// Makes what it has raised the node's fault.
void dfrt_call_note_exception(const dfrt_task* task);
// Ends a generator that has yielded.
void dfrt_call_abort(dfrt_processor* processor, dfrt_worker* worker);
// After DFRT_FAULTED. A failure that is the run's is dealt with, and then it gives NULL.
dfrt_failure* dfrt_call_take_failure(dfrt_processor* processor);
// Takes the failure of a call that outlasted its run.
void dfrt_post_late_failure(const dfrt_task* task, dfrt_failure* failure);
void dfrt_broadcast_exception(const dfrt_task* raiser, dfrt_txn* txn);

// relay.c
// After the wiring or a node's code has changed.
void dfrt_find_inline_calls(dfrt_run* run);
// For a stage that relays and has work. The processor that it has come to, or NULL if it has done nothing.
dfrt_processor* dfrt_call_inline(dfrt_processor* processor, dfrt_worker* worker);

// fusion.c
// Once the stages before it are built. False if it follows no chain, though it says so.
bool dfrt_fusion_join(dfrt_stage* stage);
// From now on, each stage of its chain does its own work.
void dfrt_fusion_end(dfrt_stage* stage);
// In place of the call of its `own` proc. No lock.
int32_t dfrt_fusion_call(const dflow_proc* own, dfrt_task* task, dfrt_fusion role);

// split.c
// It needs no lock.
void dfrt_split(dflow_call* call, uint64_t count, void (*work)(void* context, uint64_t piece), void* context);
// With the run's oldest split. It releases the lock meanwhile.
void dfrt_help(dfrt_worker* worker);

// origin.c: sources and queue procs.
static inline bool dfrt_is_origin(const dfrt_stage* stage) {
  return stage->kind == DFRT_SOURCE || stage->kind == DFRT_QUEUE;
}
bool dfrt_origin_has_work(const dfrt_processor* processor);
void dfrt_origin_step(dfrt_processor* processor, dfrt_worker* worker);
// Its parts: before the call, after it, and the transaction that waits for what it gave.
void dfrt_origin_begin_call(dfrt_processor* processor);
void dfrt_origin_conclude(dfrt_processor* processor, dfrt_verdict verdict);
dfrt_txn* dfrt_origin_create_txn(const dfrt_task* task);
// These two are called from a queue proc, without the lock. The first takes the message.
dflow_code dfrt_origin_send(dfrt_task* task, uint32_t output, dflow_msg* msg);
dflow_code dfrt_dequeue(dflow_call* call, uint32_t input, double timeout, dflow_msg** msg);

// node.c
void dfrt_replica_load(dfrt_replica* replica);
// On the node's own worker; these release the lock around the node's code.
bool dfrt_replica_attach(dfrt_replica* replica, dfrt_worker* worker);
void dfrt_replica_detach(dfrt_replica* replica, dfrt_worker* worker);
// Whether it has got as far as its close() or its destructor, here or in its executor.
bool dfrt_replica_has_begun_to_close(const dfrt_replica* replica);
static inline bool dfrt_replica_is_wanted(const dfrt_replica* replica) {
  return !replica->run->is_stopping && !replica->set->is_dismissed;
}
// Closes a node that is not, unless a thread still has it.
void dfrt_replica_retire(dfrt_replica* replica);
// Of those that this worker may run, the processor with the oldest work, or NULL.
dfrt_processor* dfrt_replica_next_processor(const dfrt_replica* replica, const dfrt_worker* worker);
// A suspended node still lets a carrier through.
static inline bool dfrt_replica_discards(const dfrt_replica* replica, const dfrt_task* task) {
  return replica->is_suspended && !task->txn->is_flush_marker;
}
static inline dfrt_processor* dfrt_task_processor(const dfrt_task* task) {
  return &task->stage->processors[task->replica->place];
}

// scheduler.c
// Finds the node a thread, if it has work and no thread.
void dfrt_schedule(dfrt_replica* replica);
// The same, when its worker has let go of it.
void dfrt_schedule_after_step(dfrt_replica* replica);
// The same for one of its replicas that has work for it.
void dfrt_schedule_stage(dfrt_stage* stage);
// Whenever a step is about to release the lock: its node may be the one replica that was woken for other
// work.
void dfrt_schedule_other_replicas(const dfrt_replica* replica);
void dfrt_ensure_worker(dfrt_run* run);
// Wakes an idle worker, or starts one. False if the system has no thread.
bool dfrt_rouse_worker(dfrt_run* run);
dfrt_worker* dfrt_start_worker(dfrt_run* run, dfrt_replica* own_replica);
void dfrt_demote_blocked_workers(dfrt_run* run);
void dfrt_wake_all_workers(dfrt_run* run);
// Joins and frees those that have ended.
void dfrt_reap_workers(dfrt_run* run);
void dfrt_unschedule(dfrt_replica* replica);
void dfrt_worker_step(dfrt_worker* worker, dfrt_processor* processor);
// No lock.
void dfrt_worker_enter_python(dfrt_worker* worker, bool is_quick);
void dfrt_worker_leave_python(dfrt_worker* worker);
// Around a node's code: the first releases the lock, and the second takes it again.
void dfrt_worker_begin_call(dfrt_worker* worker, dfrt_replica* replica, dfrt_task* task, bool is_quick);
void dfrt_worker_end_call(dfrt_worker* worker);
// The part of the first that tells the scheduler.
void dfrt_worker_note_call(dfrt_worker* worker, bool is_quick);
// Between those two, inside a queue proc: lends the node to its other procs until the processor has work
// again, the deadline passes or the run halts.
void dfrt_worker_block(dfrt_worker* worker, dfrt_processor* processor, int64_t deadline);
// No lock.
void dfrt_set_current_replica(dfrt_replica* replica);
dfrt_worker* dfrt_current_worker(void);

// control.c
bool dfrt_start_monitor(dfrt_run* run);
void dfrt_arm_timer(dfrt_run* run, int64_t deadline);
void dfrt_arm_tick(dfrt_run* run);
// Doubles the backoff, and gives the time of the next try.
int64_t dfrt_back_off(int64_t* backoff);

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
void dfrt_expire_txns(dfrt_run* run, int64_t now);
void dfrt_abort_txns(dfrt_run* run);

// order.c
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

// junction.c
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
bool dfrt_output_has_room(const dfrt_run* run, const dfrt_edge* edge, const dflow_msg* msg);
void dfrt_output_receive(dfrt_run* run, dfrt_edge* edge, dflow_msg* msg);
void dfrt_output_receive_failure(dfrt_run* run, dfrt_failure* failure);
// Whether samples that were set aside, or unread failures, keep out a transaction that will be pulled.
bool dfrt_outputs_hold_back(const dfrt_domain* domain);
void dfrt_republish_outputs(dfrt_run* run);
void dfrt_add_waiter_behind(dfrt_run* run);

// api.c; no lock.
const dfrt_interpreter* dfrt_get_interpreter(void);

// process/, in the driver. Its own map is process/driver.h.
// The first two need no lock.
bool dfrt_manager_create(dfrt_run* run);
void dfrt_manager_free(dfrt_executor_manager* manager);
bool dfrt_manager_start(dfrt_executor_manager* manager);
// When the run is over.
void dfrt_manager_end(dfrt_executor_manager* manager, int (*let_go)(pthread_t));
// Has the pump look at the run.
void dfrt_manager_wake(dfrt_executor_manager* manager);
// The pipelined nodes that have work.
dfrt_list* dfrt_manager_ready(dfrt_executor_manager* manager);
// Does that work on this thread, where no step is under way.
void dfrt_manager_drive(dfrt_executor_manager* manager);
dfrt_channel* dfrt_channel_create(dfrt_replica* replica);
// Accepts NULL.
void dfrt_channel_free(dfrt_channel* channel);
// Tells whoever waits for it that the node is no longer wanted.
void dfrt_channel_interrupt(dfrt_channel* channel);
bool dfrt_channel_has_begun_to_close(const dfrt_channel* channel);
// Waits for its executor's Init. False, and perhaps a fault, if it will not serve.
bool dfrt_proxy_open(dfrt_replica* replica);
void dfrt_proxy_close(dfrt_replica* replica);
// What stands in for the node's code. No lock.
extern const dflow_factory dfrt_proxy_factory;
void dfrt_proxy_abort(dfrt_task* task);
bool dfrt_pipeline_has_work(const dfrt_processor* processor);
void dfrt_pipeline_step(dfrt_processor* processor, dfrt_worker* worker);
// Keeps calls that were sent ahead from starting, if they are no longer wanted.
void dfrt_pipeline_revoke(dfrt_run* run);

// hosts/, in the driver. Its own maps are hosts/mail.h and hosts/chain.h.
// Once the run is wired.
void dfrt_find_chains(dfrt_run* run);
// Until the stage's chain, if it is in one, is empty and fit again, its messages go through the driver.
void dfrt_chain_close(dfrt_stage* member);
// Whether a call of the stage is on its way from another executor.
bool dfrt_stage_expects_forwarded_calls(const dfrt_stage* stage);
// For a task whose message has a leg; and for such a message that will have no task.
void dfrt_hop_attach(dfrt_task* task);
void dfrt_hop_discard(dfrt_run* run, dflow_msg* msg);

// process/, in an executor; no lock, but for the first.
void dfrt_hosted_serve(dfrt_worker* worker);
dfrt_buffer* dfrt_local_executor_lease(dfrt_pool* pool, uint64_t size, uint64_t* used_bytes);
void dfrt_hosted_log(const dfrt_replica* replica, int32_t level, const char* text);
dflow_code dfrt_hosted_dequeue(dfrt_task* task, uint32_t input, double timeout, dflow_msg** msg);
dflow_code dfrt_hosted_send(dfrt_task* task, uint32_t output, dflow_msg* msg);

#endif  // DFRT_INTERNAL_H_
