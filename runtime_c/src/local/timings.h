// A histogram of one node's call times, over all its replicas.
#pragma once

#include "flow/flow.h"

typedef struct dfrt_timings {
  int64_t earlier_total;  // of the code that it replaced
  int64_t earlier_cpu;
  int64_t cpu;
  int64_t total_with_cpu;  // of the calls whose CPU time was read
  int64_t sleep;
  int64_t total_with_sleep;  // of the calls whose run delay was read too
  dfrt_copies copies;        // written without the lock
  dfrt_histogram calls;
} dfrt_timings;

// Adds a call that stands for `weight` calls, of which the others were not timed.
void dfrt_timings_add(dfrt_timings* timings, const dfrt_span* span, uint32_t weight);
// Begins anew for new code, keeping only the total.
void dfrt_restart_timings(dfrt_timings* timings);
