// What Python UDFs that use the C ABI directly (dflowc.flow_func) need beside it.
#pragma once

#include <dflow/udf.h>

const dflow_api* dfrt_api(void);
// The node and the call whose code this thread is running, or NULL.
dflow_node* dfrt_current_node(void);
dflow_call* dfrt_current_call(void);
// Borrowed. NULL past the last.
dflow_msg* dfrt_call_argument(const dflow_call* call, uint32_t index);
uint32_t dfrt_call_input_count(const dflow_call* call);
// What the call returns in place of a success.
void dfrt_call_set_status(dflow_call* call, int32_t status);
