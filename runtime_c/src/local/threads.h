// The backend for code that runs in this process. A replica is loaded and initialised on the loader, attached
// to its own worker if it wants one, and closed the same way back.
#pragma once

#include "local/replica.h"

extern const dfrt_backend dfrt_thread_backend;

// Its entries, which the backend inside an executor shares.
bool dfrt_thread_load(dfrt_replica* replica);
bool dfrt_thread_open(dfrt_replica* replica, dfrt_worker* worker);
void dfrt_thread_close(dfrt_replica* replica, dfrt_worker* worker);
bool dfrt_thread_unload(dfrt_replica* replica);
void dfrt_thread_cancel(dfrt_task* task);
