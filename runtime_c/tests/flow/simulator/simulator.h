// Drives the flow through random graphs and schedules, with no threads and a virtual clock. It plays the
// later layers' part: replicas, sources, queue procs and callers. Everything follows from one seed.
//
// A schedule is a sequence of actions, each of which is what one thread would do while it has the flow's
// lock.
#pragma once

#include <stdio.h>

#include "flow/subscription.h"

enum {
  MAX_CALLS = 8,
  MAX_PORTS = 3,  // inputs of a call, or outputs of the graph
  MAX_INPUTS = 2,
  MAX_ORIGINS = MAX_INPUTS + MAX_CALLS,  // the graph's inputs, and then each call, if it is a source
  MAX_STREAMS = MAX_INPUTS + 2 * MAX_CALLS,
  MAX_REPLICAS = 3,
  MAX_IDS = 32,    // each origin gives trans_ids from 1, and fewer than this
  MAX_ITEMS = 48,  // of one id on one stream
  STREAM_IDS = 4,
};

#define EXPECT(condition) ((condition) ? (void)0 : fail(#condition, __func__))
#define TRACE(...) (sim.is_traced ? (void)printf(__VA_ARGS__) : (void)0)
#define EACH(index, count) for (uint32_t index = 0; index < (count); index++)
#define EACH_REQUEST(each, origin) \
  for (request* each = sim.requests[origin] + 1; each <= sim.requests[origin] + sim.last_ids[origin]; each++)
#define EACH_DOMAIN(domain) \
  for (const dfrt_domain* domain = sim.flow.domains; domain != NULL; domain = domain->next_of_flow)

// What a message carries.
typedef struct value {
  uint64_t hash;  // of all that it was made from
  uint64_t id;
  uint64_t items[MAX_CALLS];  // by generator, the item that it descends from, or 0
  const dfrt_domain* domain;  // and the transaction there that made it
  uint64_t sequence;
} value;

// What is known of a stream, whatever the schedule.
typedef struct shape {
  uint32_t generators;  // a bit for each that its items descend from
  uint32_t origins;     // and for each domain that they come from
  uint32_t most;        // messages for one id
  bool is_loose;        // its messages have no one place among the items, as after a merge
  bool is_timed;        // its messages depend on timing, so the reference cannot say what they are
} shape;

// How a call behaves.
typedef struct behaviour {
  shape called;  // of its calls
  uint32_t first_stream;
  uint32_t most_items;  // that a generator yields, or that a window holds
  uint32_t skip_percent;
  bool has_bursts;      // it gives up to two messages at once
  bool reads_in_step;   // a queue proc takes its inputs in turn, and not one to its end
  bool sends;           // a queue proc does not yield
  bool holds;           // a window keeps its members' transactions unfinished
  int64_t window_time;  // or 0
} behaviour;

typedef struct window {
  uint32_t count;
  uint64_t first_id;
  int64_t deadline;
  dfrt_txn* held[4];
} window;

// One stream's object, at a node that is per stream.
typedef struct object {
  bool is_open;
  uint32_t place;
  const dfrt_txn* first;  // that called it, if that is a request
} object;

// One call of the graph, on one replica.
typedef struct processor {
  dfrt_stage* stage;
  struct replica* replica;
  object object_before;  // its current call
  dfrt_task* task;
  dfrt_news news;
  dfrt_subscription subscription;  // of a paused generator on an event loop
  uint32_t step;                   // of a generator; or the input that a queue proc reads next
  bool has_output;
  value output;     // that a queue proc is about to give
  dflow_meta lead;  // of what it read last
  window windows[STREAM_IDS];
} processor;

typedef struct replica {
  uint32_t place;
  uint32_t speed;
  processor* processors[MAX_CALLS];
  uint32_t processor_count;
  processor* calling;
  bool is_scheduled;
  bool is_hung;
} replica;

// A transaction that a caller or a source has made. It is pinned until the end.
typedef struct request {
  dfrt_txn* txn;
  int64_t stream_id;
  bool is_pushing;  // its caller waits as a DFRT_PUSHER
  bool is_unread;   // its caller has stalled
} request;

// What has happened to one trans_id.
typedef struct history {
  uint64_t calls[MAX_CALLS];  // sums of hashes
  uint64_t results[MAX_PORTS];
  bool is_disturbed;  // by a failure, a cancellation or a skip, so it may lack some
} history;

