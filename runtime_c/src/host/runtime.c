// Puts a run together from its layers. This is the only place that names them all.
#include "host/runtime.h"

#include "observe/stalls.h"
#include "remote/attach.h"
#include "run/graph.h"
#include "run/life_cycle.h"

dflow_code dfrt_run_create(const dfrt_graph_desc* graph, dfrt_run** created) {
  dfrt_run* run = dfrt_run_allocate(graph);
  if (run == NULL) return DFLOW_E_MEMORY;
  const bool has_parts = dfrt_remote_attach(run) && (!graph->is_traced || dfrt_trace_attach(run));
  const dflow_code code = has_parts ? dfrt_graph_build(run) : DFLOW_E_MEMORY;
  if (code != DFLOW_OK) {
    dfrt_run_destroy(run);
    return code;
  }
  dfrt_watch_for_stalls(run);
  dfrt_run_start(run);
  *created = run;
  return DFLOW_OK;
}
