// Makes the replicas of one node. A run has one set for each node, and for a while a second when its code is
// replaced.
#pragma once

#include "run/run.h"

// These two need no lock until the set is in the run's list. `stages` are the node's, linked by
// `next_of_node`.
dfrt_replica_set* dfrt_replica_set_create(dfrt_run* run, const dfrt_graph_desc* graph, uint32_t index,
                                          dfrt_stage* stages);
void dfrt_replica_set_free(dfrt_replica_set* set);
// Makes the node's stages use this set.
void dfrt_replica_set_install(dfrt_replica_set* set);
// Lets its replicas take tasks.
void dfrt_replica_set_serve(dfrt_replica_set* set);
