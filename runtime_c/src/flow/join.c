// Which of an activation's messages go into its next task: a join, a merge, a select or a gather.
//
// Each input has one transaction's items in the order of their positions, so only the heads of the queues
// matter. A message that is no item goes with every item of the other inputs. So does an item with each item
// that descends from it. Any other items go together if they have the same label.
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "flow/internal.h"

#define EACH_PORT(port, activation)                                                                          \
  for (dfrt_port* port = (activation)->ports; port < (activation)->ports + (activation)->stage->input_count; \
       port++)

static dflow_msg* head_of(const dfrt_port* port) { return dfrt_list_first(&port->queue); }

// Takes the port's head. Returns NULL if it is nothing but marks.
static dflow_msg* pop(dfrt_activation* activation, dfrt_port* port) {
  dfrt_edge* edge = &activation->stage->inputs[port - activation->ports].edge;
  dfrt_gauge* gauge = dfrt_gauge_of(edge, activation->txn);
  dflow_msg* msg = dfrt_unbuffer(activation->stage->flow, dfrt_list_pop(&port->queue));
  gauge->load--;
  gauge->data -= edge->may_give_up && !(msg->marks & DFRT_MARK_EMPTY);
  edge->queued--;
  if (msg->marks & DFRT_MARK_END) port->has_ended = true;
  if (msg->marks & DFRT_MARK_FAILED) activation->has_failed = true;
  dfrt_item_clear(&msg->item);
  if (!(msg->marks & DFRT_MARK_EMPTY)) return msg;
  dfrt_msg_release(msg);
  return NULL;
}

// Returns whether the head had data.
static bool discard_head(dfrt_activation* activation, dfrt_port* port) {
  dflow_msg* msg = pop(activation, port);
  if (msg != NULL) dfrt_discard(activation->stage->flow, msg);
  return msg != NULL;
}

static dflow_msg* take_whole(dfrt_port* port) {
  dflow_msg* whole = port->whole;
  port->whole = NULL;
  return whole;
}

static dflow_msg* take_item(dfrt_activation* activation, dfrt_port* port, const dfrt_task* task) {
  const dflow_msg* head = head_of(port);
  return head != NULL && head->item.position == task->item.position ? pop(activation, port) : NULL;
}

// ---- Choosing the item

// The ancestor of this item in the scope, or NULL.
static const dfrt_item* ancestor_in(const dfrt_item* item, uint32_t scope) {
  for (const dfrt_lineage* each = item->parent; each != NULL; each = each->item.parent) {
    if (each->item.scope == scope) return &each->item;
  }
  return NULL;
}

// Which item of the port's scope the task goes with: the task's own ancestor, or failing that, that of
// another input's head.
static const dfrt_item* wanted_ancestor(dfrt_activation* activation, const dfrt_task* task, uint32_t scope) {
  const dfrt_item* wanted = ancestor_in(&task->item, scope);
  EACH_PORT(port, activation) {
    if (wanted == NULL && head_of(port) != NULL) wanted = ancestor_in(&head_of(port)->item, scope);
  }
  return wanted;
}

// Takes in the heads that are not items, each of which ends its input, and makes the task's item the first of
// the others that is no ancestor. Returns false if it has only moved past ancestors whose descendants have
// all gone by.
static bool choose_item(dfrt_activation* activation, dfrt_task* task, bool is_late) {
  const dfrt_stage* stage = activation->stage;
  bool is_nested = false;
  EACH_PORT(port, activation) {
    const dflow_msg* head = head_of(port);

    if (head != NULL && !(head->marks & DFRT_MARK_ITEM)) port->whole = pop(activation, port);
    is_nested |= port->is_ancestor || (head_of(port) != NULL && head_of(port)->item.parent != NULL);
  }
  is_nested &= stage->input_count > 1 && stage->kind == DFRT_PLAIN;
  const dflow_msg* first = NULL;
  EACH_PORT(port, activation) {
    const dflow_msg* head = head_of(port);
    if (head == NULL) continue;
    if (is_nested && !port->is_ancestor)
      port->is_ancestor = wanted_ancestor(activation, task, head->item.scope) != NULL;
    if (port->is_ancestor) continue;
    activation->is_mixed |= first != NULL && first->item.scope != head->item.scope;
    if (first == NULL || head->item.position < first->item.position) first = head;
  }
  if ((task->is_for_item = first != NULL)) task->item = dfrt_item_copy(&first->item);
  if (!is_nested) return true;

  bool has_moved = false;
  EACH_PORT(port, activation) {
    const dflow_msg* head = head_of(port);
    if (head == NULL || !port->is_ancestor) continue;
    const dfrt_item* wanted = first != NULL ? wanted_ancestor(activation, task, head->item.scope) : NULL;
    if (first != NULL && (wanted == NULL || head->item.position >= wanted->position)) continue;
    activation->stage->dropped += discard_head(activation, port) && is_late;
    has_moved = true;
  }
  task->is_for_item &= !has_moved;
  return !has_moved;
}

