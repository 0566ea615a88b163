// A completion queue's eventfd is readable exactly while an answered ticket waits in the queue.
#include <poll.h>

#include "harness.h"
#include "run/completion.h"

static bool is_readable(int descriptor, double timeout) {
  return poll(&(struct pollfd){.fd = descriptor, .events = POLLIN}, 1, (int)(timeout * 1000)) == 1;
}

static dfrt_txn* submit_to(fixture* f, dfrt_completions* queue, uint64_t token) {
  const dfrt_request request = {.timeout = -1, .completions = queue, .token = token};
  dfrt_list inputs = {0};
  dfrt_list_append(&inputs, dfrt_msg_create(dfrt_run_pool(f->run), DFLOW_MSG_NONE));
  dfrt_txn* ticket;
  CHECK_EQUAL(dfrt_submit(f->run, &request, &inputs, &ticket), DFLOW_OK);
  return ticket;
}

static uint64_t take_one(dfrt_completions* queue) {
  uint64_t token;
  size_t count;
  CHECK_EQUAL(dfrt_completions_take(queue, 0, &token, 1, &count), DFLOW_OK);
  return token;
}

static void the_eventfd_follows_the_queue(void) {
  fixture f;
  begin_graph(&f, 4);
  add_output(&f, add_op(&f, "Add", 0, 0, NO_STREAM));
  start(&f);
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

int main(void) { RUN(the_eventfd_follows_the_queue); }
