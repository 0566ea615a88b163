// The members of a batch: what the call may know of each, and what becomes of each afterwards.
//
// A batch's lead is a list with one message for each member, which has that member's metadata and no data. To
// fail one member, the call sets that message's ret_code to a dfrt_member_fault, and its annex to the
// exception. Both travel with a message, so an executor only has to send the list back.
#include "local/batch.h"
#include "local/call.h"
#include "local/interpreter.h"

bool dfrt_members_create(dfrt_task* batch) {
  // C++ on a thread can ask nothing about them.
  if (!batch->replica->factory->is_python && batch->replica->channel == NULL) return true;
  dfrt_pool* pool = batch->stage->flow->pool;
  dflow_msg* members = dfrt_msg_create_list(pool, batch->member_count);
  size_t index = 0;
  for (dfrt_task* member = batch->next_member; member != NULL; member = member->next_member) {
    dflow_msg* item = members != NULL ? dfrt_msg_create(pool, DFLOW_MSG_NONE) : NULL;
    if (item == NULL) {
      dfrt_msg_release(members);
      dfrt_fault_set(&batch->fault, DFLOW_E_MEMORY, "memory_limit leaves no room for its batch", NULL);
      return false;
    }
    dfrt_msg_inherit(item, &member->lead->meta, member->lead->extras);
    dfrt_msg_set_item(members, index++, item);
  }
  dfrt_msg_inherit(members, &batch->lead->meta, batch->lead->extras);
  batch->lead = batch->own_lead = members;
  return true;
}

const dflow_msg* dfrt_call_members(const dflow_call* call) {
  const dflow_msg* lead = call->own_lead;
  return lead != NULL && lead->payload.type == DFLOW_MSG_TENSOR_LIST ? lead : NULL;
}

// As the host words a failure: whose exception it is, the user's or one of its own checks'.
static const char* step_of(int32_t fault) { return fault == DFRT_RETURNED_ERROR ? "call" : "bridge"; }

void dfrt_call_fail_member(dflow_call* call, size_t index, dfrt_member_fault fault, dfrt_buffer* cause) {
  dflow_msg* item = dfrt_msg_item(call->own_lead, index);
  if (item->meta.ret_code == 0) {
    item->meta.ret_code = (int32_t)fault;
    item->annex = call->stage->flow->is_in_executor
                      ? dfrt_the_interpreter->pack_cause(call->replica, step_of(fault), cause)
                      : dfrt_buffer_retain(cause);
  }
  dfrt_buffer_release(cause);
}

static size_t count_faults(const dfrt_task* task, bool only_bad_inputs) {
  const dflow_msg* members = dfrt_call_members(task);
  size_t count = 0;
  for (size_t index = 0; members != NULL && index < dfrt_msg_item_count(members); index++) {
    const int32_t fault = dfrt_msg_item(members, index)->meta.ret_code;
    count += only_bad_inputs ? fault == DFRT_BAD_INPUT : fault != 0;
  }
  return count;
}

bool dfrt_members_have_faults(const dfrt_task* task) { return count_faults(task, false) > 0; }

void dfrt_members_adopt(dfrt_task* batch, dflow_msg* members) {
  const bool fits = dfrt_call_members(batch) != NULL && members->payload.type == DFLOW_MSG_TENSOR_LIST &&
                    dfrt_msg_item_count(members) == batch->member_count;
  dfrt_msg_release(fits ? batch->own_lead : members);
  if (fits) batch->lead = batch->own_lead = members;
}

static void fail_member(const dfrt_task* batch, dfrt_task* member, dflow_code code, const char* message,
                        dfrt_buffer* cause) {
  dfrt_failure* failure =
      dfrt_need(batch->stage->flow,
                dfrt_failure_create(code, batch->replica->index, message, dfrt_buffer_retain(cause)));
  if (failure != NULL) {
    failure->has_trans_id = true;
    failure->trans_id = member->lead->meta.trans_id;
    failure->label = dfrt_label_at(member->item.position);
    dfrt_count_failure(batch, member, failure);
  }
  dfrt_task_complete(member, failure);
}

void dfrt_members_conclude(dfrt_task* batch, dfrt_failure* failure, bool may_retry) {
  dfrt_flow* flow = batch->stage->flow;
  const dflow_msg* members = dfrt_call_members(batch);
  // Then the UDF was never called, and the other members lose nothing by going on without the bad ones.
  const bool was_refused = failure != NULL && count_faults(batch, true) > 0;
  // A retry must not cost another executor.
  const bool is_retried = failure != NULL && may_retry && !was_refused && batch->member_count > 1 &&
                          failure->code != DFLOW_E_EXECUTOR_DIED && !batch->is_overdue;
  if (is_retried) {
    failure->has_trans_id = false;
    dfrt_post_failure(flow, DFRT_EVENT_RETRY, dfrt_failure_retain(failure));
  }
  size_t index = 0;
  for (dfrt_task *member = batch->next_member, *next; member != NULL; member = next) {
    next = member->next_member;
    const dflow_msg* item = members != NULL ? dfrt_msg_item(members, index++) : NULL;
    const int32_t fault = item != NULL ? item->meta.ret_code : 0;
    if (failure != NULL || fault != 0) dfrt_task_discard_staged(member);
    if (fault != 0 && !flow->is_stopping) {
      fail_member(batch, member, DFLOW_E_UDF_FAILED, step_of(fault), item->annex);
    } else if (was_refused || is_retried) {
      member->is_alone = is_retried;
      member->replica->retries += is_retried;
      dfrt_task_put_back(member, batch->replica->place);
    } else if (failure != NULL) {
      fail_member(batch, member, failure->code, failure->message, failure->cause);
    } else {
      dfrt_task_complete(member, NULL);
    }
  }
}
