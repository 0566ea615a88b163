// Deadlines, in a pairing heap. A timer is embedded in whatever it wakes, so setting one never allocates or
// fails. The caller's lock guards a heap and its timers.
#pragma once

#include "base/sync.h"

typedef struct dfrt_timer {
  void (*fire)(struct dfrt_timer* timer);  // NULL unless the timer is set
  int64_t deadline;
  struct dfrt_timer* child;
  struct dfrt_timer* next;      // sibling
  struct dfrt_timer* previous;  // sibling, or the parent of a first child
} dfrt_timer;

typedef struct dfrt_timers {
  dfrt_timer* earliest;
  // The deadline of the last timer that fired. Code that asks whether a deadline has passed compares it with
  // this and not with the real time, so that nothing becomes ready before its timer has woken it.
  int64_t clock;
  int64_t
      awaited;  // when dfrt_timers_sleep() will wake by itself. Only a sooner deadline is worth a system call
  dfrt_signal signal;
} dfrt_timers;

static inline bool dfrt_timer_is_set(const dfrt_timer* timer) { return timer->fire != NULL; }
// Replaces any deadline that the timer had. DFRT_NEVER only cancels it.
void dfrt_timer_set(dfrt_timers* timers, dfrt_timer* timer, int64_t deadline, void (*fire)(dfrt_timer*));
void dfrt_timer_remove(dfrt_timers* timers, dfrt_timer* timer);
static inline void dfrt_timer_cancel(dfrt_timers* timers, dfrt_timer* timer) {
  if (dfrt_timer_is_set(timer)) dfrt_timer_remove(timers, timer);
}
// Fires the earliest timer, if it is due by `now`, and says whether it was.
bool dfrt_timers_fire_one(dfrt_timers* timers, int64_t now);
// Releases the lock until a timer may be due, or `signal` is notified.
void dfrt_timers_sleep(dfrt_timers* timers, dfrt_lock* lock);

// For exponential backoff: doubles `*delay`, which starts as 0, and returns the time of the next try.
int64_t dfrt_back_off(int64_t* delay);
