// Which messages go into one task: a join, a merge or a gather.
//
// Every edge carries every transaction of its order, in that order, and a transaction's items in the order of
// their labels. So a stage only ever looks at the heads of its queues, however much they hold.
#include <inttypes.h>
#include <stdio.h>

#include "flow/upward.h"

static dflow_msg* head_of(const dfrt_input* input) {
  return input->has_ended ? NULL : dfrt_list_first(&input->edge.queue);
}

const dfrt_input* dfrt_join_missing(const dfrt_stage* stage) {
  for (const dfrt_input* input = stage->inputs; input < stage->inputs + stage->input_count; input++) {
    if (!input->has_ended && input->edge.queue.count == 0) return input;
  }
  return NULL;
}

const dfrt_txn* dfrt_join_oldest(const dfrt_stage* stage) {
  if (stage->txn != NULL) return stage->txn;
  for (const dfrt_input* input = stage->inputs; input < stage->inputs + stage->input_count; input++) {
    if (head_of(input) != NULL) return head_of(input)->txn;
  }
  return NULL;
}

// A junction does the giving up for a stage that has one.
static bool may_give_up(const dfrt_stage* stage) {
  return stage->replicas->desc->align_max_cache > 0 && stage->cross_join == NULL && stage->kind == DFRT_PLAIN;
}

int64_t dfrt_join_deadline(const dfrt_stage* stage) {
  const int64_t timeout = dfrt_nanoseconds(stage->replicas->desc->align_timeout);
  if (!may_give_up(stage) || dfrt_join_missing(stage) == NULL) return DFRT_NEVER;
  int64_t deadline = DFRT_NEVER;
  for (const dfrt_input* input = stage->inputs; input < stage->inputs + stage->input_count; input++) {
    const dflow_msg* head = head_of(input);
    if (head == NULL) continue;
    if (dfrt_edge_cached(&input->edge) > input->edge.capacity) return 0;
    if (timeout != DFRT_NEVER && head->arrived + timeout < deadline) deadline = head->arrived + timeout;
  }
  return deadline;
}

bool dfrt_join_is_ready(const dfrt_stage* stage) {
  if (dfrt_join_missing(stage) == NULL) return true;
  // A window's time may come between two items, where no carrier can reach it.
  if (stage->kind == DFRT_WINDOW) return stage->txn != NULL && stage->flush_at <= stage->flow->timers.clock;
  return may_give_up(stage) && dfrt_join_deadline(stage) <= stage->flow->timers.clock;
}

static uint32_t count_open_inputs(const dfrt_stage* stage, bool only_empty) {
  uint32_t count = 0;
  for (const dfrt_input* input = stage->inputs; input < stage->inputs + stage->input_count; input++) {
    count += !input->has_ended && !(only_empty && input->edge.queue.count > 0);
  }
  return count;
}

// Ends the inputs that it is waiting for. What they still send of this transaction will be discarded.
static void give_up(dfrt_stage* stage) {
  for (dfrt_input* input = stage->inputs; input < stage->inputs + stage->input_count; input++) {
    if (input->has_ended || input->edge.queue.count > 0) continue;
    input->has_ended = true;
    input->edge.skipped_txns++;
  }
}

static void fail_transaction(dfrt_stage* stage, dflow_code code, const char* message) {
  stage->has_failed = true;
  dfrt_failure* failure =
      dfrt_need(stage->flow, dfrt_failure_create(code, stage->replicas->index, message, NULL));
  if (failure == NULL) return;
  failure->has_trans_id = true;
  failure->trans_id = stage->txn->meta.trans_id;
  dfrt_txn_fail(stage->txn, failure);
}

static dflow_msg* pop(dfrt_stage* stage, dfrt_input* input) {
  dflow_msg* msg = dfrt_edge_pop(stage->flow, &input->edge);
  if (msg->marks & DFRT_MARK_END) input->has_ended = true;
  if (msg->marks & DFRT_MARK_FAILED) stage->has_failed = true;
  if (!(msg->marks & DFRT_MARK_EMPTY)) return msg;
  dfrt_msg_release(msg);
  return NULL;
}

