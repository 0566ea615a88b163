#include "local/cancellation.h"

#include "local/replica.h"

// In an executor the flow has no transactions, so the backend knows what the driver has said of them.
static bool is_cancelled(dfrt_task* task) {
  const dfrt_backend* backend = task->replica->backend;
  return backend->is_cancelled != NULL ? task->is_overdue || backend->is_cancelled(task)
                                       : dfrt_task_is_cancelled(task);
}

static int64_t deadline_of(dfrt_task* task) {
  const dfrt_backend* backend = task->replica->backend;
  const int64_t callers =
      backend->caller_deadline != NULL ? backend->caller_deadline(task) : dfrt_task_caller_deadline(task);
  const int64_t own = task->timeout.deadline;
  return own != 0 && own < callers ? own : callers;
}

bool dfrt_call_is_cancelled(dflow_call* call) {
  dfrt_flow* flow = call->stage->flow;
  dfrt_acquire(&flow->lock);
  const bool answer = is_cancelled(call);
  dfrt_unlock(&flow->lock);
  return answer;
}

static void refresh(dfrt_call_handle* handle) {
  dfrt_task* task = dfrt_call_handle_enter(handle);
  if (task == NULL) return;
  // A task that has been completed keeps its handle until its outputs are published.
  if (task->phase == DFRT_RUNNING) {
    if (is_cancelled(task)) handle->is_cancelled = true;
    handle->deadline = deadline_of(task);
  }
  dfrt_unlock(&handle->flow->lock);
}

bool dfrt_handle_is_cancelled(dfrt_call_handle* handle) {
  refresh(handle);
  return handle->is_cancelled;
}

int64_t dfrt_handle_deadline(dfrt_call_handle* handle) {
  refresh(handle);
  return handle->deadline;
}

bool dfrt_handle_cancel_earlier(dfrt_call_handle* handle, uint32_t member) {
  dfrt_task* task = dfrt_call_handle_enter(handle);
  if (task == NULL) return false;
  const bool is_possible = task->phase == DFRT_RUNNING && !dfrt_is_origin(task->stage);
  if (is_possible) {
    const dfrt_backend* backend = task->replica->backend;
    (backend->cancel_earlier != NULL ? backend->cancel_earlier : dfrt_task_cancel_earlier)(task, member);
  }
  dfrt_unlock(&handle->flow->lock);
  return is_possible;
}
