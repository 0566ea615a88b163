// Connects streams to their readers, and finds the domain that each belongs to.
//
// A stage whose inputs are all of one domain is in that domain. Sources and queue procs begin their own. So
// does a cross-domain join, which stands before a stage whose inputs are of several.
//
// The first push says whether the graph's inputs share one domain or have one each, and by then sources may
// be running. Wiring again is safe: whatever a source feeds comes out the same either way, and nothing else
// has seen a message.
#include "flow/internal.h"

typedef struct wiring {
  dfrt_flow* flow;
  dfrt_domain** last_domain;
  dfrt_stage** last_watched;
} wiring;

static void begin_domain(wiring* state, dfrt_domain* domain, dfrt_stream* streams, uint32_t count,
                         bool is_counted) {
  domain->flow = state->flow;
  domain->streams = streams;
  domain->stream_count = count;
  domain->is_counted = is_counted;
  domain->id_root = domain;
  domain->has_trigger = domain->has_outputs = domain->has_sessions = false;
  domain->participants = domain->window_levels = domain->stage_count = domain->edge_count = 0;
  domain->next_of_flow = NULL;
  *state->last_domain = domain;
  state->last_domain = &domain->next_of_flow;
  for (dfrt_stream* stream = streams; stream < streams + count; stream++) {
    stream->edges = NULL;
    stream->sender = NULL;
    stream->domain = domain;
  }
}

static void connect(dfrt_stream* stream, dfrt_edge* edge, dfrt_edge_kind kind, dfrt_stage* reader,
                    uint32_t index, size_t capacity) {
  edge->kind = kind;
  edge->stream = stream;
  edge->reader = reader;
  edge->index = index;
  edge->capacity = capacity;
  edge->may_give_up = false;
  edge->number = stream->domain->edge_count++;
  edge->next_edge = stream->edges;
  stream->edges = edge;
  stream->domain->has_outputs |= kind == DFRT_TO_OUTPUT;
  stream->domain->participants += kind != DFRT_TO_STAGE;
}

static dfrt_stream* stream_of(const dfrt_stage* stage, uint32_t input) {
  dfrt_flow* flow = stage->flow;
  return stage->desc->input_count > 0 ? &flow->streams[stage->desc->inputs[input].stream] : &flow->trigger;
}

static bool has_several_domains(const dfrt_stage* stage) {
  for (uint32_t input = 1; input < stage->input_count; input++) {
    if (stream_of(stage, input)->domain != stream_of(stage, 0)->domain) return true;
  }
  return false;
}

static const dfrt_domain* root_of(const dfrt_stage* stage, uint32_t input) {
  return stream_of(stage, input)->domain->id_root;
}

// Whether each input of `stage` has its ids from the same domain as some input of `other`.
static bool has_roots_among(const dfrt_stage* stage, const dfrt_stage* other) {
  for (uint32_t input = 0; input < stage->input_count; input++) {
    uint32_t each = 0;
    while (each < other->input_count && root_of(other, each) != root_of(stage, input)) each++;
    if (each == other->input_count) return false;
  }
  return true;
}

// A queue proc and a cross-domain join pass on their inputs' ids. Two merges of the same sources, such as one
// of their frames and one of their detections, have the same ids too.
static const dfrt_domain* find_id_root(const dfrt_stage* stage) {
  uint32_t input = 1;
  while (input < stage->input_count && root_of(stage, input) == root_of(stage, 0)) input++;
  if (input == stage->input_count) return root_of(stage, 0);
  for (const dfrt_stage* other = stage->flow->stages; stage->kind == DFRT_MERGE && other < stage; other++) {
    if (other->kind == DFRT_MERGE && has_roots_among(stage, other) && has_roots_among(other, stage))
      return other->own_domain.id_root;
  }
  return &stage->own_domain;
}

// Returns the streams that the stage reads in place of its own.
static dfrt_stream* wire_cross_join(wiring* state, dfrt_stage* stage) {
  if (stage->cross_join == NULL && !dfrt_cross_join_create(stage)) return NULL;
  dfrt_domain* domain = &stage->own_domain;
  begin_domain(state, domain, domain->streams, stage->input_count, false);
  for (uint32_t input = 0; input < stage->input_count; input++) {
    connect(stream_of(stage, input), &stage->inlets[input], DFRT_TO_INLET, stage, input,
            stage->desc->queue_depth);
    stage->inlets[input].may_give_up = stage->node->align_max_cache > 0;
    domain->streams[input].is_below_generator = stream_of(stage, input)->is_below_generator;
  }
  domain->id_root = find_id_root(stage);
  return domain->streams;
}

static uint32_t windows_above(const dfrt_stream* stream) {
  return stream->sender == NULL ? 0 : stream->sender->window_level + (stream->sender->kind == DFRT_WINDOW);
}

