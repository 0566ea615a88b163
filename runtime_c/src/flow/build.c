// Allocates the stages and streams of a graph's description, and frees them. wiring.c connects them.
#include <unistd.h>

#include "flow/internal.h"

// calloc() may return NULL for a size of 0, which would look like a failure.
static void* allocate(size_t count, size_t size) { return calloc(count + 1, size); }

static bool count_streams(const dfrt_graph_desc* graph, uint32_t* count) {
  *count = graph->input_count;
  for (uint32_t index = 0; index < graph->call_count; index++) {
    const dfrt_call_desc* call = &graph->calls[index];
    if (call->node >= graph->node_count || call->queue_depth == 0) return false;
    const bool is_built_in = dfrt_is_built_in(call->kind);
    if (is_built_in != (graph->nodes[call->node].library == NULL)) return false;
    if (is_built_in && (call->input_count == 0 || call->output_count != 1)) return false;
    if (call->kind == DFRT_SELECT && (call->input_count != 1 || graph->nodes[call->node].attr_count != 1))
      return false;
    if (graph->nodes[call->node].is_per_stream && call->kind != DFRT_PLAIN) return false;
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

// Beyond the tasks that are running, there is room for results that wait their turn, and for batches of
// several shapes.
size_t dfrt_default_max_tasks(const dfrt_stage* stage) {
  const size_t calls = dfrt_calls_per_replica(stage->node), batch_size = stage->node->batch_size;
  if (stage->replica_count == 1 && calls == 1 && batch_size == 0) return 1;
  return stage->replica_count * (stage->desc->queue_depth + calls - 1 + (calls + 1) * batch_size);
}

static bool build_stage(dfrt_flow* flow, uint32_t index, dfrt_stream* outputs) {
  const dfrt_call_desc* call = &flow->graph->calls[index];
  const dfrt_node_desc* node = &flow->graph->nodes[call->node];
  dfrt_stage* stage = &flow->stages[index];
  const uint32_t replicas = node->replicas > 0 ? node->replicas : 1;
  *stage = (dfrt_stage){.flow = flow,
                        .desc = call,
                        .node = node,
                        .kind = call->kind,
                        .replica_count = replicas,
                        .outputs = outputs,
                        .gate = DFRT_OPEN_GATE,
                        .own_domain.origin = stage,
                        .awaited_input = DFRT_NO_INPUT};
  stage->max_tasks = dfrt_default_max_tasks(stage);
  const uint32_t input_count = call->input_count > 0 || call->kind == DFRT_SOURCE ? call->input_count : 1;
  stage->inputs = allocate(input_count, sizeof(dfrt_input));
  stage->pinned = allocate(replicas, sizeof(dfrt_list));
  stage->backlogs = allocate(replicas, sizeof *stage->backlogs);
  if (stage->inputs == NULL || stage->pinned == NULL || stage->backlogs == NULL) return false;
  stage->input_count = input_count;
  for (uint32_t input = 0; input < call->input_count; input++) {
    stage->inputs[input].is_optional = call->inputs[input].is_optional;
    stage->inputs[input].is_list = call->inputs[input].is_list;
  }
  return true;
}

static bool link_procs(dfrt_flow* flow) {
  dfrt_stage** later = allocate(flow->graph->node_count, sizeof *later);
  if (later == NULL) return false;
  for (dfrt_stage* stage = flow->stages + flow->graph->call_count; stage-- > flow->stages;) {
    if ((stage->next_of_node = later[stage->desc->node]) != NULL)
      stage->is_one_of_several = stage->next_of_node->is_one_of_several = true;
    later[stage->desc->node] = stage;
  }
  free(later);
  return true;
}

static void find_remote_streams(dfrt_flow* flow) {
  const dfrt_graph_desc* graph = flow->graph;
  // Local readers are visited second, so an input counts as remote only if it has none.
  for (int is_remote = 1; is_remote >= 0; is_remote--) {
    for (const dfrt_call_desc* call = graph->calls; call < graph->calls + graph->call_count; call++) {
      for (uint32_t port = 0; graph->nodes[call->node].is_remote == is_remote && port < call->input_count;
           port++)
        flow->streams[call->inputs[port].stream].is_remote = is_remote;
    }
  }
  for (uint32_t index = 0; index < graph->output_count; index++)
    flow->streams[graph->outputs[index]].is_remote = false;
}

dflow_code dfrt_flow_build(dfrt_flow* flow, const dfrt_graph_desc* graph) {
  flow->graph = graph;
  flow->order = graph->order;
  flow->tap.is_open = graph->is_tapped;
  flow->is_in_executor = graph->address.offset != 0;
  flow->pid = (uint32_t)getpid();
  flow->coarse_margin = 3 * dfrt_coarse_resolution() / 2;
  if (!count_streams(graph, &flow->stream_count)) return DFLOW_E_GRAPH_SHAPE;
  flow->pool = dfrt_pool_create(graph->memory_limit);
  flow->buffering_limit = graph->memory_limit;
  flow->spare_failure =
      dfrt_failure_create(DFLOW_E_MEMORY, DFRT_NO_NODE, "the system has run out of memory or threads", NULL);
  flow->stages = allocate(graph->call_count, sizeof(dfrt_stage));
  flow->streams = allocate(flow->stream_count, sizeof(dfrt_stream));
  flow->outputs = allocate(graph->output_count, sizeof(dfrt_edge));
  flow->input_domains = allocate(graph->input_count, sizeof(dfrt_domain));
  if (flow->pool == NULL || flow->spare_failure == NULL || flow->stages == NULL || flow->streams == NULL ||
      flow->outputs == NULL || flow->input_domains == NULL)
    return DFLOW_E_MEMORY;
  dfrt_stream* outputs = flow->streams + graph->input_count;
  for (uint32_t index = 0; index < graph->call_count; outputs += graph->calls[index++].output_count) {
    if (!build_stage(flow, index, outputs)) return DFLOW_E_MEMORY;
  }
  find_remote_streams(flow);
  if (!link_procs(flow)) return DFLOW_E_MEMORY;
  DFRT_EACH_STAGE(stage, flow) {
    if (stage->node->is_per_stream && stage->sessions == NULL && !dfrt_sessions_create(stage))
      return DFLOW_E_MEMORY;
  }
  return DFLOW_OK;
}

static void free_all(dfrt_list* list) {
  while (list->count > 0) free(dfrt_list_pop(list));
}

static void free_stage(dfrt_stage* stage) {
  for (uint32_t input = 0; input < stage->input_count; input++) {
    free(stage->inputs[input].edge.cycle);
    if (stage->cross_join != NULL) free(stage->inlets[input].cycle);
  }
  free_all(&stage->free_tasks);
  free_all(&stage->free_activations);
  dfrt_map_clear(&stage->deadlines);
  if (stage->sessions != NULL && stage->next_of_node == NULL) {
    dfrt_map_clear(&stage->sessions->by_stream);
    free(stage->sessions);
  }
  free(stage->cross_join);
  free(stage->inputs);
  free(stage->pinned);
  free(stage->backlogs);
}

void dfrt_flow_free(dfrt_flow* flow) {
  for (dfrt_domain* domain = flow->domains; domain != NULL; domain = domain->next_of_flow) {
    dfrt_free_objects(domain);
    dfrt_map_clear(&domain->partitions);
    free(domain->gauges);
    free_all(&domain->free_blocks);
  }
  for (uint32_t index = 0; flow->stages != NULL && index < flow->graph->call_count; index++)
    free_stage(&flow->stages[index]);
  for (uint32_t index = 0; flow->outputs != NULL && index < flow->graph->output_count; index++)
    dfrt_msg_release_all(&flow->outputs[index].queue);
  while (flow->unread_failures.count > 0) dfrt_failure_release(dfrt_list_pop(&flow->unread_failures));
  dfrt_msg_release_all(&flow->tap.messages);
  free_all(&flow->free_txns);
  dfrt_map_clear(&flow->stream_numbers);
  dfrt_failure_release(flow->failure);
  dfrt_failure_release(flow->spare_failure);
  if (flow->pool != NULL) dfrt_pool_release(flow->pool);
  free(flow->input_domains);
  free(flow->outputs);
  free(flow->streams);
  free(flow->stages);
  free(flow->tracer);
}
