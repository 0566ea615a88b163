// The later layers that the flow still uses. No other layer may do this.
#ifndef DFRT_FLOW_UPWARD_H_
#define DFRT_FLOW_UPWARD_H_

#include "flow/flow.h"
#include "local/call.h"
#include "local/dispatch.h"
#include "local/interpreter.h"
#include "local/processor.h"
#include "remote/attach.h"

#endif  // DFRT_FLOW_UPWARD_H_
