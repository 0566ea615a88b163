// Lines of quick nodes from a source to a sink, where inline calls must behave like the general path.
#include <sched.h>

#include "harness.h"

enum { MANY = 30000, LENGTH = 4, DEPTH = 4, CHOSEN = 20001 };

typedef struct line {
  fixture f;
  struct {
    int64_t count;
    int64_t sum;
  } tally;  // the sink's
  dfrt_node_stats nodes[LENGTH];
  dfrt_call_stats calls[LENGTH];
  dfrt_edge_stats edges[LENGTH - 1];
} line;

// 1 to `count` go through a node that passes them on, one of this proc, and a sink that checks ids and order.
static void build_line(line* l, int64_t count, const char* proc, int64_t n) {
  fixture* f = &l->f;
  *l = (line){0};
  begin_graph(f, DEPTH);
  f->graph.input_count = f->stream_count = 0;
  const uint32_t passed =
      add_op(f, "AddInPlace", 0, add_op(f, "Source", count, NO_STREAM, NO_STREAM), NO_STREAM);
  add_op(f, "Tally", (intptr_t)&l->tally, add_op(f, proc, n, passed, NO_STREAM), NO_STREAM);
  f->calls[LENGTH - 1].output_count = 0;
}

static dfrt_run_stats look(line* l) { return dfrt_read_stats(l->f.run, l->nodes, l->calls, l->edges); }

static dfrt_run_stats run_to_the_end(line* l) {
  CHECK_EQUAL(dfrt_await_end(l->f.run, PATIENCE), DFLOW_OK);
  return look(l);
}

static void check_thirds(line* l) {
  const dfrt_run_stats stats = run_to_the_end(l);
  CHECK_EQUAL(stats.finished, MANY);
  CHECK_EQUAL(l->tally.count, MANY / 3);
  CHECK_EQUAL(l->tally.sum, 3 * (int64_t)(MANY / 3) * (MANY / 3 + 1) / 2);
  for (int node = 0; node < LENGTH; node++) {
    const int64_t expected = node < LENGTH - 1 ? MANY : MANY / 3;
    CHECK_EQUAL(l->nodes[node].calls, expected);
    CHECK(l->nodes[node].median_call_time > 0);
    if (node > 0) CHECK_EQUAL(l->edges[node - 1].bytes, expected * 8);
  }
  CHECK(stats.active_time <= stats.elapsed);
  finish(&l->f);
}

static void every_message_is_counted(void) {
  line l;
  build_line(&l, MANY, "KeepMultiples", 3);
  start(&l.f);
  check_thirds(&l);
}

static void whoever_looks_sees_the_books_in_order(void) {
  line l;
  build_line(&l, MANY, "KeepMultiples", 3);
  start(&l.f);
  for (dfrt_run_stats stats; (stats = look(&l)).finished < MANY; sched_yield()) {
    CHECK_EQUAL(l.edges[0].messages, stats.pushed);
    CHECK(l.nodes[2].calls >= stats.finished && l.nodes[1].calls <= stats.pushed);
    for (int node = 1; node < LENGTH - 1; node++) {
      CHECK(l.nodes[node].calls + l.edges[node - 1].queued <= l.edges[node - 1].messages);
      if (l.calls[node].call_age >= 0) CHECK_EQUAL(l.calls[node].trans_id, l.nodes[node].calls);
    }
  }
  check_thirds(&l);
}

static void a_raise_fails_its_own_transaction_and_a_throw_the_run(void) {
  for (int throws = 0; throws <= 1; throws++) {
    line l;
    build_line(&l, MANY, throws ? "ThrowOn" : "RaiseOn", CHOSEN);
    start(&l.f);
    CHECK_EQUAL(dfrt_await_end(l.f.run, PATIENCE), throws ? DFLOW_E_CLOSED : DFLOW_OK);
    dfrt_failure* failure = (throws ? dfrt_run_failure : dfrt_take_unread_failure)(l.f.run);
    CHECK_EQUAL(failure->trans_id, CHOSEN);
    CHECK_EQUAL(failure->node, 2);
    dfrt_failure_release(failure);
    if (!throws) CHECK_EQUAL(look(&l).failed, 1);
    finish(&l.f);
    CHECK(throws ? l.tally.count < CHOSEN : l.tally.count == MANY - 1);
  }
}

static void a_call_that_blocks_holds_up_nothing_above_it(void) {
  line l;
  atomic_int gate = 0;
  build_line(&l, MANY, "HoldOn", CHOSEN);
  set_attr(&l.f, 2, "hold", (intptr_t)&gate);
  start(&l.f);
  await_count(&gate, 1);
  while (dfrt_pool_read_stats(dfrt_run_pool(l.f.run)).live_buffers < 2 * DEPTH) sched_yield();
  look(&l);
  CHECK(l.calls[2].call_age >= 0);
  CHECK_EQUAL(l.calls[2].trans_id, CHOSEN);
  gate++;
  CHECK_EQUAL(run_to_the_end(&l).finished, MANY);
  CHECK_EQUAL(l.tally.count, MANY);
  finish(&l.f);
}

static void await_more(line* l) {
  for (const uint64_t before = look(l).pushed; look(l).pushed < before + 200;) sched_yield();
}

static void suspending_replacing_and_closing_lose_count_of_nothing(void) {
  for (uint32_t round = 0; round < 24; round++) {
    line l;
    build_line(&l, -1, "KeepMultiples", 1);
    start(&l.f);
    await_more(&l);
    const uint32_t node = 1 + round % 2;
    dfrt_run_suspend(l.f.run, node, true);
    await_more(&l);
    dfrt_run_suspend(l.f.run, node, false);
    await_more(&l);

    dfrt_node_desc nodes[MAX_PARTS];
    dfrt_graph_desc revised = l.f.graph;
    revised.nodes = memcpy(nodes, l.f.nodes, sizeof nodes);
    dfrt_failure* failure;
    CHECK_EQUAL(dfrt_replace_begin(l.f.run, node, &revised), DFLOW_OK);
    CHECK_EQUAL(dfrt_await_replacement(l.f.run, PATIENCE, &failure), DFLOW_OK);
    CHECK(dfrt_replace_end(l.f.run));
    await_more(&l);

    if (round % 3 > 0) {
      dfrt_run_close_input(l.f.run);
      const dfrt_run_stats stats = run_to_the_end(&l);
      CHECK_EQUAL(l.tally.count, stats.finished);
      CHECK(stats.dropped > 0 && stats.dropped == l.nodes[node].dropped);
    }
    finish(&l.f);
  }
}

int main(void) {
  // So that calls are trivial even under a sanitizer.
  dfrt_next_tuning.slow_call = dfrt_next_tuning.trivial_call = 500000;
  RUN(every_message_is_counted);
  RUN(whoever_looks_sees_the_books_in_order);
  RUN(a_raise_fails_its_own_transaction_and_a_throw_the_run);
  RUN(a_call_that_blocks_holds_up_nothing_above_it);
  RUN(suspending_replacing_and_closing_lose_count_of_nothing);
}
