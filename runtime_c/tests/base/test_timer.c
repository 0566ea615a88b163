// The timer heap, against a sorted array of the deadlines that are set.
#include "base/timer.h"
#include "harness.h"

enum { TIMERS = 100, STEPS = 20000, SPAN = 200 };

static dfrt_timer timers[TIMERS];
static int64_t deadlines[TIMERS];  // DFRT_NEVER for a timer that is not set
static int64_t fired_deadline;

static void fire(dfrt_timer* timer) {
  fired_deadline = deadlines[timer - timers];
  deadlines[timer - timers] = DFRT_NEVER;
}

static int compare(const void* first, const void* second) {
  const int64_t left = *(const int64_t*)first, right = *(const int64_t*)second;
  return (left > right) - (left < right);
}

static void check_what_fires(dfrt_timers* heap, int64_t now) {
  int64_t sorted[TIMERS];
  qsort(memcpy(sorted, deadlines, sizeof sorted), TIMERS, sizeof *sorted, compare);
  for (int index = 0; index < TIMERS && sorted[index] <= now; index++) {
    CHECK(dfrt_timers_fire_one(heap, now));
    CHECK_EQUAL(fired_deadline, sorted[index]);
    CHECK_EQUAL(heap->clock, sorted[index]);
  }
  CHECK(!dfrt_timers_fire_one(heap, now));
}

static void timers_fire_in_order_however_they_are_set_moved_and_cancelled(void) {
  dfrt_timers heap = {0};
  unsigned seed = 1;
  int64_t now = 0;
  for (int index = 0; index < TIMERS; index++) deadlines[index] = DFRT_NEVER;
  for (int step = 0; step < STEPS; step++) {
    const int index = rand_r(&seed) % TIMERS;
    deadlines[index] = rand_r(&seed) % 4 == 0 ? DFRT_NEVER : now + rand_r(&seed) % SPAN;
    dfrt_timer_set(&heap, &timers[index], deadlines[index], fire);
    if (step % 10 == 0) check_what_fires(&heap, now += rand_r(&seed) % 10);
  }
  check_what_fires(&heap, now + SPAN);
  CHECK(heap.earliest == NULL);
}

int main(void) { RUN(timers_fire_in_order_however_they_are_set_moved_and_cancelled); }
