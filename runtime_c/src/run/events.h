#ifndef DFRT_RUN_EVENTS_H_
#define DFRT_RUN_EVENTS_H_

#include "run/run.h"

// Frees the events that nobody took, when the run is destroyed.
void dfrt_discard_events(dfrt_run* run);

#endif  // DFRT_RUN_EVENTS_H_