// ---- Joins

// Gives each call a header of its own, so that one call's changes to it do not reach the next.
static dflow_msg* reuse(dfrt_flow* flow, dflow_msg* kept) {
  if (kept->reuse == NULL && (kept->reuse = dfrt_need(flow, dfrt_reuse_create(0))) == NULL) return NULL;
  dflow_msg* argument = dfrt_need(flow, dfrt_msg_clone(flow->pool, kept));
  if (argument == NULL) return NULL;
  argument->is_shared = true;
  argument->reuse = dfrt_reuse_retain(kept->reuse);
  return argument;
}

// Fills in the ancestors first, since finding them may need the other inputs' heads. Returns whether there is
// one.
static bool take_ancestors(dfrt_activation* activation, dfrt_task* task) {
  bool has_any = false;
  EACH_PORT(port, activation) {
    dflow_msg* head = head_of(port);
    if (!port->is_ancestor || head == NULL) continue;
    const dfrt_item* wanted = wanted_ancestor(activation, task, head->item.scope);
    has_any = true;
    if (wanted != NULL && wanted->position == head->item.position && !(head->marks & DFRT_MARK_EMPTY))
      task->arguments[port - activation->ports] = reuse(activation->stage->flow, head);
  }
  return has_any;
}

// A window that finds no partner takes its members with it, and their transactions have finished, so the loss
// is counted here.
static void count_lost_windows(dfrt_stage* stage, const dfrt_task* task) {
  for (uint32_t input = 0; input < stage->input_count; input++) {
    dfrt_edge* edge = &stage->inputs[input].edge;
    const dflow_msg* argument = task->arguments[input];
    if (argument == NULL || argument->reuse != NULL || argument->payload.type == DFLOW_MSG_NONE ||
        !edge->stream->has_windows)
      continue;
    edge->dropped++;
    stage->dropped++;
  }
}

static bool prepare_join(dfrt_activation* activation, dfrt_task* task, bool is_late) {
  dfrt_stage* stage = activation->stage;
  dfrt_flow* flow = stage->flow;
  if (activation->has_seen_items && !task->is_for_item) return false;
  const bool has_ancestor = stage->input_count > 1 && task->is_for_item && take_ancestors(activation, task);
  // The mark of a childless item is of use only to a join with that item.
  bool is_complete = !task->is_for_item || has_ancestor || !dfrt_is_childless(task->item.position);
  const bool fills_gaps = is_late && !stage->node->align_drops;
  bool has_item = false;
  for (uint32_t input = 0; input < stage->input_count; input++) {
    dfrt_port* port = &activation->ports[input];
    dflow_msg** argument = &task->arguments[input];
    if (port->whole != NULL) {
      *argument = task->is_for_item ? reuse(flow, port->whole) : take_whole(port);
    } else if (!port->is_ancestor && task->is_for_item) {
      has_item |= (*argument = take_item(activation, port, task)) != NULL;
    }
  }
  is_complete |= has_item;
  activation->has_seen_items |= task->is_for_item && is_complete;
  for (uint32_t input = 0; input < stage->input_count; input++) {
    dflow_msg** argument = &task->arguments[input];
    if (task->lead == NULL) task->lead = *argument;
    if (*argument == NULL && (stage->inputs[input].is_optional || fills_gaps))
      *argument = dfrt_need(flow, dfrt_msg_create(flow->pool, DFLOW_MSG_NONE));
    is_complete &= *argument != NULL;
  }
  if (task->is_for_item && task->item.position < activation->first_wanted) {
    // Its set was given up before it came, and has left its gap.
    return task->is_for_item = false;
  }
  if (is_late && task->is_for_item) activation->first_wanted = task->item.position + 1;
  if (task->lead == NULL || activation->has_failed) return false;
  if (!is_late || fills_gaps) {
    if (!is_complete && flow->has_windows) count_lost_windows(stage, task);
    return is_complete;
  }
  if (task->is_for_item) {
    stage->dropped++;
  } else {
    activation->has_failed = true;
    dfrt_txn_fail_at(activation->txn, stage, DFLOW_E_DROPPED, "an input did not come in time");
  }
  return false;
}

