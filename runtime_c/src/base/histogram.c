#include "base/histogram.h"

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

int64_t dfrt_histogram_quantile(const dfrt_histogram* histogram, double fraction) {
  double wanted = fraction * (double)histogram->count;
  for (unsigned bucket = bucket_of(histogram->least); bucket <= bucket_of(histogram->most); bucket++) {
    const double count = (double)histogram->buckets[bucket];
    if (count == 0 || count < wanted) {
      wanted -= count;
      continue;
    }
    const int64_t low = floor_of(bucket) > histogram->least ? floor_of(bucket) : histogram->least;
    const int64_t high = floor_of(bucket + 1) < histogram->most ? floor_of(bucket + 1) : histogram->most;
    return low + (int64_t)((double)(high - low) * wanted / count);
  }
  return histogram->most;
}

void dfrt_histogram_add(dfrt_histogram* histogram, int64_t ns, uint32_t weight) {
  if (histogram->count == 0 || ns < histogram->least) histogram->least = ns;
  if (ns > histogram->most) histogram->most = ns;
  histogram->buckets[bucket_of(ns)] += weight;
  histogram->count += weight;
  histogram->total += ns * weight;
}
