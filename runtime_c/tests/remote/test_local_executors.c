// Local executors. Run with arguments, this program is an executor that hosts one node of Ops.
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "harness.h"

enum { LARGE = 3000 };

typedef struct supervisor {
  dfrt_run* run;
  const dfrt_node_desc* node;
  const char* proc;
  uint32_t replica;
  pthread_t thread;
  // So that a pid is not killed once it has been waited for.
  pthread_mutex_t lock;
  pid_t pid;
} supervisor;

static int be_executor(char** words) {
  uint64_t numbers[6];
  for (int index = 0; index < 6; index++) numbers[index] = strtoull(words[index + 1], NULL, 10);
  CHECK(dfrt_local_executor_connect((int)numbers[0], numbers[1], -1, (int)numbers[2]));
  static fixture f;
  begin_graph(&f, 1);
  add_op(&f, words[0], (int64_t)numbers[3], 0, NO_STREAM);
  f.graph.address = (dfrt_address){numbers[4], (uint32_t)numbers[5]};
  CHECK_EQUAL(dfrt_run_create(&f.graph, &f.run), DFLOW_OK);
  CHECK(dfrt_run_join(f.run, -1));
  dfrt_hosted_close(f.graph.address.channel);
  finish(&f);
  return 0;
}

static pid_t spawn(const supervisor* self, const dfrt_executor* executor, int arena, dfrt_address address) {
  enum { ARENA = 100 };
  const uint64_t numbers[] = {ARENA,
                              dfrt_executor_offset(executor),
                              (uint64_t)getpid(),
                              (uint64_t)self->node->attrs->value.integer,
                              address.offset,
                              address.channel};
  char texts[6][24], *words[9] = {"executor", (char*)self->proc};
  for (int index = 0; index < 6; index++)
    sprintf(words[index + 2] = texts[index], "%llu", (unsigned long long)numbers[index]);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, arena, ARENA);
  pid_t pid;
  CHECK_EQUAL(posix_spawn(&pid, "/proc/self/exe", &actions, NULL, words, environ), 0);
  posix_spawn_file_actions_destroy(&actions);
  return pid;
}

static void set_pid(supervisor* self, pid_t pid) {
  pthread_mutex_lock(&self->lock);
  self->pid = pid;
  pthread_mutex_unlock(&self->lock);
}

static void* supervise(void* argument) {
  supervisor* self = argument;
  dfrt_executor* executor = dfrt_executor_create(self->run);
  const int arena = fcntl(dfrt_arena_descriptor(self->run), F_DUPFD_CLOEXEC, 0);
  for (dfrt_address address;
       (address = dfrt_executor_host(executor, self->node, self->replica)).offset != 0;) {
    const pid_t pid = spawn(self, executor, arena, address);
    set_pid(self, pid);
    siginfo_t death;
    CHECK_EQUAL(waitid(P_PID, (id_t)pid, &death, WEXITED | WNOWAIT), 0);
    set_pid(self, 0);
    waitpid(pid, NULL, 0);
    // Any other exit means that a sanitizer found a fault.
    CHECK(death.si_status == 0 || (death.si_code == CLD_KILLED && death.si_status == SIGKILL));
    if (!dfrt_executor_reap(executor, "killed", true)) break;
  }
  dfrt_executor_release(executor);
  close(arena);
  return NULL;
}

static void start_supervisor(supervisor* self, fixture* f, dfrt_run* run, uint32_t node, uint32_t replica) {
  *self = (supervisor){run, &f->nodes[node], f->calls[node].proc, replica, .lock = PTHREAD_MUTEX_INITIALIZER};
  CHECK_EQUAL(pthread_create(&self->thread, NULL, supervise, self), 0);
}

static size_t start_remotely(fixture* f, supervisor* supervisors) {
  size_t count = 0;
  for (uint32_t node = 0; node < f->graph.node_count; node++) f->nodes[node].is_remote = true;
  CHECK_EQUAL(dfrt_run_create(&f->graph, &f->run), DFLOW_OK);
  for (uint32_t node = 0; node < f->graph.node_count; node++) {
    for (uint32_t replica = 0; replica == 0 || replica < f->nodes[node].replicas; replica++)
      start_supervisor(&supervisors[count++], f, f->run, node, replica);
  }
  CHECK_EQUAL(dfrt_await_start(f->run, PATIENCE), DFLOW_OK);
  return count;
}

