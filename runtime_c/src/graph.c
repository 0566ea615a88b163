// Turns a graph's description into nodes, processors and the edges between them.
#include <stdlib.h>

#include "internal.h"

// calloc() may answer NULL for nothing, which would look like a failure.
static void* allocate(size_t count, size_t size) { return calloc(count + 1, size); }

static bool count_streams(const dfrt_graph_desc* graph, uint32_t* count) {
  *count = graph->input_count;
  for (uint32_t index = 0; index < graph->call_count; index++) {
    const dfrt_call_desc* call = &graph->calls[index];
    if (call->node >= graph->node_count || call->queue_depth == 0) return false;
    for (uint32_t input = 0; input < call->input_count; input++) {
      if (call->inputs[input].stream >= *count) return false;
    }
    *count += call->output_count;
  }
  for (uint32_t index = 0; index < graph->output_count; index++) {
    if (graph->outputs[index] >= *count) return false;
  }
  return graph->output_depth > 0;
}

static void connect(dfrt_stream* stream, dfrt_edge* edge, uint32_t capacity) {
  edge->capacity = capacity;
  edge->sender = stream->sender;
  edge->next_edge = stream->edges;
  stream->edges = edge;
}

static bool build_processor(dfrt_run* run, uint32_t index, dfrt_stream* outputs) {
  const dfrt_call_desc* call = &run->graph->calls[index];
  dfrt_processor* processor = &run->processors[index];
  dflow_node* node = &run->nodes[call->node];
  *processor = (dfrt_processor){.node = node, .desc = call, .outputs = outputs, .retry_at = DFRT_NEVER};
  processor->input_count = call->input_count > 0 ? call->input_count : 1;
  processor->inputs = allocate(processor->input_count, sizeof(dfrt_input));
  processor->arguments = allocate(processor->input_count, sizeof(dflow_msg*));
  if (processor->inputs == NULL || processor->arguments == NULL) return false;

  uint64_t depth_above = 0;
  for (uint32_t port = 0; port < processor->input_count; port++) {
    dfrt_input* input = &processor->inputs[port];
    dfrt_stream* stream = call->input_count > 0 ? &run->streams[call->inputs[port].stream] : &run->trigger;
    input->is_optional = call->input_count > 0 && call->inputs[port].is_optional;
    input->edge.reader = processor;
    connect(stream, &input->edge, call->queue_depth);
    if (stream->depth > depth_above) depth_above = stream->depth;
  }
  const uint64_t depth = depth_above + call->queue_depth + 1;
  if (depth > run->capacity) run->capacity = depth;
  for (uint32_t port = 0; port < call->output_count; port++) {
    outputs[port] = (dfrt_stream){.sender = processor, .depth = depth};
  }

  dfrt_processor** last = &node->processors;
  while (*last != NULL) last = &(*last)->next_of_node;
  *last = processor;
  node->params.input_count += call->input_count;
  node->params.output_count += call->output_count;
  return true;
}

dflow_code dfrt_graph_build(dfrt_run* run) {
  const dfrt_graph_desc* graph = run->graph;
  uint32_t stream_count;
  if (!count_streams(graph, &stream_count)) return DFLOW_E_GRAPH_SHAPE;
  run->nodes = allocate(graph->node_count, sizeof(dflow_node));
  run->processors = allocate(graph->call_count, sizeof(dfrt_processor));
  run->streams = allocate(stream_count, sizeof(dfrt_stream));
  run->outputs = allocate(graph->output_count, sizeof(dfrt_edge));
  if (run->nodes == NULL || run->processors == NULL || run->streams == NULL || run->outputs == NULL) {
    return DFLOW_E_MEMORY;
  }

  for (uint32_t index = 0; index < graph->node_count; index++) {
    run->nodes[index] = (dflow_node){
        .run = run,
        .index = index,
        .desc = &graph->nodes[index],
        .params = {.name = graph->nodes[index].name, .device = "cpu"},
        .retry_at = DFRT_NEVER,
        .slow_credit = DFRT_SLOW_CREDIT,  // until it has shown otherwise
    };
  }
  dfrt_stream* outputs = run->streams + graph->input_count;
  for (uint32_t index = 0; index < graph->call_count; index++) {
    if (!build_processor(run, index, outputs)) return DFLOW_E_MEMORY;
    outputs += graph->calls[index].output_count;
  }
  for (uint32_t index = 0; index < graph->output_count; index++) {
    run->outputs[index].output = index;
    connect(&run->streams[graph->outputs[index]], &run->outputs[index], graph->output_depth);
  }
  run->capacity += graph->output_depth;
  return DFLOW_OK;
}

void dfrt_graph_free(dfrt_run* run) {
  for (uint32_t index = 0; run->processors != NULL && index < run->graph->call_count; index++) {
    free(run->processors[index].inputs);
    free(run->processors[index].arguments);
  }
  for (uint32_t index = 0; run->outputs != NULL && index < run->graph->output_count; index++) {
    dfrt_msg_release_all(&run->outputs[index].queue);
  }
  free(run->outputs);
  free(run->streams);
  free(run->processors);
  free(run->nodes);
}