static void wire_in_domain(wiring* state, dfrt_stage* stage) {
  dfrt_flow* flow = state->flow;
  const dfrt_node_desc* node = stage->node;
  dfrt_stream* crossed = has_several_domains(stage) ? wire_cross_join(state, stage) : NULL;
  if (flow->is_stopping) return;

  dfrt_stream above = {.is_below_generator = stage->desc->is_generator,
                       .has_windows = stage->kind == DFRT_WINDOW};
  stage->window_level = 0;
  for (uint32_t input = 0; input < stage->input_count; input++) {
    const dfrt_stream* stream = crossed != NULL ? &crossed[input] : stream_of(stage, input);
    stage->domain = stream->domain;
    above.depth = dfrt_larger(above.depth, stream->depth);
    above.slack = dfrt_larger(above.slack, stream->slack);
    above.is_below_generator |= stream->is_below_generator;
    above.has_windows |= stream->has_windows;
    stage->window_level = (uint32_t)dfrt_larger(stage->window_level, windows_above(stream));
  }
  const bool may_give_up =
      node->align_max_cache > 0 && stage->input_count > 1 && crossed == NULL && stage->kind == DFRT_PLAIN;
  for (uint32_t input = 0; input < stage->input_count; input++) {
    dfrt_stream* stream = crossed != NULL ? &crossed[input] : stream_of(stage, input);
    // A join must not be what keeps a batch on its other branch from filling.
    const uint64_t depth = stage->desc->queue_depth + above.slack - stream->slack;
    connect(stream, &stage->inputs[input].edge, DFRT_TO_STAGE, stage, input,
            may_give_up ? node->align_max_cache : depth);
    stage->inputs[input].edge.may_give_up = may_give_up;
  }
  dfrt_domain* domain = stage->domain;
  domain->participants++;
  stage->slot = domain->stage_count++;
  if (stage->kind == DFRT_WINDOW)
    domain->window_levels = (uint32_t)dfrt_larger(domain->window_levels, stage->window_level + 1);
  const uint64_t depth = above.depth + stage->desc->queue_depth + stage->max_tasks;
  flow->capacity = dfrt_larger(flow->capacity, depth + flow->graph->output_depth);
  for (dfrt_stream* stream = stage->outputs; stream < stage->outputs + stage->desc->output_count; stream++) {
    stream->edges = NULL;
    stream->sender = stage;
    stream->domain = domain;
    stream->depth = depth;
    stream->slack = above.slack + node->batch_size;
    stream->is_below_generator = above.is_below_generator;
    stream->has_windows = above.has_windows;
  }
}

static void wire_origin(wiring* state, dfrt_stage* stage) {
  for (uint32_t input = 0; input < stage->desc->input_count; input++)
    connect(stream_of(stage, input), &stage->inputs[input].edge, DFRT_TO_INLET, stage, input,
            stage->desc->queue_depth);
  begin_domain(state, &stage->own_domain, stage->outputs, stage->desc->output_count,
               stage->kind == DFRT_SOURCE);
  if (stage->desc->input_count > 0) stage->own_domain.id_root = find_id_root(stage);
}

// Calls without inputs go with the graph's first input; failing that, with its first source.
static void wire_inputs(wiring* state) {
  dfrt_flow* flow = state->flow;
  const dfrt_graph_desc* graph = flow->graph;
  dfrt_domain* first = flow->input_domains;
  if (flow->feeding != DFRT_FED_ALONE) begin_domain(state, first, flow->streams, graph->input_count, true);
  for (uint32_t input = 0; flow->feeding == DFRT_FED_ALONE && input < graph->input_count; input++)
    begin_domain(state, &flow->input_domains[input], &flow->streams[input], 1, true);
  for (uint32_t index = graph->call_count; index-- > 0;) {
    if (flow->stages[index].kind == DFRT_SOURCE && graph->input_count == 0)
      first = &flow->stages[index].own_domain;
  }
  if (first != flow->input_domains) flow->input_domains->is_exhausted = true;
  flow->trigger.edges = NULL;
  flow->trigger.domain = first;
}

// Only the items that may reach a join need to know their ancestors.
static void find_joins(dfrt_flow* flow) {
  for (dfrt_stage* stage = flow->stages + flow->graph->call_count; stage-- > flow->stages;) {
    bool feeds_join = stage->kind == DFRT_PLAIN && stage->input_count > 1;
    for (uint32_t output = 0; output < stage->desc->output_count; output++)
      feeds_join |= stage->outputs[output].feeds_join;
    if (stage->kind == DFRT_GATHER || dfrt_is_origin(stage)) continue;
    for (uint32_t input = 0; input < stage->input_count; input++)
      stream_of(stage, input)->feeds_join |= feeds_join;
  }
}

