// The messages that a join reuses, as a lane's two ends remember them.
//
// A join gives one message, such as a gathered list, to the call for each item. The driver assigns that
// message a slot, and the executor keeps its copy there, so that it is encoded and converted only once. The
// calls of several transactions may alternate, so a slot is reassigned only when the driver is done with its
// message. There are as many slots as there have been such messages in flight at once.
#pragma once

#include "memory/message.h"

// The driver's end. It starts as zeros.
typedef struct dfrt_sent_reuses {
  dfrt_reuse** slots;  // watched, not retained
  uint32_t count;
  uint32_t latest;
} dfrt_sent_reuses;

#define DFRT_NO_REUSE_SLOT UINT32_MAX

// The slot that it was sent to, or DFRT_NO_REUSE_SLOT.
uint32_t dfrt_sent_reuses_find(const dfrt_sent_reuses* sent, const dfrt_reuse* reuse);
// Gives it a slot, or DFRT_NO_REUSE_SLOT if there is no memory.
uint32_t dfrt_sent_reuses_add(dfrt_sent_reuses* sent, dfrt_reuse* reuse);
void dfrt_sent_reuses_clear(dfrt_sent_reuses* sent);

typedef struct dfrt_kept_reuse {
  dfrt_reuse* reuse;  // holds the replica's copy of the value
  dflow_msg* msg;     // NULL if the payload comes with each call, or did not arrive
  bool was_lost;      // it did not arrive for that reason, and not for lack of memory
} dfrt_kept_reuse;

// The executor's end. It starts as zeros.
typedef struct dfrt_kept_reuses {
  dfrt_kept_reuse* slots;
  uint32_t count;
} dfrt_kept_reuses;

// Makes the slot that of the reuse with this id, and empties it if it was another's. False if there is no
// memory.
bool dfrt_kept_reuses_claim(dfrt_kept_reuses* kept, uint32_t slot, uint64_t id);
void dfrt_kept_reuses_clear(dfrt_kept_reuses* kept);
