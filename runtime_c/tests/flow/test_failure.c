// Failures, exceptions, retries, suspension and cancellation.
#include "harness.h"

static void expect_failure(fixture* f, int64_t value, dflow_code code, uint32_t node, const char* text) {
  const dfrt_answer answer = await_answer(submit(f, DFRT_AWAITED, value, -1));
  CHECK_EQUAL(answer.code, code);
  CHECK_EQUAL(answer.failure->node, node);
  CHECK(strstr(answer.failure->message, text) != NULL);
  dfrt_failure_release(answer.failure);
}

static void a_failure_keeps_its_place_and_skips_the_nodes_below(void) {
  fixture f;
  begin_graph(&f, 4);
  add_output(&f, add_op(&f, "Total", 0, add_op(&f, "RaiseOn", 2, 0, NO_STREAM), NO_STREAM));
  start(&f);
  for (int64_t value = 1; value <= 3; value++) CHECK_EQUAL(push(&f, value, -1), DFLOW_OK);
  CHECK_EQUAL(pull(&f, 0), 1);
  dflow_msg* sample;
  dfrt_failure* failure;
  CHECK_EQUAL(dfrt_pull(f.run, 0, PATIENCE, &sample, &failure), DFLOW_OK);
  CHECK_EQUAL(failure->code, DFLOW_E_UDF_FAILED);
  CHECK_EQUAL(failure->trans_id, 2);
  dfrt_failure_release(failure);
  CHECK_EQUAL(pull(&f, 0), 4);
  finish(&f);
}

static void a_catcher_hears_of_an_exception_once_and_before_data(void) {
  fixture f;
  begin_graph(&f, 4);
  add_output(&f, add_op(&f, "Catch", 0, add_op(&f, "RaiseOn", 2, 0, NO_STREAM), NO_STREAM));
  f.nodes[1].catches_exceptions = true;
  start(&f);
  CHECK_EQUAL(call(&f, 1), 0);
  expect_failure(&f, 2, DFLOW_E_UDF_FAILED, 0, "code 7");
  CHECK_EQUAL(call(&f, 3), 77);
  finish(&f);
}

static void a_throw_fails_the_run(void) {
  fixture f;
  begin_graph(&f, 1);
  add_output(&f, add_op(&f, "ThrowOn", 2, add_op(&f, "Add", 0, 0, NO_STREAM), NO_STREAM));
  start(&f);
  expect_failure(&f, 2, DFLOW_E_NODE_FAILED, 1, "ThrowOn threw std::out_of_range: too far");
  CHECK_EQUAL(dfrt_read_node_stats(f.run, 1).state, DFRT_PROC_ERROR);
  CHECK(submit(&f, DFRT_AWAITED, 1, -1) == NULL);
  CHECK_EQUAL(dfrt_await_end(f.run, PATIENCE), DFLOW_E_CLOSED);
  finish(&f);
}

static void a_pending_proc_is_called_again_with_its_input(void) {
  fixture f;
  begin_graph(&f, 4);
  add_output(&f, add_op(&f, "Pend", 3, 0, NO_STREAM));
  start(&f);
  CHECK_EQUAL(call(&f, 100), 103);
  CHECK_EQUAL(call(&f, 200), 206);
  finish(&f);
}

static void a_suspended_node_drops_its_input(void) {
  fixture f;
  begin_graph(&f, 4);
  add_output(&f, add_op(&f, "Total", 0, 0, NO_STREAM));
  start(&f);
  dfrt_run_suspend(f.run, 0, true);
  CHECK_EQUAL(dfrt_read_node_stats(f.run, 0).state, DFRT_SUSPEND);
  expect_failure(&f, 5, DFLOW_E_SUSPENDED, 0, "suspended");
  dfrt_run_suspend(f.run, 0, false);
  CHECK_EQUAL(call(&f, 1), 1);
  CHECK_EQUAL(dfrt_read_run_stats(f.run).dropped, 1);
  finish(&f);
}

