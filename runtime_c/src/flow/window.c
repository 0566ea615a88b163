// When a window's code is called to flush. The windows themselves are ordinary UDFs; see
// builtins/windows.cpp.
#include "flow/internal.h"

static void take_from_due(dfrt_deadline* deadline) {
  if (deadline->is_due) dfrt_list_remove(&deadline->stage->due, &deadline->link);
  deadline->is_due = false;
}

static void forget(dfrt_deadline* deadline) {
  dfrt_stage* stage = deadline->stage;
  take_from_due(deadline);
  dfrt_timer_cancel(&stage->flow->timers, &deadline->timer);
  dfrt_map_delete(&stage->deadlines, deadline);
}

static void fall_due(dfrt_timer* timer) {
  dfrt_deadline* deadline = DFRT_CONTAINER(dfrt_deadline, timer, timer);
  dfrt_stage* stage = deadline->stage;
  const int64_t stream_id = (int64_t)deadline->entry.key;
  dfrt_list_append(&stage->due, &deadline->link);
  deadline->is_due = true;
  // The time may come between two items of a transaction, where no marker can reach the window.
  dfrt_mark_activation(dfrt_gauges_for(stage->domain, stream_id)[stage->inputs->edge.number].reader);
  if (!stage->domain->is_flushing && !stage->domain->has_ended)
    dfrt_send_flush_marker(stage->domain, stream_id, 0);
}

static void set_again(dfrt_deadline* due) {
  take_from_due(due);
  dfrt_timer_set(&due->stage->flow->timers, &due->timer, due->timer.deadline, fall_due);
}

void dfrt_window_set_deadline(dfrt_stage* stage, int64_t stream_id, int64_t time) {
  dfrt_deadline* deadline = dfrt_map_find(&stage->deadlines, (uint64_t)stream_id);
  if (deadline != NULL && deadline->timer.deadline == time) return;
  if (deadline != NULL) forget(deadline);
  if (time == DFRT_NEVER) return;
  if ((deadline = dfrt_need(stage->flow,
                            dfrt_map_add(&stage->deadlines, (uint64_t)stream_id, sizeof *deadline))) == NULL)
    return;
  deadline->stage = stage;
  dfrt_timer_set(&stage->flow->timers, &deadline->timer, time, fall_due);
}

static bool call_without_input(dfrt_task* task, const dflow_meta* meta) {
  dfrt_task_release_arguments(task);
  task->argument_count = 0;
  return dfrt_task_set_own_lead(task, meta, task->txn->extras);
}

bool dfrt_window_flush_now(dfrt_task* task, dfrt_deadline* deadline) {
  dflow_meta meta = task->txn->meta;
  meta.stream_id = (int64_t)deadline->entry.key;
  task->flush = DFLOW_FLUSH_DUE;
  task->time = dfrt_now();
  // The call replaces the deadline. If its transaction is cancelled first, the marker behind it finds it
  // still there.
  take_from_due(deadline);
  return call_without_input(task, &meta);
}

bool dfrt_window_prepare(dfrt_task* task, bool has_call) {
  const dfrt_txn* txn = task->txn;
  const dfrt_stage* stage = task->stage;
  const bool is_last = task->activation->is_cut;
  // A transaction's flags flush after its last message, even if that was skipped. An item's own flags flush
  // after that item.
  const uint32_t own_flags = has_call ? task->lead->meta.flags & ~txn->meta.flags : 0;
  if (own_flags != 0 || (is_last && txn->meta.flags != 0)) task->flush = DFLOW_FLUSH_STREAM;
  // Windows side by side see the same time for a transaction, and so go out together. Its items take their
  // own time.
  task->time = is_last && !task->is_for_item ? txn->admitted : dfrt_now();
  dfrt_deadline* deadline = txn->is_flush_marker && is_last
                                ? dfrt_map_find(&stage->deadlines, (uint64_t)txn->meta.stream_id)
                                : NULL;
  if (task->activation->has_failed) {
    // Nothing can go out in this marker, so another must come.
    if (deadline != NULL && !dfrt_timer_is_set(&deadline->timer)) set_again(deadline);
    return false;
  }
  if (!has_call && txn->is_closing && txn->domain->closing_level == stage->window_level) {
    task->flush = DFLOW_FLUSH_ANY;
  } else if (task->flush == DFLOW_FLUSH_NONE && deadline != NULL && deadline->timer.deadline <= task->time) {
    // The marker may also bring what a window above has flushed.
    task->flush = DFLOW_FLUSH_DUE;
    forget(deadline);
  }
  return has_call || (task->flush != DFLOW_FLUSH_NONE && call_without_input(task, &txn->meta));
}
