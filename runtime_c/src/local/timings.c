#include "local/timings.h"

#include <string.h>

#define STEPS (1 << DFRT_BUCKET_BITS)

static unsigned bucket_of(int64_t ns) {
  if (ns < STEPS) return (unsigned)ns;
  const unsigned shift = 63u - (unsigned)__builtin_clzll((uint64_t)ns) - DFRT_BUCKET_BITS;
  const unsigned bucket = shift * STEPS + (unsigned)(ns >> shift);
  return bucket < DFRT_BUCKET_COUNT ? bucket : DFRT_BUCKET_COUNT - 1;
}

static int64_t floor_of(unsigned bucket) {
  return bucket < STEPS ? bucket : (int64_t)(STEPS + bucket % STEPS) << (bucket / STEPS - 1);
}

int64_t dfrt_timings_quantile(const dfrt_timings* timings, double fraction) {
  double wanted = fraction * (double)timings->count;
  for (unsigned bucket = bucket_of(timings->least); bucket <= bucket_of(timings->most); bucket++) {
    const double count = (double)timings->buckets[bucket];
    if (count == 0 || count < wanted) {
      wanted -= count;
      continue;
    }
    const int64_t low = floor_of(bucket) > timings->least ? floor_of(bucket) : timings->least;
    const int64_t high = floor_of(bucket + 1) < timings->most ? floor_of(bucket + 1) : timings->most;
    return low + (int64_t)((double)(high - low) * wanted / count);
  }
  return timings->most;
}

void dfrt_timings_add(dfrt_timings* timings, const dfrt_span* span, uint32_t weight) {
  if (timings->count == 0 || span->elapsed < timings->least) timings->least = span->elapsed;
  if (span->elapsed > timings->most) timings->most = span->elapsed;
  timings->buckets[bucket_of(span->elapsed)] += weight;
  timings->count += weight;
  timings->total += span->elapsed * weight;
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
  timings->earlier_total += timings->total;
  timings->total = timings->least = timings->most = timings->cpu = timings->total_with_cpu = 0;
  timings->sleep = timings->total_with_sleep = 0;
  timings->count = 0;
  memset(timings->buckets, 0, sizeof timings->buckets);
}
