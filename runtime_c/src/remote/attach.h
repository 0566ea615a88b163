// How a run gets the backends that reach other processes.
#pragma once

#include "run/run.h"

// Before the graph is built. Gives a driver's run its executor manager if a node is remote, and has an
// executor's run take its calls from the driver. False if there is no memory.
bool dfrt_remote_attach(dfrt_run* run);
