// Which messages go into one call.
//
// Every edge carries every transaction, in the order of admission, and a transaction's items in the order of
// their labels. So a processor only ever looks at the heads of its queues, however much they hold.
#include "internal.h"

static dflow_msg* head_of(const dfrt_input* input) {
  return input->has_ended ? NULL : dfrt_list_first(&input->edge.queue);
}

bool dfrt_aligner_is_starved(const dfrt_processor* processor) {
  for (uint32_t index = 0; index < processor->input_count; index++) {
    const dfrt_input* input = &processor->inputs[index];
    if (!input->has_ended && input->edge.queue.count == 0) return true;
  }
  return false;
}

const dfrt_txn* dfrt_aligner_oldest(const dfrt_processor* processor) {
  if (processor->txn != NULL) return processor->txn;
  for (uint32_t index = 0; index < processor->input_count; index++) {
    const dflow_msg* head = head_of(&processor->inputs[index]);
    if (head != NULL) return head->txn;
  }
  return NULL;
}

static dflow_msg* pop(dfrt_processor* processor, dfrt_input* input) {
  dflow_msg* msg = dfrt_edge_pop(processor->node->run, &input->edge);
  if (msg->marks & DFRT_MARK_END) input->has_ended = true;
  if (msg->marks & DFRT_MARK_FAILED) processor->has_failed = true;
  return msg;
}

// Takes in the heads that are not items, each of which ends its input. Finds the lowest label of the others.
static bool take_whole_messages(dfrt_processor* processor, uint32_t* label) {
  bool has_items = false;
  for (uint32_t index = 0; index < processor->input_count; index++) {
    dfrt_input* input = &processor->inputs[index];
    const dflow_msg* head = head_of(input);
    if (head == NULL) continue;
    processor->txn = head->txn;
    if (head->marks & DFRT_MARK_ITEM) {
      if (!has_items || head->meta.data_label < *label) *label = head->meta.data_label;
      has_items = true;
    } else if (head->marks & DFRT_MARK_EMPTY) {
      dfrt_msg_release(pop(processor, input));
    } else {
      input->whole = pop(processor, input);
    }
  }
  return has_items;
}

static dflow_msg* take_argument(dfrt_processor* processor, dfrt_input* input, uint32_t label) {
  if (input->whole != NULL && processor->is_for_item) {
    // A header of its own, so that one call's changes to it do not reach the next.
    return dfrt_msg_clone(processor->node->run->pool, input->whole);
  }
  if (input->whole != NULL) {
    dflow_msg* whole = input->whole;
    input->whole = NULL;
    return whole;
  }
  const dflow_msg* head = head_of(input);
  return head != NULL && head->meta.data_label == label ? pop(processor, input) : NULL;
}

bool dfrt_aligner_prepare(dfrt_processor* processor) {
  uint32_t label = 0;
  processor->is_for_item = take_whole_messages(processor, &label);
  processor->is_last = true;
  processor->lead = NULL;
  if (processor->has_seen_items && !processor->is_for_item) return false;
  processor->has_seen_items = processor->is_for_item;
  processor->label = label;

  bool is_complete = true;
  for (uint32_t index = 0; index < processor->input_count; index++) {
    dfrt_input* input = &processor->inputs[index];
    dflow_msg* argument = take_argument(processor, input, label);
    if (processor->lead == NULL) processor->lead = argument;
    if (argument == NULL && input->whole != NULL) processor->lacks_memory = true;
    if (argument == NULL && input->is_optional) {
      argument = dfrt_msg_create(processor->node->run->pool, DFLOW_MSG_NONE);
      if (argument == NULL) processor->lacks_memory = true;
    }
    processor->arguments[index] = argument;
    is_complete &= argument != NULL;
    processor->is_last &= input->has_ended;
  }
  return is_complete && processor->lead != NULL && !processor->has_failed;
}

void dfrt_aligner_reset(dfrt_processor* processor) {
  for (uint32_t index = 0; index < processor->input_count; index++) {
    dfrt_input* input = &processor->inputs[index];
    dfrt_msg_release(input->whole);
    input->whole = NULL;
    input->has_ended = false;
  }
  processor->txn = NULL;
  processor->has_seen_items = processor->has_failed = false;
}
