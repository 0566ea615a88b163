// A completion queue's eventfd is readable exactly while an answered ticket waits in the queue.
#include <poll.h>

#include "harness.h"
#include "run/completion.h"

static bool is_readable(int descriptor, double timeout) {
  return poll(&(struct pollfd){.fd = descriptor, .events = POLLIN}, 1, (int)(timeout * 1000)) == 1;
}

static void start_one_stage(fixture* f) {
  begin_graph(f, 4);
  add_output(f, add_op(f, "Add", 0, 0, NO_STREAM));
  start(f);
}

static dfrt_txn* submit_request(fixture* f, dfrt_request request) {
  dfrt_list inputs = {0};
  dfrt_list_append(&inputs, dfrt_msg_create(dfrt_run_pool(f->run), DFLOW_MSG_NONE));
  dfrt_txn* ticket;
  CHECK_EQUAL(dfrt_submit(f->run, &request, &inputs, &ticket), DFLOW_OK);
  return ticket;
}

static dfrt_txn* submit_to(fixture* f, dfrt_completions* queue, uint64_t token) {
  return submit_request(f, (dfrt_request){.timeout = -1, .completions = queue, .token = token});
}

static uint64_t take_one(dfrt_completions* queue) {
  uint64_t token;
  size_t count;
  CHECK_EQUAL(dfrt_completions_take(queue, 0, &token, 1, &count), DFLOW_OK);
  return token;
}

static void the_eventfd_follows_the_queue(void) {
  fixture f;
  start_one_stage(&f);
  dfrt_completions* queue = dfrt_completions_create(f.run, DFRT_NEVER_POSTS);
  dfrt_txn *first = submit_to(&f, queue, 1), *second = submit_to(&f, queue, 2);
  // Answers keep their order, so after this call both are in the queue, before its eventfd is made.
  call(&f, 0);
  const int descriptor = dfrt_completions_descriptor(queue);
  for (uint64_t token = 1; token <= 2; token++) {
    CHECK(is_readable(descriptor, 0));
    CHECK_EQUAL(take_one(queue), token);
  }
  CHECK(!is_readable(descriptor, 0));

  dfrt_txn* third = submit_to(&f, queue, 3);
  CHECK(is_readable(descriptor, PATIENCE));
  dfrt_release_ticket(third);
  CHECK(!is_readable(descriptor, 0));

  dfrt_release_ticket(first);
  dfrt_release_ticket(second);
  dfrt_completions_destroy(queue);
  finish(&f);
}

static void a_token_follows_its_ticket_to_another_queue_and_to_that_queue_s_heir(void) {
  fixture f;
  start_one_stage(&f);
  dfrt_completions* host = dfrt_completions_create(f.run, DFRT_ALWAYS_POSTS);
  dfrt_completions* loop = dfrt_completions_create(f.run, DFRT_NEVER_POSTS);
  const int descriptor = dfrt_completions_descriptor(loop);
  dfrt_txn* first = submit_to(&f, host, 1);
  CHECK(dfrt_completions_adopt(loop, first));
  CHECK(is_readable(descriptor, PATIENCE));

  dfrt_completions_hand_over(loop, host);
  CHECK_EQUAL(take_one(host), 1);
  dfrt_txn* second = submit_to(&f, loop, 2);
  call(&f, 0);
  dfrt_run_stop(f.run);
  CHECK(!dfrt_completions_adopt(loop, second));
  CHECK_EQUAL(take_one(host), 2);

  dfrt_release_ticket(first);
  dfrt_release_ticket(second);
  dfrt_completions_destroy(loop);
  dfrt_completions_destroy(host);
  finish(&f);
}

static void a_watch_for_a_pull_is_announced_by_a_sample_a_request_or_a_stop(void) {
  fixture f;
  start_one_stage(&f);
  dfrt_completions* queue = dfrt_completions_create(f.run, DFRT_NEVER_POSTS);
  const int descriptor = dfrt_completions_descriptor(queue);
  CHECK_EQUAL(dfrt_watch_pull(f.run, queue, 1), DFLOW_E_TIMEOUT);
  CHECK(!is_readable(descriptor, 0));
  dfrt_end_pull_watches(f.run);
  CHECK_EQUAL(take_one(queue), 1);

  CHECK_EQUAL(dfrt_watch_pull(f.run, queue, 2), DFLOW_E_TIMEOUT);
  dfrt_release_ticket(submit_request(&f, (dfrt_request){.delivery = DFRT_PULLED, .timeout = -1}));
  CHECK(is_readable(descriptor, PATIENCE));
  CHECK_EQUAL(take_one(queue), 2);
  CHECK_EQUAL(dfrt_watch_pull(f.run, queue, 3), DFLOW_OK);
  dflow_msg* sample;
  dfrt_failure* failure;
  CHECK_EQUAL(dfrt_pull(f.run, DFRT_ANY_OUTPUT, 0, &sample, &failure), DFLOW_OK);
  dfrt_msg_release(sample);

  CHECK_EQUAL(dfrt_watch_pull(f.run, queue, 4), DFLOW_E_TIMEOUT);
  dfrt_run_stop(f.run);
  CHECK_EQUAL(take_one(queue), 4);
  dfrt_completions_destroy(queue);
  finish(&f);
}

static void a_spin_sees_a_token_and_leaves_it_for_the_eventfd(void) {
  fixture f;
  start_one_stage(&f);
  dfrt_completions* queue = dfrt_completions_create(f.run, DFRT_NEVER_POSTS);
  const int descriptor = dfrt_completions_descriptor(queue);
  CHECK(!dfrt_completions_spin(queue));
  dfrt_txn* ticket = submit_to(&f, queue, 1);
  const int64_t deadline = dfrt_deadline_in(PATIENCE);
  while (!dfrt_completions_spin(queue)) CHECK(dfrt_now() < deadline);
  CHECK(is_readable(descriptor, 0));
  CHECK_EQUAL(take_one(queue), 1);
  dfrt_release_ticket(ticket);
  dfrt_completions_destroy(queue);
  finish(&f);
}

int main(void) {
  RUN(a_spin_sees_a_token_and_leaves_it_for_the_eventfd);
  RUN(the_eventfd_follows_the_queue);
  RUN(a_token_follows_its_ticket_to_another_queue_and_to_that_queue_s_heir);
  RUN(a_watch_for_a_pull_is_announced_by_a_sample_a_request_or_a_stop);
}
