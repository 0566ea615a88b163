// Makes a random graph of the kinds that the compiler accepts, and the conditions that it runs under.
#include "simulator.h"

static uint32_t stream_count;

static uint32_t pick_stream(void) {
  return chance(50) ? stream_count - 1 - below(stream_count > 1 ? 2 : 1) : below(stream_count);
}

static double pick_time(void) { return 1e-6 * (1 + below(200)); }

static dfrt_stage_kind pick_kind(bool has_domains) {
  const bool is_ordered = sim.graph.order != DFRT_ORDER_NONE;
  if (stream_count == 0 || (has_domains && chance(20))) return DFRT_SOURCE;
  if (has_domains && is_ordered && chance(25)) return chance(50) ? DFRT_QUEUE : DFRT_WINDOW;
  return chance(80) ? DFRT_PLAIN : chance(60) ? DFRT_GATHER : DFRT_MERGE;
}

static dfrt_node_desc make_node(const dfrt_call_desc* call) {
  const bool has_code = call->kind != DFRT_GATHER && call->kind != DFRT_MERGE;
  dfrt_node_desc node = {.name = "node", .library = has_code ? "simulated" : NULL, .replicas = 1};
  if (call->kind != DFRT_PLAIN) return node;
  node.replicas = chance(50) ? 1 : 1 + below(MAX_REPLICAS);
  node.is_stateless = chance(50);
  node.concurrency = below(3);
  node.balance = sim.graph.order != DFRT_ORDER_NONE && chance(15) ? DFRT_BALANCE_STREAM : DFRT_BALANCE_NONE;
  if (!call->is_generator && call->input_count > 0 && chance(20)) {
    node.batch_size = 1 + below(4);
    node.batch_timeout = chance(30) ? 0 : chance(70) ? pick_time() : -1;
  }
  node.is_per_stream = sim.graph.order != DFRT_ORDER_NONE && node.batch_size == 0 && chance(25);
  // The replicas here make one call at a time.
  node.has_loop = (node.is_per_stream || (call->is_generator && call->input_count > 0)) &&
                  node.concurrency <= 1 && chance(50);
  node.idle_time = chance(50) ? pick_time() : -1;
  if (call->input_count > 1 && chance(15)) {
    node.align_max_cache = 1 + below(4);
    node.align_timeout = chance(50) ? pick_time() : -1;
    node.align_drops = chance(50);
  }
  return node;
}

// Makes the call another proc of an earlier call's node, if that node can have it.
static bool share_node(dfrt_call_desc* call) {
  const dfrt_call_desc* other = call > sim.calls ? &sim.calls[below((uint32_t)(call - sim.calls))] : NULL;
  if (other == NULL || other->kind != DFRT_PLAIN || call->kind != DFRT_PLAIN) return false;
  call->node = other->node;
  return sim.nodes[call->node].batch_size == 0 || (!call->is_generator && call->input_count > 0);
}

// The reference knows a join whose inputs all descend from each other, if it needs one of the deepest.
static shape shape_of_calls(const dfrt_call_desc* call) {
  const bool is_join = call->kind == DFRT_PLAIN && call->input_count > 1;
  shape called = {.origins = call->input_count == 0, .most = call->input_count == 0};
  EACH(port, call->input_count) {
    const shape* input = &sim.shapes[call->inputs[port].stream];
    called.generators |= input->generators;
    called.origins |= input->origins;
    called.most += input->most;
    called.is_loose |= input->is_loose;
    called.is_timed |= input->is_timed;
  }
  bool is_led = called.generators == 0;
  EACH(port, call->input_count) {
    const dfrt_input_desc* input = &call->inputs[port];
    is_led |= sim.shapes[input->stream].generators == called.generators && !input->is_optional;
  }
  called.is_loose |= (is_join && !is_led) || call->kind == DFRT_MERGE || call->kind == DFRT_QUEUE;
  called.is_timed |= is_join && (called.is_loose || sim.nodes[call->node].align_max_cache > 0);
  return called;
}

