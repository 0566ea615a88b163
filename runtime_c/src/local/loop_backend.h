// The backend of a replica whose event loop runs on a thread of the driver.
#pragma once

#include "sched/backend.h"

extern const dfrt_backend dfrt_loop_backend;
