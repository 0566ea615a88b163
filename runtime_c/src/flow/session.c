// A node with per="stream" has one object for each stream_id. The host constructs it at the stream's first
// call. The flow keeps a session for it, which says which replica has it and when it is to be closed.
// closer.c says how.
//
// A session may outlive its object, but never the reverse. Closing an object that is not there does nothing.
#include "flow/internal.h"

dfrt_session* dfrt_session_find(const dfrt_stage* stage, int64_t stream_id) {
  return dfrt_map_find(&stage->sessions->by_stream, (uint64_t)stream_id);
}

// The replica with the fewest sessions. Equals take turns, so that short sessions are spread too.
static uint32_t choose_place(const dfrt_stage* stage, const dflow_meta* meta) {
  dfrt_sessions* all = stage->sessions;
  const uint32_t asked = dfrt_place_by_id(stage, meta);
  if (asked != DFRT_ANY_PLACE) return asked;
  uint32_t best = all->next_place;
  for (uint32_t turn = 1; turn < stage->replica_count; turn++) {
    const uint32_t place = (all->next_place + turn) % stage->replica_count;
    if (all->counts[place] < all->counts[best]) best = place;
  }
  all->next_place = (best + 1) % stage->replica_count;
  return best;
}

dfrt_session* dfrt_session_create(dfrt_stage* stage, const dflow_msg* first) {
  dfrt_sessions* all = stage->sessions;
  dfrt_session* session = dfrt_map_add(&all->by_stream, (uint64_t)first->meta.stream_id, sizeof *session);
  if (dfrt_need(stage->flow, session) == NULL) return NULL;
  const dfrt_stream_name* name = dfrt_msg_stream_name(first);
  if (name != NULL) session->name = *name;
  session->place = choose_place(stage, &first->meta);
  all->counts[session->place]++;
  return session;
}

// ---- Idling

dfrt_session* dfrt_sessions_pop(dfrt_list* list) {
  dfrt_session* session = DFRT_CONTAINER(dfrt_session, link, dfrt_list_pop(list));
  session->list = NULL;
  return session;
}

// Puts it in line for a flush marker. That must not overtake the transactions that its stream has waiting for
// admission, which may yet bring it work.
static void request_marker(dfrt_session* session) {
  dfrt_domain* domain = session->stage->domain;
  dfrt_partition* partition = dfrt_map_find(&domain->partitions, session->entry.key);
  const bool must_wait = partition != NULL && partition->waiting.count > 0;
  session->list = must_wait ? &partition->idle_sessions : &domain->idle_sessions;
  dfrt_list_append(session->list, &session->link);
  dfrt_mark_domain(domain);
}

void dfrt_sessions_request_markers(dfrt_partition* partition) {
  while (partition->idle_sessions.count > 0) request_marker(dfrt_sessions_pop(&partition->idle_sessions));
}

static void fall_idle(dfrt_timer* timer) {
  dfrt_session* session = DFRT_CONTAINER(dfrt_session, idle, timer);
  session->is_due = true;
  request_marker(session);
}

static void stop_idling(dfrt_entry* entry) {
  dfrt_session* session = (dfrt_session*)entry;
  dfrt_timer_cancel(&session->stage->flow->timers, &session->idle);
  if (session->list != NULL) dfrt_list_remove(session->list, &session->link);
  session->list = NULL;
  session->is_due = false;
}

void dfrt_session_use(dfrt_session* session, dfrt_stage* stage) {
  session->stage = stage;
  if (session->users++ == 0) stop_idling(&session->entry);
}

void dfrt_session_release(dfrt_session* session) {
  dfrt_stage* stage = session->stage;
  if (--session->users > 0) return;
  if (session->may_have_object) {
    dfrt_timer_set(&stage->flow->timers, &session->idle, dfrt_deadline_in(stage->node->idle_time), fall_idle);
    return;
  }
  stage->sessions->counts[session->place]--;
  dfrt_map_delete(&stage->sessions->by_stream, session);
}

