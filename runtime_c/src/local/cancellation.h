// What a UDF may ask about the call that it is in: whether anyone still waits for it, and until when. These
// are called without the run's lock, from any thread.
#pragma once

#include "flow/call_handle.h"

// While the call is under way.
bool dfrt_call_is_cancelled(dflow_call* call);

// At any time.
bool dfrt_handle_is_cancelled(dfrt_call_handle* handle);
// The sooner of its call_timeout and its caller's timeout, by dfrt_now(); or DFRT_NEVER.
int64_t dfrt_handle_deadline(dfrt_call_handle* handle);
// See dfrt_task_cancel_earlier(). False if the call has ended, or is one of a source or a queue proc.
bool dfrt_handle_cancel_earlier(dfrt_call_handle* handle, uint32_t member);