static shape shape_of_outputs(uint32_t index) {
  const dfrt_call_desc* call = &sim.calls[index];
  const behaviour* how = &sim.behaviours[index];
  shape given = how->called;
  if (call->kind == DFRT_SOURCE) given.origins = 0;
  if (call->kind == DFRT_SOURCE || call->kind == DFRT_QUEUE) given.origins |= 1u << (MAX_INPUTS + index);
  if (call->kind == DFRT_GATHER) {
    // Where domains meet, one id may be several transactions, or none.
    given.is_timed |= (given.origins & (given.origins - 1)) != 0;
    return (shape){0, given.origins, given.is_timed ? given.most : 1, given.is_timed, given.is_timed};
  }
  given.generators |= (uint32_t)call->is_generator << index;
  given.most *= call->is_generator ? how->most_items : 1u + how->has_bursts;
  given.is_timed |= call->kind == DFRT_WINDOW;
  given.is_loose |= how->has_bursts || given.is_timed;
  return given;
}

static void add_call(bool has_domains) {
  const uint32_t index = sim.graph.call_count;
  dfrt_call_desc* call = &sim.calls[index];
  const dfrt_stage_kind kind = pick_kind(has_domains);
  const bool is_plain = kind == DFRT_PLAIN;
  *call = (dfrt_call_desc){.kind = kind, .inputs = sim.inputs[index], .input_count = 1, .output_count = 1};
  call->queue_depth = 1 + below(chance(80) ? 2 : 6);
  call->is_generator = is_plain && chance(25);
  if (kind == DFRT_MERGE || ((is_plain || kind == DFRT_QUEUE) && chance(45)))
    call->input_count = 2 + chance(25);
  if (kind == DFRT_SOURCE || (is_plain && chance(3))) call->input_count = 0;
  if (is_plain && chance(25)) call->output_count = chance(70) || call->is_generator ? 2 : 0;
  EACH(port, call->input_count) {
    sim.inputs[index][port].stream = pick_stream();
    sim.inputs[index][port].is_optional = is_plain && call->input_count > 1 && chance(25);
    sim.inputs[index][port].is_list = chance(70);
  }
  if (!chance(25) || !share_node(call)) sim.nodes[call->node = sim.graph.node_count] = make_node(call);

  behaviour* how = &sim.behaviours[index];
  *how = (behaviour){.called = shape_of_calls(call), .first_stream = stream_count};
  how->most_items = 2 + below(call->is_generator && chance(30) ? 11 : 3);
  how->skip_percent = is_plain && chance(30) ? 30 : 0;
  how->has_bursts = is_plain && !call->is_generator && sim.nodes[call->node].batch_size == 0 && chance(5);
  how->reads_in_step = chance(70);
  how->sends = chance(50);
  how->holds = chance(30);
  how->window_time = chance(50) ? dfrt_nanoseconds(pick_time()) : 0;
  const shape given = shape_of_outputs(index);
  if (given.most > MAX_ITEMS || how->called.most > MAX_ITEMS) return;
  EACH(output, call->output_count) sim.shapes[stream_count++] = given;
  sim.graph.node_count += call->node == sim.graph.node_count;
  sim.graph.call_count++;
}

static void pick_conditions(void) {
  const uint32_t id_count = 1 + below(chance(75) ? 8 : MAX_IDS - 1);
  EACH(origin, MAX_ORIGINS) sim.id_counts[origin] = chance(80) ? id_count : below(id_count + 1);
  sim.stream_id_count = below(STREAM_IDS + 1);
  sim.failures = chance(30) ? 1 + below(10) : 0;
  sim.cancellations = chance(30) ? 1 + below(30) : 0;
  sim.hangs = chance(30) ? 1 + below(10) : 0;
  sim.audits = chance(50) ? below(30) : 0;
  sim.caller_speed = 1u << below(9);
  sim.reader_speed = chance(25) ? 0 : 1u << below(8);
  sim.timer_speed = 1u << below(5);
  sim.favourite = sim.reader_speed > 0 && sim.graph.output_count > 1 && chance(30) ? 0 : DFRT_ANY_OUTPUT;
  sim.is_charged = sim.padding > 0 && chance(50);
  sim.is_stalling = true;
}