// ---- Calls

void dfrt_sessions_keep(dfrt_activation* activation) {
  while (activation->ending.count > 0) dfrt_session_release(dfrt_sessions_pop(&activation->ending));
}

bool dfrt_session_may_send(dfrt_task* task, uint32_t incarnation) {
  dfrt_session* session = task->session;
  const dfrt_txn* txn = task->txn;
  const bool is_lost = session->incarnation != 0 && session->incarnation != incarnation;
  task->incarnation = 0;
  if (task->is_closer) {
    if (is_lost) session->incarnation = 0;
    return true;
  }
  if (!is_lost && session->lost_sequence != txn->sequence) {
    task->incarnation = incarnation;
    return true;
  }
  // A transaction that has failed already may report that failure, so the next one is told of the loss.
  if (is_lost && txn->failure == NULL) session->incarnation = 0;
  session->lost_sequence = txn->sequence;
  dfrt_fault_set(&task->fault, DFLOW_E_STATE_LOST, "its object for this stream was in an executor that died",
                 NULL);
  return false;
}

// ---- Objects with several procs

bool dfrt_others_have_passed(const dfrt_activation* activation) {
  const dfrt_stage* last = activation->stage;
  for (const dfrt_stage* other = last->sessions->stages; other != last; other = other->next_of_node) {
    if (other->last_of_object == last && !dfrt_has_passed(other, activation->txn)) return false;
  }
  return true;
}

bool dfrt_session_has_permit(const dfrt_stage* stage, const dfrt_txn* txn) {
  return !stage->is_one_of_several ||
         dfrt_has_passed(stage->last_of_object, DFRT_TXN_IN_PARTITION(txn->partition_link.previous));
}

void dfrt_session_pass(const dfrt_stage* passed, const dfrt_txn* txn) {
  const dfrt_stage* last = passed->last_of_object;
  if (passed != last) {
    dfrt_mark_activation(dfrt_activation_at(last, txn));
    return;
  }
  const dfrt_txn* next = DFRT_TXN_IN_PARTITION(txn->partition_link.next);
  for (const dfrt_stage* stage = last->sessions->stages; stage != NULL; stage = stage->next_of_node) {
    if (stage->last_of_object == last) dfrt_mark_activation(dfrt_activation_at(stage, next));
  }
}

// ---- The tables

bool dfrt_sessions_create(dfrt_stage* first) {
  dfrt_sessions* all = calloc(1, sizeof *all + first->replica_count * sizeof *all->counts);
  if (all == NULL) return false;
  all->stages = first;
  for (dfrt_stage* stage = first; stage != NULL; stage = stage->next_of_node) stage->sessions = all;
  first->flow->has_sessions = true;
  return true;
}

void dfrt_sessions_wire(dfrt_stage* stage) {
  stage->domain->has_sessions = true;
  for (dfrt_stage* later = stage; later != NULL; later = later->next_of_node) {
    if (later->domain == stage->domain) stage->last_of_object = later;
  }
}

void dfrt_sessions_forget(dfrt_stage* stage) {
  dfrt_sessions* all = stage->sessions;
  dfrt_map_visit(&all->by_stream, stop_idling);
  dfrt_map_clear(&all->by_stream);
  for (uint32_t place = 0; place < stage->replica_count; place++) all->counts[place] = 0;
}

bool dfrt_may_end_a_session(const dfrt_txn* txn) {
  if (!(txn->flush_flags & DFLOW_FLAG_EOS) || !txn->flow->has_sessions) return false;
  // A source's or an input's transaction may be on its way to a session through other domains.
  if (!txn->flow->is_answering || txn->partition->open.count + txn->partition->waiting.count > 1) return true;
  DFRT_EACH_STAGE(stage, txn->flow) {
    if (stage->sessions != NULL && dfrt_session_find(stage, (int64_t)txn->partition->entry.key) != NULL)
      return true;
  }
  return false;
}
