// The backend of replicas that executors run, as the driver sees them.
#ifndef DFRT_REMOTE_DRIVER_BACKEND_H_
#define DFRT_REMOTE_DRIVER_BACKEND_H_

#include "run/run.h"

// False if there is no memory.
bool dfrt_attach_executors(dfrt_run* run);

#endif  // DFRT_REMOTE_DRIVER_BACKEND_H_
