#include "run/graph.h"

#include <stdlib.h>

#include "local/fusion.h"
#include "run/replica_set.h"

// calloc() may return NULL for a size of 0, which would look like a failure.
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

static bool build_stage(dfrt_run* run, uint32_t index, dfrt_stream* outputs) {
  const dfrt_call_desc* call = &run->flow.graph->calls[index];
  dfrt_stage* stage = &run->flow.stages[index];
  *stage = (dfrt_stage){.flow = &run->flow,
                        .desc = call,
                        .kind = call->kind,
                        .outputs = outputs,
                        .own_domain.origin = stage,
                        .flush_at = DFRT_NEVER};
  const uint32_t input_count = call->input_count > 0 || call->kind == DFRT_SOURCE ? call->input_count : 1;
  stage->inputs = allocate(input_count, sizeof(dfrt_input));
  if (stage->inputs == NULL) return false;
  stage->input_count = input_count;
  return true;
}

static bool build_replica_sets(dfrt_run* run) {
  const dfrt_graph_desc* graph = run->flow.graph;
  dfrt_stage** first_stages = allocate(graph->node_count, sizeof(dfrt_stage*));
  bool is_built = first_stages != NULL;
  for (uint32_t index = graph->call_count; is_built && index-- > 0;) {
    run->flow.stages[index].next_of_node = first_stages[graph->calls[index].node];
    first_stages[graph->calls[index].node] = &run->flow.stages[index];
  }
  for (uint32_t index = 0; is_built && index < graph->node_count; index++) {
    dfrt_replica_set* set = dfrt_replica_set_create(run, graph, index, first_stages[index]);
    is_built = set != NULL;
    if (set == NULL) break;
    dfrt_list_append(&run->replica_sets, set);
    dfrt_replica_set_install(set);
  }
  free(first_stages);
  return is_built;
}

static void find_remote_streams(dfrt_run* run) {
  const dfrt_graph_desc* graph = run->flow.graph;
  // Local readers are visited second, so an input counts as remote only if it has none.
  for (int is_remote = 1; is_remote >= 0; is_remote--) {
    for (const dfrt_call_desc* call = graph->calls; call < graph->calls + graph->call_count; call++) {
      for (uint32_t port = 0; graph->nodes[call->node].is_remote == is_remote && port < call->input_count;
           port++)
        run->flow.streams[call->inputs[port].stream].is_remote = is_remote;
    }
  }
  for (uint32_t index = 0; index < graph->output_count; index++)
    run->flow.streams[graph->outputs[index]].is_remote = false;
}

dflow_code dfrt_graph_build(dfrt_run* run) {
  const dfrt_graph_desc* graph = run->flow.graph;
  if (!count_streams(graph, &run->flow.stream_count)) return DFLOW_E_GRAPH_SHAPE;
  run->flow.stages = allocate(graph->call_count, sizeof(dfrt_stage));
  run->flow.streams = allocate(run->flow.stream_count, sizeof(dfrt_stream));
  run->flow.outputs = allocate(graph->output_count, sizeof(dfrt_edge));
  run->flow.input_domains = allocate(graph->input_count, sizeof(dfrt_domain));
  run->serving = allocate(graph->node_count, sizeof(dfrt_replica_set*));
  run->timings = allocate(graph->node_count, sizeof(dfrt_timings));
  if (run->timings == NULL || run->flow.stages == NULL || run->flow.streams == NULL ||
      run->flow.outputs == NULL || run->flow.input_domains == NULL || run->serving == NULL) {
    return DFLOW_E_MEMORY;
  }
  for (uint32_t index = 0; index < graph->node_count; index++)
    run->timings[index].copies.pool = run->flow.pool;
  dfrt_stream* outputs = run->flow.streams + graph->input_count;
  for (uint32_t index = 0; index < graph->call_count; index++) {
    if (!build_stage(run, index, outputs)) return DFLOW_E_MEMORY;
    if (!dfrt_fusion_join(&run->flow.stages[index])) return DFLOW_E_GRAPH_SHAPE;
    outputs += graph->calls[index].output_count;
  }
  find_remote_streams(run);
  return build_replica_sets(run) ? DFLOW_OK : DFLOW_E_MEMORY;
}

void dfrt_graph_free(dfrt_run* run) {
  for (uint32_t index = 0; run->flow.stages != NULL && index < run->flow.graph->call_count; index++) {
    dfrt_stage* stage = &run->flow.stages[index];
    while (stage->free_tasks.count > 0) free(dfrt_list_pop(&stage->free_tasks));
    dfrt_cross_join_free(stage->cross_join);
    free(stage->inputs);
  }
  for (uint32_t index = 0; run->flow.outputs != NULL && index < run->flow.graph->output_count; index++) {
    dfrt_msg_release_all(&run->flow.outputs[index].queue);
  }
  free(run->flow.input_domains);
  free(run->flow.outputs);
  free(run->flow.streams);
  free(run->flow.stages);
  free(run->serving);
  free(run->timings);
  while (run->replica_sets.count > 0) dfrt_replica_set_free(dfrt_list_pop(&run->replica_sets));
}
