// Remote executors, with sockets in place of Ray. Run with arguments, this program is an executor that hosts
// one node of Ops. Forwarded batches pass through the test, which so chooses whether the driver or the
// follower gets each one first.
#include <signal.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "harness.h"
#include "remote/transport/mailbox.h"

enum { STAGES = 3, LARGE = 10000, SOCKET = 100, MAX_OOB_PAYLOADS = DFRT_MAX_REMOTE_CALLS };

// A message batch on a socket.
typedef struct packet {
  struct {
    uint64_t record_size;
    uint32_t oob_payload_count;
    uint32_t follower;
  } head;
  char* records;
  struct {
    uint64_t key, size;
    char* bytes;
  } oob_payloads[MAX_OOB_PAYLOADS];
} packet;

// Sends or receives. Returns false once the other end has closed.
static bool move(int socket, void* bytes, size_t size, bool is_sent) {
  return size == 0 || (is_sent ? send(socket, bytes, size, MSG_NOSIGNAL)
                               : recv(socket, bytes, size, MSG_WAITALL)) == (ssize_t)size;
}

static bool move_packet(int socket, packet* data, bool is_sent) {
  if (!move(socket, &data->head, sizeof data->head, is_sent)) return false;
  if (!is_sent) data->records = realloc(data->records, data->head.record_size + 1);
  bool is_whole = move(socket, data->records, data->head.record_size, is_sent);
  for (uint32_t at = 0; is_whole && at < data->head.oob_payload_count; at++) {
    is_whole = move(socket, &data->oob_payloads[at], 2 * sizeof(uint64_t), is_sent);
    if (is_whole && !is_sent)
      data->oob_payloads[at].bytes = realloc(data->oob_payloads[at].bytes, data->oob_payloads[at].size);
    is_whole = is_whole && move(socket, data->oob_payloads[at].bytes, data->oob_payloads[at].size, is_sent);
  }
  return is_whole;
}

static void free_packet(packet* data) {
  for (int at = 0; at < MAX_OOB_PAYLOADS; at++) free(data->oob_payloads[at].bytes);
  free(data->records);
  free(data);
}

static void receive_oob_payloads(dfrt_mailbox* mailbox, const packet* data) {
  for (uint32_t at = 0; at < data->head.oob_payload_count; at++) {
    dfrt_buffer* buffer = dfrt_buffer_alloc_local(mailbox->pool, data->oob_payloads[at].size);
    memcpy(buffer->bytes, data->oob_payloads[at].bytes, buffer->size);
    CHECK(dfrt_mailbox_receive(mailbox, data->oob_payloads[at].key, buffer));
  }
}

// One end of a socket.
typedef struct end {
  dfrt_mailbox* mailbox;
  int socket;
  pthread_mutex_t lock;
  atomic_bool is_over;
  uint32_t id;
  pid_t pid;
} end;

static void* send_batches(void* argument) {
  end* self = argument;
  packet* data = malloc(sizeof *data);
  for (dfrt_message_batch batch; !self->is_over;) {
    if (!dfrt_mailbox_take(self->mailbox, -1, &batch)) continue;
    data->records = batch.records.bytes;
    data->head.record_size = batch.records.end;
    data->head.follower = (uint32_t)(uintptr_t)dfrt_table_get(&batch.followers, 0);
    data->head.oob_payload_count = 0;
    DFRT_EACH(dfrt_oob_payload, each, &batch.oob_payloads) {
      const uint32_t at = data->head.oob_payload_count++;
      data->oob_payloads[at].key = each->key;
      data->oob_payloads[at].size = each->buffer->size;
      data->oob_payloads[at].bytes = each->buffer->bytes;
    }
    pthread_mutex_lock(&self->lock);
    move_packet(self->socket, data, true);
    pthread_mutex_unlock(&self->lock);
    dfrt_message_batch_clear(&batch);
  }
  free(data);
  return NULL;
}

