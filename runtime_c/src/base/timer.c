#include "base/timer.h"

#include "base/tuning.h"

// Joins two heaps, either of which may be empty.
static dfrt_timer* meld(dfrt_timer* first, dfrt_timer* second) {
  if (first == NULL || second == NULL) return first != NULL ? first : second;
  dfrt_timer* root = second->deadline < first->deadline ? second : first;
  dfrt_timer* child = root == first ? second : first;
  child->previous = root;
  child->next = root->child;
  if (child->next != NULL) child->next->previous = child;
  root->child = child;
  return root;
}

// Joins siblings in pairs from the left, and then the pairs from the right, which keeps removal logarithmic
// on average.
static dfrt_timer* meld_siblings(dfrt_timer* rest) {
  dfrt_timer *pairs = NULL, *root = NULL;
  while (rest != NULL) {
    dfrt_timer *first = rest, *second = first->next;
    rest = second != NULL ? second->next : NULL;
    dfrt_timer* pair = meld(first, second);
    pair->next = pairs;
    pairs = pair;
  }
  for (dfrt_timer* pair; (pair = pairs) != NULL; root = meld(root, pair)) pairs = pair->next;
  return root;
}

void dfrt_timer_remove(dfrt_timers* timers, dfrt_timer* timer) {
  if (timer == timers->earliest) {
    timers->earliest = NULL;
  } else {
    *(timer->previous->child == timer ? &timer->previous->child : &timer->previous->next) = timer->next;
    if (timer->next != NULL) timer->next->previous = timer->previous;
  }
  timers->earliest = meld(timers->earliest, meld_siblings(timer->child));
  timer->fire = NULL;
}

DFRT_NOINLINE void dfrt_timer_set(dfrt_timers* timers, dfrt_timer* timer, int64_t deadline,
                                  void (*fire)(dfrt_timer*)) {
  dfrt_timer_cancel(timers, timer);
  if (deadline == DFRT_NEVER) return;
  *timer = (dfrt_timer){.fire = fire, .deadline = deadline};
  timers->earliest = meld(timers->earliest, timer);
  if (timers->earliest == timer && deadline < timers->awaited) dfrt_notify(&timers->signal);
}

bool dfrt_timers_fire_one(dfrt_timers* timers, int64_t now) {
  dfrt_timer* timer = timers->earliest;
  if (timer == NULL || timer->deadline > now) return false;
  void (*const fire)(dfrt_timer*) = timer->fire;
  if (timer->deadline > timers->clock) timers->clock = timer->deadline;
  dfrt_timer_remove(timers, timer);
  fire(timer);
  return true;
}

void dfrt_timers_sleep(dfrt_timers* timers, dfrt_lock* lock) {
  timers->awaited = timers->earliest != NULL ? timers->earliest->deadline : DFRT_NEVER;
  dfrt_sleep(&timers->signal, lock, timers->awaited);
}

int64_t dfrt_back_off(int64_t* delay) {
  *delay = *delay == 0 ? DFRT_FIRST_RETRY_NS : *delay * 2;
  if (*delay > DFRT_LAST_RETRY_NS) *delay = DFRT_LAST_RETRY_NS;
  return dfrt_now() + *delay;
}
