#include "local/threads.h"

#include <stdio.h>
#include <string.h>

#include "local/call_api.h"
#include "local/life_cycle.h"
#include "local/origin.h"

static bool find_proc(dfrt_replica* replica, dfrt_processor* processor) {
  const dflow_factory* factory = replica->factory;
  char names[512] = "";
  for (uint32_t index = 0; index < factory->proc_count; index++) {
    const char* name = factory->procs[index].name;
    if (strcmp(name, processor->desc->proc) == 0) {
      processor->proc = &factory->procs[index];
      return true;
    }
    const size_t used = strlen(names);
    snprintf(names + used, sizeof names - used, "%s%s", index > 0 ? ", " : "", name);
  }
  if (factory->kind == DFLOW_SINGLE_FUNC) {
    dfrt_replica_failf(replica, DFLOW_E_LOAD, "%s is a single func, so it has no proc %s", factory->name,
                       processor->desc->proc);
  } else {
    dfrt_replica_failf(replica, DFLOW_E_LOAD, "%s registers no proc %s; it has %s", factory->name,
                       processor->desc->proc, names);
  }
  return false;
}

// The flow itself does a gather or a merge, so those nodes have no code.
static const dflow_factory no_code;

static bool find_factory(dfrt_replica* replica) {
  if (replica->desc->library == NULL) {
    replica->factory = &no_code;
    return true;
  }
  dfrt_load_error error;
  replica->library = dfrt_library_open(replica->desc->library, dfrt_api(), &error);
  if (replica->library != NULL)
    replica->factory = dfrt_library_find(replica->library, replica->desc->factory, &error);
  if (replica->factory == NULL) {
    dfrt_replica_fail(replica, error.code, error.message, NULL);
    return false;
  }
  if (replica->factory->is_python && (dfrt_the_interpreter == NULL || replica->desc->hosts == NULL)) {
    dfrt_replica_fail(replica, DFLOW_E_LOAD, "its library wraps a Python UDF, and it was given none", NULL);
    return false;
  }
  if (replica->processors != NULL && replica->processors->desc->fusion == DFRT_FUSION_FIRST &&
      replica->factory->proc_count < 2) {
    dfrt_replica_fail(replica, DFLOW_E_LOAD, "its library lacks the fused kernel that its graph names", NULL);
    return false;
  }
  DFRT_EACH_PROCESSOR(each, replica) {
    if (!find_proc(replica, each)) return false;
  }
  return true;
}

// Without the lock.
static int32_t create_and_init(dfrt_replica* replica) {
  if (!replica->is_created) {
    if (!find_factory(replica)) return DFLOW_STATUS_FAILED;
    const dflow_factory* factory = replica->factory;
    const int32_t status =
        factory->create != NULL ? factory->create(replica, &replica->self) : DFLOW_STATUS_OK;
    if (status != DFLOW_STATUS_OK) return DFLOW_STATUS_FAILED;
    replica->is_created = true;
  }
  return replica->factory->init != NULL ? replica->factory->init(replica->self) : DFLOW_STATUS_OK;
}

static void load_again(dfrt_timer* timer) { dfrt_replica_load(DFRT_CONTAINER(dfrt_replica, retry, timer)); }

static void load_job(void* argument) {
  dfrt_replica* replica = argument;
  dfrt_flow* flow = replica->flow;
  dfrt_acquire(&flow->lock);
  if (dfrt_replica_is_wanted(replica)) {
    dfrt_replica_set_states(replica, DFRT_INIT_FLOW_FUNC);
    replica->is_on_loader = true;
    dfrt_unlock(&flow->lock);
    dfrt_set_current_replica(replica);
    const int32_t status = create_and_init(replica);
    dfrt_set_current_replica(NULL);
    dfrt_acquire(&flow->lock);
    replica->is_on_loader = false;
    replica->runnable.is_python = replica->factory != NULL && replica->factory->is_python;

    if (replica->fault.code != DFLOW_OK || (status != DFLOW_STATUS_OK && status != DFLOW_STATUS_INIT_AGAIN)) {
      dfrt_replica_fail_start(replica, status);
    } else if (status == DFLOW_STATUS_INIT_AGAIN) {
      dfrt_timer_set(&flow->timers, &replica->retry, dfrt_back_off(&replica->backoff), load_again);
    } else if (dfrt_replica_settle(replica) && replica->own_worker == NULL) {
      dfrt_replica_started(replica);
    }
  }
  replica->is_loading = false;
  if (!dfrt_replica_is_wanted(replica)) dfrt_replica_retire(replica);
  dfrt_unlock(&flow->lock);
}

