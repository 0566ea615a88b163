#include "local/timings.h"

void dfrt_timings_add(dfrt_timings* timings, const dfrt_span* span, uint32_t weight) {
  dfrt_histogram_add(&timings->calls, span->elapsed, weight);
  if (span->cpu < 0) return;
  timings->cpu += span->cpu;
  timings->total_with_cpu += span->elapsed;
  if (span->run_delay < 0) return;
  // CPU time and run delay are read outside the span, so their sum can exceed it.
  if (span->elapsed - span->cpu > span->run_delay)
    timings->sleep += span->elapsed - span->cpu - span->run_delay;
  timings->total_with_sleep += span->elapsed;
}

void dfrt_restart_timings(dfrt_timings* timings) {
  timings->earlier_total += timings->calls.total;
  timings->earlier_cpu += timings->cpu;
  timings->calls = (dfrt_histogram){0};
  timings->cpu = timings->total_with_cpu = timings->sleep = timings->total_with_sleep = 0;
}
