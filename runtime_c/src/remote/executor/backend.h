// The backend inside an executor. Its one replica is loaded and closed as on threads, but takes its calls
// from the driver.
#pragma once

#include "run/run.h"

void dfrt_attach_to_driver(dfrt_run* run);
