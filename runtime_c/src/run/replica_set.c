// The replicas of one node. A run has one team for each, and for a while a second when code is replaced.
#include <stdlib.h>

#include "internal.h"

// Of a plain call that is its node's only one. Anything else waits for each reply, and so meets its other
// procs, its batch or an exception in the same order as on a thread.
static bool may_send_ahead(const dfrt_node_desc* desc, const dfrt_stage* stage) {
  return desc->is_remote && stage != NULL && stage->next_of_node == NULL && stage->kind == DFRT_PLAIN &&
         !stage->desc->is_generator && desc->batch_size == 0 && !desc->catches_exceptions;
}

static void add_processors(dflow_node* node, const dfrt_graph_desc* graph) {
  const dfrt_team* team = node->team;
  dfrt_processor** last = &node->processors;
  uint32_t ordinal = 0;
  for (dfrt_stage* stage = team->stages; stage != NULL; stage = stage->next_of_node, ordinal++) {
    dfrt_processor* processor = *last = &team->processors[ordinal * team->count + node->place];
    *processor = (dfrt_processor){.stage = stage,
                                  .node = node,
                                  .desc = &graph->calls[stage - node->run->stages],
                                  .ordinal = ordinal,
                                  .retry_at = DFRT_NEVER};
    node->params.input_count += processor->desc->input_count;
    node->params.output_count += processor->desc->output_count;
    last = &processor->next_of_node;
  }
}

dfrt_team* dfrt_team_create(dfrt_run* run, const dfrt_graph_desc* graph, uint32_t index, dfrt_stage* stages) {
  const dfrt_node_desc* desc = &graph->nodes[index];
  const uint32_t count = desc->replicas > 0 ? desc->replicas : 1;
  size_t processor_count = 0;
  for (const dfrt_stage* stage = stages; stage != NULL; stage = stage->next_of_node) processor_count += count;
  dfrt_team* team =
      calloc(1, sizeof *team + count * sizeof(dflow_node) + processor_count * sizeof(dfrt_processor));
  if (team == NULL) return NULL;
  team->stages = stages;
  team->processors = (dfrt_processor*)(team->nodes + count);
  team->count = team->starting_count = team->live_count = count;
  for (uint32_t place = 0; place < count; place++) {
    dflow_node* node = &team->nodes[place];
    *node = (dflow_node){
        .run = run,
        .team = team,
        .index = index,
        .place = place,
        .desc = desc,
        .params = {.name = desc->name,
                   .device = desc->devices != NULL ? desc->devices[place] : "cpu",
                   .replica = desc->first_replica + place},
        .is_pipelined = may_send_ahead(desc, stages),
        .is_down = desc->is_remote,
        .retry_at = DFRT_NEVER,
        .slow_credit = desc->library != NULL ? DFRT_SLOW_CREDIT : 0,  // until it has shown otherwise
    };
    add_processors(node, graph);
    if (desc->is_remote && (node->channel = dfrt_channel_create(node)) == NULL) {
      dfrt_team_free(team);
      return NULL;
    }
  }
  return team;
}

void dfrt_team_free(dfrt_team* team) {
  DFRT_EACH_REPLICA(node, team) dfrt_channel_free(node->channel);
  free(team);
}

void dfrt_team_install(dfrt_team* team) {
  const dflow_node* first = team->nodes;
  first->run->serving[first->index] = team;
  DFRT_EACH_PROCESSOR(processor, first) {
    dfrt_stage* stage = processor->stage;
    const dfrt_call_desc* call = stage->desc = processor->desc;
    stage->nodes = team->nodes;
    stage->processors = processor;
    stage->replica_count = team->count;
    for (uint32_t port = 0; port < call->input_count; port++) {
      stage->inputs[port].is_optional = call->inputs[port].is_optional;
      stage->inputs[port].is_list = call->inputs[port].is_list;
    }
    // Beyond one task for each replica, room for results that wait their turn, and for batches of several
    // shapes.
    const size_t batch_size = first->desc->batch_size;
    const bool is_serial = team->count == 1 && batch_size == 0 && !first->is_pipelined;
    stage->max_tasks = is_serial ? 1 : team->count * (call->queue_depth + 2 * batch_size);
  }
}

void dfrt_team_load(dfrt_team* team) { DFRT_EACH_REPLICA(node, team) dfrt_node_load(node); }

void dfrt_team_serve(dfrt_team* team) {
  DFRT_EACH_REPLICA(node, team) node->is_serving = dfrt_node_is_wanted(node);
}

void dfrt_team_dismiss(dfrt_team* team) {
  dfrt_run* run = team->nodes->run;
  if (team->is_dismissed || run->is_stopping) return;
  team->is_dismissed = true;
  DFRT_EACH_REPLICA(node, team) {
    node->is_serving = false;
    dfrt_unschedule(node);
    if (node->channel != NULL) dfrt_channel_interrupt(node->channel);
    dfrt_node_retire(node);
  }
  dfrt_wake_all_workers(run);
}