static void no_call_starts_after_a_timeout_or_a_cancellation(void) {
  fixture f;
  begin_graph(&f, 1);
  add_output(&f, add_op(&f, "Add", 0, add_op(&f, "Meet", 2, 0, NO_STREAM), NO_STREAM));
  start(&f);
  atomic_int met = 0;
  dfrt_txn* running = submit(&f, DFRT_AWAITED, (intptr_t)&met, -1);
  await_count(&met, 1);
  dfrt_txn* queued = submit(&f, DFRT_AWAITED, 0, 0.01);
  dfrt_txn* waiting = submit(&f, DFRT_AWAITED, 0, 0.01);
  CHECK_EQUAL(await_answer(queued).code, DFLOW_E_TIMEOUT);
  CHECK_EQUAL(await_answer(waiting).code, DFLOW_E_TIMEOUT);
  dfrt_cancel(running, false);
  CHECK_EQUAL(await_answer(running).code, DFLOW_E_DROPPED);
  met++;
  CHECK_EQUAL(call(&f, 0), 0);
  CHECK_EQUAL(dfrt_read_node_stats(f.run, 0).calls, 2);
  CHECK_EQUAL(dfrt_read_node_stats(f.run, 1).calls, 1);
  CHECK_EQUAL(dfrt_read_run_stats(f.run).dropped, 3);
  finish(&f);
}

static void a_failure_whose_ticket_is_dropped_becomes_an_event(void) {
  fixture f;
  begin_graph(&f, 4);
  add_output(&f, add_op(&f, "RaiseOn", 2, 0, NO_STREAM));
  start(&f);
  dfrt_txn* ticket = submit(&f, DFRT_AWAITED, 2, -1);
  call(&f, 1);
  dfrt_release_ticket(ticket);
  dfrt_event event;
  CHECK_EQUAL(dfrt_next_event(f.run, PATIENCE, &event), DFLOW_OK);
  CHECK_EQUAL(event.kind, DFRT_EVENT_UNSEEN);
  dfrt_failure_release(event.failure);
  finish(&f);
}

static void stopping_under_load_frees_everything(void) {
  const dfrt_delivery deliveries[] = {DFRT_AWAITED, DFRT_STREAMED, DFRT_PULLED};
  for (int round = 0; round < 200; round++) {
    fixture f;
    begin_graph(&f, 1 + (uint32_t)round % 3);
    const uint32_t items = add_op(&f, "CountUp", 0, add_op(&f, "RaiseOn", 3, 0, NO_STREAM), NO_STREAM);
    add_output(&f, add_op(&f, "Add", 0, add_op(&f, "ThrowOn", round % 40, items, NO_STREAM), 0));
    start(&f);
    dfrt_txn* tickets[20];
    for (int index = 0; index < 20; index++) {
      const dfrt_delivery delivery = deliveries[(size_t)index % (sizeof deliveries / sizeof *deliveries)];
      tickets[index] = submit(&f, delivery, index, delivery == DFRT_PULLED ? 0 : -1);
    }
    dfrt_answer answer;
    if (tickets[round % 20] != NULL) {
      CHECK_EQUAL(dfrt_await_answer(tickets[round % 20], PATIENCE, &answer), DFLOW_OK);
      dfrt_msg_release_all(&answer.results);
      dfrt_failure_release(answer.failure);
    }
    dfrt_run_stop(f.run);
    for (int index = 0; index < 20 && tickets[index] != NULL; index++) dfrt_release_ticket(tickets[index]);
    finish(&f);
  }
}

int main(void) {
  RUN(a_failure_keeps_its_place_and_skips_the_nodes_below);
  RUN(a_catcher_hears_of_an_exception_once_and_before_data);
  RUN(a_throw_fails_the_run);
  RUN(a_pending_proc_is_called_again_with_its_input);
  RUN(a_suspended_node_drops_its_input);
  RUN(no_call_starts_after_a_timeout_or_a_cancellation);
  RUN(a_failure_whose_ticket_is_dropped_becomes_an_event);
  RUN(stopping_under_load_frees_everything);
}
