// Checks, and a builder for graphs of the UDFs in udfs.cpp. Stream 0 is the graph's one input.
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "host/runtime.h"
#include "local/interpreter.h"
#include "run/exchange.h"
#include "run/run.h"

#define CHECK(condition) check((condition), #condition, __FILE__, __LINE__)
#define CHECK_EQUAL(actual, expected) \
  check_equal((int64_t)(actual), (int64_t)(expected), #actual, __FILE__, __LINE__)
#define RUN(test) (puts(#test), fflush(stdout), test())

// A wait that must succeed. Far beyond any real one, and within the test's own limit.
#define PATIENCE 60.0
#define NO_STREAM UINT32_MAX
#define MAX_PARTS 16

void check(bool holds, const char* text, const char* file, int line);
void check_equal(int64_t actual, int64_t expected, const char* text, const char* file, int line);

typedef struct fixture {
  dfrt_graph_desc graph;
  dfrt_node_desc nodes[MAX_PARTS];
  dfrt_attr attrs[MAX_PARTS][2];
  dfrt_call_desc calls[MAX_PARTS];
  dfrt_input_desc inputs[MAX_PARTS][2];
  uint32_t outputs[MAX_PARTS];
  uint32_t stream_count;
  dfrt_run* run;
} fixture;

void begin_graph(fixture* f, uint32_t queue_depth);
uint32_t add_node(fixture* f, const char* library, const char* factory);
void set_attr(fixture* f, uint32_t node, const char* name, int64_t value);
// These give the output stream. `second` may be NO_STREAM, and for a source `first` too.
uint32_t add_call(fixture* f, uint32_t node, const char* proc, uint32_t first, uint32_t second);
// A new node of Ops, with the attribute n.
uint32_t add_op(fixture* f, const char* proc, int64_t n, uint32_t first, uint32_t second);
void add_output(fixture* f, uint32_t stream);

dflow_code try_start(fixture* f);
void start(fixture* f);
// Closes the run, and checks that every transaction is accounted for, nothing leaked and nothing was rescued.
void finish(fixture* f);

dfrt_txn* submit(fixture* f, dfrt_delivery delivery, int64_t value, double timeout);
// A tensor of this many elements, each the value.
dfrt_txn* submit_filled(fixture* f, int64_t value, int64_t size);
// Releases the ticket.
dfrt_answer await_answer(dfrt_txn* ticket);
// Releases the message.
int64_t value_of(dflow_msg* msg);
// One transaction with one result.
int64_t call(fixture* f, int64_t value);
dflow_code push(fixture* f, int64_t value, double timeout);
int64_t pull(fixture* f, uint32_t output);
void await_count(const atomic_int* counter, int count);
