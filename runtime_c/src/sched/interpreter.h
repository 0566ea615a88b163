// How an interpreter plugs into the runtime, which includes none of its headers.
#pragma once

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
  bool (*pack)(dflow_node* replica, dflow_msg* msg);
  // Inside. The same for an exception that this step raised; NULL if it cannot.
  dfrt_buffer* (*pack_cause)(dflow_node* replica, const char* step, const dfrt_buffer* cause);
  // Inside. From a list to a list; or NULL, and the node's fault.
  dflow_msg* (*run_model)(dflow_node* replica, const char* name, dflow_msg* inputs);
  // Inside. Runs the replica's event loop, until dfrt_loop_poll() says that it is done.
  void (*run_loop)(dflow_node* replica);
  // Inside, on that loop. Lets a call that has yielded go on, and asks any open call to end.
  void (*resume_task)(dflow_call* call);
  void (*cancel_task)(dflow_call* call);
} dfrt_interpreter;
