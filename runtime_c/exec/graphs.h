// What a bundle's generated graphs.c gives dflow-exec. Private: each bundle has the dflow-exec that fits it.
#pragma once

#include <math.h>

#include "flow/description.h"

typedef struct dfex_graph {
  const char* name;
  dfrt_graph_desc desc;        // its libraries are relative to the bundle
  const char* const* infixes;  // by output: what follows the number in a file's name
  bool wants_processes;
} dfex_graph;

typedef struct dfex_graphs {
  const char* layout;  // first in every version: a hash of this file and runtime.h
  const char* main;    // or NULL
  const dfex_graph* graphs;
  uint32_t count;
} dfex_graphs;
