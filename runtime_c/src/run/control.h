// How a host program steers and ends a run. What goes in and out of it is in exchange.h.
//
// Every function is safe from any thread. Timeouts are seconds, and a negative one is none.
#pragma once

#include "flow/description.h"

typedef struct dfrt_run dfrt_run;

void dfrt_run_close_input(dfrt_run* run);
// Cancels the stream's waiting and admitted transactions, and returns how many. The stream is the str of
// `size` bytes at `text`; or, if that is NULL, the int `stream_id`.
uint64_t dfrt_cancel_stream(dfrt_run* run, int64_t stream_id, const char* text, uint32_t size);
void dfrt_run_suspend(dfrt_run* run, uint32_t node, bool is_suspended);
// Gives up every transaction, and closes each node as soon as it is out of its own code. Does not wait.
void dfrt_run_stop(dfrt_run* run);
// After a stop: true once every node is closed and every thread has ended.
bool dfrt_run_join(dfrt_run* run, double timeout);
// For a run that cannot be joined: replaces the loader if it is stuck in this run's code. The run and its
// description must then be leaked.
void dfrt_run_abandon(dfrt_run* run);
// After a join, when no ticket is left.
void dfrt_run_destroy(dfrt_run* run);

// Loads what `graph` has for this node, beside the code that is serving. `graph` is wired as the run's is.
// One at a time; see dfrt_await_replacement(). DFLOW_E_GRAPH_SHAPE for a source or a queue proc.
dflow_code dfrt_replace_begin(dfrt_run* run, uint32_t node, const dfrt_graph_desc* graph);
// Cancels the replacement, unless the new code is serving. Returns whether it is.
bool dfrt_replace_end(dfrt_run* run);
// Whether a node of this description is still open.
bool dfrt_is_in_use(dfrt_run* run, const dfrt_node_desc* desc);

// Queues an event that marks the events so far. False if there is no memory, or no event will be read again.
bool dfrt_post_barrier(dfrt_run* run, uint64_t token);

// Once started: how many transactions the graph's longest path may come to hold.
uint64_t dfrt_run_capacity(const dfrt_run* run);
bool dfrt_is_own_thread(const dfrt_run* run);
