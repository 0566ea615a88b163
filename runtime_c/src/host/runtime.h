// All that a host program needs to create, watch and end a run. Private.
//
// cffi reads this file after the preprocessor, so the headers that it includes hold only plain declarations.
#pragma once

#include "base/codes.h"
#include "base/resources.h"
#include "base/tuning.h"
#include "local/call_api.h"
#include "observe/dump.h"
#include "observe/stats.h"
#include "observe/trace.h"
#include "remote/api.h"
#include "run/control.h"

// Begins to load and initialise the nodes; see dfrt_await_start(). DFLOW_E_GRAPH_SHAPE or DFLOW_E_MEMORY if
// there is no run.
dflow_code dfrt_run_create(const dfrt_graph_desc* graph, dfrt_run** run);
