// A completion queue tells a caller which of its many tickets have their answers. Every function is safe from
// any thread.
#pragma once

#include "run/exchange.h"

// Returns NULL if there is no memory.
dfrt_completions* dfrt_completions_create(dfrt_run* run, dfrt_posting posting);
// When none of its tickets is left, and before the run is destroyed.
void dfrt_completions_destroy(dfrt_completions* queue);
// An eventfd that is readable while the queue is not empty, or -1 if the system has none. The queue owns it.
int dfrt_completions_descriptor(dfrt_completions* queue);
// Has the ticket's token, unless it has been taken, come to this queue in place of its present one. Once the
// run is stopping, only a queue that always posts adopts any, so the host finds every token by emptying that
// queue last. Returns false if it refused.
bool dfrt_completions_adopt(dfrt_completions* queue, dfrt_txn* ticket);
// For a queue whose reader has gone: closes its eventfd, and sends its present and future tokens to `heir`.
void dfrt_completions_hand_over(dfrt_completions* queue, dfrt_completions* heir);
// Waits for a token for as long as a waiter spins, and says whether the queue has one.
bool dfrt_completions_spin(dfrt_completions* queue);
// Takes the tokens of up to `capacity` answered tickets, oldest first. Returns DFLOW_E_TIMEOUT if none came
// in time, and DFLOW_E_CLOSED once the run is over and none is left.
dflow_code dfrt_completions_take(dfrt_completions* queue, double timeout, uint64_t* tokens, size_t capacity,
                                 size_t* count);
