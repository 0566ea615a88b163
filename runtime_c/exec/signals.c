// A signal that would end the program stops the run first, so that its nodes are closed.
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "exec.h"

#define CLOSE_SECONDS 5

static atomic_int received;
static sem_t wake_watcher;
static pthread_t watcher;

static void note_signal(int number) {
  int none = 0;
  atomic_compare_exchange_strong(&received, &none, number);
  sem_post(&wake_watcher);
}

static void die_if_signalled(void) {
  if (received == 0) return;
  signal(received, SIG_DFL);
  raise(received);
  // The first process of a container ignores a signal that it has no handler for.
  _exit(128 + received);
}

static void* watch(void* run) {
  while (sem_wait(&wake_watcher) != 0) continue;
  if (received == 0) return NULL;
  dfrt_run_stop(run);
  // The main thread ends the program as soon as the nodes are closed.
  for (struct timespec left = {.tv_sec = CLOSE_SECONDS}; nanosleep(&left, &left) != 0;) continue;
  fprintf(stderr, "dflow-exec was still busy %d s after the signal, and ends now\n", CLOSE_SECONDS);
  die_if_signalled();
  return NULL;
}

void dfex_catch_signals(void) {
  sem_init(&wake_watcher, 0, 0);
  static const int numbers[] = {SIGINT, SIGTERM, SIGHUP, SIGPIPE};
  for (size_t index = 0; index < sizeof numbers / sizeof *numbers; index++) {
    // A second Ctrl-C ends the program at once. One that is ignored, as under nohup, stays so.
    struct sigaction action = {.sa_handler = note_signal, .sa_flags = SA_RESTART}, before;
    if (numbers[index] == SIGINT) action.sa_flags |= (int)SA_RESETHAND;
    if (sigaction(numbers[index], NULL, &before) == 0 && before.sa_handler == SIG_DFL)
      sigaction(numbers[index], &action, NULL);
  }
}

void dfex_stop_on_signal(dfrt_run* run) { dfex_start_thread(&watcher, watch, run); }

void dfex_end_watching(void) {
  fflush(stdout);
  die_if_signalled();
  sem_post(&wake_watcher);
  pthread_join(watcher, NULL);
}
