// What passes between a host and its run: transactions in; results, failures and events out. Private.
//
// Every function is safe from any thread. One that waits returns DFLOW_E_TIMEOUT when its timeout passes, and
// may then be called again. Messages and failures that it hands out are the caller's to release.
#ifndef DFRT_EXCHANGE_H_
#define DFRT_EXCHANGE_H_

#include "host/runtime.h"
#include "memory/message.h"

#define DFRT_NO_NODE UINT32_MAX
#define DFRT_ANY_OUTPUT UINT32_MAX

typedef struct dfrt_txn dfrt_txn;

typedef enum dfrt_event_kind {
  DFRT_EVENT_ANSWER,   // the ticket with this token has its answer
  DFRT_EVENT_LOG,      // the caller frees `text`
  DFRT_EVENT_UNSEEN,   // a failure that no caller can receive any more
  DFRT_EVENT_NOTICE,   // a failure to log now, which a caller may still receive
  DFRT_EVENT_BARRIER,  // every event from before dfrt_post_barrier() with this token has been given
  DFRT_EVENT_STALL,    // something has waited for the graph's `stall_time`
  DFRT_EVENT_RETRY,    // the failure of a batch whose members are tried again alone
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

// Accepts NULL.
void dfrt_failure_release(dfrt_failure* failure);

typedef enum dfrt_delivery {
  DFRT_AWAITED,    // answered when it has finished
  DFRT_ANNOUNCED,  // the same, with an event
  DFRT_STREAMED,   // the same, but each result is an answer of its own, before the last one that has none
  DFRT_PULLED,     // answered when it is admitted; results go to dfrt_pull()
} dfrt_delivery;

typedef struct dfrt_request {
  dfrt_delivery delivery;
  double timeout;   // for the answer
  bool is_patient;  // the overflow policy never drops it
  bool is_alone;    // it feeds only this input
  uint32_t input;
  uint64_t token;
  uint32_t meta_fields;
  dflow_meta meta;
  const void* user_data;
  uint32_t user_data_size;
  const char* attributes;
  uint32_t attributes_size;
  dfrt_buffer* context;  // borrowed, or NULL; see dfrt_call_context()
} dfrt_request;

typedef struct dfrt_answer {
  // DFLOW_OK; the failure's code; or, without a failure, DFLOW_E_TIMEOUT, _DROPPED or _CLOSED.
  dflow_code code;
  bool has_trans_id;
  uint64_t trans_id;
  dfrt_list results;
  dfrt_failure* failure;
} dfrt_answer;

dfrt_pool* dfrt_run_pool(const dfrt_run* run);
const dfrt_graph_desc* dfrt_run_graph(const dfrt_run* run);

// DFLOW_E_CLOSED, here and below, also stands for a run that has failed. This gives the reason, or NULL.
dfrt_failure* dfrt_run_failure(dfrt_run* run);
dflow_code dfrt_await_start(dfrt_run* run, double timeout);
// Until the input is closed and every transaction has finished.
dflow_code dfrt_await_end(dfrt_run* run, double timeout);
// The same, but for transactions that were cancelled: one of those may be stuck in a call for good.
dflow_code dfrt_await_wanted(dfrt_run* run, double timeout);

// Swaps the code when it is ready and the node is between two transactions, then waits for the old to close.
// If the new could not start, it gives the failure's code and the failure.
dflow_code dfrt_await_replacement(dfrt_run* run, double timeout, dfrt_failure** failure);

// Whether only executors read this input of the graph, so that its sender may as well pack it.
bool dfrt_input_is_remote(const dfrt_run* run, uint32_t input);

// Whether the pool would be more than half full. The rest is left for what the nodes make.
bool dfrt_is_crowded(dfrt_run* run, uint64_t more_bytes);
// For a caller that reads ahead, and has this many transactions under way.
bool dfrt_has_use_for_more(dfrt_run* run, uint64_t count);
// Waits while it would, if transactions that are under way could free something.
dflow_code dfrt_await_memory(dfrt_run* run, uint64_t more_bytes, double timeout);

// Never waits: a transaction that finds no room queues for admission. Takes the messages, one for each input
// of the graph, whatever it returns. The ticket must be released.
dflow_code dfrt_submit(dfrt_run* run, const dfrt_request* request, dfrt_list* inputs, dfrt_txn** ticket);
dflow_code dfrt_await_answer(dfrt_txn* ticket, double timeout, dfrt_answer* answer);
// Unless it has its answer, it gets DFLOW_E_DROPPED, and no further call starts for it. The failure of an
// excused transaction, one that was begun ahead of being asked for, is a notice and does not count as unseen.
void dfrt_cancel(dfrt_txn* ticket, bool is_excused);
// Cancels too. A failure that was never taken becomes an event.
void dfrt_release_ticket(dfrt_txn* ticket);

// Gives a sample or a failure, in the order of admission; neither once the stream has ended.
dflow_code dfrt_pull(dfrt_run* run, uint32_t output, double timeout, dflow_msg** sample,
                     dfrt_failure** failure);
// The oldest failure that dfrt_pull() has yet to give; then those that a streamed or patient ticket has yet
// to. Or NULL.
dfrt_failure* dfrt_take_unread_failure(dfrt_run* run);

// In a tapped run, the messages that were sent since the last take, once there are many or the timeout has
// passed. Until the next take, they count as its backlog. DFLOW_E_CLOSED once there will be no more.
dflow_code dfrt_tap_take(dfrt_run* run, double timeout, dfrt_list* messages);

// DFLOW_E_CLOSED once the run is joined or abandoned and no event is left.
dflow_code dfrt_next_event(dfrt_run* run, double timeout, dfrt_event* event);

#endif  // DFRT_EXCHANGE_H_
