#include "run/wiring.h"

#include "local/inline_call.h"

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
  domain->has_trigger = domain->has_outputs = false;
  domain->participants = domain->window_levels = 0;
  domain->next_of_run = NULL;
  *state->last_domain = domain;
  state->last_domain = &domain->next_of_run;
  for (dfrt_stream* stream = streams; stream < streams + count; stream++) {
    stream->edges = NULL;
    stream->sender = NULL;
    stream->domain = domain;
  }
}

static void connect(dfrt_stream* stream, dfrt_edge* edge, dfrt_stage* reader, uint64_t capacity,
                    bool leaves_domain) {
  edge->stream = stream;
  edge->reader = reader;
  edge->capacity = capacity;
  edge->leaves_domain = leaves_domain;
  edge->next_edge = stream->edges;
  stream->edges = edge;
  stream->domain->has_outputs |= reader == NULL;
  if (leaves_domain || reader == NULL) stream->domain->participants++;
}

static dfrt_stream* stream_of(const dfrt_stage* stage, uint32_t port) {
  dfrt_flow* flow = stage->flow;
  return stage->desc->input_count > 0 ? &flow->streams[stage->desc->inputs[port].stream] : &flow->trigger;
}

static bool has_several_domains(const dfrt_stage* stage) {
  for (uint32_t port = 1; port < stage->input_count; port++) {
    if (stream_of(stage, port)->domain != stream_of(stage, 0)->domain) return true;
  }
  return false;
}

// Puts a cross-domain join before the stage, and returns the joined streams for it to read.
static dfrt_stream* wire_cross_join(wiring* state, dfrt_stage* stage) {
  if (stage->cross_join == NULL &&
      !(stage->cross_join = dfrt_need(stage->flow, dfrt_cross_join_create(stage))))
    return NULL;
  dfrt_domain* domain = &stage->own_domain;
  begin_domain(state, domain, domain->streams, stage->input_count, false);
  for (uint32_t port = 0; port < stage->input_count; port++) {
    connect(stream_of(stage, port), dfrt_cross_join_edge(stage->cross_join, port), stage,
            stage->desc->queue_depth, true);
  }
  return domain->streams;
}

static uint32_t windows_above(const dfrt_stream* stream) {
  return stream->sender == NULL ? 0 : stream->sender->window_level + (stream->sender->kind == DFRT_WINDOW);
}

static void wire_in_domain(wiring* state, dfrt_stage* stage) {
  const dfrt_node_desc* node = stage->replicas->desc;
  dfrt_stream* crossed = has_several_domains(stage) ? wire_cross_join(state, stage) : NULL;
  if (state->flow->is_stopping) return;

  dfrt_stream output = {.sender = stage};
  stage->window_level = 0;
  for (uint32_t port = 0; port < stage->input_count; port++) {
    const dfrt_stream* stream = crossed != NULL ? &crossed[port] : stream_of(stage, port);
    output.domain = stream->domain;
    stage->reads_entry |= stream->sender == NULL;
    output.depth = dfrt_larger(output.depth, stream->depth);
    output.slack = dfrt_larger(output.slack, stream->slack);
    stage->window_level = (uint32_t)dfrt_larger(stage->window_level, windows_above(stream));
  }
  for (uint32_t port = 0; port < stage->input_count; port++) {
    dfrt_stream* stream = crossed != NULL ? &crossed[port] : stream_of(stage, port);
    // Deepen the queue by what a batch on the join's other branch holds back, or that batch could never fill.
    const uint64_t depth = stage->desc->queue_depth + output.slack - stream->slack;
    const bool caches = node->align_max_cache > 0 && stage->input_count > 1 && crossed == NULL;
    connect(stream, &stage->inputs[port].edge, stage, caches ? node->align_max_cache : depth, false);
  }
  output.domain->participants++;
  if (stage->kind == DFRT_WINDOW) {
    output.domain->window_levels =
        (uint32_t)dfrt_larger(output.domain->window_levels, stage->window_level + 1);
  }
  const uint64_t depth = output.depth + stage->desc->queue_depth + stage->max_tasks;
  state->flow->capacity = dfrt_larger(state->flow->capacity, depth + state->flow->graph->output_depth);
  for (dfrt_stream* stream = stage->outputs; stream < stage->outputs + stage->desc->output_count; stream++) {
    stream->edges = NULL;
    stream->sender = stage;
    stream->domain = output.domain;
    stream->depth = depth;
    stream->slack = output.slack + node->batch_size;
  }
}

static void wire_origin(wiring* state, dfrt_stage* stage) {
  for (uint32_t port = 0; port < stage->desc->input_count; port++) {
    connect(stream_of(stage, port), &stage->inputs[port].edge, stage, stage->desc->queue_depth, true);
  }
  begin_domain(state, &stage->own_domain, stage->outputs, stage->desc->output_count,
               stage->kind == DFRT_SOURCE);
}

// Calls without inputs go with the graph's first input; failing that, with its first source.
static void wire_inputs(wiring* state) {
  dfrt_flow* flow = state->flow;
  const dfrt_graph_desc* graph = flow->graph;
  dfrt_domain* first = flow->input_domains;
  if (flow->feeding != DFRT_FED_ALONE) begin_domain(state, first, flow->streams, graph->input_count, true);
  for (uint32_t input = 0; flow->feeding == DFRT_FED_ALONE && input < graph->input_count; input++) {
    begin_domain(state, &flow->input_domains[input], &flow->streams[input], 1, true);
  }
  for (uint32_t index = graph->call_count; index-- > 0;) {
    if (flow->stages[index].kind == DFRT_SOURCE && graph->input_count == 0)
      first = &flow->stages[index].own_domain;
  }
  if (first != flow->input_domains) flow->input_domains->is_exhausted = true;
  flow->trigger.edges = NULL;
  flow->trigger.domain = first;
}

void dfrt_wire(dfrt_flow* flow) {
  const dfrt_graph_desc* graph = flow->graph;
  wiring state = {flow, &flow->domains, &flow->watched};
  flow->capacity = graph->output_depth;
  flow->is_answering = flow->feeding != DFRT_FED_ALONE;
  wire_inputs(&state);
  // Sources first, since a call that precedes a source in the graph may be in its ordering domain.
  for (dfrt_stage* stage = flow->stages; stage < flow->stages + graph->call_count; stage++) {
    if (stage->kind == DFRT_SOURCE) wire_origin(&state, stage);
  }
  for (dfrt_stage* stage = flow->stages; stage < flow->stages + graph->call_count && !flow->is_stopping;
       stage++) {
    const bool is_origin = dfrt_is_origin(stage);
    if (stage->kind == DFRT_QUEUE) wire_origin(&state, stage);
    if (!is_origin) wire_in_domain(&state, stage);
    if (is_origin || stage->kind == DFRT_WINDOW) flow->is_answering = false;
    if (is_origin || stage->replicas->desc->batch_size > 0) {
      *state.last_watched = stage;
      state.last_watched = &stage->next_watched;
    }
  }
  for (uint32_t index = 0; index < graph->output_count && !flow->is_stopping; index++) {
    flow->outputs[index].output = index;
    connect(&flow->streams[graph->outputs[index]], &flow->outputs[index], NULL, graph->output_depth, false);
  }
  flow->trigger.domain->has_trigger = flow->trigger.edges != NULL;
  if (!flow->is_stopping) dfrt_find_inline_calls(flow);
}
