#include "run/replica_set.h"

#include <stdlib.h>

#include "local/step.h"

// Only a plain stage that is its node's only stage is pipelined. Any other waits for each reply, so that its
// calls interleave with other procs and exceptions as they would on a thread. For generators and sources, see
// remote/driver/steps.c.
static bool may_send_ahead(const dfrt_node_desc* desc, const dfrt_stage* stage) {
  return desc->is_remote && stage != NULL && stage->next_of_node == NULL && stage->kind == DFRT_PLAIN &&
         !stage->desc->is_generator && !desc->catches_exceptions && !desc->has_loop;
}

static void add_processors(dfrt_replica* replica, const dfrt_graph_desc* graph) {
  const dfrt_replica_set* set = replica->set;
  dfrt_processor** last = &replica->processors;
  uint32_t ordinal = 0;
  for (dfrt_stage* stage = set->stages; stage != NULL; stage = stage->next_of_node, ordinal++) {
    dfrt_processor* processor = *last = &set->processors[ordinal * set->count + replica->place];
    *processor = (dfrt_processor){.stage = stage,
                                  .replica = replica,
                                  .desc = &graph->calls[stage - replica->flow->stages],
                                  .ordinal = ordinal};
    replica->params.input_count += processor->desc->input_count;
    replica->params.output_count += processor->desc->output_count;
    last = &processor->next_of_node;
  }
}

dfrt_replica_set* dfrt_replica_set_create(dfrt_run* run, const dfrt_graph_desc* graph, uint32_t index,
                                          dfrt_stage* stages) {
  const dfrt_node_desc* desc = &graph->nodes[index];
  const uint32_t count = desc->replicas > 0 ? desc->replicas : 1;
  size_t processor_count = 0;
  for (const dfrt_stage* stage = stages; stage != NULL; stage = stage->next_of_node) processor_count += count;
  dfrt_replica_set* set =
      calloc(1, sizeof *set + count * sizeof(dfrt_replica) + processor_count * sizeof(dfrt_processor));
  if (set == NULL) return NULL;
  set->stages = stages;
  set->processors = (dfrt_processor*)(set->replicas + count);
  set->count = set->starting_count = set->live_count = count;
  for (uint32_t place = 0; place < count; place++) {
    dfrt_replica* replica = &set->replicas[place];
    *replica = (dfrt_replica){
        .flow = &run->flow,
        .scheduler = &run->scheduler,
        .backend = desc->is_remote  ? run->remote_backend
                   : desc->has_loop ? run->loop_backend
                                    : run->local_backend,
        .timings = &run->timings[index],
        .set = set,
        .index = index,
        .place = place,
        .desc = desc,
        .params = {.name = desc->name,
                   .device = desc->devices != NULL ? desc->devices[place] : "cpu",
                   .replica = desc->first_replica + place},
        .is_pipelined = may_send_ahead(desc, stages),
        .is_down = desc->is_remote,
        // Its code counts as slow until it has shown otherwise.
        .runnable = {.step = dfrt_replica_step, .slow_credit = desc->library != NULL ? DFRT_SLOW_CREDIT : 0},
    };
    add_processors(replica, graph);
    if (replica->backend->create != NULL && !replica->backend->create(replica)) {
      dfrt_replica_set_free(set);
      return NULL;
    }
  }
  return set;
}

void dfrt_replica_set_free(dfrt_replica_set* set) {
  DFRT_EACH_REPLICA(replica, set) {
    if (replica->channel != NULL) replica->backend->destroy(replica);
    free(replica->open_calls.entries);
  }
  dfrt_failure_release(set->failure);
  free(set);
}

void dfrt_replica_set_install(dfrt_replica_set* set) {
  const dfrt_replica* first = set->replicas;
  dfrt_replica_set** serving = &dfrt_run_of(first->flow)->serving[first->index];
  if (*serving != NULL) (*serving)->is_installed = false;
  *serving = set;
  set->is_installed = true;
  DFRT_EACH_PROCESSOR(processor, first) {
    dfrt_stage* stage = processor->stage;
    const dfrt_call_desc* call = stage->desc = processor->desc;
    stage->replicas = set->replicas;
    stage->processors = processor;
    stage->node = first->desc;
    for (uint32_t port = 0; port < call->input_count; port++) {
      stage->inputs[port].is_optional = call->inputs[port].is_optional;
      stage->inputs[port].is_list = call->inputs[port].is_list;
    }
    if (first->desc->has_loop) stage->max_tasks = dfrt_default_max_tasks(stage);
    if (first->is_pipelined && !dfrt_is_batched(stage)) stage->max_tasks = set->count * call->queue_depth;
  }
}

void dfrt_replica_set_serve(dfrt_replica_set* set) {
  DFRT_EACH_REPLICA(replica, set) replica->is_serving = dfrt_replica_is_wanted(replica);
}
