// Sends the outputs of an activation's tasks in the order in which they were cut, gives them their labels,
// and ends the transaction on each of the stage's streams.
#include "flow/internal.h"

// Returns the task's item as the parent of new ones, or NULL if it is called for no item.
static dfrt_lineage* parent_for(dfrt_task* task) {
  if (task->is_for_item && task->lineage == NULL)
    task->lineage = dfrt_need(task->stage->flow, dfrt_lineage_create(&task->item));
  return task->lineage;
}

// The next position in the stage's own scope. It is borrowed.
static dfrt_item new_item(dfrt_task* task, const dfrt_stream* stream, uint64_t position) {
  return (dfrt_item){position, dfrt_stage_scope(task->stage), stream->feeds_join ? parent_for(task) : NULL};
}

// An item's one output keeps its place, so that it still meets its siblings in a join. Other outputs are new
// items.
static void label(dfrt_task* task, const dfrt_stream* stream, dfrt_labeller* labeller, dfrt_list* ready,
                  bool is_last) {
  const bool is_generator = task->stage->desc->is_generator;
  const uint32_t own_label = task->is_for_item ? dfrt_label_at(task->item.position) : 0;
  // Only a transaction's one message is no item, so what a window flushes before or after others is one.
  const bool are_new_items =
      is_generator || ready->count > 1 || (!task->is_for_item && (labeller->has_items || !is_last));
  labeller->is_relabelled |= are_new_items;
  if (!labeller->is_relabelled || (!is_generator && labeller->next_label < own_label))
    labeller->next_label = own_label;
  DFRT_EACH(dflow_msg, msg, ready) {
    const bool is_placed = msg->marks & DFRT_MARK_PLACED;
    if (!is_placed) msg->meta.data_label = labeller->next_label++;
    labeller->has_items |= are_new_items || task->is_for_item || is_placed;
    msg->marks =
        (labeller->has_items ? DFRT_MARK_ITEM : 0) | (msg->marks & DFRT_MARK_SKIP ? DFRT_MARK_EMPTY : 0);
    if (!labeller->has_items) continue;
    const uint64_t position = dfrt_position_of(msg->meta.data_label);
    const dfrt_item item = is_placed ? (dfrt_item){position, dfrt_stage_scope(task->stage), NULL}
                           : labeller->is_relabelled ? new_item(task, stream, position)
                                                     : task->item;
    msg->item = dfrt_item_copy(&item);
  }
  labeller->childless_count = 0;
}

// An item that gives nothing leaves a gap, so that a join below need not wait for the next to learn that this
// one is not coming. Where the outputs are new items, the gap takes no label, and says only that their parent
// has no children.
static void send_gap(dfrt_task* task, dfrt_stream* stream, dfrt_labeller* labeller, uint32_t end) {
  const uint32_t own_label = dfrt_label_at(task->item.position);
  const bool is_childless = task->stage->desc->is_generator || dfrt_is_childless(task->item.position) ||
                            labeller->next_label > own_label;
  dfrt_item item = task->item;
  if (task->stage->desc->is_generator || labeller->is_relabelled) {
    item = new_item(task, stream,
                    is_childless ? dfrt_childless_position(labeller->next_label, labeller->childless_count++)
                                 : dfrt_position_of(own_label));
  }
  if (!is_childless) {
    labeller->next_label = own_label + 1;
    labeller->childless_count = 0;
    labeller->has_items = true;
  }
  if (!is_childless || stream->feeds_join)
    dfrt_stream_send_marks(stream, DFRT_MARK_ITEM | (is_childless ? 0 : end), &item, task->txn);
  // The end comes by itself, since a join that has had no items makes its one call for the whole
  // transaction then.
  if (is_childless && end != 0) dfrt_stream_send_marks(stream, end, NULL, task->txn);
}

