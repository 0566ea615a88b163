#include "remote/attach.h"

#include "remote/driver/backend.h"
#include "remote/executor/backend.h"

bool dfrt_remote_attach(dfrt_run* run) {
  const dfrt_graph_desc* graph = run->flow.graph;
  if (run->flow.is_in_executor) dfrt_attach_to_driver(run);
  for (uint32_t index = 0; index < graph->node_count; index++) {
    if (graph->nodes[index].is_remote) return dfrt_attach_executors(run);
  }
  return true;
}
