// A node's life: loaded and initialised on the loader, attached to its own thread if it wants one, and closed
// the same way back.
#include <stdio.h>
#include <string.h>

#include "internal.h"

static void set_states(dflow_node* node, dfrt_state state) {
  DFRT_EACH_PROCESSOR(each, node) each->state = state;
}

static bool find_proc(dflow_node* node, dfrt_processor* processor) {
  const dflow_factory* factory = node->factory;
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
    dfrt_node_failf(node, DFLOW_E_LOAD, "%s is a single func, so it has no proc %s", factory->name,
                    processor->desc->proc);
  } else {
    dfrt_node_failf(node, DFLOW_E_LOAD, "%s registers no proc %s; it has %s", factory->name,
                    processor->desc->proc, names);
  }
  return false;
}

// Gather and merge are the aligner's work, and have no code.
static const dflow_factory no_code;

static bool find_factory(dflow_node* node) {
  if (node->desc->library == NULL) {
    node->factory = &no_code;
    return true;
  }
  dfrt_load_error error;
  node->library = dfrt_library_open(node->desc->library, dfrt_api(), &error);
  if (node->library != NULL) node->factory = dfrt_library_find(node->library, node->desc->factory, &error);
  if (node->factory == NULL) {
    dfrt_node_fail(node, error.code, error.message, NULL);
    return false;
  }
  if (node->factory->is_python && (dfrt_get_interpreter() == NULL || node->desc->hosts == NULL)) {
    dfrt_node_fail(node, DFLOW_E_LOAD, "its library wraps a Python UDF, and it was given none", NULL);
    return false;
  }
  if (node->processors != NULL && node->processors->desc->fusion == DFRT_FUSION_FIRST &&
      node->factory->proc_count < 2) {
    dfrt_node_fail(node, DFLOW_E_LOAD, "its library lacks the fused kernel that its graph names", NULL);
    return false;
  }
  DFRT_EACH_PROCESSOR(each, node) {
    if (!find_proc(node, each)) return false;
  }
  return true;
}

static void fail_start(dflow_node* node, int32_t status) {
  const dflow_code code = node->fault.code;
  const bool names_the_cause = code == DFLOW_E_TYPE || code == DFLOW_E_OPTION || code == DFLOW_E_VERSION ||
                               code == DFLOW_E_LOAD || code == DFLOW_E_MEMORY ||
                               code >= DFLOW_E_PLUGIN_MISSING;
  if (code != DFLOW_OK && !names_the_cause) node->fault.code = DFLOW_E_INIT_FAILED;
  node->errors++;
  set_states(node, DFRT_PROC_ERROR);
  dfrt_team_fail(node->team, dfrt_failure_from_fault(node, DFLOW_E_INIT_FAILED, "Init", status));
}

static void finish_start(dflow_node* node) {
  DFRT_EACH_PROCESSOR(each, node) { dfrt_processor_rest(each); }
  dfrt_run* run = node->run;
  if (--node->team->starting_count > 0) return;
  if (run->has_started) {
    dfrt_notify(&run->life_signal);
  } else if (--run->starting_teams == 0) {
    dfrt_run_begin(run);
  }
}

// Only its library knows that a C++ proc takes queues.
static bool settle_kinds(dflow_node* node) {
  const dfrt_node_desc* desc = node->desc;
  DFRT_EACH_PROCESSOR(each, node) {
    const bool takes_queues = each->proc != NULL && each->proc->takes_queues;
    if (takes_queues && node->run->has_started) {
      dfrt_node_failf(node, DFLOW_E_OPTION, "%s takes queues, so it cannot replace other code",
                      each->desc->proc);
      return false;
    }
    if (takes_queues) each->stage->kind = DFRT_QUEUE;
    if (dfrt_is_origin(each->stage) &&
        (desc->replicas > 1 || desc->batch_size > 0 || desc->align_max_cache > 0)) {
      dfrt_node_failf(node, DFLOW_E_OPTION,
                      "%s is a source or takes queues, so it can have no replicas, batch or align",
                      each->desc->proc);
      return false;
    }
  }
  return true;
}

