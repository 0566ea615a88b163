// Order, backpressure, joins and the choice of workers.
#include <sched.h>

#include "harness.h"

enum { MANY = 20000 };

static void build_diamond(fixture* f, uint32_t depth) {
  begin_graph(f, depth);
  const uint32_t left = add_op(f, "AddInPlace", 1, 0, NO_STREAM);
  const uint32_t right = add_op(f, "AddInPlace", 10, add_op(f, "Add", 100, 0, NO_STREAM), NO_STREAM);
  add_output(f, add_op(f, "Add", 0, left, right));
  start(f);
}

static void* push_many(void* f) {
  for (int64_t value = 0; value < MANY; value++) CHECK_EQUAL(push(f, value, -1), DFLOW_OK);
  dfrt_run_close_input(((fixture*)f)->run);
  return NULL;
}

static void a_stream_keeps_its_order_at_any_depth(void) {
  for (uint32_t depth = 1; depth <= 16; depth *= 4) {
    fixture f;
    build_diamond(&f, depth);
    pthread_t pusher;
    pthread_create(&pusher, NULL, push_many, &f);
    for (int64_t value = 0; value < MANY; value++) CHECK_EQUAL(pull(&f, DFRT_ANY_OUTPUT), 2 * value + 111);
    pthread_join(pusher, NULL);
    CHECK_EQUAL(dfrt_await_end(f.run, PATIENCE), DFLOW_OK);
    finish(&f);
  }
}

static void* call_many(void* f) {
  for (int64_t value = 0; value < MANY / 4; value++) CHECK_EQUAL(call(f, value), 2 * value + 111);
  return NULL;
}

static void each_of_several_callers_gets_its_own_result(void) {
  fixture f;
  build_diamond(&f, 2);
  pthread_t callers[4];
  for (int index = 0; index < 4; index++) pthread_create(&callers[index], NULL, call_many, &f);
  for (int index = 0; index < 4; index++) pthread_join(callers[index], NULL);
  finish(&f);
}

static void the_steady_state_allocates_nothing(void) {
  fixture f;
  build_diamond(&f, 16);
  call_many(&f);
  // What is in flight for one transaction, with room for the branches to interleave.
  CHECK(dfrt_read_run_stats(f.run).allocations < 32);
  finish(&f);
}

static void a_full_output_holds_the_sender_until_it_is_read(void) {
  fixture f;
  begin_graph(&f, 1);
  add_output(&f, add_op(&f, "CountUp", 0, 0, NO_STREAM));
  start(&f);
  CHECK_EQUAL(push(&f, 5, -1), DFLOW_OK);
  while (dfrt_read_node_stats(f.run, 0).state != DFRT_REPUBLISH_OUTPUT_DATA) sched_yield();
  CHECK_EQUAL(push(&f, 2, 0), DFLOW_OK);
  CHECK_EQUAL(push(&f, 9, 0), DFLOW_E_TIMEOUT);
  const int64_t expected[] = {0, 1, 2, 3, 4, 0, 1};
  for (int index = 0; index < 7; index++) CHECK_EQUAL(pull(&f, 0), expected[index]);
  finish(&f);
}

static void unread_samples_are_set_aside_for_a_waiting_caller(void) {
  fixture f;
  begin_graph(&f, 1);
  add_output(&f, add_op(&f, "CountUp", 0, 0, NO_STREAM));
  start(&f);
  CHECK_EQUAL(push(&f, 50, -1), DFLOW_OK);
  CHECK_EQUAL(call(&f, 1), 0);
  for (int64_t value = 0; value < 50; value++) CHECK_EQUAL(pull(&f, 0), value);
  finish(&f);
}

static void a_join_matches_labels_and_outwaits_a_silent_branch(void) {
  fixture f;
  begin_graph(&f, 1);
  const uint32_t items = add_op(&f, "Add", 0, add_op(&f, "CountUp", 0, 0, NO_STREAM), NO_STREAM);
  const uint32_t pairs = add_op(&f, "Add", 0, items, add_op(&f, "KeepMultiples", 40, items, NO_STREAM));
  add_output(&f, add_op(&f, "Add", 0, pairs, 0));
  start(&f);
  for (int round = 0; round < 3; round++) {
    dfrt_answer answer = await_answer(submit(&f, DFRT_AWAITED, 100, -1));
    CHECK_EQUAL(answer.results.count, 3);
    for (int64_t item = 0; item < 100; item += 40)
      CHECK_EQUAL(value_of(dfrt_list_pop(&answer.results)), 2 * item + 100);
  }
  finish(&f);
}

static void an_optional_input_gets_none(void) {
  fixture f;
  begin_graph(&f, 1);
  add_output(&f, add_op(&f, "Add", 0, 0, add_op(&f, "KeepMultiples", 2, 0, NO_STREAM)));
  f.inputs[1][1].is_optional = true;
  start(&f);
  CHECK_EQUAL(call(&f, 4), 8);
  CHECK_EQUAL(call(&f, 5), 1005);
  finish(&f);
}

// Each of the nodes returns only when all of them are in their call.
static void nodes_that_block_overlap_even_if_they_were_quick(void) {
  enum { NODES = 6 };
  fixture f;
  begin_graph(&f, 4);
  uint32_t last = 0;
  for (int node = 0; node < NODES; node++) last = add_op(&f, "Meet", NODES, 0, NO_STREAM);
  add_output(&f, last);
  start(&f);
  for (int round = 0; round < 3; round++) {
    atomic_int met = 0;
    call(&f, (intptr_t)&met);
    CHECK_EQUAL(met, NODES);
    for (int quick = 0; quick < 200; quick++) call(&f, 0);
  }
  finish(&f);
}

static void the_watchdog_rescues_a_lost_wake_up(void) {
  fixture f;
  begin_graph(&f, 4);
  add_output(&f, add_op(&f, "Add", 1, 0, NO_STREAM));
  start(&f);
  // The node looks scheduled while its message comes, so nobody is woken.
  dfrt_acquire(&f.run->flow.lock);
  f.run->serving[0]->replicas->runnable.list = &(dfrt_list){0};
  dfrt_unlock(&f.run->flow.lock);
  CHECK_EQUAL(push(&f, 1, -1), DFLOW_OK);
  dfrt_acquire(&f.run->flow.lock);
  f.run->serving[0]->replicas->runnable.list = NULL;
  dfrt_unlock(&f.run->flow.lock);

  CHECK_EQUAL(pull(&f, 0), 2);
  dfrt_acquire(&f.run->flow.lock);
  CHECK_EQUAL(f.run->rescues--, 1);
  dfrt_unlock(&f.run->flow.lock);
  finish(&f);
}

int main(void) {
  RUN(a_stream_keeps_its_order_at_any_depth);
  RUN(each_of_several_callers_gets_its_own_result);
  RUN(the_steady_state_allocates_nothing);
  RUN(a_full_output_holds_the_sender_until_it_is_read);
  RUN(unread_samples_are_set_aside_for_a_waiting_caller);
  RUN(a_join_matches_labels_and_outwaits_a_silent_branch);
  RUN(an_optional_input_gets_none);
  RUN(nodes_that_block_overlap_even_if_they_were_quick);
  RUN(the_watchdog_rescues_a_lost_wake_up);
}