// Chains the edges of these streams from `last` on, and returns the chain's end.
static dfrt_edge** chain_edges(dfrt_edge** last, const dfrt_stream* streams, uint32_t count) {
  for (const dfrt_stream* stream = streams; stream < streams + count; stream++) {
    DFRT_EACH_EDGE(edge, stream) {
      *last = edge;
      last = &edge->next_of_sender;
    }
  }
  *last = NULL;
  return last;
}

static void classify(dfrt_stage* stage) {
  const dfrt_call_desc* desc = stage->desc;
  stage->is_simple = stage->kind == DFRT_PLAIN && desc->input_count == 1 && desc->output_count <= 1 &&
                     !desc->is_generator && stage->replica_count == 1 && !stage->is_one_of_several &&
                     !dfrt_is_batched(stage) && stage->node->balance == DFRT_BALANCE_NONE &&
                     !stage->node->has_loop && stage->sessions == NULL;
  if (stage->sessions != NULL) dfrt_sessions_wire(stage);
  stage->has_shared_bounds = false;
  chain_edges(&stage->edges, stage->outputs, desc->output_count);
  DFRT_EACH_OUTPUT_EDGE(edge, stage) {
    stage->has_shared_bounds |= edge->kind != DFRT_TO_STAGE || stage->flow->order != DFRT_ORDER_RUN;
  }
}

// Gives the domain's inlets, objects and replicated classes their slots, after those of its stages.
static void lay_out(dfrt_domain* domain) {
  chain_edges(chain_edges(&domain->edges, domain->streams, domain->stream_count), &domain->flow->trigger,
              domain->has_trigger);
  // A source's transactions may be using what it has.
  if (domain->has_opened || domain->waiting.count > 0) return;
  domain->slot_count = domain->stage_count;
  DFRT_EACH_STAGE(stage, domain->flow) {
    for (uint32_t input = 0; stage->cross_join != NULL && input < stage->input_count; input++) {
      if (stage->inlets[input].stream->domain == domain) stage->inlets[input].slot = domain->slot_count++;
    }
  }
  dfrt_free_objects(domain);
  dfrt_find_objects(domain);
  dfrt_lay_out_affinities(domain);
  free(domain->gauges);
  domain->gauges = dfrt_need(domain->flow, calloc(domain->edge_count + 1, sizeof *domain->gauges));
}

// Under "run", the queues are bound enough. Otherwise the default is several times what one stream can fill,
// so that stalled streams leave room for the others.
static uint64_t default_max_in_flight(const dfrt_flow* flow) {
  if (flow->order == DFRT_ORDER_RUN) return INT64_MAX;
  uint64_t domains = 0, capacity = flow->capacity;
  for (const dfrt_domain* domain = flow->domains; domain != NULL; domain = domain->next_of_flow)
    domains += domain->is_counted && !domain->is_exhausted;
  DFRT_EACH_STAGE(stage, flow)
  capacity += stage->node->is_cross_host ? stage->replica_count * DFRT_REMOTE_CALLS_PER_NODE : 0;
  return DFRT_STREAMS_IN_FLIGHT * capacity * dfrt_larger(domains, 1);
}

void dfrt_wire(dfrt_flow* flow) {
  const dfrt_graph_desc* graph = flow->graph;
  wiring state = {flow, &flow->domains, &flow->watched};
  flow->capacity = graph->output_depth;
  flow->is_answering = flow->feeding != DFRT_FED_ALONE;
  wire_inputs(&state);
  // Sources go first, since a call that comes before one in the graph may be in its domain.
  DFRT_EACH_STAGE(stage, flow) {
    if (stage->kind == DFRT_SOURCE) wire_origin(&state, stage);
  }
  DFRT_EACH_STAGE(stage, flow) {
    if (stage->kind == DFRT_QUEUE) wire_origin(&state, stage);
    if (!dfrt_is_origin(stage)) wire_in_domain(&state, stage);
    if (flow->is_stopping) return;
    flow->has_windows |= stage->kind == DFRT_WINDOW;
    flow->has_generators |= stage->kind == DFRT_PLAIN && stage->desc->is_generator;
    flow->is_answering &= !dfrt_is_origin(stage) && stage->kind != DFRT_WINDOW;
    if (stage->kind != DFRT_QUEUE && stage->cross_join == NULL && !dfrt_is_batched(stage)) continue;
    *state.last_watched = stage;
    state.last_watched = &stage->next_watched;
  }
  *state.last_watched = NULL;
  for (uint32_t index = 0; index < graph->output_count; index++)
    connect(&flow->streams[graph->outputs[index]], &flow->outputs[index], DFRT_TO_OUTPUT, NULL, index,
            graph->output_depth);
  flow->trigger.domain->has_trigger = flow->trigger.edges != NULL;
  find_joins(flow);
  DFRT_EACH_STAGE(stage, flow) classify(stage);
  for (dfrt_domain* domain = flow->domains; domain != NULL; domain = domain->next_of_flow) lay_out(domain);
  flow->default_max_in_flight = default_max_in_flight(flow);
}
