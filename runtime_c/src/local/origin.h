// Stages whose outputs begin an ordering domain: sources, and queue procs, which read their own inputs.
//
// Each has one task for its whole life. What a source gives in one call, or a generator in one yield, is one
// transaction. A C++ queue proc sends from inside its call, and what it sets on different outputs between two
// reads is one transaction.
#pragma once

#include "local/call.h"

// With the lock, which it releases around the one call that it makes.
void dfrt_origin_step(dfrt_processor* processor, dfrt_worker* worker);
// The parts of that step: giving the processor its task, before the call, after it, and making the
// transaction for what the call gave.
bool dfrt_origin_create_task(dfrt_processor* processor);
void dfrt_origin_begin_call(dfrt_processor* processor);
void dfrt_origin_conclude(dfrt_processor* processor, dfrt_verdict verdict);
dfrt_txn* dfrt_origin_create_txn(const dfrt_task* task);

// A backend's send() and dequeue(), for a queue proc whose queues are in this process.
dflow_code dfrt_origin_send(dfrt_task* task, uint32_t output, dflow_msg* msg);
dflow_code dfrt_origin_dequeue(dfrt_task* task, uint32_t input, double timeout, dflow_msg** msg);
