// Gives each node of a run's flow its replica set. No lock.
#pragma once

#include "run/run.h"

// Returns DFLOW_E_GRAPH_SHAPE or DFLOW_E_MEMORY if it cannot. dfrt_graph_free() then frees what it made.
dflow_code dfrt_graph_build(dfrt_run* run);
void dfrt_graph_free(dfrt_run* run);
