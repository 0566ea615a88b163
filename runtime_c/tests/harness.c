#include "harness.h"

#include <inttypes.h>
#include <sched.h>

void check(bool holds, const char* text, const char* file, int line) {
  if (holds) return;
  fprintf(stderr, "%s:%d: failed: %s\n", file, line, text);
  abort();
}

void check_equal(int64_t actual, int64_t expected, const char* text, const char* file, int line) {
  if (actual == expected) return;
  fprintf(stderr, "%s:%d: %s is %" PRId64 ", and should be %" PRId64 "\n", file, line, text, actual,
          expected);
  abort();
}

void begin_graph(fixture* f, uint32_t queue_depth) {
  *f = (fixture){.stream_count = 1};
  f->graph = (dfrt_graph_desc){.input_count = 1,
                               .nodes = f->nodes,
                               .calls = f->calls,
                               .outputs = f->outputs,
                               .output_depth = queue_depth,
                               .memory_limit = 1 << 26};
}

uint32_t add_node(fixture* f, const char* library, const char* factory) {
  const uint32_t node = f->graph.node_count++;
  f->nodes[node] =
      (dfrt_node_desc){.name = factory, .library = library, .factory = factory, .attrs = f->attrs[node]};
  return node;
}

void set_attr(fixture* f, uint32_t node, const char* name, int64_t value) {
  f->attrs[node][f->nodes[node].attr_count++] = (dfrt_attr){name, {.kind = DFLOW_ATTR_INT, .integer = value}};
}

uint32_t add_call(fixture* f, uint32_t node, const char* proc, uint32_t first, uint32_t second) {
  const uint32_t index = f->graph.call_count++;
  f->inputs[index][0].stream = first;
  f->inputs[index][1].stream = second;
  f->calls[index] = (dfrt_call_desc){.node = node,
                                     .proc = proc,
                                     .inputs = f->inputs[index],
                                     .input_count = first == NO_STREAM    ? 0
                                                    : second == NO_STREAM ? 1
                                                                          : 2,
                                     .kind = first == NO_STREAM ? DFRT_SOURCE : DFRT_PLAIN,
                                     .output_count = 1,
                                     .queue_depth = f->graph.output_depth};
  return f->stream_count++;
}

uint32_t add_op(fixture* f, const char* proc, int64_t n, uint32_t first, uint32_t second) {
  const uint32_t node = add_node(f, UDFS, "Ops");
  set_attr(f, node, "n", n);
  return add_call(f, node, proc, first, second);
}

void add_output(fixture* f, uint32_t stream) { f->outputs[f->graph.output_count++] = stream; }

dflow_code try_start(fixture* f) {
  // Run the watchdog often, so that it finds a lost wake-up before the next message hides it.
  dfrt_next_tuning.watchdog = 300000;
  CHECK_EQUAL(dfrt_run_create(&f->graph, &f->run), DFLOW_OK);
  return dfrt_await_start(f->run, PATIENCE);
}

void start(fixture* f) { CHECK_EQUAL(try_start(f), DFLOW_OK); }

void finish(fixture* f) {
  dfrt_run_stop(f->run);
  CHECK(dfrt_run_join(f->run, PATIENCE));
  dflow_msg* sample;
  dfrt_failure* failure;
  while (dfrt_pull(f->run, DFRT_ANY_OUTPUT, 0, &sample, &failure) == DFLOW_OK && (sample || failure)) {
    dfrt_msg_release(sample);
    dfrt_failure_release(failure);
  }
  const dfrt_run_stats stats = dfrt_read_run_stats(f->run);
  CHECK_EQUAL(stats.pushed, stats.finished + stats.failed + stats.dropped);
  CHECK_EQUAL(stats.rescues, 0);
  CHECK_EQUAL(stats.live_messages, 0);
  CHECK_EQUAL(stats.live_buffers, 0);
  dfrt_run_destroy(f->run);
}

dfrt_txn* submit(fixture* f, dfrt_delivery delivery, int64_t value, double timeout) {
  dflow_msg* msg = dfrt_msg_alloc_tensor(dfrt_run_pool(f->run), DFLOW_INT64, 0, NULL);
  *(int64_t*)dfrt_msg_mutable_data(msg) = value;
  dfrt_list inputs = {0};
  dfrt_list_append(&inputs, msg);
  dfrt_txn* ticket = NULL;
  const dflow_code code =
      dfrt_submit(f->run, &(dfrt_request){.delivery = delivery, .timeout = timeout}, &inputs, &ticket);
  CHECK(code == DFLOW_OK || code == DFLOW_E_CLOSED);
  return ticket;
}

dfrt_txn* submit_filled(fixture* f, int64_t value, int64_t size) {
  dflow_msg* msg = dfrt_msg_alloc_tensor(dfrt_run_pool(f->run), DFLOW_INT64, 1, &size);
  for (int64_t index = 0; index < size; index++) ((int64_t*)msg->buffer->bytes)[index] = value;
  dfrt_list inputs = {0};
  dfrt_list_append(&inputs, msg);
  dfrt_txn* ticket;
  CHECK_EQUAL(dfrt_submit(f->run, &(dfrt_request){.delivery = DFRT_AWAITED, .timeout = -1}, &inputs, &ticket),
              DFLOW_OK);
  return ticket;
}

dfrt_answer await_answer(dfrt_txn* ticket) {
  dfrt_answer answer;
  CHECK_EQUAL(dfrt_await_answer(ticket, PATIENCE, &answer), DFLOW_OK);
  dfrt_release_ticket(ticket);
  return answer;
}

int64_t value_of(dflow_msg* msg) {
  CHECK(msg != NULL);
  const int64_t value = *(const int64_t*)msg->payload.data;
  dfrt_msg_release(msg);
  return value;
}

int64_t call(fixture* f, int64_t value) {
  dfrt_answer answer = await_answer(submit(f, DFRT_AWAITED, value, -1));
  CHECK_EQUAL(answer.code, DFLOW_OK);
  CHECK_EQUAL(answer.results.count, 1);
  return value_of(dfrt_list_pop(&answer.results));
}

dflow_code push(fixture* f, int64_t value, double timeout) {
  return await_answer(submit(f, DFRT_PULLED, value, timeout)).code;
}

int64_t pull(fixture* f, uint32_t output) {
  dflow_msg* sample;
  dfrt_failure* failure;
  CHECK_EQUAL(dfrt_pull(f->run, output, PATIENCE, &sample, &failure), DFLOW_OK);
  return value_of(sample);
}

void await_count(const atomic_int* counter, int count) {
  while (atomic_load(counter) < count) sched_yield();
}
