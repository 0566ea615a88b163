#include "local/batch.h"

#include <inttypes.h>
#include <string.h>

static dflow_msg* pack_list(const dfrt_task* batch, uint32_t input) {
  dfrt_pool* pool = batch->stage->flow->pool;
  dflow_msg* list = dfrt_msg_create_list(pool, batch->member_count);
  size_t index = 0;
  for (dfrt_task* member = batch->next_member; member != NULL && list != NULL; member = member->next_member) {
    dfrt_msg_set_item(list, index++, dfrt_msg_retain(member->arguments[input]));
  }
  return list;
}

dflow_msg* dfrt_batch_stack(dfrt_replica* replica, dflow_msg* list) {
  const size_t count = dfrt_msg_item_count(list);
  const dflow_msg* first = dfrt_msg_item(list, 0);
  const uint64_t size = first->payload.size;
  int64_t shape[DFLOW_MAX_RANK] = {(int64_t)count};
  memcpy(shape + 1, first->shape, (size_t)first->payload.rank * sizeof *shape);
  dflow_msg* stack = dfrt_msg_alloc_like(replica->flow->pool, first, first->payload.rank + 1, shape);
  for (size_t index = 0; stack != NULL && index < count; index++)
    memcpy((char*)dfrt_buffer_bytes(stack->buffer) + index * size, dfrt_msg_item(list, index)->payload.data,
           size);
  if (stack != NULL) {
    dfrt_count_copy(stack->pool, &replica->timings->copies, stack->payload.size);
    dfrt_msg_inherit(stack, &first->meta, first->extras);
  }
  dfrt_msg_release(list);
  return stack;
}

static dflow_msg* pack_tensor(const dfrt_task* batch, uint32_t input) {
  dflow_msg* list = pack_list(batch, input);
  if (list == NULL) return NULL;
  // The members' bytes may never come to the driver.
  list->host_kind = DFRT_HOST_UNSTACKED;
  return batch->replica->desc->is_cross_host ? list : dfrt_batch_stack(batch->replica, list);
}

bool dfrt_batch_pack(dfrt_task* batch) {
  for (uint32_t input = 0; input < batch->argument_count; input++) {
    dflow_msg* first = batch->next_member->arguments[input];
    if (batch->stage->inputs[input].is_list) {
      batch->arguments[input] = pack_list(batch, input);
    } else if (first->payload.type == DFLOW_MSG_NONE) {
      batch->arguments[input] = dfrt_msg_retain(first);
    } else if (first->payload.type == DFLOW_MSG_TENSOR && first->payload.rank < DFLOW_MAX_RANK) {
      batch->arguments[input] = pack_tensor(batch, input);
    } else if (first->payload.type == DFLOW_MSG_TENSOR) {
      dfrt_fault_setf(&batch->fault, DFLOW_E_TYPE, "input %u has rank %d, and so no room for another axis",
                      input, DFLOW_MAX_RANK);
      return false;
    } else {
      dfrt_fault_setf(
          &batch->fault, DFLOW_E_TYPE,
          "input %u is not an array that can be stacked; annotate its parameter list[...] to get a list",
          input);
      return false;
    }
    if (batch->arguments[input] == NULL) {
      dfrt_fault_setf(&batch->fault, DFLOW_E_MEMORY, "memory_limit leaves no room for a batch of %u",
                      batch->member_count);
      return false;
    }
    dfrt_msg_inherit(batch->arguments[input], &first->meta, first->extras);
  }
  return true;
}

static dflow_msg* slice(dfrt_pool* pool, const dflow_msg* whole, uint32_t index) {
  if (whole->payload.type == DFLOW_MSG_TENSOR_LIST) return dfrt_msg_clone(pool, dfrt_msg_item(whole, index));
  dflow_msg* row = dfrt_msg_clone(pool, whole);
  if (row == NULL) return NULL;
  dfrt_msg_set_shape(row, whole->payload.rank - 1, whole->shape + 1);
  row->payload.size /= (uint64_t)whole->shape[0];
  row->payload.data = (const char*)row->payload.data + index * row->payload.size;
  if (row->host_kind != DFRT_HOST_TORCH)
    row->host_kind = row->payload.rank == 0 ? DFRT_HOST_SCALAR : DFRT_HOST_PLAIN;
  return row;
}

// -1 unless it is an array or a list.
static int64_t length_of(const dflow_msg* whole) {
  if (whole->payload.type == DFLOW_MSG_TENSOR_LIST) return (int64_t)dfrt_msg_item_count(whole);
  return whole->payload.type == DFLOW_MSG_TENSOR && whole->payload.rank > 0 ? whole->shape[0] : -1;
}

bool dfrt_batch_check_kinds(dfrt_task* batch) {
  for (uint32_t output = 0; output < batch->stage->desc->output_count; output++) {
    const dfrt_list* staged = &batch->staged[output];
    const dflow_msg* whole = dfrt_list_first(staged);
    if (whole == NULL || (staged->count == 1 && length_of(whole) >= 0)) continue;
    dfrt_fault_setf(&batch->fault, DFLOW_E_UDF_FAILED,
                    "the result of a batch must be one array or list, with an item for each member%s",
                    whole->payload.type == DFLOW_MSG_NONE ? "\nhint: annotate a sink with -> None" : "");
    return false;
  }
  return true;
}

static bool check_length(dfrt_task* batch, const dfrt_list* staged) {
  const int64_t length = length_of(dfrt_list_first(staged));
  if (length != batch->member_count) {
    dfrt_fault_setf(&batch->fault, DFLOW_E_UDF_FAILED, "it gave %" PRId64 " results for a batch of %u",
                    length, batch->member_count);
  }
  return length == batch->member_count;
}

bool dfrt_batch_split(dfrt_task* batch) {
  for (uint32_t output = 0; output < batch->stage->desc->output_count; output++) {
    const dfrt_list* staged = &batch->staged[output];
    if (staged->count == 0) continue;
    if (!check_length(batch, staged)) return false;
    uint32_t index = 0;
    for (dfrt_task* member = batch->next_member; member != NULL; member = member->next_member) {
      dflow_msg* part = slice(batch->stage->flow->pool, dfrt_list_first(staged), index++);
      if (part == NULL) {
        dfrt_fault_set(&batch->fault, DFLOW_E_MEMORY, "there is no memory for its output", NULL);
        return false;
      }
      if (part->marks & DFRT_MARK_SKIP) {
        dfrt_msg_release(part);
      } else {
        dfrt_list_append(&member->staged[output], part);
      }
    }
  }
  return true;
}