// A queue proc waits inside its call. The first does so on the node's own worker, which runs the plain procs
// meanwhile. One thread cannot wait in two, so each further one has a thread to itself.
static bool start_own_workers(dflow_node* node) {
  bool needs_one = node->factory->attach != NULL || node->channel != NULL || node->run->is_guest,
       is_taken = false;
  DFRT_EACH_PROCESSOR(each, node) { needs_one |= each->stage->kind == DFRT_QUEUE; }
  if (needs_one && node->own_worker == NULL &&
      (node->own_worker = dfrt_start_worker(node->run, node)) == NULL)
    return false;
  DFRT_EACH_PROCESSOR(each, node) {
    const bool takes_queues = each->stage->kind == DFRT_QUEUE;
    each->own_worker = takes_queues && is_taken ? dfrt_start_worker(node->run, node) : node->own_worker;
    if (needs_one && each->own_worker == NULL) return false;
    is_taken |= takes_queues;
  }
  return true;
}

// Once its procs are known. False if it has failed its start.
static bool settle(dflow_node* node) {
  if (settle_kinds(node) && dfrt_node_is_wanted(node) && !start_own_workers(node))
    dfrt_node_fail(node, DFLOW_E_MEMORY, "the system has no thread for it", NULL);
  const bool is_settled = node->fault.code == DFLOW_OK;
  if (!is_settled) fail_start(node, DFLOW_STATUS_FAILED);
  return is_settled;
}

// Without the lock.
static int32_t create_and_init(dflow_node* node) {
  if (!node->is_created) {
    if (!find_factory(node)) return DFLOW_STATUS_FAILED;
    const dflow_factory* factory = node->factory;
    const int32_t status = factory->create != NULL ? factory->create(node, &node->self) : DFLOW_STATUS_OK;
    if (status != DFLOW_STATUS_OK) return DFLOW_STATUS_FAILED;
    node->is_created = true;
  }
  return node->factory->init != NULL ? node->factory->init(node->self) : DFLOW_STATUS_OK;
}

static void load_job(void* argument) {
  dflow_node* node = argument;
  dfrt_run* run = node->run;
  dfrt_acquire(&run->lock);
  if (dfrt_node_is_wanted(node)) {
    set_states(node, DFRT_INIT_FLOW_FUNC);
    node->is_on_loader = true;
    dfrt_unlock(&run->lock);
    dfrt_set_current_node(node);
    const int32_t status = create_and_init(node);
    dfrt_set_current_node(NULL);
    dfrt_acquire(&run->lock);
    node->is_on_loader = false;

    if (node->fault.code != DFLOW_OK || (status != DFLOW_STATUS_OK && status != DFLOW_STATUS_INIT_AGAIN)) {
      fail_start(node, status);
    } else if (status == DFLOW_STATUS_INIT_AGAIN) {
      node->retry_at = dfrt_back_off(&node->backoff);
      dfrt_arm_timer(run, node->retry_at);
    } else if (settle(node) && node->own_worker == NULL) {
      finish_start(node);
    }
  }
  node->is_loading = false;
  if (!dfrt_node_is_wanted(node)) dfrt_node_retire(node);
  dfrt_unlock(&run->lock);
}

static void count_closed(dflow_node* node) {
  if (node->fault.code != DFLOW_OK) {
    dfrt_post_failure(node->run, DFRT_EVENT_UNSEEN, dfrt_failure_from_fault(node, DFLOW_OK, "", 0));
  }
  node->run->live_nodes--;
  if (--node->team->live_count == 0) dfrt_notify(&node->run->life_signal);
  if (node->run->live_nodes == 0 && node->run->hub != NULL) dfrt_hub_wake(node->run->hub);
}

static void unload_job(void* argument) {
  dflow_node* node = argument;
  dfrt_run* run = node->run;
  dfrt_acquire(&run->lock);
  node->is_on_loader = node->has_begun_to_close = true;
  dfrt_unlock(&run->lock);

  dfrt_set_current_node(node);
  if (node->is_created && node->factory->destroy != NULL) node->factory->destroy(node->self);
  dfrt_library_close(node->library);
  dfrt_set_current_node(NULL);

  dfrt_acquire(&run->lock);
  node->is_on_loader = node->is_loading = false;
  count_closed(node);
  dfrt_unlock(&run->lock);
}