// Takes in the heads that are not items, each of which ends its input. Finds the lowest label of the others.
static bool take_whole_messages(dfrt_stage* stage, uint32_t* label) {
  bool has_items = false;
  for (dfrt_input* input = stage->inputs; input < stage->inputs + stage->input_count; input++) {
    const dflow_msg* head = head_of(input);
    if (head == NULL) continue;
    stage->txn = head->txn;
    if (head->marks & DFRT_MARK_ITEM) {
      if (!has_items || head->meta.data_label < *label) *label = head->meta.data_label;
      has_items = true;
    } else {
      input->whole = pop(stage, input);
    }
  }
  return has_items;
}

static dflow_msg* take_whole(dfrt_input* input) {
  dflow_msg* whole = input->whole;
  input->whole = NULL;
  return whole;
}

static dflow_msg* take_item(dfrt_stage* stage, dfrt_input* input, uint32_t label) {
  const dflow_msg* head = head_of(input);
  return head != NULL && head->meta.data_label == label ? pop(stage, input) : NULL;
}

// A header of its own for each item's call, so that one call's changes to it do not reach the next.
static dflow_msg* reuse_whole(dfrt_flow* flow, dflow_msg* whole) {
  if (whole->reuse == NULL && (whole->reuse = dfrt_need(flow, dfrt_reuse_create(0))) == NULL) return NULL;
  dflow_msg* argument = dfrt_need(flow, dfrt_msg_clone(flow->pool, whole));
  if (argument == NULL) return NULL;
  argument->is_shared = true;
  argument->reuse = dfrt_reuse_retain(whole->reuse);
  return argument;
}

static bool prepare_join(dfrt_stage* stage, dfrt_task* task, bool is_late) {
  dfrt_flow* flow = stage->flow;
  const bool fills_gaps = is_late && !stage->replicas->desc->align_drops;
  if (stage->has_seen_items && !task->is_for_item) return false;
  stage->has_seen_items = task->is_for_item;

  bool is_complete = true;
  for (uint32_t index = 0; index < stage->input_count; index++) {
    dfrt_input* input = &stage->inputs[index];
    dflow_msg* argument;
    if (input->whole == NULL) {
      argument = take_item(stage, input, task->label);
    } else if (task->is_for_item) {
      argument = reuse_whole(flow, input->whole);
    } else {
      argument = take_whole(input);
    }
    if (task->lead == NULL) task->lead = argument;
    if (argument == NULL && (input->is_optional || fills_gaps)) {
      argument = dfrt_need(flow, dfrt_msg_create(flow->pool, DFLOW_MSG_NONE));
    }
    task->arguments[index] = argument;
    is_complete &= argument != NULL;
  }
  if (task->is_for_item && task->label < stage->first_wanted_label) {
    // Its set was given up before it came, and has left its gap.
    task->is_for_item = false;
    return false;
  }
  if (is_late && task->is_for_item) stage->first_wanted_label = task->label + 1;
  if (!is_late || fills_gaps || task->lead == NULL || stage->has_failed) {
    return is_complete && task->lead != NULL;
  }
  stage->replicas->dropped++;
  if (!task->is_for_item) fail_transaction(stage, DFLOW_E_DROPPED, "an input did not come in time");
  return false;
}

// Whole messages first, then items by label, and of equals the first input's: the same whatever the timing.
static void prepare_merge(dfrt_stage* stage, dfrt_task* task) {
  for (uint32_t index = 0; index < stage->input_count; index++) {
    if (stage->inputs[index].whole != NULL) dfrt_list_append(task->ready, take_whole(&stage->inputs[index]));
  }
  for (uint32_t index = 0; index < stage->input_count; index++) {
    dflow_msg* item = take_item(stage, &stage->inputs[index], task->label);
    if (item != NULL) dfrt_list_append(task->ready, item);
  }
}

