// A fused chain: native stages whose work the first does in one kernel.
//
// Every stage of the chain stays in the graph. The first sends the last one's results down as a marked list,
// which the others pass on in place of a call, and the last unpacks. So order, counts, cancellation and
// suspension need no special case. A message without the mark gets each stage's own kernel. That is how a
// failure is blamed on the right node, and how a chain comes apart when a member is replaced.
#pragma once

#include "local/replica.h"

// Finds the stage's chain, once the stages before it are built. False if its description names a chain that
// is not there.
bool dfrt_fusion_join(dfrt_stage* stage);
// From now on, each stage of this one's chain does its own work.
void dfrt_fusion_end(dfrt_stage* stage);
// Stands in for the call of the stage's `own` proc. No lock.
int32_t dfrt_fusion_call(const dflow_proc* own, dfrt_task* task, dfrt_fusion role);
