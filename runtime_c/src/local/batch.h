// The call for a batch: how its members' arguments are put together, how its results are taken apart, and
// what becomes of each member. flow/batch.c chooses the members.
#pragma once

#include "local/replica.h"

// batch.c. These three need no lock, and record a fault where they fail.
bool dfrt_batch_pack(dfrt_task* batch);
// Whether each result is a sequence, of whatever length.
bool dfrt_batch_check_kinds(dfrt_task* batch);
bool dfrt_batch_split(dfrt_task* batch);
// Takes a list of like tensors, and returns them stacked; or NULL if there is no memory.
dflow_msg* dfrt_batch_stack(dfrt_replica* replica, dflow_msg* list);

// members.c
// Makes the list of its members a batch's lead. Records a fault where it fails.
bool dfrt_members_create(dfrt_task* batch);
// Whether the call is a batch in which a member has a fault of its own.
bool dfrt_members_have_faults(const dfrt_task* task);
// Takes the list that an executor has sent back, with its faults.
void dfrt_members_adopt(dfrt_task* batch, dflow_msg* members);
// Completes each member, or puts it back for another call. `failure` is the whole batch's, or NULL.
void dfrt_members_conclude(dfrt_task* batch, dfrt_failure* failure, bool may_retry);
