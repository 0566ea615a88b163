// What an interpreter's steps may ask of the runtime about the call that they are making. Private.
#pragma once

#include "memory/failure.h"
#include "sched/interpreter.h"

// Once, before any run is made.
void dfrt_set_interpreter(const dfrt_interpreter* interpreter);

// A generator's call has given an item, and is to be made again for the next.
#define DFRT_STATUS_YIELDED (-564000)
// The call goes on as a task of its replica's event loop, which will report with dfrt_loop_deliver().
#define DFRT_STATUS_SUSPENDED (-564001)

// These three are for a replica's event loop, on its thread; see event_loop.c.
// Call this first, and whenever the eventfd is readable. False once the loop is to end.
bool dfrt_loop_poll(int descriptor);
// The call's task has yielded or ended. This calls its wrapper again, for the outcome. Returns whether a
// generator may go on at once. Otherwise it waits to be resumed or cancelled.
bool dfrt_loop_deliver(dflow_call* call);
// Around each wait for events.
void dfrt_loop_set_waiting(bool is_waiting);

// The message that the call's outputs inherit from.
const dflow_msg* dfrt_call_lead(const dflow_call* call);
// The context of the caller that began its transaction, or else the graph's.
void* dfrt_call_context(const dflow_call* call);
// A slot for the interpreter's own state of the call, such as a live generator. It starts as NULL, and lives
// as long as the task.
void** dfrt_call_host_state(dflow_call* call);
// Whether the call is only to close the object of its stream; see flow/closer.c.
bool dfrt_call_is_closer(const dflow_call* call);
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
// Call this from inside the interpreter. Takes the exception. A member's first fault stands.
void dfrt_call_fail_member(dflow_call* call, size_t index, dfrt_member_fault fault, dfrt_buffer* cause);

void* dfrt_replica_host(const dflow_node* replica);
void* dfrt_replica_models(const dflow_node* replica);
void* dfrt_replica_packer(const dflow_node* replica);
dfrt_pool* dfrt_replica_pool(const dflow_node* replica);
const dflow_params* dfrt_replica_params(const dflow_node* replica);
void* dfrt_call_host(const dflow_call* call);
dflow_node* dfrt_call_node(const dflow_call* call);
// Whether this process is an executor.
bool dfrt_call_is_remote(const dflow_call* call);
// Whether objects on this output are pickled as soon as the call has returned or yielded.
bool dfrt_output_is_pickled(const dflow_call* call, uint32_t output);
// As dflow_api's fail(), with an exception, which it takes. The first of a call stands.
void dfrt_replica_fail(dflow_node* replica, dflow_code code, const char* message, dfrt_buffer* cause);
