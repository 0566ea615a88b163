#include "run/graph.h"

#include <stdlib.h>

#include "local/fusion.h"
#include "run/replica_set.h"

dflow_code dfrt_graph_build(dfrt_run* run) {
  const dfrt_graph_desc* graph = run->flow.graph;
  // One more, since calloc() may answer NULL for nothing.
  run->serving = calloc(graph->node_count + 1, sizeof *run->serving);
  run->timings = calloc(graph->node_count + 1, sizeof *run->timings);
  dfrt_stage** first_stages = calloc(graph->node_count + 1, sizeof *first_stages);
  dflow_code code =
      run->serving != NULL && run->timings != NULL && first_stages != NULL ? DFLOW_OK : DFLOW_E_MEMORY;
  DFRT_EACH_STAGE(stage, &run->flow) {
    if (code == DFLOW_OK && !dfrt_fusion_join(stage)) code = DFLOW_E_GRAPH_SHAPE;
    if (code == DFLOW_OK && first_stages[stage->desc->node] == NULL) first_stages[stage->desc->node] = stage;
  }
  for (uint32_t index = 0; code == DFLOW_OK && index < graph->node_count; index++) {
    run->timings[index].copies.pool = run->flow.pool;
    dfrt_replica_set* set = dfrt_replica_set_create(run, graph, index, first_stages[index]);
    if (set == NULL) {
      code = DFLOW_E_MEMORY;
    } else {
      dfrt_list_append(&run->replica_sets, set);
      dfrt_replica_set_install(set);
    }
  }
  free(first_stages);
  return code;
}

void dfrt_graph_free(dfrt_run* run) {
  while (run->replica_sets.count > 0) dfrt_replica_set_free(dfrt_list_pop(&run->replica_sets));
  free(run->serving);
  free(run->timings);
}
