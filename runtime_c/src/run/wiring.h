// Connects streams to their readers, and finds the ordering domain that each belongs to.
//
// A stage whose inputs are all of one domain is in that domain. Sources and queue procs begin their own. So
// does a cross-domain join, which stands before a stage whose inputs are of several.
//
// The first push says whether the graph's inputs share one domain or have one each, and by then sources may
// be running. Wiring again is safe: whatever a source feeds comes out the same either way, and nothing else
// has seen a message.
#pragma once

#include "flow/flow.h"

// With the lock, once the nodes are loaded, and again if the inputs turn out to be fed alone.
void dfrt_wire(dfrt_flow* flow);
