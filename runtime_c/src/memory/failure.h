// What went wrong, and how the host hears of it.
//
// A fault is what a node's code records while it runs. Once the call has returned, the fault becomes a
// failure, which is reference-counted and goes to a caller, or to the host as an event.
#pragma once

#include "base/list.h"
#include "memory/pool.h"

#define DFRT_NO_NODE UINT32_MAX

typedef enum dfrt_event_kind {
  DFRT_EVENT_COMPLETIONS,  // a completion queue is no longer empty
  DFRT_EVENT_LOG,          // the caller frees `text`
  DFRT_EVENT_UNSEEN,       // a failure that no caller can receive any more
  DFRT_EVENT_NOTICE,       // a failure to log now, which a caller may still receive
  DFRT_EVENT_BARRIER,      // every event from before dfrt_post_barrier() with this token has been given
  DFRT_EVENT_STALL,        // something has waited for the graph's `stall_time`
  DFRT_EVENT_RETRY,        // the failure of a batch whose members are tried again alone
} dfrt_event_kind;

typedef struct dfrt_event {
  dfrt_link link;
  dfrt_event_kind kind;
  uint64_t token;
  uint32_t node;
  int32_t level;
  char* text;
  struct dfrt_failure* failure;
} dfrt_event;

typedef struct dfrt_failure {
  dfrt_link link;
  atomic_uint references;
  dflow_code code;
  uint32_t node;
  bool has_trans_id;
  bool is_fatal;     // it is the run's, and not one transaction's
  bool ends_source;  // its source gives nothing more
  bool was_noticed;  // as an event
  bool is_unclaimed;
  bool was_taken;   // while it was
  bool is_excused;  // it is to be logged, and not raised
  uint64_t trans_id;
  uint32_t label;
  uint64_t sequence;
  dfrt_buffer* cause;  // the host's exception, perhaps packed; or NULL
  dfrt_event event;
  const char* message;
} dfrt_failure;

// Takes the cause. Returns NULL if there is no memory; a function that takes a failure then fails the run.
dfrt_failure* dfrt_failure_create(dflow_code code, uint32_t node, const char* message, dfrt_buffer* cause);
// Both accept NULL.
dfrt_failure* dfrt_failure_retain(dfrt_failure* failure);
void dfrt_failure_release(dfrt_failure* failure);

// Whether the code means that work was discarded on purpose, which is counted but is no error.
static inline bool dfrt_is_drop(dflow_code code) {
  return code == DFLOW_E_SUSPENDED || code == DFLOW_E_DROPPED;
}

// Written without the lock, by the thread that runs the code. All zeros means no fault.
typedef struct dfrt_fault {
  dflow_code code;
  char* message;
  dfrt_buffer* cause;
} dfrt_fault;

// The first fault that is set stands. Takes the cause.
void dfrt_fault_set(dfrt_fault* fault, dflow_code code, const char* message, dfrt_buffer* cause);
void dfrt_fault_setf(dfrt_fault* fault, dflow_code code, const char* format, ...)
    __attribute__((format(printf, 3, 4)));
void dfrt_fault_clear(dfrt_fault* fault);
// Clears the fault. If none was set, the failure has `code` and says that `step` returned `status`.
dfrt_failure* dfrt_failure_from_fault(dfrt_fault* fault, uint32_t node, dflow_code code, const char* step,
                                      int32_t status);

// Copies a packed exception. It does not count against the memory limit, since it may be reporting that
// limit.
dfrt_buffer* dfrt_cause_copy(dfrt_pool* pool, const void* bytes, uint64_t size);
