#include <unistd.h>

#include "harness.h"

static void begin_one_call(fixture* f, const char* library, const char* factory, const char* proc) {
  begin_graph(f, 4);
  add_output(f, add_call(f, add_node(f, library, factory), proc, 0, NO_STREAM));
}

static void expect_no_start(fixture* f, dflow_code code, const char* text) {
  CHECK_EQUAL(try_start(f), DFLOW_E_CLOSED);
  dfrt_failure* failure = dfrt_run_failure(f->run);
  CHECK_EQUAL(failure->code, code);
  CHECK(strstr(failure->message, text) != NULL);
  dfrt_failure_release(failure);
  finish(f);
}

static void what_cannot_be_loaded_says_why(void) {
  fixture f;
  begin_one_call(&f, UDFS ".missing", "Ops", "Add");
  expect_no_start(&f, DFLOW_E_LOAD, ".missing");
  begin_one_call(&f, UDFS, "Oops", "Add");
  expect_no_start(&f, DFLOW_E_LOAD, "it has Ops, WhichLibrary");
  begin_one_call(&f, UDFS, "Ops", "Subtract");
  expect_no_start(&f, DFLOW_E_LOAD, "no proc Subtract; it has Add,");
  begin_one_call(&f, FUTURE_ABI, "Ops", "Add");
  expect_no_start(&f, DFLOW_E_VERSION, "ABI version");
  begin_one_call(&f, UDFS, "Ops", "Add");
  set_attr(&f, 0, "inits", -1);
  expect_no_start(&f, DFLOW_E_INIT_FAILED, "no such device");
}

static void bad_wiring_is_refused(void) {
  fixture f;
  begin_one_call(&f, UDFS, "Ops", "Add");
  f.inputs[0][0].stream = 1;
  CHECK_EQUAL(dfrt_run_create(&f.graph, &f.run), DFLOW_E_GRAPH_SHAPE);
}

static void two_libraries_may_register_one_name_again_and_again(void) {
  for (int round = 0; round < 3; round++) {
    fixture first, second;
    begin_one_call(&first, UDFS, "WhichLibrary", "__call__");
    begin_one_call(&second, UDFS_TWIN, "WhichLibrary", "__call__");
    start(&first);
    start(&second);
    CHECK_EQUAL(call(&first, 0), 1);
    finish(&first);
    CHECK_EQUAL(call(&second, 0), 2);
    finish(&second);
  }
}

static void one_thread_builds_and_destroys_for_every_run(void) {
  fixture runs[2];
  atomic_int closed_on = 0;
  for (int index = 0; index < 2; index++) {
    begin_one_call(&runs[index], UDFS, "Ops", "BuiltOn");
    set_attr(&runs[index], 0, "closed_on", (intptr_t)&closed_on);
    start(&runs[index]);
  }
  const int64_t loader = call(&runs[0], 0);
  CHECK(loader != gettid());
  CHECK_EQUAL(call(&runs[1], 0), loader);
  finish(&runs[0]);
  finish(&runs[1]);
  CHECK_EQUAL(closed_on, loader);
}

static void procs_share_one_object_that_is_initialised_until_it_is_ready(void) {
  fixture f;
  begin_graph(&f, 4);
  const uint32_t node = add_node(&f, UDFS, "Ops");
  set_attr(&f, node, "inits", 3);
  const uint32_t inits = add_call(&f, node, "Inits", 0, NO_STREAM);
  add_output(&f, add_call(&f, node, "Total", add_call(&f, node, "Total", inits, NO_STREAM), NO_STREAM));
  start(&f);
  CHECK_EQUAL(call(&f, 0), 6);
  finish(&f);
}

static void a_new_loader_takes_over_from_one_that_is_stuck(void) {
  fixture stuck, next;
  atomic_int gate = 0;
  begin_one_call(&stuck, UDFS, "Ops", "Add");
  set_attr(&stuck, 0, "gate", (intptr_t)&gate);
  CHECK_EQUAL(dfrt_run_create(&stuck.graph, &stuck.run), DFLOW_OK);
  await_count(&gate, 1);
  dfrt_run_stop(stuck.run);
  CHECK(!dfrt_run_join(stuck.run, 0.01));
  CHECK(dfrt_read_node_stats(stuck.run, 0).busy_replicas > 0);
  dfrt_run_abandon(stuck.run);

  begin_one_call(&next, UDFS, "Ops", "Add");
  start(&next);
  CHECK_EQUAL(call(&next, 5), 5);
  finish(&next);
  gate++;
  finish(&stuck);
}

int main(void) {
  RUN(what_cannot_be_loaded_says_why);
  RUN(bad_wiring_is_refused);
  RUN(two_libraries_may_register_one_name_again_and_again);
  RUN(one_thread_builds_and_destroys_for_every_run);
  RUN(procs_share_one_object_that_is_initialised_until_it_is_ready);
  RUN(a_new_loader_takes_over_from_one_that_is_stuck);
}
