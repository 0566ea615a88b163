// The backend inside an executor. Its one replica is loaded and closed as on threads, but takes its calls
// from the driver.
#ifndef DFRT_REMOTE_EXECUTOR_BACKEND_H_
#define DFRT_REMOTE_EXECUTOR_BACKEND_H_

#include "run/run.h"

void dfrt_attach_to_driver(dfrt_run* run);

#endif  // DFRT_REMOTE_EXECUTOR_BACKEND_H_
