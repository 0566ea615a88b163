// How a run gets the backends that reach other processes.
#pragma once

#include "run/run.h"

// Before the graph is built. Gives a driver's run its executor manager if a node is remote, and has an
// executor's run take its calls from the driver. False if there is no memory.
bool dfrt_remote_attach(dfrt_run* run);

// These three are for the flow, and expect the run's lock.
// Whether a call of the stage is on its way from another executor.
bool dfrt_stage_expects_forwarded_calls(const dfrt_stage* stage);
// For a task whose message has been forwarded to its executor already; and for such a message that will get
// no task.
void dfrt_hop_attach(dfrt_task* task);
void dfrt_hop_discard(dfrt_flow* flow, dflow_msg* msg);
