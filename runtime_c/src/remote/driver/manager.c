// The executor manager and its I/O thread, which reads the rings of all of a run's executors and sends them
// their next calls. It runs no user code and never takes the GIL, so executors go on whatever the driver's
// Python is doing.
#include "remote/driver/driver.h"

bool dfrt_manager_create(dfrt_run* run) {
  dfrt_flow* flow = &run->flow;
  dfrt_executor_manager* manager = calloc(1, sizeof *manager);
  dfrt_arena* arena = manager != NULL ? dfrt_arena_create(flow->graph->memory_limit) : NULL;
  if (arena != NULL) dfrt_pool_share(flow->pool, arena);
  dfrt_buffer* block = arena != NULL ? dfrt_arena_take(arena, sizeof(dfrt_doorbell)) : NULL;
  if (block == NULL) {
    free(manager);
    return false;
  }
  *manager = (dfrt_executor_manager){.flow = flow, .arena = arena, .doorbell_block = block};
  run->manager = manager;
  flow->buffering_limit -= flow->buffering_limit / DFRT_MEMORY_RESERVE_DIVISOR;
  return true;
}

int dfrt_arena_descriptor(const dfrt_run* run) { return run->manager->arena->descriptor; }

static bool has_work(const void* argument) {
  const dfrt_executor_manager* manager = argument;
  for (const dfrt_executor* each = atomic_load(&manager->executors); each != NULL; each = each->next) {
    if (dfrt_ring_has_data(&each->memory->ring)) return true;
  }
  return atomic_load(&manager->is_woken) || atomic_load(&manager->released_refs) != NULL;
}

static void io_thread(dfrt_worker* thread) {
  dfrt_run* run = thread->owner;
  dfrt_flow* flow = &run->flow;
  dfrt_executor_manager* manager = run->manager;
  pthread_setname_np(pthread_self(), "dflow-io");
  while (!flow->is_over && !(flow->is_stopping && !dfrt_has_live_replicas(run))) {
    atomic_store_explicit(&manager->is_woken, false, memory_order_relaxed);
    manager->is_driven = true;
    for (dfrt_executor* each = atomic_load(&manager->executors); each != NULL; each = each->next)
      dfrt_shm_poll(each);
    dfrt_manager_drive(run);
    dfrt_remote_refs_flush(manager);
    for (dfrt_executor* each = atomic_load(&manager->executors); each != NULL; each = each->next) {
      if (each->wanted.count > 0) dfrt_shm_grant_leases(each);
    }
    if (flow->is_stopping && !dfrt_has_live_replicas(run)) break;
    // In a halted run dfrt_manager_drive() sets the flag, which would keep this thread spinning.
    if (flow->is_stopping && !flow->is_over) atomic_store(&manager->is_woken, false);
    dfrt_unlock(&flow->lock);
    dfrt_doorbell_await(dfrt_io_doorbell(manager), has_work, manager);
    dfrt_acquire(&flow->lock);
  }
}

bool dfrt_manager_start(dfrt_run* run) {
  return (run->manager->io_thread = dfrt_start_thread(&run->scheduler, DFRT_SERVICE, io_thread, run)) != NULL;
}

void dfrt_manager_note_closing(dfrt_run* run) {
  dfrt_manager_wake(run->manager);
  if (run->flow.is_over) dfrt_remote_refs_flush(run->manager);
}

void dfrt_manager_free(dfrt_run* run) {
  dfrt_executor_manager* manager = run->manager;
  dfrt_forwarded_free(manager);
  for (dfrt_executor* each = manager->executors; each != NULL; each = each->next) dfrt_executor_clear(each);
  dfrt_remote_refs_flush(manager);
  for (dfrt_executor *each = manager->executors, *next; each != NULL; each = next) {
    next = each->next;
    dfrt_arena_give(each->block);
    free(each->leases.entries);
    free(each->channels.entries);
    free(each);
  }
  dfrt_arena_give(manager->doorbell_block);
  free(manager);
}
