// How an interpreter plugs into the runtime, which includes none of its headers. Private.
#ifndef DFRT_INTERPRETER_H_
#define DFRT_INTERPRETER_H_

#include "host/runtime.h"
#include "memory/message.h"

// All are called on a worker, with no lock of the runtime held.
typedef struct dfrt_interpreter {
  const dflow_python_api* steps;
  // Before each Python call. The worker stays inside until leave(). A quick call is expected to end in
  // microseconds.
  void (*enter)(bool is_quick);
  void (*leave)(void);
  // On a worker that has been inside, and is about to end.
  void (*end_thread)(void);
  // Inside, in place of a call that has yielded.
  void (*abort)(dflow_call* call);
  // Inside. Packs an object for another process, or records the node's fault.
  bool (*pack)(dfrt_replica* replica, dflow_msg* msg);
  // Inside. The same for an exception that this step raised; NULL if it cannot.
  dfrt_buffer* (*pack_cause)(dfrt_replica* replica, const char* step, const dfrt_buffer* cause);
  // Inside. From a list to a list; or NULL, and the node's fault.
  dflow_msg* (*run_model)(dfrt_replica* replica, const char* name, dflow_msg* inputs);
} dfrt_interpreter;

// Once, before any run is made.
void dfrt_set_interpreter(const dfrt_interpreter* interpreter);

// A generator's call has given an item, and is to be made again for the next.
#define DFRT_STATUS_YIELDED (-564000)

// The message that the call's outputs inherit from.
const dflow_msg* dfrt_call_lead(const dflow_call* call);
// The context of the caller that began its transaction, or else the graph's.
void* dfrt_call_context(const dflow_call* call);
// The first member of a batch, or the one after a member; else NULL, as always in an executor.
const dflow_call* dfrt_call_next_member(const dflow_call* call);

// Why one member of a batch fails alone.
typedef enum dfrt_member_fault {
  DFRT_RETURNED_ERROR = 1,  // the UDF gave an exception in its place
  DFRT_BAD_RESULT,          // a check refused what the UDF gave for it
  DFRT_BAD_INPUT,           // a check refused it, and fails the call before the UDF is called
} dfrt_member_fault;
// Of a batch, a list of messages that have only each member's metadata; else NULL.
const dflow_msg* dfrt_call_members(const dflow_call* call);
// Inside. Takes the exception. A member's first fault stands.
void dfrt_call_fail_member(dflow_call* call, size_t index, dfrt_member_fault fault, dfrt_buffer* cause);

void* dfrt_replica_host(const dfrt_replica* replica);
void* dfrt_replica_models(const dfrt_replica* replica);
void* dfrt_replica_packer(const dfrt_replica* replica);
dfrt_pool* dfrt_replica_pool(const dfrt_replica* replica);
const dflow_params* dfrt_replica_params(const dfrt_replica* replica);
void* dfrt_call_host(const dflow_call* call);
dfrt_replica* dfrt_call_node(const dflow_call* call);
// Whether this process is an executor.
bool dfrt_call_is_remote(const dflow_call* call);
// Whether objects on this output are pickled as soon as the call has returned or yielded.
bool dfrt_output_is_pickled(const dflow_call* call, uint32_t output);
// A packed exception. It does not count against the memory limit, of which it may be telling.
dfrt_buffer* dfrt_cause_copy(dfrt_pool* pool, const void* bytes, uint64_t size);
// As dflow_api's fail(), with an exception, which it takes. The first of a call stands.
void dfrt_replica_fail(dfrt_replica* replica, dflow_code code, const char* message, dfrt_buffer* cause);

#endif  // DFRT_INTERPRETER_H_
