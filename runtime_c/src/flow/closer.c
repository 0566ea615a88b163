// Gives the tasks of a node with per="stream" their sessions, and decides where among them an object is
// closed.
//
// A closer is a task without arguments or outputs, which follows the last call of a transaction. So it keeps
// its place among the stream's calls, wherever the replica runs. A transaction with EOS has a closer of its
// own, so that its caller sees the close. The flush marker behind it has another, in case it is cancelled. An
// idle session is sent a flush marker for the same purpose.
#include "flow/internal.h"

static void attach(dfrt_task* task, dfrt_session* session) {
  task->session = session;
  dfrt_list_append(&session->tasks, &task->session_link);
  if (task->stage->replica_count > 1) task->place = session->place;
}

// Has the session closed once the transaction has made all its calls of the node.
static void end_with(dfrt_session* session, dfrt_stage* stage, dfrt_txn* txn) {
  dfrt_session_use(session, stage);
  dfrt_activation* last = session->list == NULL ? dfrt_activate(stage->last_of_object, txn) : NULL;
  if (last != NULL) {
    dfrt_list_append(session->list = &last->ending, &session->link);
  } else {
    dfrt_session_release(session);
  }
}

bool dfrt_session_join(dfrt_task* task) {
  dfrt_stage* stage = task->stage;
  const dflow_msg* lead = task->lead;
  dfrt_session* session = dfrt_session_find(stage, lead->meta.stream_id);
  if (session == NULL && (session = dfrt_session_create(stage, lead)) == NULL) return false;
  if (!dfrt_stream_names_equal(session->name.is_set ? &session->name : NULL, dfrt_msg_stream_name(lead))) {
    task->activation->has_failed = true;
    dfrt_txn_fail_at(task->txn, stage, DFLOW_E_OPTION,
                     "another stream that has an object here has the number that this stream_id stands for\n"
                     "hint: use another stream_id");
    return false;
  }
  dfrt_session_use(session, stage);
  attach(task, session);
  if (lead->meta.flags & DFLOW_FLAG_EOS) end_with(session, stage, task->txn);
  return true;
}

static void end_own_session(dfrt_activation* activation) {
  dfrt_txn* txn = activation->txn;
  dfrt_session* session = dfrt_session_find(activation->stage, (int64_t)txn->partition->entry.key);
  const bool has_eos = (txn->flush_flags | txn->meta.flags) & DFLOW_FLAG_EOS;
  if (session != NULL && (has_eos || (session->is_due && txn->is_flush_marker)))
    end_with(session, activation->stage, txn);
}

void dfrt_session_note_last(dfrt_task* task) {
  dfrt_activation* activation = task->activation;
  if (task->stage->last_of_object != task->stage) return;
  if (task->txn->is_cancelled) {
    // The flush marker behind it may be cut before this activation is freed.
    dfrt_sessions_keep(activation);
    return;
  }
  const bool is_last = dfrt_others_have_passed(activation);
  if (is_last) end_own_session(activation);
  if (is_last && activation->ending.count == 0) return;
  task->ends_outputs = activation->is_closing = true;
  activation->is_cut = false;
}

static void cut_closer(dfrt_activation* activation, dfrt_session* session) {
  dfrt_stage* stage = activation->stage;
  dfrt_task* task = dfrt_task_create_for(activation);
  if (task == NULL) {
    dfrt_session_release(session);
    return;
  }
  task->is_closer = true;
  attach(task, session);
  dfrt_task_append(task);
  dflow_meta meta = task->txn->meta;
  meta.stream_id = (int64_t)session->entry.key;
  dfrt_buffer* extras =
      session->name.is_set
          ? dfrt_need(stage->flow, dfrt_extras_rename(stage->flow->pool, task->txn->extras, &session->name))
          : dfrt_buffer_retain(task->txn->extras);
  dfrt_task_set_own_lead(task, &meta, extras);
  dfrt_buffer_release(extras);
  dfrt_task_enqueue(task);
}

void dfrt_cut_closers(dfrt_activation* activation) {
  if (activation->txn->is_cancelled) {
    dfrt_sessions_keep(activation);
  } else {
    end_own_session(activation);
  }
  while (activation->ending.count > 0) cut_closer(activation, dfrt_sessions_pop(&activation->ending));
  activation->is_cut = true;
  dfrt_mark_activation(activation);
}

dfrt_failure* dfrt_session_end_call(dfrt_task* task, dfrt_failure* failure) {
  dfrt_session* session = task->session;
  if (!task->is_closer) {
    session->may_have_object = true;
    if (task->incarnation != 0) session->incarnation = task->incarnation;
  } else if (task->activation != NULL && !task->txn->is_cancelled &&
             (failure == NULL || !dfrt_is_drop(failure->code))) {
    session->may_have_object = false;
    session->incarnation = 0;
  }
  dfrt_session_leave(task);
  if (!task->is_closer || failure == NULL || task->activation == NULL) return failure;
  // The transaction's calls have given their outputs, and a failure to close takes none of them back.
  if (task->txn->is_blank) {
    failure->has_trans_id = false;
    dfrt_post_failure(task->stage->flow, DFRT_EVENT_UNSEEN, failure);
  } else {
    dfrt_txn_fail(task->txn, failure);
  }
  return NULL;
}
