// The backend of replicas that executors run, as the driver sees them.
#pragma once

#include "run/run.h"

// False if there is no memory.
bool dfrt_attach_executors(dfrt_run* run);
