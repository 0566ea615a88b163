// Hands the host a copy of every message that a tapped run sends, for it to write down. Safe from any thread.
#pragma once

#include "run/control.h"

struct dfrt_list;

// In a tapped run, the messages that were sent since the last take, once there are many or the timeout has
// passed. Until the next take, they count as its backlog. DFLOW_E_CLOSED once there will be no more.
dflow_code dfrt_tap_take(dfrt_run* run, double timeout, struct dfrt_list* messages);

// Ends the copying of messages, and discards those that were not taken.
void dfrt_tap_close(dfrt_run* run);