// ---- Merges and gathers

// Whole messages first, then items by label, and of equals the first input's. So the order does not depend on
// timing.
static void prepare_merge(dfrt_activation* activation, dfrt_task* task) {
  if (activation->has_failed) return;
  EACH_PORT(port, activation) {
    if (port->whole != NULL) dfrt_list_append(task->ready, take_whole(port));
  }
  EACH_PORT(port, activation) {
    dflow_msg* item = task->is_for_item ? take_item(activation, port, task) : NULL;
    if (item != NULL) dfrt_list_append(task->ready, item);
  }
  activation->stage->calls += task->ready->count;
  if (!activation->is_mixed) return;
  // Items of several scopes have no common ancestry.
  dfrt_item_clear(&task->item);
  task->item.scope = dfrt_stage_scope(activation->stage);
}

// A select is a merge of one input that passes only the stream which its attribute names.
static void select_stream(dfrt_task* task) {
  const dflow_msg* msg = dfrt_list_first(task->ready);
  if (msg == NULL) return;
  const dflow_attr_value* wanted = &task->stage->node->attrs->value;
  const dfrt_stream_name* name = dfrt_msg_stream_name(msg);
  const bool is_wanted =
      wanted->kind == DFLOW_ATTR_STRING
          ? name != NULL && name->size == wanted->size && memcmp(name->text, wanted->text, name->size) == 0
          : name == NULL && msg->meta.stream_id == wanted->integer;
  if (!is_wanted) dfrt_discard_all(task->stage->flow, task->ready);
}

// No waiting frees what a gather holds, so its transaction fails once that alone passes the memory limit.
static void gather_item(dfrt_activation* activation, dflow_msg* item) {
  dfrt_flow* flow = activation->stage->flow;
  const uint64_t limit = flow->graph->memory_limit;
  if (item->buffer != NULL && dfrt_buffer_has(item->buffer, DFRT_BUFFER_CHARGED))
    activation->gathered_bytes += item->payload.size;
  dfrt_list_append(&activation->gathered, item);
  if (activation->gathered_bytes <= limit || activation->gathered.count == 1 ||
      dfrt_pool_read_stats(flow->pool).used_bytes <= limit)
    return;
  char message[160];
  snprintf(message, sizeof message, "%zu items have passed the memory_limit of %" PRIu64 " bytes",
           activation->gathered.count, limit);
  activation->has_failed = true;
  dfrt_txn_fail_at(activation->txn, activation->stage, DFLOW_E_MEMORY, message);
}

static void prepare_gather(dfrt_activation* activation, dfrt_task* task) {
  dfrt_flow* flow = activation->stage->flow;
  dfrt_port* port = activation->ports;
  while (head_of(port) != NULL && !activation->has_failed) {
    dflow_msg* item = pop(activation, port);
    if (item != NULL) gather_item(activation, item);
  }
  const dfrt_txn* txn = activation->txn;
  const dflow_msg* first = dfrt_list_first(&activation->gathered);
  if (!port->has_ended || activation->has_failed || (txn->is_blank && first == NULL)) return;

  dflow_msg* list = dfrt_need(flow, dfrt_msg_create_list(flow->pool, activation->gathered.count));
  if (list == NULL) return;
  dfrt_msg_inherit(list, first != NULL ? &first->meta : &txn->meta,
                   first != NULL ? first->extras : txn->extras);
  list->meta.route_label = 0;
  for (size_t index = 0; activation->gathered.count > 0; index++)
    dfrt_msg_set_item(list, index, dfrt_list_pop(&activation->gathered));
  dfrt_list_append(task->ready, list);
  activation->stage->calls++;
}

// ---- Cutting

// Throws away all that a failed or cancelled transaction has here. A cancelled one counts where its first
// call is dropped.
static void throw_away(dfrt_activation* activation) {
  bool had_data = false;
  const bool is_first = !activation->has_failed;
  EACH_PORT(port, activation) {
    while (head_of(port) != NULL) had_data |= discard_head(activation, port);
    dfrt_msg_release(take_whole(port));
  }
  dfrt_discard_all(activation->stage->flow, &activation->gathered);
  activation->stage->dropped += had_data && is_first && activation->stage->node->library != NULL;
  activation->has_failed = true;
}