static end to_driver = {.socket = SOCKET, .lock = PTHREAD_MUTEX_INITIALIZER};

static void* run_node(void* argument) {
  fixture* f = argument;
  CHECK_EQUAL(dfrt_run_create(&f->graph, &f->run), DFLOW_OK);
  CHECK(dfrt_run_join(f->run, -1));
  dfrt_hosted_close(f->graph.address.channel);
  dfrt_mailbox_flush_within(to_driver.mailbox, 0);
  return NULL;
}

static int be_executor(char** words) {
  static uint64_t journal[512];
  static fixture f;
  to_driver.mailbox = dfrt_remote_executor_connect((uint32_t)atoi(words[0]), journal, sizeof journal);
  begin_graph(&f, 1);
  add_op(&f, "Add", atoi(words[1]), 0, NO_STREAM);
  f.nodes->is_cross_host = true;
  f.graph.address.channel = (uint32_t)atoi(words[2]);
  pthread_t sender, node;
  CHECK_EQUAL(pthread_create(&sender, NULL, send_batches, &to_driver), 0);
  for (packet* data = calloc(1, sizeof *data); move_packet(SOCKET, data, false);) {
    receive_oob_payloads(to_driver.mailbox, data);
    (data->head.follower != 0 ? dfrt_remote_executor_deliver_forwarded : dfrt_remote_executor_deliver)(
        data->records, data->head.record_size);
    if (f.graph.address.offset != 0) continue;
    f.graph.address.offset = dfrt_remote_executor_address(f.graph.address.channel);
    CHECK_EQUAL(pthread_create(&node, NULL, run_node, &f), 0);
  }
  _exit(0);
}

static fixture graph;
static end ends[STAGES];

static void start_executor(end* self, dfrt_address address) {
  int pair[2];
  CHECK_EQUAL(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair), 0);
  const uint32_t numbers[] = {dfrt_mailbox_id(self->mailbox),
                              (uint32_t)graph.attrs[self - ends]->value.integer, address.channel};
  char texts[3][12], *words[5] = {"executor"};
  for (int index = 0; index < 3; index++) sprintf(words[index + 1] = texts[index], "%u", numbers[index]);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, pair[1], SOCKET);
  pthread_mutex_lock(&self->lock);
  CHECK_EQUAL(posix_spawn(&self->pid, "/proc/self/exe", &actions, NULL, words, environ), 0);
  self->socket = pair[0];
  self->id = numbers[0];
  self->is_over = false;
  pthread_mutex_unlock(&self->lock);
  posix_spawn_file_actions_destroy(&actions);
  close(pair[1]);
}

static void forward(packet* data) {
  for (end* each = ends; data->head.follower != 0 && each < ends + STAGES; each++) {
    pthread_mutex_lock(&each->lock);
    if (each->id == data->head.follower) move_packet(each->socket, data, true);
    pthread_mutex_unlock(&each->lock);
  }
}

static atomic_int forwarded_batches;

static void* supervise(void* argument) {
  end* self = argument;
  dfrt_executor* executor = dfrt_executor_create(graph.run);
  packet* data = calloc(1, sizeof *data);
  for (bool is_needed = true; is_needed; is_needed = dfrt_executor_reap(executor, "killed", true)) {
    self->mailbox = dfrt_executor_use_mailbox(executor);
    const dfrt_address address = dfrt_executor_host(executor, &graph.nodes[self - ends], 0);
    if (address.offset == 0) break;
    start_executor(self, address);
    pthread_t sender;
    CHECK_EQUAL(pthread_create(&sender, NULL, send_batches, self), 0);
    while (move_packet(self->socket, data, false)) {
      const bool is_forwarded_first = data->head.follower != 0 && forwarded_batches++ % 2;
      if (is_forwarded_first) forward(data);
      receive_oob_payloads(self->mailbox, data);
      dfrt_executor_deliver(executor, data->records, data->head.record_size);
      if (!is_forwarded_first) forward(data);
    }
    self->is_over = true;
    dfrt_mailbox_flush_within(self->mailbox, 0);
    pthread_join(sender, NULL);
    int status;
    pthread_mutex_lock(&self->lock);
    waitpid(self->pid, &status, 0);
    close(self->socket);
    self->id = 0;
    pthread_mutex_unlock(&self->lock);
    // Any other exit means that a sanitizer found a fault.
    CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
    dfrt_executor_lose_track(executor);
  }
  dfrt_executor_release(executor);
  free_packet(data);
  return NULL;
}

