// The executor manager and its I/O thread, which reads the rings of all of a run's executors and sends them
// their next calls. It runs no user code and never takes the GIL, so executors go on whatever the driver's
// Python is doing.
#include "remote/driver/driver.h"

bool dfrt_manager_create(dfrt_run* run) {
  dfrt_executor_manager* manager = calloc(1, sizeof *manager);
  dfrt_arena* arena = manager != NULL ? dfrt_arena_create(run->graph->memory_limit) : NULL;
  if (arena != NULL) dfrt_pool_share(run->pool, arena);
  dfrt_buffer* block = arena != NULL ? dfrt_arena_take(arena, sizeof(dfrt_doorbell)) : NULL;
  if (block == NULL) {
    free(manager);
    return false;
  }
  *manager =
      (dfrt_executor_manager){.run = run, .arena = arena, .doorbell_block = block, .io_thread.run = run};
  run->manager = manager;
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

static void* io_thread(void* argument) {
  dfrt_executor_manager* manager = argument;
  dfrt_run* run = manager->run;
  pthread_setname_np(pthread_self(), "dflow-io");
  dfrt_acquire(&run->lock);
  while (!run->is_over && !(run->is_stopping && run->live_replicas == 0)) {
    atomic_store_explicit(&manager->is_woken, false, memory_order_relaxed);
    manager->is_driven = true;
    for (dfrt_executor* each = atomic_load(&manager->executors); each != NULL; each = each->next)
      dfrt_shm_poll(each);
    dfrt_manager_drive(manager);
    dfrt_remote_refs_flush(manager);
    for (dfrt_executor* each = atomic_load(&manager->executors); each != NULL; each = each->next) {
      if (each->wanted.count > 0) dfrt_shm_grant_leases(each);
    }
    if (run->is_stopping && run->live_replicas == 0) break;
    // In a halted run dfrt_manager_drive() sets the flag, which would keep this thread spinning.
    if (run->is_stopping && !run->is_over) atomic_store(&manager->is_woken, false);
    dfrt_unlock(&run->lock);
    dfrt_doorbell_await(dfrt_io_doorbell(manager), has_work, manager);
    dfrt_acquire(&run->lock);
  }
  if (--run->live_threads == 0) dfrt_notify(&run->life_signal);
  dfrt_unlock(&run->lock);
  return NULL;
}

bool dfrt_manager_start(dfrt_executor_manager* manager) {
  manager->has_thread = pthread_create(&manager->io_thread.thread, NULL, io_thread, manager) == 0;
  manager->run->live_threads += manager->has_thread;
  return manager->has_thread;
}

void dfrt_manager_end(dfrt_executor_manager* manager, int (*let_go)(pthread_t)) {
  dfrt_manager_wake(manager);
  if (manager->has_thread) let_go(manager->io_thread.thread);
  dfrt_remote_refs_flush(manager);
}

void dfrt_manager_free(dfrt_executor_manager* manager) {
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