static uint32_t count_open_ports(dfrt_activation* activation, bool only_empty) {
  uint32_t count = 0;
  EACH_PORT(port, activation) count += !port->has_ended && !(only_empty && head_of(port) != NULL);
  return count;
}

// Fills the task, and returns whether it needs a call.
static bool prepare(dfrt_activation* activation, dfrt_task* task) {
  dfrt_stage* stage = activation->stage;
  if (stage->kind == DFRT_GATHER) {
    prepare_gather(activation, task);
    return false;
  }
  const uint32_t late_ports = stage->inputs->edge.may_give_up ? count_open_ports(activation, true) : 0;
  // Giving up ends a wait, so a join that keeps doing so is not reported as stalled.
  if (late_ports > 0) dfrt_stage_set_activity(stage, DFRT_WORKS, dfrt_flow_now(stage->flow));
  if (!choose_item(activation, task, late_ports > 0)) return false;
  if (stage->kind == DFRT_MERGE || stage->kind == DFRT_SELECT) {
    prepare_merge(activation, task);
    if (stage->kind == DFRT_SELECT) select_stream(task);
    return false;
  }
  const bool has_call = prepare_join(activation, task, late_ports > 0);
  // While other inputs have more items, only this one set was late. Otherwise what the late inputs still send
  // is discarded.
  if (late_ports > 0 && count_open_ports(activation, false) == late_ports) {
    EACH_PORT(port, activation) port->has_ended = true;
  }
  return has_call;
}

// Returns the task if it needs a call, and may have any replica.
static dfrt_task* cut_from_inputs(dfrt_activation* activation) {
  dfrt_stage* stage = activation->stage;
  dfrt_txn* txn = activation->txn;
  dfrt_task* task = dfrt_task_create_for(activation);
  if (task == NULL) return NULL;
  task->argument_count = stage->desc->input_count;

  const bool is_lost = activation->has_failed || txn->is_cancelled;
  dfrt_deadline* due = stage->kind == DFRT_WINDOW && !is_lost && head_of(activation->ports) == NULL
                           ? dfrt_due_deadline(activation)
                           : NULL;
  bool has_call = due != NULL ? dfrt_window_flush_now(task, due) : !is_lost && prepare(activation, task);
  if (has_call && stage->sessions != NULL) has_call = dfrt_session_join(task);
  if (activation->has_failed || txn->is_cancelled) throw_away(activation);
  activation->has_begun = true;
  activation->is_evicted = false;
  activation->is_cut = count_open_ports(activation, false) == 0;
  if (stage->kind == DFRT_WINDOW && due == NULL) has_call = dfrt_window_prepare(task, has_call);
  if (txn->sequence > stage->last_sequence) stage->last_sequence = txn->sequence;
  task->is_for_item &= !activation->has_failed;
  if (dfrt_is_batched(stage) && stage->node->batch_timeout != 0)
    task->linger_until = dfrt_deadline_in(stage->node->batch_timeout);

  const bool has_output = stage->desc->output_count > 0 && (task->is_for_item || task->ready->count > 0);
  if (!has_call && !has_output && !activation->is_cut) {
    dfrt_task_free(task);
  } else {
    dfrt_task_append(task);
    if (stage->sessions != NULL && activation->is_cut) dfrt_session_note_last(task);
    if (!has_call) {
      task->phase = DFRT_DONE;
      dfrt_task_release_arguments(task);
      dfrt_mark_activation(activation);
    } else if ((stage->replica_count > 1 && (task->place = dfrt_choose_place(task)) != DFRT_ANY_PLACE) ||
               (task->session != NULL && dfrt_session_holds_back(task))) {
      // It must be waiting before its successor asks whether it has begun.
      dfrt_task_enqueue(task);
    }
  }
  for (uint32_t input = 0; input < stage->input_count; input++)
    dfrt_gauge_update(&stage->inputs[input].edge, txn);
  return has_call && task->phase == DFRT_RUNNING ? task : NULL;
}

dfrt_task* dfrt_cut(dfrt_activation* activation) {
  dfrt_stage* stage = activation->stage;
  dfrt_task* task = NULL;
  if (activation->is_closing) {
    dfrt_cut_closers(activation);
  } else {
    task = cut_from_inputs(activation);
  }
  // It goes to the back of the line, so that a transaction with many items does not keep the others waiting.
  DFRT_MOVE_TO(activation, NULL);
  dfrt_activation_update(activation);
  if (activation->is_cut) dfrt_activation_update(dfrt_activation_at(stage, dfrt_successor(activation->txn)));
  dfrt_mark_stage(stage);
  return task;
}
