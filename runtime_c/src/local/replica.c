#include "local/replica.h"

#include "local/call_api.h"

static _Thread_local dfrt_replica* on_loader;
static _Thread_local dfrt_copies* copies_on_loader;

void dfrt_set_current_replica(dfrt_replica* replica) {
  on_loader = replica;
  copies_on_loader = replica != NULL ? &replica->timings->copies : NULL;
  dfrt_count_thread_copies_in(&copies_on_loader);
}

dflow_node* dfrt_current_node(void) {
  const dfrt_worker* worker = dfrt_current_worker();
  return worker != NULL ? (dfrt_replica*)worker->calling : on_loader;
}

dflow_call* dfrt_current_call(void) {
  const dfrt_worker* worker = dfrt_current_worker();
  return worker != NULL ? worker->task : NULL;
}

void dfrt_begin_call(dfrt_worker* worker, dfrt_replica* replica, dfrt_task* task, bool is_quick) {
  worker->task = task;
  worker->copies = &replica->timings->copies;
  dfrt_worker_begin_call(worker, &replica->runnable, is_quick);
  if (replica->runnable.is_python) {
    dfrt_worker_enter_python(worker, is_quick);
  } else if (!replica->is_pipelined) {
    dfrt_worker_leave_python(worker);
  }
}

dfrt_fault* dfrt_current_fault(dfrt_replica* replica) {
  dfrt_task* task = dfrt_current_call();
  return task != NULL && task->replica == replica ? &task->fault : &replica->fault;
}

void dfrt_replica_fail(dfrt_replica* replica, dflow_code code, const char* message, dfrt_buffer* cause) {
  dfrt_fault_set(dfrt_current_fault(replica), code, message, cause);
}

void dfrt_task_adopt_fault(dfrt_task* task) {
  dfrt_fault* stray = &task->replica->fault;
  if (stray->code == DFLOW_OK) return;
  dfrt_fault_set(&task->fault, stray->code, stray->message, dfrt_buffer_retain(stray->cause));
  dfrt_fault_clear(stray);
}