static void unload_job(void* argument) {
  dfrt_replica* replica = argument;
  dfrt_flow* flow = replica->flow;
  dfrt_acquire(&flow->lock);
  replica->is_on_loader = replica->has_begun_to_close = true;
  dfrt_unlock(&flow->lock);

  dfrt_set_current_replica(replica);
  if (replica->is_created && replica->factory->destroy != NULL) replica->factory->destroy(replica->self);
  dfrt_library_close(replica->library);
  dfrt_set_current_replica(NULL);

  dfrt_acquire(&flow->lock);
  replica->is_on_loader = replica->is_loading = false;
  dfrt_replica_closed(replica);
  dfrt_unlock(&flow->lock);
}

static bool post(dfrt_replica* replica, void (*job)(void*)) {
  replica->job = (dfrt_job){.run = job, .argument = replica, .owner = replica->flow};
  replica->is_loading = dfrt_loader_post(&replica->job);
  return replica->is_loading;
}

bool dfrt_thread_load(dfrt_replica* replica) { return post(replica, load_job); }
bool dfrt_thread_unload(dfrt_replica* replica) {
  return replica->library != NULL && post(replica, unload_job);
}

static int32_t call_on_own_worker(dfrt_replica* replica, dfrt_worker* worker,
                                  int32_t (*step)(dfrt_replica*)) {
  replica->worker = worker;
  dfrt_begin_call(worker, replica, NULL, false);
  const int32_t status = step(replica);
  dfrt_worker_end_call(worker);
  replica->worker = NULL;
  return status;
}

bool dfrt_thread_open(dfrt_replica* replica, dfrt_worker* worker) {
  dfrt_flow* flow = replica->flow;
  int32_t status = DFLOW_STATUS_INIT_AGAIN;
  while (status == DFLOW_STATUS_INIT_AGAIN) {
    if (!dfrt_replica_is_wanted(replica)) return replica->backoff > 0;
    status = replica->factory->attach != NULL ? call_on_own_worker(replica, worker, replica->factory->attach)
                                              : DFLOW_STATUS_OK;
    if (status == DFLOW_STATUS_INIT_AGAIN)
      dfrt_sleep(&worker->signal, &flow->lock, dfrt_back_off(&replica->backoff));
  }
  if (status == DFLOW_STATUS_OK) {
    dfrt_replica_started(replica);
  } else {
    dfrt_replica_fail_start(replica, status);
  }
  return status == DFLOW_STATUS_OK;
}

void dfrt_thread_close(dfrt_replica* replica, dfrt_worker* worker) {
  if (replica->factory->detach == NULL) return;
  const int32_t status = call_on_own_worker(replica, worker, replica->factory->detach);
  if (status == DFLOW_STATUS_OK) return;
  replica->errors++;
  dfrt_post_failure(
      replica->flow, DFRT_EVENT_UNSEEN,
      dfrt_failure_from_fault(&replica->fault, replica->index, DFLOW_E_UDF_FAILED, "close", status));
}

void dfrt_thread_cancel(dfrt_task* task) { dfrt_the_interpreter->abort(task); }

const dfrt_backend dfrt_thread_backend = {
    .load = dfrt_thread_load,
    .open = dfrt_thread_open,
    .close = dfrt_thread_close,
    .unload = dfrt_thread_unload,
    .cancel = dfrt_thread_cancel,
    .dequeue = dfrt_origin_dequeue,
    .send = dfrt_origin_send,
};
