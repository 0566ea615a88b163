// The pump: one thread that hears all executors of a run, and sends each its next calls.
//
// It runs no user code and never takes the GIL, so executors go on whatever the driver's Python is doing.
#include "remote/driver/chain.h"

bool dfrt_hub_create(dfrt_run* run) {
  dfrt_hub* hub = calloc(1, sizeof *hub);
  dfrt_arena* arena = hub != NULL ? dfrt_arena_create(run->graph->memory_limit) : NULL;
  if (arena != NULL) dfrt_pool_share(run->pool, arena);
  dfrt_buffer* block = arena != NULL ? dfrt_arena_take(arena, sizeof(dfrt_bell)) : NULL;
  if (block == NULL) {
    free(hub);
    return false;
  }
  *hub = (dfrt_hub){.run = run, .arena = arena, .bell_block = block, .pump.run = run};
  run->hub = hub;
  return true;
}

int dfrt_arena_descriptor(const dfrt_run* run) { return run->hub->arena->descriptor; }
dfrt_list* dfrt_hub_ready(dfrt_hub* hub) { return &hub->ready; }

void dfrt_hub_wake(dfrt_hub* hub) {
  if (hub->is_driven) return;
  atomic_store(&hub->is_woken, true);
  dfrt_bell_ring(dfrt_pump_bell(hub));
}

static void take_steps(dfrt_hub* hub) {
  for (dflow_node* node; !hub->run->is_stopping && (node = dfrt_list_pop(&hub->ready)) != NULL;) {
    node->is_scheduled = false;
    if (node->worker == NULL) dfrt_worker_step(&hub->pump, node->processors);
  }
}

void dfrt_hub_drive(dfrt_hub* hub) {
  hub->is_driven = true;
  take_steps(hub);
  hub->is_driven = false;
  if (hub->run->is_stopping) dfrt_hub_wake(hub);
}

static void forget_objects(dfrt_hub* hub) {
  if (atomic_load_explicit(&hub->forgotten, memory_order_relaxed) == NULL) return;
  for (dfrt_buffer *buffer = atomic_exchange(&hub->forgotten, NULL), *next; buffer != NULL; buffer = next) {
    next = buffer->next;
    dfrt_executor_forget(buffer);
  }
}

static bool has_news(const void* argument) {
  const dfrt_hub* hub = argument;
  for (const dfrt_executor* each = atomic_load(&hub->executors); each != NULL; each = each->next) {
    if (dfrt_ring_has_news(&each->memory->ring)) return true;
  }
  return atomic_load(&hub->is_woken) || atomic_load(&hub->forgotten) != NULL;
}

static void* pump(void* argument) {
  dfrt_hub* hub = argument;
  dfrt_run* run = hub->run;
  pthread_setname_np(pthread_self(), "dflow-pump");
  dfrt_acquire(&run->lock);
  while (!run->is_over && !(run->is_stopping && run->live_nodes == 0)) {
    atomic_store_explicit(&hub->is_woken, false, memory_order_relaxed);
    hub->is_driven = true;
    for (dfrt_executor* each = atomic_load(&hub->executors); each != NULL; each = each->next)
      dfrt_executor_listen(each);
    dfrt_hub_drive(hub);
    forget_objects(hub);
    for (dfrt_executor* each = atomic_load(&hub->executors); each != NULL; each = each->next) {
      if (each->wanted.count > 0) dfrt_executor_lend(each);
    }
    if (run->is_stopping && run->live_nodes == 0) break;
    // A stop that it made itself must not keep it awake.
    if (run->is_stopping && !run->is_over) atomic_store(&hub->is_woken, false);
    dfrt_unlock(&run->lock);
    dfrt_bell_await(dfrt_pump_bell(hub), has_news, hub, dfrt_spin_time());
    dfrt_acquire(&run->lock);
  }
  if (--run->live_threads == 0) dfrt_notify(&run->life_signal);
  dfrt_unlock(&run->lock);
  return NULL;
}

bool dfrt_hub_start(dfrt_hub* hub) {
  hub->has_thread = pthread_create(&hub->pump.thread, NULL, pump, hub) == 0;
  hub->run->live_threads += hub->has_thread;
  return hub->has_thread;
}

void dfrt_hub_end(dfrt_hub* hub, int (*let_go)(pthread_t)) {
  dfrt_hub_wake(hub);
  if (hub->has_thread) let_go(hub->pump.thread);
  forget_objects(hub);
}

void dfrt_hub_free(dfrt_hub* hub) {
  dfrt_trips_free(hub);
  for (dfrt_executor* each = hub->executors; each != NULL; each = each->next) dfrt_executor_clear(each);
  forget_objects(hub);
  for (dfrt_executor *each = hub->executors, *next; each != NULL; each = next) {
    next = each->next;
    dfrt_arena_give(each->block);
    free(each->loans.entries);
    free(each->channels.entries);
    free(each);
  }
  dfrt_arena_give(hub->bell_block);
  free(hub);
}
