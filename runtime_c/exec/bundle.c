// Finds a bundle's graph, and makes it ready to run from where the bundle is now.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "exec.h"

static const dfex_graphs* open_graphs(const char* bundle, char** arguments) {
  char* path = dfex_format("%s/build/dflow-graphs/graphs.so", bundle);
  if (access(path, F_OK) != 0)
    DFEX_DIE("io.file_not_found",
             "%s has no graph that runs without Python\n  hint: it must be a built bundle of only C++ and "
             "built-in nodes; `dflowc run` runs the others",
             bundle);
  dfex_prepare_library(path, arguments);
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  const dfex_graphs* graphs = library != NULL ? dlsym(library, "dflow_graphs") : NULL;
  free(path);
  if (graphs == NULL) DFEX_DIE("build.load", "%s", dlerror());
  if (strcmp(graphs->layout, DFEX_LAYOUT) == 0) return graphs;
  char* own = dfex_format("%s/build/dflow-exec", bundle);
  if (strcmp(arguments[0], own) != 0) execv(arguments[0] = own, arguments);
  DFEX_DIE("misconfig.version", "%s is of another version, and has no dflow-exec that fits it", bundle);
}

static const dfex_graph* choose(const dfex_graphs* graphs, const char* name, const char* bundle) {
  const char* wanted = name != NULL ? name : graphs->main;
  for (uint32_t index = 0; wanted != NULL && index < graphs->count; index++) {
    if (strcmp(graphs->graphs[index].name, wanted) == 0) return &graphs->graphs[index];
  }
  dfex_report_error("misconfig.option", "%s %s%s", bundle,
                    name != NULL ? "has no graph " : "has no single graph", name != NULL ? name : "");
  for (uint32_t index = 0; index < graphs->count; index++)
    fprintf(stderr, "  hint: --graph %s\n", graphs->graphs[index].name);
  exit(EXIT_FAILURE);
}

const dfex_graph* dfex_load_graph(const char* bundle, const char* name, char** arguments) {
  static dfex_graph graph;
  graph = *choose(open_graphs(bundle, arguments), name, bundle);
  dfrt_node_desc* nodes = dfex_need(calloc(graph.desc.node_count + 1, sizeof *nodes));
  for (uint32_t index = 0; index < graph.desc.node_count; index++) {
    nodes[index] = graph.desc.nodes[index];
    if (nodes[index].library == NULL) continue;
    nodes[index].library = dfex_format("%s/%s", bundle, nodes[index].library);
    dfex_prepare_library(nodes[index].library, arguments);
  }
  graph.desc.nodes = nodes;
  graph.desc.memory_limit = dfrt_default_memory_limit();
  if (graph.wants_processes) fputs("dflow-exec starts no executors: every node runs on a thread\n", stderr);
  return &graph;
}
