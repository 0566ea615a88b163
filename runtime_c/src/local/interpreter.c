// What an interpreter may ask about a replica or a call.
#include "local/interpreter.h"

#include "local/call_api.h"
#include "local/replica.h"

void* dfrt_replica_host(const dfrt_replica* replica) { return replica->desc->hosts[replica->place]; }
void* dfrt_replica_models(const dfrt_replica* replica) { return replica->desc->models; }
void* dfrt_replica_packer(const dfrt_replica* replica) { return replica->flow->graph->packer; }
dfrt_pool* dfrt_replica_pool(const dfrt_replica* replica) { return replica->flow->pool; }
const dflow_params* dfrt_replica_params(const dfrt_replica* replica) { return &replica->params; }
void* dfrt_call_host(const dflow_call* call) { return call->stage->desc->hosts[call->replica->place]; }
const dflow_msg* dfrt_call_lead(const dflow_call* call) { return call->lead; }
uint32_t dfrt_call_input_count(const dflow_call* call) { return call->stage->desc->input_count; }
void dfrt_call_set_status(dflow_call* call, int32_t status) { call->status = status; }
dfrt_replica* dfrt_call_node(const dflow_call* call) { return call->replica; }

void** dfrt_call_host_state(dflow_call* call) { return &call->host_state; }
bool dfrt_call_is_closer(const dflow_call* call) { return call->is_closer; }

void* dfrt_call_context(const dflow_call* call) {
  return call->txn != NULL && call->txn->context != NULL ? call->txn->context->owner
                                                         : call->stage->flow->graph->context;
}

const dflow_call* dfrt_call_next_member(const dflow_call* call) { return call->next_member; }

dflow_msg* dfrt_call_argument(const dflow_call* call, uint32_t index) {
  return index < call->argument_count ? call->arguments[index] : NULL;
}

bool dfrt_call_is_remote(const dflow_call* call) { return call->stage->flow->is_in_executor; }

bool dfrt_output_is_pickled(const dflow_call* call, uint32_t output) {
  const bool* keeps_objects = call->stage->desc->keeps_objects;
  return dfrt_call_is_remote(call) && !(keeps_objects != NULL && keeps_objects[output]);
}
