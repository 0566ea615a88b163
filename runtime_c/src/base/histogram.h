// Durations in nanoseconds, counted in logarithmic buckets. All zeros is an empty histogram.
#pragma once

#include "base/tuning.h"

typedef struct dfrt_histogram {
  uint64_t count;
  int64_t total;
  int64_t least;
  int64_t most;
  uint64_t buckets[DFRT_BUCKET_COUNT];
} dfrt_histogram;

// Adds a duration that stands for `weight` of them, of which the others were not timed.
void dfrt_histogram_add(dfrt_histogram* histogram, int64_t ns, uint32_t weight);
int64_t dfrt_histogram_quantile(const dfrt_histogram* histogram, double fraction);