static void finish_remotely(fixture* f, supervisor* supervisors, size_t count) {
  dfrt_run_stop(f->run);
  for (size_t index = 0; index < count; index++) pthread_join(supervisors[index].thread, NULL);
  for (dfrt_event event; dfrt_next_event(f->run, 0, &event) == DFLOW_OK;) dfrt_failure_release(event.failure);
  finish(f);
}

static void kill_executor(supervisor* self) {
  pthread_mutex_lock(&self->lock);
  if (self->pid != 0) kill(self->pid, SIGKILL);
  pthread_mutex_unlock(&self->lock);
}

// Every other one is too large to be copied through a ring.
static dfrt_txn* submit_tensor(fixture* f, int64_t value) {
  return submit_filled(f, value, value % 2 ? LARGE : 1);
}

static void test_kills_and_cancellations_fail_only_their_own_and_leak_nothing(void) {
  enum { WINDOW = 50, ROUNDS = 60 };
  fixture f;
  begin_graph(&f, 8);
  add_output(&f, add_op(&f, "Add", 100,
                        add_op(&f, "AddInPlace", 10, add_op(&f, "AddInPlace", 1, 0, NO_STREAM), NO_STREAM),
                        NO_STREAM));
  f.nodes[1].replicas = 2;
  // This makes its calls blocking, while those of the other nodes are pipelined.
  f.nodes[2].catches_exceptions = true;
  supervisor supervisors[4];
  const size_t count = start_remotely(&f, supervisors);
  int failures = 0;
  for (int round = 0; round < ROUNDS; round++) {
    dfrt_txn* tickets[WINDOW];
    for (int index = 0; index < WINDOW; index++) tickets[index] = submit_tensor(&f, index);
    for (int index = 0; index < WINDOW; index++) {
      if (index == round % WINDOW / 2) kill_executor(&supervisors[(size_t)round % count]);
      if (index % 9 == 0 && index + 5 < WINDOW) dfrt_cancel(tickets[index + 5], false);
      dfrt_answer answer = await_answer(tickets[index]);
      failures += answer.code == DFLOW_E_EXECUTOR_DIED;
      if (answer.code == DFLOW_OK) CHECK_EQUAL(value_of(dfrt_list_pop(&answer.results)), index + 111);
      CHECK(answer.code == DFLOW_OK || answer.code == DFLOW_E_EXECUTOR_DIED ||
            (answer.code == DFLOW_E_DROPPED && index % 9 == 5));
      dfrt_msg_release_all(&answer.results);
      dfrt_failure_release(answer.failure);
    }
  }
  CHECK(failures <= ROUNDS);
  finish_remotely(&f, supervisors, count);
}

static void test_batches_that_were_sent_ahead_outlive_retries_cancellations_and_kills(void) {
  enum { WINDOW = 50, ROUNDS = 30, BAD = 21 };
  fixture f;
  begin_graph(&f, 8);
  f.graph.order = DFRT_ORDER_NONE;
  add_output(&f, add_op(&f, "NegateBatch", BAD, 0, NO_STREAM));
  f.nodes->replicas = 2;
  f.nodes->batch_size = 4;
  f.nodes->retries_batch = true;
  supervisor supervisors[2];
  const size_t count = start_remotely(&f, supervisors);
  int deaths = 0;
  for (int round = 0; round < ROUNDS; round++) {
    dfrt_txn* tickets[WINDOW];
    for (int index = 0; index < WINDOW; index++)
      tickets[index] = submit_filled(&f, index, round % 2 ? LARGE : 1);
    for (int index = 0; index < WINDOW; index++) {
      if (round % 3 == 0 && index == round) kill_executor(&supervisors[(size_t)round % count]);
      if (index % 9 == 0 && index + 5 < WINDOW) dfrt_cancel(tickets[index + 5], false);
      dfrt_answer answer = await_answer(tickets[index]);
      deaths += answer.code == DFLOW_E_EXECUTOR_DIED;
      if (answer.code == DFLOW_OK) CHECK_EQUAL(value_of(dfrt_list_pop(&answer.results)), -index);
      CHECK(answer.code == (index == BAD ? DFLOW_E_UDF_FAILED : DFLOW_OK) ||
            answer.code == DFLOW_E_EXECUTOR_DIED || (answer.code == DFLOW_E_DROPPED && index % 9 == 5));
      dfrt_msg_release_all(&answer.results);
      dfrt_failure_release(answer.failure);
    }
  }
  CHECK(deaths <= ROUNDS / 3 * 4);
  finish_remotely(&f, supervisors, count);
}

