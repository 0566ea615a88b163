// Allocates the nodes, stages and streams of a graph's description. wiring.c connects them.
#include <stdlib.h>

#include "internal.h"

// calloc() may answer NULL for nothing, which would look like a failure.
static void* allocate(size_t count, size_t size) { return calloc(count + 1, size); }

static bool count_streams(const dfrt_graph_desc* graph, uint32_t* count) {
  *count = graph->input_count;
  for (uint32_t index = 0; index < graph->call_count; index++) {
    const dfrt_call_desc* call = &graph->calls[index];
    if (call->node >= graph->node_count || call->queue_depth == 0) return false;
    const bool is_built_in = call->kind == DFRT_GATHER || call->kind == DFRT_MERGE;
    if (is_built_in != (graph->nodes[call->node].library == NULL)) return false;
    if (is_built_in && (call->input_count == 0 || call->output_count != 1)) return false;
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

static uint32_t replicas_of(const dfrt_node_desc* desc) { return desc->replicas > 0 ? desc->replicas : 1; }

static bool build_nodes(dfrt_run* run) {
  const dfrt_graph_desc* graph = run->graph;
  size_t count = 0;
  for (uint32_t index = 0; index < graph->node_count; index++) count += replicas_of(&graph->nodes[index]);
  run->nodes = allocate(count, sizeof(dflow_node));
  run->first_replicas = allocate(graph->node_count, sizeof(dflow_node*));
  if (run->nodes == NULL || run->first_replicas == NULL) return false;

  for (uint32_t index = 0; index < graph->node_count; index++) {
    const dfrt_node_desc* desc = &graph->nodes[index];
    run->first_replicas[index] = &run->nodes[run->node_count];
    for (uint32_t replica = 0; replica < replicas_of(desc); replica++) {
      run->nodes[run->node_count++] = (dflow_node){
          .run = run,
          .index = index,
          .desc = desc,
          .params = {.name = desc->name, .device = "cpu", .replica = replica},
          .retry_at = DFRT_NEVER,
          .slow_credit = desc->library != NULL ? DFRT_SLOW_CREDIT : 0,  // until it has shown otherwise
      };
    }
  }
  return true;
}

static void add_processor(dfrt_stage* stage, uint32_t replica) {
  dflow_node* node = &stage->nodes[replica];
  dfrt_processor** last = &node->processors;
  while (*last != NULL) last = &(*last)->next_of_node;
  *last = &stage->processors[replica];
  **last = (dfrt_processor){.stage = stage, .node = node, .retry_at = DFRT_NEVER};
  node->params.input_count += stage->desc->input_count;
  node->params.output_count += stage->desc->output_count;
}

static bool build_stage(dfrt_run* run, uint32_t index, dfrt_stream* outputs) {
  const dfrt_call_desc* call = &run->graph->calls[index];
  dfrt_stage* stage = &run->stages[index];
  *stage = (dfrt_stage){.run = run,
                        .desc = call,
                        .kind = call->kind,
                        .nodes = run->first_replicas[call->node],
                        .replica_count = replicas_of(&run->graph->nodes[call->node]),
                        .outputs = outputs,
                        .own_order.origin = stage,
                        .flush_at = DFRT_NEVER};
  const uint32_t input_count = call->input_count > 0 || call->kind == DFRT_SOURCE ? call->input_count : 1;
  stage->inputs = allocate(input_count, sizeof(dfrt_input));
  stage->processors = allocate(stage->replica_count, sizeof(dfrt_processor));
  if (stage->inputs == NULL || stage->processors == NULL) return false;
  stage->input_count = input_count;
  for (uint32_t port = 0; port < call->input_count; port++) {
    stage->inputs[port].is_optional = call->inputs[port].is_optional;
    stage->inputs[port].is_list = call->inputs[port].is_list;
  }
  for (uint32_t replica = 0; replica < stage->replica_count; replica++) add_processor(stage, replica);

  // Beyond one task for each replica, room for results that wait their turn, and for batches of several
  // shapes.
  const size_t batch_size = stage->nodes->desc->batch_size;
  const bool is_serial = stage->replica_count == 1 && batch_size == 0;
  stage->max_tasks = is_serial ? 1 : stage->replica_count * (call->queue_depth + 2 * batch_size);
  return true;
}

dflow_code dfrt_graph_build(dfrt_run* run) {
  const dfrt_graph_desc* graph = run->graph;
  uint32_t stream_count;
  if (!count_streams(graph, &stream_count)) return DFLOW_E_GRAPH_SHAPE;
  run->stages = allocate(graph->call_count, sizeof(dfrt_stage));
  run->streams = allocate(stream_count, sizeof(dfrt_stream));
  run->outputs = allocate(graph->output_count, sizeof(dfrt_edge));
  run->input_orders = allocate(graph->input_count, sizeof(dfrt_order));
  if (run->stages == NULL || run->streams == NULL || run->outputs == NULL || run->input_orders == NULL ||
      !build_nodes(run)) {
    return DFLOW_E_MEMORY;
  }
  dfrt_stream* outputs = run->streams + graph->input_count;
  for (uint32_t index = 0; index < graph->call_count; index++) {
    if (!build_stage(run, index, outputs)) return DFLOW_E_MEMORY;
    outputs += graph->calls[index].output_count;
  }
  return DFLOW_OK;
}

void dfrt_graph_free(dfrt_run* run) {
  for (uint32_t index = 0; run->stages != NULL && index < run->graph->call_count; index++) {
    dfrt_stage* stage = &run->stages[index];
    while (stage->free_tasks.count > 0) free(dfrt_list_pop(&stage->free_tasks));
    dfrt_junction_free(stage->junction);
    free(stage->inputs);
    free(stage->processors);
  }
  for (uint32_t index = 0; run->outputs != NULL && index < run->graph->output_count; index++) {
    dfrt_msg_release_all(&run->outputs[index].queue);
  }
  free(run->input_orders);
  free(run->outputs);
  free(run->streams);
  free(run->stages);
  free(run->first_replicas);
  free(run->nodes);
}
