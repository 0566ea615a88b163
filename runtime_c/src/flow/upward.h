// The later layers that the flow still uses. No other layer may do this.
#pragma once

#include "flow/flow.h"
#include "local/call.h"
#include "local/dispatch.h"
#include "local/interpreter.h"
#include "local/processor.h"
#include "remote/attach.h"
