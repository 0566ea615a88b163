// The first steps of a run's life. control.h has the rest.
#pragma once

#include "run/run.h"

// Returns a run with no stages and no threads, or NULL if there is no memory.
dfrt_run* dfrt_run_allocate(void);
// Once its graph is built: starts its threads, and begins to load its nodes.
void dfrt_run_start(dfrt_run* run);
