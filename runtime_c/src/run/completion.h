// A completion queue tells a caller which of its many tickets have their answers. Every function is safe from
// any thread.
#pragma once

#include "run/exchange.h"

// Returns NULL if there is no memory. With `posts_events`, the run posts DFRT_EVENT_COMPLETIONS when a ticket
// joins the queue.
dfrt_completions* dfrt_completions_create(dfrt_run* run, bool posts_events);
// When none of its tickets is left, and before the run is destroyed.
void dfrt_completions_destroy(dfrt_completions* queue);
// An eventfd that is readable while the queue is not empty, or -1 if the system has none. The queue owns it.
int dfrt_completions_descriptor(dfrt_completions* queue);
// Takes the tokens of up to `capacity` answered tickets, oldest first. Returns DFLOW_E_TIMEOUT if none came
// in time, and DFLOW_E_CLOSED once the run is over and none is left.
dflow_code dfrt_completions_take(dfrt_completions* queue, double timeout, uint64_t* tokens, size_t capacity,
                                 size_t* count);
