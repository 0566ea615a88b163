// Shares one call's loop with the workers that have nothing else to do.
#pragma once

#include "sched/worker.h"

// Without the lock. Calls `work` once for each piece below `count`, on this thread and up to `max_helpers`
// others. The caller takes pieces too, so it never waits for a helper to wake, only for pieces that have
// begun.
void dfrt_parallel_for(dfrt_scheduler* scheduler, uint32_t max_helpers, uint64_t count,
                       void (*work)(void* context, uint64_t piece), void* context);
