// Transactions whose outcome a window decides after they have ended.
//
// A held transaction goes through the graph as usual, and delays no other. Only its count as finished,
// dropped or failed waits. A run that halts finishes it like any other, so no hold is touched after that.
#pragma once

#include <dflow/udf.h>

// dflow_api's hold() and settle(). They take the lock themselves.
dflow_hold* dfrt_hold(dflow_call* call);
void dfrt_settle(dflow_call* call, dflow_hold* hold, dflow_code code, const char* message);