// No waiting frees what a gather holds, so its transaction fails once that alone passes the memory limit.
static void gather_item(dfrt_stage* stage, dflow_msg* item) {
  dfrt_flow* flow = stage->flow;
  const uint64_t limit = flow->graph->memory_limit;
  if (item->buffer != NULL && dfrt_buffer_has(item->buffer, DFRT_BUFFER_CHARGED))
    stage->gathered_bytes += item->payload.size;
  dfrt_list_append(&stage->gathered, item);
  if (!stage->has_failed && stage->gathered_bytes > limit && stage->gathered.count > 1 &&
      dfrt_pool_read_stats(flow->pool).used_bytes > limit) {
    char message[160];
    snprintf(message, sizeof message, "%zu items have passed the memory_limit of %" PRIu64 " bytes",
             stage->gathered.count, limit);
    stage->replicas->errors++;
    fail_transaction(stage, DFLOW_E_MEMORY, message);
  }
  if (stage->has_failed) dfrt_msg_release_all(&stage->gathered);
}

static void prepare_gather(dfrt_stage* stage, dfrt_task* task) {
  dfrt_flow* flow = stage->flow;
  dfrt_input* input = stage->inputs;
  if (input->whole != NULL) dfrt_list_append(&stage->gathered, take_whole(input));
  while (head_of(input) != NULL) {
    dflow_msg* item = pop(stage, input);
    if (item != NULL) gather_item(stage, item);
  }
  task->is_for_item = false;
  task->label = 0;
  const dfrt_txn* txn = stage->txn;
  const dflow_msg* first = dfrt_list_first(&stage->gathered);
  if (!input->has_ended || stage->has_failed || txn->is_cancelled || (txn->is_flush_marker && first == NULL))
    return;

  dflow_msg* list = dfrt_need(flow, dfrt_msg_create_list(flow->pool, stage->gathered.count));
  if (list == NULL) return;
  dfrt_msg_inherit(list, first != NULL ? &first->meta : &txn->meta,
                   first != NULL ? first->extras : txn->extras);
  list->meta.route_label = 0;
  for (size_t index = 0; stage->gathered.count > 0; index++) {
    dfrt_msg_set_item(list, index, dfrt_list_pop(&stage->gathered));
  }
  dfrt_list_append(task->ready, list);
  stage->replicas->calls++;
}

bool dfrt_join_prepare(dfrt_stage* stage, dfrt_task* task) {
  const uint32_t late_inputs = may_give_up(stage) ? count_open_inputs(stage, true) : 0;
  task->is_for_item = take_whole_messages(stage, &task->label);
  task->txn = stage->txn;
  bool has_call = false;
  if (stage->kind == DFRT_GATHER) {
    prepare_gather(stage, task);
  } else if (stage->kind == DFRT_MERGE) {
    prepare_merge(stage, task);
    stage->replicas->calls += task->ready->count;
  } else {
    has_call = prepare_join(stage, task, late_inputs > 0);
  }
  // While other inputs have more items, only this one set was late.
  if (late_inputs > 0 && count_open_inputs(stage, false) == late_inputs) give_up(stage);
  task->has_failed = stage->has_failed;
  task->is_last = true;
  for (uint32_t index = 0; index < stage->input_count; index++)
    task->is_last &= stage->inputs[index].has_ended;
  return has_call && !stage->has_failed;
}

void dfrt_join_reset(dfrt_stage* stage) {
  for (dfrt_input* input = stage->inputs; input < stage->inputs + stage->input_count; input++) {
    dfrt_msg_release(take_whole(input));
    input->has_ended = false;
  }
  dfrt_msg_release_all(&stage->gathered);
  stage->gathered_bytes = 0;
  stage->txn = NULL;
  stage->has_seen_items = stage->has_failed = false;
  stage->first_wanted_label = 0;
}
