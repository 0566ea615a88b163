#include "flow/call_handle.h"

#include <sched.h>
#include <stdlib.h>

#include "flow/flow.h"

dfrt_call_handle* dfrt_call_handle_of(dfrt_task* task) {
  if (task->handle == NULL) {
    if ((task->handle = malloc(sizeof *task->handle)) == NULL) return NULL;
    *task->handle = (dfrt_call_handle){.references = 1,
                                       .fork_count = dfrt_fork_count,
                                       .flow = task->stage->flow,
                                       .task = task,
                                       .deadline = DFRT_NEVER};
  }
  atomic_fetch_add_explicit(&task->handle->references, 1, memory_order_relaxed);
  return task->handle;
}

void dfrt_call_handle_release(dfrt_call_handle* handle) {
  if (atomic_fetch_sub_explicit(&handle->references, 1, memory_order_acq_rel) == 1) free(handle);
}

dfrt_task* dfrt_call_handle_enter(dfrt_call_handle* handle) {
  // A forked child has none of the threads that would release the locks.
  if (handle->fork_count != dfrt_fork_count) return NULL;
  // Only the handle's lock keeps the flow from being freed, and the flow's may not be awaited under it.
  for (;; sched_yield()) {
    dfrt_spin_acquire(&handle->lock);
    dfrt_task* task = handle->task;
    const bool is_settled = task == NULL || dfrt_try_acquire(&handle->flow->lock);
    dfrt_spin_unlock(&handle->lock);
    if (is_settled) return task;
  }
}

DFRT_NOINLINE void dfrt_call_handle_detach(dfrt_task* task) {
  dfrt_call_handle* handle = task->handle;
  if (task->is_abandoned || task->is_overdue) handle->is_cancelled = true;
  dfrt_spin_acquire(&handle->lock);
  handle->task = NULL;
  dfrt_spin_unlock(&handle->lock);
  task->handle = NULL;
  dfrt_call_handle_release(handle);
}
