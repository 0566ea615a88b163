// Usage: simulate [COUNT [FIRST_SEED]]. Runs one schedule for each seed. With a count of 1, it prints each
// action.
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "simulator.h"

enum { QUICK_SAMPLE = 15000, MAX_ACTIONS = 200000 };

simulation sim;

// The linker sends the runtime's calls of clock_gettime() here.
int __wrap_clock_gettime(clockid_t clock, struct timespec* time) {
  (void)clock;
  *time = (struct timespec){sim.now / 1000000000, sim.now % 1000000000};
  return 0;
}

// ---- Reports

static void print_state(void) {
  static const char* const needs[] = {"turn", "input",   "partner", "permit", "slot",
                                      "room", "replica", "nothing", "cut"};
  EACH_DOMAIN(domain) {
    printf("  domain of call %d: %zu waiting%s\n",
           domain->origin != NULL ? (int)index_of(domain->origin) : -1, domain->waiting.count,
           domain->has_ended ? ", ended" : "");
    DFRT_EACH(dfrt_txn, txn, &domain->open) {
      printf("    #%d, id %d of stream %d%s:", (int)txn->sequence, (int)txn->meta.trans_id,
             (int)txn->meta.stream_id,
             txn->is_cancelled ? ", cancelled"
             : txn->is_blank   ? ", blank"
                               : "");
      DFRT_EACH_STAGE(stage, &sim.flow) {
        const dfrt_activation* at = stage->domain == domain ? txn->slots[stage->slot] : NULL;
        if (at != NULL && at != &dfrt_passed) printf(" call %u %s", index_of(stage), needs[at->need]);
      }
      puts("");
    }
  }
  DFRT_EACH_STAGE(stage, &sim.flow) {
    const dfrt_edge* obstacle = dfrt_stage_obstacle(stage);
    printf("  stage %u: %zu running, %zu waiting, awaits input %d", index_of(stage), stage->running.count,
           stage->waiting_count, (int)dfrt_awaited_input(stage));
    if (obstacle != NULL)
      printf(", lacks room at %d:%u", obstacle->reader != NULL ? (int)index_of(obstacle->reader) : -1,
             obstacle->index);
    puts("");
  }
}

static void report(const char* problem, const char* function) {
  printf("seed %" PRIu64 " fails in %s: %s\n", sim.seed, function, problem);
  print_graph();
  fflush(stdout);
}

void fail(const char* condition, const char* function) {
  report(condition, function);
  print_state();
  fflush(stdout);
  _Exit(1);
}

static void report_crash(int number) {
  report(strsignal(number), "the flow");
  _Exit(1);
}

// So that the sanitizers' findings have a seed too.
__attribute__((visibility("default"))) const char* __asan_default_options(void) { return "abort_on_error=1"; }
__attribute__((visibility("default"))) const char* __ubsan_default_options(void) {
  return "abort_on_error=1";
}

// ---- Schedules

static struct {
  uint32_t total_weight;
  void (*act)(void*);
  void* subject;
} chosen;

void propose(uint32_t weight, void (*act)(void*), void* subject) {
  if (weight == 0 || below(chosen.total_weight += weight) >= weight) return;
  chosen.act = act;
  chosen.subject = subject;
}

static void fire_timer(void* subject) {
  dfrt_timers* timers = subject;
  TRACE("a timer fires\n");
  if (sim.now < timers->earliest->deadline) sim.now = timers->earliest->deadline;
  dfrt_timers_fire_one(timers, sim.now);
}

static void close_input(void) {
  TRACE("the input closes\n");
  dfrt_flow_close_input(&sim.flow);
  advance();
}

// Acts until nothing is left to do. False if the run has stopped first.
static bool run(uint32_t* actions, uint32_t close_at, uint32_t stop_at) {
  dfrt_flow* flow = &sim.flow;
  for (; !flow->is_stopping; sim.now += 1000) {
    EXPECT(++*actions < MAX_ACTIONS);
    if (*actions == close_at) close_input();
    if (*actions == stop_at || flow->is_stopping) return false;
    chosen.total_weight = 0;
    propose_replicas();
    propose_callers();
    const dfrt_timer* timer = flow->timers.earliest;
    if (timer != NULL) propose(timer->deadline <= sim.now ? 32 : sim.timer_speed, fire_timer, &flow->timers);
    const bool is_idle = chosen.total_weight == 0;
    if (!is_idle) chosen.act(chosen.subject);
    if (flow->has_changes || flow->woken_stages.first != NULL) advance();
    if (flow->is_stopping) break;
    check_bounds();

    const bool is_audited = is_idle || chance(sim.audits);
    if (is_audited && sim.is_traced) print_state();
    check_wake_ups(is_audited);
    if (is_idle) return !flow->is_stopping;
  }
  return false;
}

// First some calls hang and some results stay unread. Then all go on, and last the input closes.
static bool run_to_the_end(void) {
  uint32_t actions = 0;
  const uint32_t close_at = chance(15) ? below(200) : 0, stop_at = chance(10) ? below(200) : 0;
  if (!run(&actions, close_at, stop_at)) return false;
  check_stalled();
  if (sim.hangs == 0 && chance(50)) {
    // A caller that waits for the end need not read anything.
    close_input();
    dfrt_begin_wait(&sim.flow, DFRT_DRAINER);
    advance();
  } else {
    TRACE("the stalls end\n");
    sim.is_stalling = false;
    if (!run(&actions, close_at, stop_at)) return false;
    check_idle();
    close_input();
  }
  if (!run(&actions, 0, stop_at)) return false;
  check_idle();
  return true;
}

static void simulate(uint64_t seed, bool is_traced) {
  sim = (simulation){.seed = seed, .now = 1000000000, .is_traced = is_traced};
  make_graph();
  EXPECT(dfrt_flow_build(&sim.flow, &sim.graph) == DFLOW_OK);
  make_replicas();
  dfrt_wire(&sim.flow);
  dfrt_flow_start(&sim.flow);
  advance();
  const bool has_ended = run_to_the_end();
  TRACE("the run halts\n");
  dfrt_flow_stop(&sim.flow);
  dfrt_flow_halt(&sim.flow);
  retire_replicas();
  read_the_rest();
  check_end(has_ended);
  dfrt_flow_free(&sim.flow);
  sim.flow.domains = NULL;
}

int main(int argc, char** argv) {
  const uint64_t count = argc > 1 ? strtoull(argv[1], NULL, 10) : QUICK_SAMPLE;
  const uint64_t first = argc > 2 ? strtoull(argv[2], NULL, 10) : 0;
  signal(SIGABRT, report_crash);
#ifndef __SANITIZE_ADDRESS__
  signal(SIGSEGV, report_crash);
#endif
  signal(SIGALRM, report_crash);
  for (uint64_t seed = first; seed < first + count; seed++) {
    // A drain that never ends has no other way to name its seed.
    alarm(60);
    simulate(seed, count == 1);
  }
  printf("%" PRIu64 " schedules from seed %" PRIu64 " passed\n", count, first);
  return 0;
}