void make_graph(void) {
  dfrt_graph_desc* graph = &sim.graph;
  const bool has_domains = chance(45);
  *graph = (dfrt_graph_desc){.nodes = sim.nodes, .calls = sim.calls, .outputs = sim.outputs};
  graph->order = (dfrt_order)below(3);
  graph->input_count = stream_count = has_domains ? below(MAX_INPUTS + 1) : 1 + below(MAX_INPUTS);
  graph->output_depth = 1 + below(3);
  graph->overflow = chance(80) ? DFRT_BLOCK : (dfrt_overflow)below(4);
  graph->max_in_flight = chance(20) ? 1 + below(6) : 0;
  graph->limits_waiting = chance(10);
  graph->max_waiting = below(4);
  sim.padding = chance(15) ? 5000 : 0;
  graph->memory_limit = sim.padding > 0 ? 10000 + below(chance(50) ? 40000 : 200000) : 1u << 30;
  sim.is_fed_alone = has_domains && graph->input_count > 1 && chance(50);
  EACH(input, graph->input_count)
  sim.shapes[input] = (shape){.origins = sim.is_fed_alone ? 1u << input : 1, .most = 1};
  for (const uint32_t count = 1 + below(MAX_CALLS); graph->call_count < count;) add_call(has_domains);
  graph->output_count = chance(5) ? 0 : chance(60) ? 1 : 1 + below(MAX_PORTS);
  EACH(output, graph->output_count) sim.outputs[output] = pick_stream();
  pick_conditions();
}

static void print_call(uint32_t index) {
  static const char* const kinds[] = {"plain", "source", "queue", "window", "gather", "merge"};
  const dfrt_call_desc* call = &sim.calls[index];
  const dfrt_node_desc* node = &sim.nodes[call->node];
  printf("  call %u:", index);
  EACH(output, call->output_count) printf(" s%u", sim.behaviours[index].first_stream + output);
  printf(" = %s(", call->is_generator ? "generator" : kinds[call->kind]);
  EACH(port, call->input_count)
  printf(" s%u%s", call->inputs[port].stream, call->inputs[port].is_optional ? "?" : "");
  printf(" ) node %u, depth %u", call->node, call->queue_depth);
  if (node->replicas > 1) printf(", %u replicas%s", node->replicas, node->balance ? " by stream" : "");
  if (!node->is_stateless && call->kind == DFRT_PLAIN) printf(", concurrency %u", node->concurrency);
  if (node->is_per_stream) printf(", per stream, idle %g%s", node->idle_time, node->has_loop ? ", loop" : "");
  if (node->batch_size > 0) printf(", Batch(%u, %g)", node->batch_size, node->batch_timeout);
  if (node->align_max_cache > 0)
    printf(", Align(%g, %u, drop=%d)", node->align_timeout, node->align_max_cache, node->align_drops);
  puts(sim.behaviours[index].has_bursts ? ", bursts" : "");
}

void print_graph(void) {
  static const char* const orders[] = {"run", "stream", "none"};
  const dfrt_graph_desc* graph = &sim.graph;
  printf("  order %s, %u inputs%s, overflow %d, max_in_flight %d, max_waiting %d, memory_limit %d\n",
         orders[graph->order], graph->input_count, sim.is_fed_alone ? " fed alone" : "", graph->overflow,
         (int)graph->max_in_flight, graph->limits_waiting ? (int)graph->max_waiting : -1,
         (int)graph->memory_limit);
  EACH(index, graph->call_count) print_call(index);
  EACH(output, graph->output_count)
  printf("  output s%u, depth %u\n", sim.outputs[output], graph->output_depth);
}