static void kill_executor(end* self) {
  pthread_mutex_lock(&self->lock);
  if (self->id != 0) kill(self->pid, SIGKILL);
  pthread_mutex_unlock(&self->lock);
}

static void test_a_chain_outlives_kills_cancellations_and_suspensions_and_leaks_nothing(void) {
  enum { WINDOW = 80, ROUNDS = 90 };
  begin_graph(&graph, 16);
  add_output(&graph,
             add_op(&graph, "Add", 100,
                    add_op(&graph, "Add", 10, add_op(&graph, "Add", 1, 0, NO_STREAM), NO_STREAM), NO_STREAM));
  for (int node = 0; node < STAGES; node++) {
    graph.nodes[node].is_remote = graph.nodes[node].is_cross_host = true;
    pthread_mutex_init(&ends[node].lock, NULL);
  }
  CHECK_EQUAL(dfrt_run_create(&graph.graph, &graph.run), DFLOW_OK);
  pthread_t supervisors[STAGES];
  for (int node = 0; node < STAGES; node++)
    CHECK_EQUAL(pthread_create(&supervisors[node], NULL, supervise, &ends[node]), 0);
  CHECK_EQUAL(dfrt_await_start(graph.run, PATIENCE), DFLOW_OK);

  int results = 0;
  for (int round = 0; round < ROUNDS; round++) {
    const uint32_t victim = (uint32_t)round / 3 % STAGES;
    dfrt_txn* tickets[WINDOW];
    for (int index = 0; index < WINDOW; index++)
      tickets[index] = submit_filled(&graph, index, index % 7 ? 1 : LARGE);
    for (int index = 0; index < WINDOW; index++) {
      if (round % 3 == 0 && index == round / 3) kill_executor(&ends[victim]);
      if (round % 3 == 1 && (index == 3 || index == 9)) dfrt_run_suspend(graph.run, victim, index == 3);
      if (index % 9 == 0 && index + 5 < WINDOW) dfrt_cancel(tickets[index + 5], false);
      dfrt_answer answer = await_answer(tickets[index]);
      results += answer.code == DFLOW_OK;
      if (answer.code == DFLOW_OK) CHECK_EQUAL(value_of(dfrt_list_pop(&answer.results)), index + 111);
      CHECK(answer.code == DFLOW_OK || answer.code == DFLOW_E_EXECUTOR_DIED ||
            (answer.code == DFLOW_E_SUSPENDED && round % 3 == 1) ||
            (answer.code == DFLOW_E_DROPPED && index % 9 == 5));
      dfrt_msg_release_all(&answer.results);
      dfrt_failure_release(answer.failure);
    }
  }
  CHECK(results > WINDOW * ROUNDS / 6 && forwarded_batches > 0);

  dfrt_run_stop(graph.run);
  CHECK(dfrt_run_join(graph.run, PATIENCE));
  for (int node = 0; node < STAGES; node++) {
    kill_executor(&ends[node]);
    pthread_join(supervisors[node], NULL);
  }
  for (dfrt_event event; dfrt_next_event(graph.run, 0, &event) == DFLOW_OK;)
    dfrt_failure_release(event.failure);
  finish(&graph);
}

int main(int count, char** words) {
  if (count > 1) return be_executor(words + 1);
  RUN(test_a_chain_outlives_kills_cancellations_and_suspensions_and_leaks_nothing);
  return 0;
}
