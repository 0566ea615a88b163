// Replicas, batches, cross-domain joins, queue procs and windows, on real threads for the sanitizers.
#include "harness.h"

enum { COUNT = 300 };

static dfrt_node_desc* last_node(fixture* f) { return &f->nodes[f->graph.node_count - 1]; }

static uint32_t add_built_in(fixture* f, dfrt_stage_kind kind, uint32_t first, uint32_t second) {
  const uint32_t stream = add_call(f, add_node(f, NULL, "built-in"), "", first, second);
  f->calls[f->graph.call_count - 1].kind = kind;
  return stream;
}

static uint32_t add_window(fixture* f, int64_t size, uint32_t input) {
  const uint32_t node = add_node(f, WINDOWS, "_BuiltIn_CountBatch");
  set_attr(f, node, "batch_size", size);
  const uint32_t stream = add_call(f, node, "__call__", input, NO_STREAM);
  f->calls[f->graph.call_count - 1].kind = DFRT_WINDOW;
  return add_op(f, "SumAll", 0, stream, NO_STREAM);
}

static uint32_t add_source(fixture* f, int64_t count) {
  return add_op(f, "Source", count, NO_STREAM, NO_STREAM);
}

static int64_t pull_total(fixture* f) {
  int64_t total = 0;
  dflow_msg* sample;
  dfrt_failure* failure;
  while (dfrt_pull(f->run, DFRT_ANY_OUTPUT, PATIENCE, &sample, &failure) == DFLOW_OK && sample != NULL) {
    total += value_of(sample);
  }
  CHECK(failure == NULL);
  CHECK_EQUAL(dfrt_await_end(f->run, 0), DFLOW_OK);
  return total;
}

static void replicas_and_batches_keep_the_order_and_fail_only_the_bad_member(void) {
  fixture f;
  begin_graph(&f, 2);
  const uint32_t items = add_op(&f, "Add", 0, add_op(&f, "CountUp", 0, 0, NO_STREAM), NO_STREAM);
  last_node(&f)->replicas = 3;
  last_node(&f)->is_stateless = true;
  const uint32_t negated = add_op(&f, "NegateBatch", 8, items, NO_STREAM);
  last_node(&f)->replicas = 2;
  last_node(&f)->batch_size = 5;
  last_node(&f)->retries_batch = true;
  last_node(&f)->batch_timeout = 0.0001;
  add_output(&f, add_op(&f, "SumAll", 0, add_built_in(&f, DFRT_GATHER, negated, NO_STREAM), NO_STREAM));
  start(&f);
  dfrt_txn* tickets[COUNT];
  for (int index = 0; index < COUNT; index++) tickets[index] = submit(&f, DFRT_AWAITED, index % 10, -1);
  for (int index = 0; index < COUNT; index++) {
    dfrt_answer answer = await_answer(tickets[index]);
    const int count = index % 10;
    CHECK_EQUAL(answer.code, count == 9 ? DFLOW_E_UDF_FAILED : DFLOW_OK);
    if (count < 9) CHECK_EQUAL(value_of(dfrt_list_pop(&answer.results)), -count * (count - 1) / 2);
    dfrt_failure_release(answer.failure);
  }
  finish(&f);
}

static void build_cross_domain_join(fixture* f, uint32_t depth, uint32_t input_count) {
  begin_graph(f, depth);
  // Stream 0 is then the input, or else the first source.
  f->graph.input_count = f->stream_count = input_count;
  const uint32_t first = add_source(f, COUNT), second = add_source(f, COUNT + 5);
  const uint32_t joined = add_op(f, "Add", 0, first, add_op(f, "Forward", 1, second, NO_STREAM));
  const uint32_t merged = add_built_in(f, DFRT_MERGE, joined, 0);
  // Two queue procs and a plain one, on one object.
  const uint32_t node = add_node(f, UDFS, "Ops");
  const uint32_t forwarded =
      add_call(f, node, "Forward", add_call(f, node, "Forward", merged, NO_STREAM), NO_STREAM);
  add_output(f, add_window(f, 3, add_window(f, 7, add_call(f, node, "Add", forwarded, NO_STREAM))));
}

static void a_cross_domain_join_loses_nothing(void) {
  for (uint32_t depth = 1; depth <= 16; depth *= 4) {
    fixture f;
    build_cross_domain_join(&f, depth, 0);
    start(&f);
    CHECK_EQUAL(pull_total(&f), 3 * (COUNT * (COUNT + 1) / 2) + COUNT);
    finish(&f);
  }
}

static void stopping_at_any_moment_frees_everything(void) {
  for (int round = 0; round < 150; round++) {
    fixture f;
    build_cross_domain_join(&f, 1 + (uint32_t)round % 4, 1);
    f.graph.overflow = (dfrt_overflow)(round / 4 % 4);
    f.nodes[3].align_max_cache = (uint32_t)round % 3;
    f.nodes[3].align_timeout = 0.0002;
    f.nodes[3].align_drops = round % 2;
    start(&f);
    for (int index = 0; index < round % 20; index++) push(&f, index, 0.0002);
    if (round % 5 == 0) dfrt_run_close_input(f.run);
    finish(&f);
  }
}

int main(void) {
  RUN(replicas_and_batches_keep_the_order_and_fail_only_the_bad_member);
  RUN(a_cross_domain_join_loses_nothing);
  RUN(stopping_at_any_moment_frees_everything);
}
