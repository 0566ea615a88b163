// Which replica gets a task, and the labels that a scatter or gather node gives its outputs to decide that.
#include <inttypes.h>

#include "flow/internal.h"

// A route label is 1 more than a point on a line of this length, along which positions lie by their weight.
// Each replica takes an equal stretch, so the labels balance any number of them.
#define ROUTE_SPAN 65536u

typedef struct stream_number {
  dfrt_entry entry;
  uint64_t number;
} stream_number;

// Two rounds, so that ids at any regular spacing are spread evenly.
static uint64_t hash_of(int64_t stream_id) {
  const uint64_t odd = 0x9E3779B97F4A7C15u, once = (uint64_t)stream_id * odd;
  return (once ^ once >> 32) * odd >> 32;
}

// New ids are numbered in turn, so that 0, 4, 8 and 12 are spread over four replicas. The numbers are the
// run's, so nodes that share objects or executors agree on them. An id may come back at any time, so none can
// be forgotten. Once the table is full, further ids are hashed instead.
static uint64_t number_of(dfrt_flow* flow, int64_t stream_id) {
  stream_number* known = dfrt_map_find(&flow->stream_numbers, (uint64_t)stream_id);
  if (known != NULL) return known->number;
  if (flow->stream_numbers.count == DFRT_NUMBERED_STREAMS) return hash_of(stream_id);
  known = dfrt_need(flow, dfrt_map_add(&flow->stream_numbers, (uint64_t)stream_id, sizeof *known));
  return known != NULL ? known->number = flow->stream_numbers.count - 1 : 0;
}

uint32_t dfrt_place_by_id(const dfrt_stage* stage, const dflow_meta* meta) {
  if (stage->replica_count == 1) return 0;
  if (stage->node->balance == DFRT_BALANCE_STREAM)
    return (uint32_t)(number_of(stage->flow, meta->stream_id) % stage->replica_count);
  return stage->node->is_pinned ? (uint32_t)(meta->trans_id % stage->replica_count) : DFRT_ANY_PLACE;
}

uint32_t dfrt_choose_place(const dfrt_task* task) {
  const dfrt_stage* stage = task->stage;
  const uint64_t count = stage->replica_count;
  const dflow_meta* meta = &task->lead->meta;
  if (task->session != NULL) return task->place;
  // An executor has forwarded the message to a replica already.
  if (task->arguments[0] != NULL && task->arguments[0]->hop != NULL) return DFRT_ANY_PLACE;
  if (stage->object != NULL) return ((const dfrt_grant*)task->txn->slots[stage->object->slot])->place;
  const uint32_t place = dfrt_place_by_id(stage, meta);
  if (place != DFRT_ANY_PLACE) return place;
  for (uint32_t index = 0; index < task->argument_count; index++) {
    const uint32_t route = task->arguments[index]->meta.route_label;
    // The id turns the line, so that transactions of few positions still use every replica.
    if (route != 0) return (uint32_t)(((route - 1) * count / ROUTE_SPAN + meta->trans_id) % count);
  }
  // An object may keep state between a transaction's calls. A function's items can go anywhere.
  const bool has_several_calls = stage->is_one_of_several || task->is_for_item;
  return has_several_calls && !stage->node->is_stateless ? dfrt_affine_place(task) : DFRT_ANY_PLACE;
}

static bool check(dfrt_task* task, const dflow_balance* balance) {
  const dfrt_balance role = task->stage->node->balance;
  const char* problem = NULL;
  if (role != DFRT_BALANCE_SCATTER && role != DFRT_BALANCE_GATHER) {
    problem = "only a node with balance=\"scatter\" or \"gather\" may give its outputs positions";
  } else if (role == DFRT_BALANCE_SCATTER && balance->affinity != DFLOW_AFFINITY_NONE) {
    problem = "a scatter node allows no affinity";
  } else if (role == DFRT_BALANCE_GATHER && balance->affinity != DFLOW_AFFINITY_ROW &&
             balance->affinity != DFLOW_AFFINITY_COLUMN) {
    problem = "a gather node needs a row or column affinity";
  } else if (balance->rows < 1 || balance->columns < 1 ||
             (int64_t)balance->rows * balance->columns > INT32_MAX) {
    problem = "its weights need at least one row and column, and fewer than 2^31 positions";
  } else if (balance->row < 0 || balance->row >= balance->rows || balance->column < 0 ||
             balance->column >= balance->columns) {
    problem = "a position lies outside the rows and columns of its weights";
  }
  if (problem != NULL) dfrt_fault_set(&task->fault, DFLOW_E_OPTION, problem, NULL);
  return problem == NULL;
}

// The cell, row or column that must stay together.
static int32_t unit_of(const dflow_balance* balance, int32_t cell) {
  if (balance->affinity == DFLOW_AFFINITY_NONE) return cell;
  return balance->affinity == DFLOW_AFFINITY_ROW ? cell / balance->columns : cell % balance->columns;
}

bool dfrt_apply_balance(dfrt_task* task, dflow_msg* msg, const dflow_balance* balance) {
  if (!check(task, balance)) return false;
  const int32_t cells = balance->rows * balance->columns,
                position = balance->row * balance->columns + balance->column;
  const int32_t unit = unit_of(balance, position);
  double middle = unit + 0.5, total = unit_of(balance, cells - 1) + 1;
  if (balance->weights != NULL) middle = total = 0;
  for (int32_t cell = 0; balance->weights != NULL && cell < cells; cell++) {
    const double weight = balance->weights[cell];
    if (weight < 0) {
      dfrt_fault_set(&task->fault, DFLOW_E_OPTION, "a weight is negative", NULL);
      return false;
    }
    total += weight;
    if (unit_of(balance, cell) <= unit) middle += unit_of(balance, cell) < unit ? weight : weight / 2;
  }
  const uint32_t point = total > 0 ? (uint32_t)(middle / total * ROUTE_SPAN) : 0;
  msg->meta.route_label = 1 + (point < ROUTE_SPAN ? point : ROUTE_SPAN - 1);
  msg->meta.data_label = (uint32_t)position;
  msg->own_meta |= DFRT_META_LABELS;
  msg->marks |= DFRT_MARK_PLACED;
  return true;
}

// A stable merge sort.
void dfrt_sort_by_label(dfrt_list* messages) {
  if (messages->count < 2) return;
  dfrt_list first = {0};
  while (first.count < messages->count) dfrt_list_append(&first, dfrt_list_pop(messages));
  dfrt_list second = *messages;
  *messages = (dfrt_list){0};
  dfrt_sort_by_label(&first);
  dfrt_sort_by_label(&second);
  while (first.count + second.count > 0) {
    const dflow_msg *left = dfrt_list_first(&first), *right = dfrt_list_first(&second);
    const bool takes_left =
        right == NULL || (left != NULL && left->meta.data_label <= right->meta.data_label);
    dfrt_list_append(messages, dfrt_list_pop(takes_left ? &first : &second));
  }
}