static bool post(dflow_node* node, void (*job)(void*)) {
  node->job = (dfrt_job){.run = job, .argument = node, .owner = node->run};
  node->is_loading = dfrt_loader_post(&node->job);
  return node->is_loading;
}

void dfrt_node_load(dflow_node* node) {
  node->retry_at = DFRT_NEVER;
  if (!dfrt_node_is_wanted(node)) return;
  if (node->channel != NULL) {
    node->factory = &dfrt_proxy_factory;
    node->own_worker = dfrt_start_worker(node->run, node);
  }
  if (node->channel != NULL ? node->own_worker == NULL : !post(node, load_job))
    dfrt_run_fail_for_memory(node->run);
}

void dfrt_node_retire(dflow_node* node) {
  if (node->is_retired || node->is_loading || node->worker != NULL || node->own_worker_count > 0) return;
  node->is_retired = true;
  DFRT_EACH_PROCESSOR(each, node) {
    dfrt_processor_clear(each);
    // Its tasks are shared with the other replicas.
    bool is_last = true;
    for (uint32_t replica = 0; replica < each->stage->replica_count; replica++)
      is_last &= each->stage->nodes[replica].is_retired;
    if (is_last) dfrt_stage_clear(each->stage);
  }
  if (node->library == NULL || !post(node, unload_job)) count_closed(node);
}

static int32_t call_on_own_worker(dflow_node* node, dfrt_worker* worker, int32_t (*step)(dflow_node*)) {
  node->worker = worker;
  dfrt_worker_begin_call(worker, node, NULL, false);
  const int32_t status = step(node);
  dfrt_worker_end_call(worker);
  node->worker = NULL;
  return status;
}

static void attach_to_executor(dflow_node* node, dfrt_worker* worker) {
  set_states(node, DFRT_INIT_FLOW_FUNC);
  node->worker = worker;
  const bool is_open = dfrt_proxy_open(node);
  node->worker = NULL;
  if (node->fault.code != DFLOW_OK) {
    fail_start(node, DFLOW_STATUS_FAILED);
  } else if (is_open && settle(node)) {
    finish_start(node);
  }
}

bool dfrt_node_attach(dflow_node* node, dfrt_worker* worker) {
  dfrt_run* run = node->run;
  if (node->channel != NULL) {
    attach_to_executor(node, worker);
    return true;
  }
  int32_t status = DFLOW_STATUS_INIT_AGAIN;
  while (status == DFLOW_STATUS_INIT_AGAIN) {
    if (!dfrt_node_is_wanted(node)) return node->backoff > 0;
    status = node->factory->attach != NULL ? call_on_own_worker(node, worker, node->factory->attach)
                                           : DFLOW_STATUS_OK;
    if (status == DFLOW_STATUS_INIT_AGAIN)
      dfrt_sleep(&worker->signal, &run->lock, dfrt_back_off(&node->backoff));
  }
  if (status == DFLOW_STATUS_OK) {
    finish_start(node);
  } else {
    fail_start(node, status);
  }
  return status == DFLOW_STATUS_OK;
}

void dfrt_node_detach(dflow_node* node, dfrt_worker* worker) {
  node->has_begun_to_close = true;
  if (node->channel != NULL) {
    node->worker = worker;
    dfrt_proxy_close(node);
    node->worker = NULL;
  }
  if (node->factory->detach == NULL) return;
  const int32_t status = call_on_own_worker(node, worker, node->factory->detach);
  if (status == DFLOW_STATUS_OK) return;
  node->errors++;
  dfrt_post_failure(node->run, DFRT_EVENT_UNSEEN,
                    dfrt_failure_from_fault(node, DFLOW_E_UDF_FAILED, "close", status));
}

bool dfrt_node_has_begun_to_close(const dflow_node* node) {
  return node->has_begun_to_close &&
         (node->channel == NULL || dfrt_channel_has_begun_to_close(node->channel));
}

dfrt_processor* dfrt_node_next_processor(const dflow_node* node, const dfrt_worker* worker) {
  dfrt_processor* first = node->processors;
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
