// Puts a run together from its layers. This is the only place that names them all.
#include "host/runtime.h"

#include "observe/stalls.h"
#include "remote/attach.h"
#include "run/graph.h"
#include "run/life_cycle.h"

dflow_code dfrt_run_create(const dfrt_graph_desc* graph, dfrt_run** created) {
  dfrt_run* run = dfrt_run_allocate();
  if (run == NULL) return DFLOW_E_MEMORY;
  dflow_code code = dfrt_flow_build(&run->flow, graph);
  if (code == DFLOW_OK && !(dfrt_remote_attach(run) && (!graph->is_traced || dfrt_trace_attach(run))))
    code = DFLOW_E_MEMORY;
  if (code == DFLOW_OK) code = dfrt_graph_build(run);
  if (code != DFLOW_OK) {
    dfrt_run_destroy(run);
    return code;
  }
  dfrt_watch_for_stalls(run);
  dfrt_run_start(run);
  *created = run;
  return DFLOW_OK;
}
