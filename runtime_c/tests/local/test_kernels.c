// Calls that are split over workers, and chains that are fused.
#include "harness.h"

static uint32_t add_kernel(fixture* f, uint32_t input, dfrt_fusion role) {
  const uint32_t output = add_call(f, add_node(f, KERNELS, "Triangle"), "__call__", input, NO_STREAM);
  f->calls[f->graph.call_count - 1].fusion = role;
  return output;
}

static int64_t triangle(int64_t n) { return n * (n - 1) / 2; }

static void* call_with_many_sizes(void* f) {
  for (int64_t n = 0; n < 20000; n += 97) CHECK_EQUAL(call(f, n), triangle(n));
  return NULL;
}

static void every_piece_of_a_split_call_is_done_once(void) {
  fixture f;
  begin_graph(&f, 4);
  add_output(&f, add_kernel(&f, 0, DFRT_FUSION_NONE));
  f.nodes[0].replicas = 3;
  start(&f);
  // As on a larger machine, where there are helpers to spare.
  dfrt_acquire(&f.run->flow.lock);
  f.run->scheduler.core_count = 8;
  dfrt_unlock(&f.run->flow.lock);
  pthread_t callers[3];
  for (int index = 0; index < 3; index++) pthread_create(&callers[index], NULL, call_with_many_sizes, &f);
  for (int index = 0; index < 3; index++) pthread_join(callers[index], NULL);
  for (const int64_t deadline = dfrt_deadline_in(PATIENCE); dfrt_read_run_stats(f.run).helped_pieces == 0;) {
    CHECK(dfrt_now() < deadline);
    CHECK_EQUAL(call(&f, 1000000), triangle(1000000));
  }
  CHECK(dfrt_read_run_stats(f.run).workers <= 8 + 3);
  finish(&f);
}

static void build_chain(fixture* f) {
  begin_graph(f, 2);
  const uint32_t second = add_kernel(f, add_kernel(f, 0, DFRT_FUSION_FIRST), DFRT_FUSION_MIDDLE);
  add_output(f, add_kernel(f, second, DFRT_FUSION_LAST));
  start(f);
}

static void the_first_of_a_chain_does_the_work_and_all_count_the_call(void) {
  fixture f;
  build_chain(&f);
  for (int64_t n = 4; n < 1004; n++) CHECK_EQUAL(call(&f, n), -triangle(n));
  for (uint32_t node = 0; node < 3; node++) CHECK_EQUAL(dfrt_read_node_stats(f.run, node).calls, 1000);
  finish(&f);
}

static void what_the_fused_kernel_refuses_goes_through_each_node(void) {
  fixture f;
  build_chain(&f);
  CHECK_EQUAL(call(&f, 3), triangle(triangle(triangle(3))));
  CHECK_EQUAL(call(&f, 5), -triangle(5));
  finish(&f);
}

static void a_chain_must_have_a_first(void) {
  fixture f;
  begin_graph(&f, 2);
  add_output(&f, add_kernel(&f, 0, DFRT_FUSION_LAST));
  CHECK_EQUAL(dfrt_run_create(&f.graph, &f.run), DFLOW_E_GRAPH_SHAPE);
}

int main(void) {
  RUN(every_piece_of_a_split_call_is_done_once);
  RUN(the_first_of_a_chain_does_the_work_and_all_count_the_call);
  RUN(what_the_fused_kernel_refuses_goes_through_each_node);
  RUN(a_chain_must_have_a_first);
}
