// A node's life: loaded and initialised on the loader, attached to its own thread if it wants one, and closed
// the same way back.
#include <stdio.h>
#include <string.h>

#include "internal.h"

static void set_states(dfrt_replica* replica, dfrt_state state) {
  DFRT_EACH_PROCESSOR(each, replica) each->state = state;
}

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

// Gather and merge are the aligner's work, and have no code.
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
  if (replica->factory->is_python && (dfrt_get_interpreter() == NULL || replica->desc->hosts == NULL)) {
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

static void fail_start(dfrt_replica* replica, int32_t status) {
  const dflow_code code = replica->fault.code;
  const bool names_the_cause = code == DFLOW_E_TYPE || code == DFLOW_E_OPTION || code == DFLOW_E_VERSION ||
                               code == DFLOW_E_LOAD || code == DFLOW_E_MEMORY ||
                               code >= DFLOW_E_PLUGIN_MISSING;
  if (code != DFLOW_OK && !names_the_cause) replica->fault.code = DFLOW_E_INIT_FAILED;
  replica->errors++;
  set_states(replica, DFRT_PROC_ERROR);
  dfrt_replica_set_fail(replica->set, dfrt_failure_from_fault(replica, DFLOW_E_INIT_FAILED, "Init", status));
}

static void finish_start(dfrt_replica* replica) {
  DFRT_EACH_PROCESSOR(each, replica) { dfrt_processor_rest(each); }
  dfrt_run* run = replica->run;
  if (--replica->set->starting_count > 0) return;
  if (run->has_started) {
    dfrt_notify(&run->life_signal);
  } else if (--run->starting_sets == 0) {
    dfrt_run_begin(run);
  }
}

// Only its library knows that a C++ proc takes queues.
static bool settle_kinds(dfrt_replica* replica) {
  const dfrt_node_desc* desc = replica->desc;
  DFRT_EACH_PROCESSOR(each, replica) {
    const bool takes_queues = each->proc != NULL && each->proc->takes_queues;
    if (takes_queues && replica->run->has_started) {
      dfrt_replica_failf(replica, DFLOW_E_OPTION, "%s takes queues, so it cannot replace other code",
                         each->desc->proc);
      return false;
    }
    if (takes_queues) each->stage->kind = DFRT_QUEUE;
    if (dfrt_is_origin(each->stage) &&
        (desc->replicas > 1 || desc->batch_size > 0 || desc->align_max_cache > 0)) {
      dfrt_replica_failf(replica, DFLOW_E_OPTION,
                         "%s is a source or takes queues, so it can have no replicas, batch or align",
                         each->desc->proc);
      return false;
    }
  }
  return true;
}

// A queue proc waits inside its call. The first does so on the node's own worker, which runs the plain procs
// meanwhile. One thread cannot wait in two, so each further one has a thread to itself.
static bool start_own_workers(dfrt_replica* replica) {
  bool needs_one =
           replica->factory->attach != NULL || replica->channel != NULL || replica->run->is_in_executor,
       is_taken = false;
  DFRT_EACH_PROCESSOR(each, replica) { needs_one |= each->stage->kind == DFRT_QUEUE; }
  if (needs_one && replica->own_worker == NULL &&
      (replica->own_worker = dfrt_start_worker(replica->run, replica)) == NULL)
    return false;
  DFRT_EACH_PROCESSOR(each, replica) {
    const bool takes_queues = each->stage->kind == DFRT_QUEUE;
    each->own_worker =
        takes_queues && is_taken ? dfrt_start_worker(replica->run, replica) : replica->own_worker;
    if (needs_one && each->own_worker == NULL) return false;
    is_taken |= takes_queues;
  }
  return true;
}

// Once its procs are known. False if it has failed its start.
static bool settle(dfrt_replica* replica) {
  if (settle_kinds(replica) && dfrt_replica_is_wanted(replica) && !start_own_workers(replica))
    dfrt_replica_fail(replica, DFLOW_E_MEMORY, "the system has no thread for it", NULL);
  const bool is_settled = replica->fault.code == DFLOW_OK;
  if (!is_settled) fail_start(replica, DFLOW_STATUS_FAILED);
  return is_settled;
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

static void load_job(void* argument) {
  dfrt_replica* replica = argument;
  dfrt_run* run = replica->run;
  dfrt_acquire(&run->lock);
  if (dfrt_replica_is_wanted(replica)) {
    set_states(replica, DFRT_INIT_FLOW_FUNC);
    replica->is_on_loader = true;
    dfrt_unlock(&run->lock);
    dfrt_set_current_replica(replica);
    const int32_t status = create_and_init(replica);
    dfrt_set_current_replica(NULL);
    dfrt_acquire(&run->lock);
    replica->is_on_loader = false;

    if (replica->fault.code != DFLOW_OK || (status != DFLOW_STATUS_OK && status != DFLOW_STATUS_INIT_AGAIN)) {
      fail_start(replica, status);
    } else if (status == DFLOW_STATUS_INIT_AGAIN) {
      replica->retry_at = dfrt_back_off(&replica->backoff);
      dfrt_arm_timer(run, replica->retry_at);
    } else if (settle(replica) && replica->own_worker == NULL) {
      finish_start(replica);
    }
  }
  replica->is_loading = false;
  if (!dfrt_replica_is_wanted(replica)) dfrt_replica_retire(replica);
  dfrt_unlock(&run->lock);
}

static void count_closed(dfrt_replica* replica) {
  if (replica->fault.code != DFLOW_OK) {
    dfrt_post_failure(replica->run, DFRT_EVENT_UNSEEN, dfrt_failure_from_fault(replica, DFLOW_OK, "", 0));
  }
  replica->run->live_replicas--;
  if (--replica->set->live_count == 0) dfrt_notify(&replica->run->life_signal);
  if (replica->run->live_replicas == 0 && replica->run->manager != NULL)
    dfrt_manager_wake(replica->run->manager);
}

static void unload_job(void* argument) {
  dfrt_replica* replica = argument;
  dfrt_run* run = replica->run;
  dfrt_acquire(&run->lock);
  replica->is_on_loader = replica->has_begun_to_close = true;
  dfrt_unlock(&run->lock);

  dfrt_set_current_replica(replica);
  if (replica->is_created && replica->factory->destroy != NULL) replica->factory->destroy(replica->self);
  dfrt_library_close(replica->library);
  dfrt_set_current_replica(NULL);

  dfrt_acquire(&run->lock);
  replica->is_on_loader = replica->is_loading = false;
  count_closed(replica);
  dfrt_unlock(&run->lock);
}

static bool post(dfrt_replica* replica, void (*job)(void*)) {
  replica->job = (dfrt_job){.run = job, .argument = replica, .owner = replica->run};
  replica->is_loading = dfrt_loader_post(&replica->job);
  return replica->is_loading;
}

void dfrt_replica_load(dfrt_replica* replica) {
  replica->retry_at = DFRT_NEVER;
  if (!dfrt_replica_is_wanted(replica)) return;
  if (replica->channel != NULL) {
    replica->factory = &dfrt_proxy_factory;
    replica->own_worker = dfrt_start_worker(replica->run, replica);
  }
  if (replica->channel != NULL ? replica->own_worker == NULL : !post(replica, load_job))
    dfrt_run_fail_for_memory(replica->run);
}

void dfrt_replica_retire(dfrt_replica* replica) {
  if (replica->is_retired || replica->is_loading || replica->worker != NULL || replica->own_worker_count > 0)
    return;
  replica->is_retired = true;
  DFRT_EACH_PROCESSOR(each, replica) {
    dfrt_processor_clear(each);
    // Its tasks are shared with the other replicas.
    bool is_last = true;
    for (uint32_t place = 0; place < each->stage->replica_count; place++)
      is_last &= each->stage->replicas[place].is_retired;
    if (is_last) dfrt_stage_clear(each->stage);
  }
  if (replica->library == NULL || !post(replica, unload_job)) count_closed(replica);
}

static int32_t call_on_own_worker(dfrt_replica* replica, dfrt_worker* worker,
                                  int32_t (*step)(dfrt_replica*)) {
  replica->worker = worker;
  dfrt_worker_begin_call(worker, replica, NULL, false);
  const int32_t status = step(replica);
  dfrt_worker_end_call(worker);
  replica->worker = NULL;
  return status;
}

static void attach_to_executor(dfrt_replica* replica, dfrt_worker* worker) {
  set_states(replica, DFRT_INIT_FLOW_FUNC);
  replica->worker = worker;
  const bool is_open = dfrt_proxy_open(replica);
  replica->worker = NULL;
  if (replica->fault.code != DFLOW_OK) {
    fail_start(replica, DFLOW_STATUS_FAILED);
  } else if (is_open && settle(replica)) {
    finish_start(replica);
  }
}

bool dfrt_replica_attach(dfrt_replica* replica, dfrt_worker* worker) {
  dfrt_run* run = replica->run;
  if (replica->channel != NULL) {
    attach_to_executor(replica, worker);
    return true;
  }
  int32_t status = DFLOW_STATUS_INIT_AGAIN;
  while (status == DFLOW_STATUS_INIT_AGAIN) {
    if (!dfrt_replica_is_wanted(replica)) return replica->backoff > 0;
    status = replica->factory->attach != NULL ? call_on_own_worker(replica, worker, replica->factory->attach)
                                              : DFLOW_STATUS_OK;
    if (status == DFLOW_STATUS_INIT_AGAIN)
      dfrt_sleep(&worker->signal, &run->lock, dfrt_back_off(&replica->backoff));
  }
  if (status == DFLOW_STATUS_OK) {
    finish_start(replica);
  } else {
    fail_start(replica, status);
  }
  return status == DFLOW_STATUS_OK;
}

void dfrt_replica_detach(dfrt_replica* replica, dfrt_worker* worker) {
  replica->has_begun_to_close = true;
  if (replica->channel != NULL) {
    replica->worker = worker;
    dfrt_proxy_close(replica);
    replica->worker = NULL;
  }
  if (replica->factory->detach == NULL) return;
  const int32_t status = call_on_own_worker(replica, worker, replica->factory->detach);
  if (status == DFLOW_STATUS_OK) return;
  replica->errors++;
  dfrt_post_failure(replica->run, DFRT_EVENT_UNSEEN,
                    dfrt_failure_from_fault(replica, DFLOW_E_UDF_FAILED, "close", status));
}

bool dfrt_replica_has_begun_to_close(const dfrt_replica* replica) {
  return replica->has_begun_to_close &&
         (replica->channel == NULL || dfrt_channel_has_begun_to_close(replica->channel));
}

dfrt_processor* dfrt_replica_next_processor(const dfrt_replica* replica, const dfrt_worker* worker) {
  dfrt_processor* first = replica->processors;
  if (first != NULL && first->next_of_node == NULL) return dfrt_processor_has_work(first) ? first : NULL;

  // The oldest transaction, and in it the order in which the graph calls the procs. Sources take turns.
  dfrt_processor* chosen = NULL;
  uint64_t oldest = 0;
  for (dfrt_processor* each = first; each != NULL; each = each->next_of_node) {
    if ((each->own_worker != NULL && each->own_worker != worker) || !dfrt_processor_has_work(each)) continue;
    const uint64_t urgency = dfrt_processor_urgency(each);
    if (chosen == NULL || urgency < oldest) {
      oldest = urgency;
      chosen = each;
    }
  }
  return chosen;
}
