// A lock and a signal on futexes. Both spin first, and make a system call only when a thread sleeps.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define DFRT_NEVER INT64_MAX

static inline uint64_t dfrt_smaller(uint64_t first, uint64_t second) {
  return first < second ? first : second;
}
static inline uint64_t dfrt_larger(uint64_t first, uint64_t second) {
  return first > second ? first : second;
}

// Nanoseconds on the monotonic clock.
int64_t dfrt_now(void);
// The same clock as of the kernel's last tick, and how long a tick is. It is five times as cheap to read.
int64_t dfrt_coarse_now(void);
int64_t dfrt_coarse_resolution(void);
// Nanoseconds of CPU that this thread has used. A system call.
int64_t dfrt_thread_time(void);
// Nanoseconds for which this thread has been ready to run without a core, or -1 if the kernel does not say.
int64_t dfrt_thread_run_delay(void);
// DFRT_NEVER if `seconds` is negative or beyond the clock.
int64_t dfrt_nanoseconds(double seconds);
int64_t dfrt_deadline_in(double seconds);
double dfrt_wall_time(void);

// Rises in a forked child. An object made under an earlier count has lost its threads, and may hold locks.
extern unsigned dfrt_fork_count;
void dfrt_watch_forks(void);

typedef struct dfrt_spinner {
  int64_t start;
  int64_t last_yield;
} dfrt_spinner;

// One step of a busy wait, on a spinner that starts as zeros. False once it has lasted `limit`.
bool dfrt_spin(dfrt_spinner* spinner, int64_t limit);

// The same, when waiting for another process. Processes often outnumber the cores, so it yields at once.
bool dfrt_spin_for_process(dfrt_spinner* spinner, int64_t limit);

// How long the waiters of this process spin before they sleep. It depends on the process's CPU quota.
int64_t dfrt_spin_time(void);
void dfrt_set_spin_time(int64_t nanoseconds);

// A lock's holder can put work off until it lets go, by setting `has_deferred_work`. So code deep in a call
// stack never frees what its callers are still using, and no other thread sees the state in between.
typedef struct dfrt_lock {
  atomic_uint state;
  bool has_deferred_work;
  void (*do_deferred_work)(struct dfrt_lock* lock);
} dfrt_lock;

// With the lock held. Returns whether there was any.
static inline bool dfrt_finish_deferred_work(dfrt_lock* lock) {
  if (!lock->has_deferred_work) return false;
  do {
    lock->has_deferred_work = false;
    lock->do_deferred_work(lock);
  } while (lock->has_deferred_work);
  return true;
}

enum { DFRT_UNLOCKED, DFRT_LOCKED, DFRT_CONTENDED };

void dfrt_lock_slowly(dfrt_lock* lock);
void dfrt_wake(atomic_uint* word, int threads);

static inline bool dfrt_try_acquire(dfrt_lock* lock) {
  unsigned state = DFRT_UNLOCKED;
  return atomic_compare_exchange_strong_explicit(&lock->state, &state, DFRT_LOCKED, memory_order_acquire,
                                                 memory_order_relaxed);
}

static inline void dfrt_acquire(dfrt_lock* lock) {
  if (!dfrt_try_acquire(lock)) dfrt_lock_slowly(lock);
}

static inline void dfrt_unlock(dfrt_lock* lock) {
  dfrt_finish_deferred_work(lock);
  if (atomic_exchange_explicit(&lock->state, DFRT_UNLOCKED, memory_order_release) == DFRT_CONTENDED) {
    dfrt_wake(&lock->state, 1);
  }
}

// A lock for a few instructions. Unlocking is a plain store, where a dfrt_lock needs an atomic exchange.
typedef struct dfrt_spin_lock {
  atomic_bool is_held;
} dfrt_spin_lock;

void dfrt_spin_until_free(const dfrt_spin_lock* lock);

static inline void dfrt_spin_acquire(dfrt_spin_lock* lock) {
  while (atomic_exchange_explicit(&lock->is_held, true, memory_order_acquire)) dfrt_spin_until_free(lock);
}

static inline void dfrt_spin_unlock(dfrt_spin_lock* lock) {
  atomic_store_explicit(&lock->is_held, false, memory_order_release);
}

// Asks for memory that another core has written, ahead of its use. The address need not be valid.
static inline void dfrt_prefetch(const void* address, size_t size) {
  for (size_t offset = 0; address != NULL && offset < size + 48; offset += 64) {
#if defined(__x86_64__)
    // Without -mprfchw the builtin fetches only for reading, and the first write would stall again.
    __asm__("prefetchw (%0)" : : "r"((uintptr_t)address + offset));
#else
    __builtin_prefetch((const void*)((uintptr_t)address + offset), 1);
#endif
  }
}

// A condition variable for a dfrt_lock. Waiters look at their condition again after every return.
typedef struct dfrt_signal {
  atomic_uint epoch;
  atomic_uint sleepers;
  unsigned waiters;  // guarded by the lock
} dfrt_signal;

// With the lock held, which is released meanwhile. False if the deadline passed without a notification.
bool dfrt_wait(dfrt_signal* signal, dfrt_lock* lock, int64_t deadline);
// The same, with the spinning of dfrt_spin_for_process().
bool dfrt_wait_for_process(dfrt_signal* signal, dfrt_lock* lock, int64_t deadline);
// The same without spinning, for a thread whose latency does not matter.
bool dfrt_sleep(dfrt_signal* signal, dfrt_lock* lock, int64_t deadline);

// With the lock held.
static inline void dfrt_notify(dfrt_signal* signal) {
  if (signal->waiters == 0) return;
  // Sequentially consistent, as is the sleeper's side: either it sees the new epoch or we see it.
  atomic_fetch_add(&signal->epoch, 1);
  if (atomic_load(&signal->sleepers) != 0) dfrt_wake(&signal->epoch, INT32_MAX);
}
