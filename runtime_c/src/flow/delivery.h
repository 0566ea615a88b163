// How a transaction's results reach its caller.
#pragma once

#define DFRT_ANY_OUTPUT UINT32_MAX

typedef enum dfrt_delivery {
  DFRT_AWAITED,   // answered when it has finished
  DFRT_STREAMED,  // the same, but each result is an answer of its own, before the last one that has none
  DFRT_PULLED,    // answered when it is admitted; results go to dfrt_pull()
} dfrt_delivery;

// When a completion queue that has news also posts DFRT_EVENT_COMPLETIONS.
typedef enum dfrt_posting {
  DFRT_NEVER_POSTS,
  // So the host can take results that fill the memory while the queue's own reader is busy.
  DFRT_POSTS_IF_CROWDED,
  DFRT_ALWAYS_POSTS,
} dfrt_posting;
