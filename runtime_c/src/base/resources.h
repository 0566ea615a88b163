// How much CPU and memory this process may use, given the machine, its affinity and its cgroups.
//
// /proc and /sys are looked for under `root`, which is "" except in tests.
#pragma once

#include <dflow/udf.h>

typedef struct dfrt_cpus {
  uint32_t count;    // threads that can compute at once: its cores, or its quota rounded up if that is less
  double quota;      // in CPUs, or infinity
  bool is_rationed;  // the quota is less than its cores could give
} dfrt_cpus;
dfrt_cpus dfrt_usable_cpus(const char* root);
uint64_t dfrt_usable_memory(const char* root);
uint64_t dfrt_default_memory_limit(void);