static void test_a_source_on_credit_skips_no_item_and_begins_again_after_a_kill(void) {
  fixture f;
  begin_graph(&f, 8);
  add_output(&f, add_op(&f, "Source", 0, NO_STREAM, NO_STREAM));
  supervisor supervisors[1];
  const size_t count = start_remotely(&f, supervisors);
  for (int64_t last = 0, kills = 0, is_killed = false; kills < 10;) {
    dflow_msg* sample;
    dfrt_failure* failure;
    CHECK_EQUAL(dfrt_pull(f.run, 0, PATIENCE, &sample, &failure), DFLOW_OK);
    if (failure != NULL) {
      CHECK(is_killed && failure->code == DFLOW_E_EXECUTOR_DIED);
      dfrt_failure_release(failure);
      continue;
    }
    const int64_t value = value_of(sample);
    if (is_killed && value == 1) {
      is_killed = false;
      last = 0;
      kills++;
    }
    CHECK_EQUAL(value, ++last);
    if (value == 200 + kills) kill_executor(supervisors);
    is_killed |= value == 200 + kills;
  }
  finish_remotely(&f, supervisors, count);
}

static void test_a_queue_proc_reads_and_sends_through_the_driver(void) {
  fixture f;
  begin_graph(&f, 2);
  add_output(&f, add_op(&f, "Add", 1, add_op(&f, "Forward", 0, 0, NO_STREAM), NO_STREAM));
  supervisor supervisors[2];
  const size_t count = start_remotely(&f, supervisors);
  for (int64_t value = 0; value < 500; value++) {
    CHECK_EQUAL(push(&f, value, -1), DFLOW_OK);
    CHECK_EQUAL(pull(&f, 0), value + 1);
  }
  finish_remotely(&f, supervisors, count);
}

static void test_code_is_replaced_under_load(void) {
  enum { VERSIONS = 8, WINDOW = 40 };
  for (int is_remote = 0; is_remote < 2; is_remote++) {
    static fixture versions[VERSIONS];
    supervisor supervisors[VERSIONS];
    for (int version = 0; version < VERSIONS; version++) {
      begin_graph(&versions[version], 4);
      add_output(&versions[version], add_op(&versions[version], "Add", 1000 * version, 0, NO_STREAM));
      versions[version].nodes->is_remote = is_remote;
    }
    fixture* f = versions;
    if (is_remote) start_remotely(f, supervisors);
    if (!is_remote) start(f);
    for (int version = 1; version < VERSIONS; version++) {
      dfrt_txn* tickets[WINDOW];
      CHECK_EQUAL(dfrt_replace_begin(f->run, 0, &versions[version].graph), DFLOW_OK);
      if (is_remote) start_supervisor(&supervisors[version], &versions[version], f->run, 0, 0);
      for (int index = 0; index < WINDOW; index++) tickets[index] = submit_tensor(f, index);
      dfrt_failure* failure;
      CHECK_EQUAL(dfrt_await_replacement(f->run, PATIENCE, &failure), DFLOW_OK);
      CHECK(dfrt_replace_end(f->run) && !dfrt_is_in_use(f->run, versions[version - 1].nodes));
      for (int64_t index = 0, last = 1000 * (version - 1); index < WINDOW; index++) {
        dfrt_answer answer = await_answer(tickets[index]);
        const int64_t added = value_of(dfrt_list_pop(&answer.results)) - index;
        CHECK(added == last || added == 1000 * version);
        last = added;
      }
      CHECK_EQUAL(call(f, 0), 1000 * version);
    }
    finish_remotely(f, supervisors, is_remote ? VERSIONS : 0);
  }
}

int main(int count, char** words) {
  if (count > 1) return be_executor(words + 1);
  RUN(test_kills_and_cancellations_fail_only_their_own_and_leak_nothing);
  RUN(test_batches_that_were_sent_ahead_outlive_retries_cancellations_and_kills);
  RUN(test_a_source_on_credit_skips_no_item_and_begins_again_after_a_kill);
  RUN(test_a_queue_proc_reads_and_sends_through_the_driver);
  RUN(test_code_is_replaced_under_load);
  return 0;
}
