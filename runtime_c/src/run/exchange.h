// What passes between a host and its run: transactions in; results, failures and events out. Private.
//
// Every function is safe from any thread. One that waits returns DFLOW_E_TIMEOUT when its timeout passes, and
// may then be called again. Messages and failures that it hands out are the caller's to release.
#pragma once

#include "flow/delivery.h"
#include "memory/failure.h"
#include "memory/message.h"
#include "run/control.h"

typedef struct dfrt_txn dfrt_txn;
typedef struct dfrt_completions dfrt_completions;

typedef struct dfrt_request {
  dfrt_delivery delivery;
  double timeout;   // for the answer
  bool is_patient;  // the overflow policy never drops it
  bool is_alone;    // it feeds only this input
  uint32_t input;
  dfrt_completions* completions;  // gets `token` when the ticket has its answer; or NULL
  uint64_t token;
  uint32_t meta_fields;
  dflow_meta meta;
  dfrt_stream_name stream_name;  // if it is set, `meta` has its number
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

// Whether only executors read this input of the graph, so that its sender may as well serialise it.
bool dfrt_input_is_remote(const dfrt_run* run, uint32_t input);

// Whether the pool would be more than half full. The rest is left for what the nodes make.
bool dfrt_is_crowded(dfrt_run* run, uint64_t more_bytes);
// Whether a caller that reads ahead, and has `count` transactions in flight, should submit another.
bool dfrt_has_use_for_more(dfrt_run* run, uint64_t count);
// Waits while dfrt_is_crowded() is true and transactions in flight could still free memory. `stream_id` and
// `has_timeout` are the push's own.
dflow_code dfrt_await_memory(dfrt_run* run, uint64_t more_bytes, int64_t stream_id, bool has_timeout,
                             double timeout);

// Never waits: a transaction that finds no room queues for admission. Takes the messages, one for each input
// of the graph, whatever it returns. The ticket must be released. DFLOW_E_OPTION if another stream in the
// run has the number of this one.
dflow_code dfrt_submit(dfrt_run* run, const dfrt_request* request, dfrt_list* inputs, dfrt_txn** ticket);
dflow_code dfrt_await_answer(dfrt_txn* ticket, double timeout, dfrt_answer* answer);
// Whether dfrt_await_answer() would return at once.
bool dfrt_has_news(dfrt_txn* ticket);
// For a streamed ticket with no token outstanding: `queue` gets the token once, when the ticket has news. Its
// caller counts as waiting until then. Returns false, and does nothing, if it has news already.
bool dfrt_watch_stream(dfrt_txn* ticket, dfrt_completions* queue, uint64_t token);
// Answers an unanswered ticket with DFLOW_E_DROPPED, and starts no further call for it. `is_excused` is for
// one that was submitted speculatively: its failure is only logged, and does not count as unseen.
void dfrt_cancel(dfrt_txn* ticket, bool is_excused);
// Says that no more transactions are coming for now, so that batches stop waiting until this one has
// finished.
void dfrt_hurry(dfrt_txn* ticket);
// Cancels too. A failure that was never taken becomes an event.
void dfrt_release_ticket(dfrt_txn* ticket);

// Gives a sample or a failure, in the order of admission; neither once the stream has ended.
dflow_code dfrt_pull(dfrt_run* run, uint32_t output, double timeout, dflow_msg** sample,
                     dfrt_failure** failure);
// If dfrt_pull() would wait for any output, returns DFLOW_E_TIMEOUT, and `queue` gets the token once when
// that may have changed. Its caller counts as waiting until then. Otherwise DFLOW_OK, or DFLOW_E_MEMORY.
dflow_code dfrt_watch_pull(dfrt_run* run, dfrt_completions* queue, uint64_t token);
// Announces every such token now, for a caller that has stopped waiting. The others watch again.
void dfrt_end_pull_watches(dfrt_run* run);
// Takes the oldest failure that no caller has read, or NULL: first those for dfrt_pull(), then those of
// streamed or patient tickets.
dfrt_failure* dfrt_take_unread_failure(dfrt_run* run);

// DFLOW_E_CLOSED once the run is joined or abandoned and no event is left.
dflow_code dfrt_next_event(dfrt_run* run, double timeout, dfrt_event* event);
