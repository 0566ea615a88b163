// Traces of every call, in Chrome's format.
#pragma once

#include "run/control.h"

// Makes a run that has not started record its calls. False if there is no memory.
bool dfrt_trace_attach(dfrt_run* run);

typedef struct dfrt_trace_result {
  int error;  // an errno, or 0
  uint64_t lost_events;
} dfrt_trace_result;

// Once, in a traced run. Writes until the run is over or the file fails, which for -1 is at once. `names` are
// those of the calls and then that of the graph, each as it would stand between quotes in JSON.
dfrt_trace_result dfrt_trace_write(dfrt_run* run, int file, const char* const* names);
