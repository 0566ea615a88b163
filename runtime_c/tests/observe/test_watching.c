// Statistics, the trace and the tap, each read on a thread of its own while the run is at full speed.
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include "harness.h"
#include "local/stopwatch.h"

enum { MANY = 5000, CALLS = 3, EDGES = 5 };

static int trace_file;
static uint64_t tapped;

static void* write_trace(void* run) {
  const dfrt_trace_result result = dfrt_trace_write(run, trace_file, (const char*[]){"a", "b", "c", "graph"});
  CHECK_EQUAL(result.error, 0);
  CHECK_EQUAL(result.lost_events, 0);
  return NULL;
}

static void* drain_tap(void* run) {
  for (dfrt_list messages; dfrt_tap_take(run, 0.001, &messages) == DFLOW_OK;) {
    tapped += messages.count;
    dfrt_msg_release_all(&messages);
  }
  return NULL;
}

static void* read_stats(void* run) {
  dfrt_node_stats nodes[CALLS];
  dfrt_call_stats calls[CALLS];
  dfrt_edge_stats edges[EDGES];
  while (!dfrt_read_stats(run, nodes, calls, edges).is_stopping) {
    CHECK(nodes[0].calls >= nodes[2].calls && edges[0].messages >= edges[EDGES - 1].messages);
    CHECK(nodes[1].min_call_time <= nodes[1].median_call_time);
    CHECK(nodes[1].median_call_time <= nodes[1].p99_call_time);
    CHECK(nodes[1].p99_call_time <= nodes[1].max_call_time);
    sched_yield();
  }
  CHECK_EQUAL(edges[EDGES - 1].bytes, MANY * sizeof(int64_t));
  return NULL;
}

static void* push_many(void* f) {
  for (int64_t value = 0; value < MANY; value++) CHECK_EQUAL(push(f, value, -1), DFLOW_OK);
  return NULL;
}

static size_t count_lines(int file, const char* fragment) {
  FILE* text = fdopen(file, "r");
  size_t count = 0;
  for (char line[512]; fgets(line, sizeof line, text) != NULL;) count += strstr(line, fragment) != NULL;
  fclose(text);
  return count;
}

static void watching_a_run_changes_and_misses_nothing(void) {
  fixture f;
  begin_graph(&f, 4);
  const uint32_t left = add_op(&f, "AddInPlace", 1, 0, NO_STREAM);
  add_output(&f, add_op(&f, "Add", 0, left, add_op(&f, "Add", 10, 0, NO_STREAM)));
  f.nodes[1].replicas = 2;
  f.graph.is_traced = f.graph.is_tapped = true;
  // A small limit, so that the tap is often full.
  f.graph.memory_limit = 1 << 17;
  trace_file = memfd_create("trace", 0);
  start(&f);

  void* (*const watchers[])(void*) = {write_trace, drain_tap, read_stats};
  pthread_t threads[3], pusher;
  for (int index = 0; index < 3; index++) pthread_create(&threads[index], NULL, watchers[index], f.run);
  pthread_create(&pusher, NULL, push_many, &f);
  for (int64_t value = 0; value < MANY; value++) CHECK_EQUAL(pull(&f, 0), 2 * value + 11);
  pthread_join(pusher, NULL);
  dfrt_run_stop(f.run);
  CHECK(dfrt_run_join(f.run, PATIENCE));
  for (int index = 0; index < 3; index++) pthread_join(threads[index], NULL);

  CHECK_EQUAL(tapped, (1 + CALLS) * MANY);
  CHECK_EQUAL(count_lines(trace_file, "\"flow_in\""), CALLS * MANY);
  finish(&f);
}

static void percentiles_are_within_a_bucket_of_the_truth(void) {
  fixture f;
  begin_graph(&f, 1);
  add_output(&f, add_op(&f, "Add", 0, 0, NO_STREAM));
  start(&f);
  const dfrt_task task = {.stage = f.run->flow.stages, .replica = f.run->flow.stages->replicas};
  dfrt_acquire(&f.run->flow.lock);
  for (int64_t ns = 1; ns <= 100000; ns++)
    dfrt_note_remote_span(&task, &(dfrt_span){1, ns * 1000, -1, -1, 0, 0});
  dfrt_unlock(&f.run->flow.lock);
  const dfrt_node_stats stats = dfrt_read_node_stats(f.run, 0);
  CHECK_EQUAL(1e6 * stats.min_call_time + 0.5, 1);
  CHECK_EQUAL(1e4 * stats.median_call_time + 0.5, 500);
  CHECK_EQUAL(1e4 * stats.p99_call_time + 0.5, 990);
  CHECK_EQUAL(1e4 * stats.max_call_time + 0.5, 1000);
  finish(&f);
}

int main(void) {
  RUN(watching_a_run_changes_and_misses_nothing);
  RUN(percentiles_are_within_a_bucket_of_the_truth);
}
