// A reference to a call that any thread may keep for any time, as a Python program may keep df.context().
//
// A task is recycled when its call ends, and freed with its run. So the task and the holders share this
// counted object, and the task lets go of it when it ends.
#pragma once

#include "flow/state.h"

typedef struct dfrt_call_handle {
  atomic_uint references;
  unsigned fork_count;
  dfrt_flow* flow;
  dfrt_spin_lock lock;  // guards `task`. It is taken after the flow's
  dfrt_task* task;      // NULL once the call has ended
  // The last answers, which stand once the call has ended.
  atomic_bool is_cancelled;
  _Atomic int64_t deadline;
} dfrt_call_handle;

// From inside the call, without the lock. Gives a new reference, or NULL if there is no memory.
dfrt_call_handle* dfrt_call_handle_of(dfrt_task* task);
// Needs no lock.
void dfrt_call_handle_release(dfrt_call_handle* handle);
// Returns the task, and has then taken its flow's lock; or NULL if the call has ended.
dfrt_task* dfrt_call_handle_enter(dfrt_call_handle* handle);
// For a task that is being freed.
void dfrt_call_handle_detach(dfrt_task* task);
