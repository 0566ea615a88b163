#include "local/loader.h"

#include <pthread.h>

#include "base/sync.h"

static struct {
  dfrt_lock lock;
  dfrt_signal signal;
  dfrt_list jobs;
  bool has_thread;
  uintptr_t term;     // the thread's generation. An abandoned thread exits if its job ever returns
  const void* owner;  // of the running job
} loader;

static void* serve(void* term) {
  pthread_setname_np(pthread_self(), "dflow-loader");
  dfrt_acquire(&loader.lock);
  while (loader.term == (uintptr_t)term) {
    loader.owner = NULL;
    dfrt_job* posted = dfrt_list_pop(&loader.jobs);
    if (posted == NULL) {
      dfrt_sleep(&loader.signal, &loader.lock, DFRT_NEVER);
      continue;
    }
    // A copy, since the job may be posted again, or freed, before it returns.
    const dfrt_job job = *posted;
    loader.owner = job.owner;
    dfrt_unlock(&loader.lock);
    job.run(job.argument);
    dfrt_acquire(&loader.lock);
  }
  dfrt_unlock(&loader.lock);
  return NULL;
}

static void start_thread(void) {
  pthread_t thread;
  loader.has_thread = pthread_create(&thread, NULL, serve, (void*)loader.term) == 0;
  if (loader.has_thread) pthread_detach(thread);
}

static void forget_parent(void) { loader = (__typeof__(loader)){0}; }
static void install_fork_handler(void) { pthread_atfork(NULL, NULL, forget_parent); }

bool dfrt_loader_post(dfrt_job* job) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, install_fork_handler);

  dfrt_acquire(&loader.lock);
  if (!loader.has_thread) start_thread();
  const bool is_taken = loader.has_thread;
  if (is_taken) {
    dfrt_list_append(&loader.jobs, job);
    dfrt_notify(&loader.signal);
  }
  dfrt_unlock(&loader.lock);
  return is_taken;
}

void dfrt_loader_abandon(const void* owner) {
  dfrt_acquire(&loader.lock);
  if (loader.owner == owner) {
    loader.term++;
    loader.owner = NULL;
    start_thread();
  }
  dfrt_unlock(&loader.lock);
}
