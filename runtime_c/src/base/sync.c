#include "base/sync.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "base/tuning.h"

#define NS_PER_SECOND 1000000000

unsigned dfrt_fork_count;

static void count_fork(void) { dfrt_fork_count++; }
static void install_fork_handler(void) { pthread_atfork(NULL, NULL, count_fork); }

void dfrt_watch_forks(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, install_fork_handler);
}

static int64_t ask(int (*function)(clockid_t, struct timespec*), clockid_t clock) {
  struct timespec time;
  function(clock, &time);
  return (int64_t)time.tv_sec * NS_PER_SECOND + time.tv_nsec;
}

int64_t dfrt_now(void) { return ask(clock_gettime, CLOCK_MONOTONIC); }
int64_t dfrt_coarse_now(void) { return ask(clock_gettime, CLOCK_MONOTONIC_COARSE); }
int64_t dfrt_coarse_resolution(void) { return ask(clock_getres, CLOCK_MONOTONIC_COARSE); }
int64_t dfrt_thread_time(void) { return ask(clock_gettime, CLOCK_THREAD_CPUTIME_ID); }

int64_t dfrt_thread_run_delay(void) {
  const int file = open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC);
  if (file < 0) return -1;
  // The file has the time on a core, the time in a run queue, and the number of time slices.
  char text[80] = {0};
  const char* second = read(file, text, sizeof text - 1) > 0 ? strchr(text, ' ') : NULL;
  close(file);
  return second != NULL ? strtoll(second, NULL, 10) : -1;
}

int64_t dfrt_nanoseconds(double seconds) {
  const double century = 100.0 * 365 * 24 * 3600;
  return seconds >= 0 && seconds < century ? (int64_t)(seconds * NS_PER_SECOND) : DFRT_NEVER;
}

int64_t dfrt_deadline_in(double seconds) {
  const int64_t span = dfrt_nanoseconds(seconds);
  return span != DFRT_NEVER ? dfrt_now() + span : DFRT_NEVER;
}

double dfrt_wall_time(void) {
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static void pause_core(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

// Relaxed: any value that it has had is safe to use.
static _Atomic int64_t spin_time = DFRT_SPIN_NS;

int64_t dfrt_spin_time(void) { return atomic_load_explicit(&spin_time, memory_order_relaxed); }
void dfrt_set_spin_time(int64_t nanoseconds) {
  atomic_store_explicit(&spin_time, nanoseconds, memory_order_relaxed);
}

// Whether this thread's last yield let another take a short turn, as when a pusher, a worker and a puller
// share two cores. The thread that it waits for next is then likely to need this core too.
static _Thread_local bool takes_turns;

bool dfrt_spin(dfrt_spinner* spinner, int64_t limit) {
  const int64_t now = dfrt_now();
  if (spinner->start == 0) spinner->start = spinner->last_yield = now;
  if (now - spinner->start >= limit) return false;
  // Each yield that came straight back makes it likelier that nobody wants this core.
  const int64_t waited = spinner->last_yield - spinner->start;
  if (takes_turns || now - spinner->last_yield >= DFRT_PAUSE_NS + waited / 2) {
    sched_yield();
    spinner->last_yield = dfrt_now();
    const int64_t away = spinner->last_yield - now;
    takes_turns = away > DFRT_SHORTEST_TURN_NS && away < DFRT_LONGEST_TURN_NS;
    // What it waits for may have come meanwhile.
    return true;
  }
  const int pauses = waited > 0 ? 4 * DFRT_PAUSES_PER_LOOK : DFRT_PAUSES_PER_LOOK;
  for (int pause = 0; pause < pauses; pause++) pause_core();
  return true;
}

DFRT_NOINLINE void dfrt_spin_until_free(const dfrt_spin_lock* lock) {
  for (dfrt_spinner spinner = {0}; atomic_load_explicit(&lock->is_held, memory_order_relaxed);)
    dfrt_spin(&spinner, DFRT_NEVER);
}

bool dfrt_spin_for_process(dfrt_spinner* spinner, int64_t limit) {
  const int64_t now = dfrt_now();
  if (spinner->start == 0) spinner->start = now;
  if (now - spinner->start >= limit) return false;
  sched_yield();
  return true;
}

DFRT_NOINLINE void dfrt_wake(atomic_uint* word, int threads) {
  syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, threads);
}

static void sleep_while_equal(atomic_uint* word, unsigned value, int64_t deadline) {
  const struct timespec until = {deadline / NS_PER_SECOND, deadline % NS_PER_SECOND};
  syscall(SYS_futex, word, FUTEX_WAIT_BITSET_PRIVATE, value, deadline == DFRT_NEVER ? NULL : &until, NULL,
          FUTEX_BITSET_MATCH_ANY);
}

DFRT_NOINLINE void dfrt_lock_slowly(dfrt_lock* lock) {
  for (int spin = 0; spin < DFRT_LOCK_SPINS; spin++) {
    pause_core();
    if (atomic_load_explicit(&lock->state, memory_order_relaxed) == DFRT_UNLOCKED && dfrt_try_acquire(lock))
      return;
  }
  while (atomic_exchange_explicit(&lock->state, DFRT_CONTENDED, memory_order_acquire) != DFRT_UNLOCKED)
    sleep_while_equal(&lock->state, DFRT_CONTENDED, DFRT_NEVER);
}

static bool wait_for_epoch(dfrt_signal* signal, dfrt_lock* lock, int64_t deadline,
                           bool (*spin)(dfrt_spinner*, int64_t)) {
  // That work may be just what the caller is waiting for.
  if (dfrt_finish_deferred_work(lock)) return true;
  if (deadline != DFRT_NEVER && dfrt_now() >= deadline) return false;
  // Noted under the lock, so a notification that follows the caller's look at its condition is not missed.
  const unsigned epoch = atomic_load_explicit(&signal->epoch, memory_order_relaxed);
  signal->waiters++;
  dfrt_unlock(lock);

  bool notified = false;
  dfrt_spinner spinner = {0};
  while (!notified && spin != NULL && spin(&spinner, dfrt_spin_time())) {
    notified = atomic_load_explicit(&signal->epoch, memory_order_relaxed) != epoch;
  }
  if (!notified) {
    atomic_fetch_add(&signal->sleepers, 1);
    while (!(notified = atomic_load(&signal->epoch) != epoch) && dfrt_now() < deadline) {
      sleep_while_equal(&signal->epoch, epoch, deadline);
    }
    atomic_fetch_sub(&signal->sleepers, 1);
  }

  dfrt_acquire(lock);
  signal->waiters--;
  return notified;
}

bool dfrt_wait(dfrt_signal* signal, dfrt_lock* lock, int64_t deadline) {
  return wait_for_epoch(signal, lock, deadline, dfrt_spin);
}

bool dfrt_wait_for_process(dfrt_signal* signal, dfrt_lock* lock, int64_t deadline) {
  return wait_for_epoch(signal, lock, deadline, dfrt_spin_for_process);
}

bool dfrt_sleep(dfrt_signal* signal, dfrt_lock* lock, int64_t deadline) {
  return wait_for_epoch(signal, lock, deadline, NULL);
}
