#pragma once

#include "run/run.h"

// Frees the events that nobody took, when the run is destroyed.
void dfrt_discard_events(dfrt_run* run);