// `end` is DFRT_MARK_END if nothing follows.
static void publish_output(dfrt_activation* activation, dfrt_task* task, uint32_t index, uint32_t end) {
  dfrt_stage* stage = activation->stage;
  dfrt_stream* stream = &stage->outputs[index];
  dfrt_labeller* labeller = &activation->outputs[index];
  dfrt_list* ready = &task->ready[index];
  const bool has_any = ready->count > 0;
  if (has_any && task->flush == DFLOW_FLUSH_ANY) stage->domain->has_flushed = true;
  if (has_any) label(task, stream, labeller, ready, end != 0);
  if (stage->node->balance == DFRT_BALANCE_SCATTER || stage->node->balance == DFRT_BALANCE_GATHER) {
    // Positions come in any order, and those on an edge must rise.
    while (ready->count > 0) dfrt_list_append(&labeller->unsorted, dfrt_list_pop(ready));
    if (end == 0) return;
    dfrt_sort_by_label(ready = &labeller->unsorted);
  } else if (!has_any && task->is_for_item && task->phase == DFRT_DONE && !task->has_published) {
    send_gap(task, stream, labeller, end);
    return;
  }
  if (ready->count == 0 && end != 0) dfrt_stream_send_marks(stream, end, NULL, activation->txn);
  if (ready->count > 0) ((dflow_msg*)ready->tail)->marks |= end;
  while (ready->count > 0) dfrt_stream_send(stream, dfrt_list_pop(ready), activation->txn);
}

void dfrt_activation_pass(dfrt_activation* activation) {
  dfrt_stage* stage = activation->stage;
  dfrt_txn* txn = activation->txn;
  for (uint32_t index = 0; !activation->has_sent_end && index < stage->desc->output_count; index++)
    dfrt_stream_send_marks(&stage->outputs[index], DFRT_MARK_END | DFRT_MARK_FAILED, NULL, txn);
  dfrt_activation_free(activation);
  dfrt_activation* next = dfrt_activation_at(stage, dfrt_successor(txn));
  if (next != NULL && (next->has_begun || !next->has_turn)) dfrt_mark_activation(next);
  if (stage->object != NULL) dfrt_grant_pass(stage->object, txn);
  if (stage->sessions != NULL && stage->is_one_of_several) dfrt_session_pass(stage, txn);
  dfrt_txn_end_once(txn);
}

bool dfrt_publish(dfrt_activation* activation) {
  dfrt_stage* stage = activation->stage;
  if (!dfrt_has_passed(stage, dfrt_predecessor(activation->txn))) return false;
  dfrt_gauge* gauge = dfrt_gauge_of(&stage->inputs->edge, activation->txn);
  const size_t unpublished = gauge->tasks;
  for (dfrt_task* task; (task = activation->first_task) != NULL; gauge->tasks--) {
    const bool is_done = task->phase == DFRT_DONE;
    if (!is_done && !stage->desc->is_generator) break;
    // What a failed task gave before it failed still goes out, but nothing of the tasks after it does.
    if (!task->is_closer && (activation->failed_serial == 0 || task->serial <= activation->failed_serial)) {
      const bool has_any = stage->desc->output_count > 0 && task->ready->count > 0;
      task->is_for_item &= task->serial != activation->failed_serial || has_any;
      const bool is_last = is_done &&
                           (task->ends_outputs || (activation->is_cut && task->next_task == NULL)) &&
                           !activation->has_failed;
      for (uint32_t index = 0; index < stage->desc->output_count; index++)
        publish_output(activation, task, index, is_last ? DFRT_MARK_END : 0);
      task->has_published |= has_any;
      activation->has_sent_end = is_last;
      // A generator that was behind another task may go on.
      if (has_any && !is_done) dfrt_mark_stage(stage);
    }
    if (!is_done) break;
    activation->first_task = task->next_task;
    dfrt_task_free(task);
  }
  const bool has_passed = activation->is_cut && activation->first_task == NULL;
  if (has_passed) dfrt_activation_pass(activation);
  if (gauge->tasks < unpublished && gauge->reader != NULL && gauge->reader->need == DFRT_NEEDS_SLOT)
    dfrt_activation_update(gauge->reader);
  return has_passed;
}