typedef struct simulation {
  uint64_t seed;
  uint64_t random;
  int64_t now;
  bool is_traced;

  dfrt_graph_desc graph;
  dfrt_node_desc nodes[MAX_CALLS];
  dfrt_call_desc calls[MAX_CALLS];
  dfrt_input_desc inputs[MAX_CALLS][MAX_PORTS];
  uint32_t outputs[MAX_PORTS];
  behaviour behaviours[MAX_CALLS];
  shape shapes[MAX_STREAMS];
  uint32_t id_counts[MAX_ORIGINS];
  uint32_t stream_id_count;  // 0 if each origin is a stream
  uint32_t padding;          // of each message
  bool is_charged;           // messages are the host's, so the pool counts them but cannot refuse them
  bool is_fed_alone;

  // How often each thing goes wrong, in percent.
  uint32_t failures, cancellations, hangs, audits;
  uint32_t caller_speed, reader_speed, timer_speed;
  uint32_t favourite;  // the only output that is read while callers stall, or DFRT_ANY_OUTPUT
  bool is_stalling;    // calls may hang, and callers may leave results unread

  dfrt_flow flow;
  replica replicas[MAX_CALLS][MAX_REPLICAS];      // by node
  processor processors[MAX_CALLS][MAX_REPLICAS];  // by call
  object objects[MAX_CALLS][STREAM_IDS];          // by node
  dfrt_stage* gated;
  bool is_pulling;  // a caller waits for the favourite output
  request requests[MAX_ORIGINS][MAX_IDS];
  uint32_t last_ids[MAX_ORIGINS];
  history histories[MAX_IDS];
  uint64_t last_called[MAX_CALLS][MAX_REPLICAS][STREAM_IDS];  // sequences
  uint64_t last_pulled[MAX_PORTS][STREAM_IDS];
  dfrt_failure* untold[64];  // failures of calls that nobody has heard of yet
  uint32_t untold_count;
} simulation;

extern simulation sim;

static inline uint64_t mix(uint64_t first, uint64_t second) {
  uint64_t bits = (first ^ first >> 29) * 0xbf58476d1ce4e5b9 + second + 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 32) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}
static inline uint32_t below(uint32_t limit) { return (uint32_t)(mix(sim.seed, ++sim.random) % limit); }
static inline bool chance(uint32_t percent) { return percent > 0 && below(100) < percent; }
static inline uint32_t index_of(const dfrt_stage* stage) { return (uint32_t)(stage - sim.flow.stages); }

// schedule.c
_Noreturn void fail(const char* condition, const char* function);
// Makes an action one of those that may come next.
void propose(uint32_t weight, void (*act)(void*), void* subject);

// graphs.c
void make_graph(void);
void print_graph(void);

// values.c
// NULL at the memory limit.
dflow_msg* message_of(value content, const dfrt_txn* txn);
value value_of(const dflow_msg* msg);
value first_value(uint32_t stream, uint64_t id);
// What a call makes of its arguments. A missing one is all zeros.
value combine(uint32_t call, const value* arguments);
uint32_t count_steps(uint32_t call, const value* input);
// Returns how many messages one step of the call gives to the output.
uint32_t compute(uint32_t call, const value* input, uint32_t step, uint32_t output, value results[2]);
// What one id should give, by a sequential run of the graph.
history predict(uint64_t id);

// replicas.c
void make_replicas(void);
bool has_work(const processor* self);
// Drains the flow, and schedules the replicas of the stages that it wakes.
void advance(void);
void propose_replicas(void);
// Returns a failure that somebody must hear of.
dfrt_failure* make_failure(const dfrt_stage* stage, uint64_t id);
void retire_replicas(void);

// cancellations.c
void propose_cancellations(const processor* calling);

// objects.c
// Constructs, uses or closes the object of the task's stream, and checks that it is the right one.
void call_object(processor* self, const dfrt_task* task);
// A call that is put back had never begun.
void undo_object_call(const processor* self, const dfrt_task* task);
// As replacing the node's code does.
void forget_objects(dfrt_stage* stage);
// When no action is left, only objects that have had no EOS and never idle may be open.
void check_objects(void);

// origins.c
// Returns the origin's next transaction, for the caller to fill and offer.
request* make_request(uint32_t origin, dfrt_domain* domain);
// Gives it a message on each of its domain's streams. False at the memory limit.
bool fill_request(dfrt_txn* txn);
bool origin_has_work(const processor* self);
void step_origin(processor* self);
// Returns whether a window goes out.
bool call_window(processor* self, const dfrt_task* task);

// callers.c
void propose_callers(void);
// Takes every answer, sample and failure that is left after the halt.
void read_the_rest(void);

// invariants.c
void check_call(const processor* self, const dfrt_task* task, const value* arguments);
void check_answer(const dfrt_txn* txn);
void check_sample(const dflow_msg* sample);
void check_pulled_failure(const dfrt_failure* failure);
// The window must hold nothing from before an EOS or SEG that came before this id.
void check_flags(const dfrt_stage* stage, int64_t stream_id, uint64_t next_id);
void check_bounds(void);
void check_wake_ups(bool marks_everything);
// When no action is left: while some calls and callers are stalled, when none is, and after the halt.
void check_stalled(void);
void check_idle(void);
void check_end(bool has_ended);
