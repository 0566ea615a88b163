// A replica's life, in whichever backend: started, served by its own workers if it needs any, and retired.
// Every function expects the run's lock.
#pragma once

#include "local/replica.h"

void dfrt_replica_load(dfrt_replica* replica);
// Takes a replica that is no longer wanted off its ready list, ends its waits, and retires it.
void dfrt_replica_stop(dfrt_replica* replica);
// Closes a replica that is no longer wanted, unless a thread still has it. That thread then calls this again.
void dfrt_replica_retire(dfrt_replica* replica);
// Whether it has got as far as its close() or its destructor, here or in its executor.
bool dfrt_replica_has_begun_to_close(const dfrt_replica* replica);
// Closes the replicas of a set that has no tasks, while the run goes on.
void dfrt_replica_set_dismiss(dfrt_replica_set* set);
// Takes the failure. It is the run's if the set is serving, and otherwise only refuses the new code.
void dfrt_replica_set_fail(dfrt_replica_set* set, dfrt_failure* failure);

// The steps that backends call.
void dfrt_replica_set_states(dfrt_replica* replica, dfrt_state state);
// Starts one more of its own workers, or returns NULL. The first opens the replica.
dfrt_worker* dfrt_replica_start_worker(dfrt_replica* replica);
// Once its procs are known: checks them, and starts the workers that they need. False if that has failed its
// start.
bool dfrt_replica_settle(dfrt_replica* replica);
void dfrt_replica_started(dfrt_replica* replica);
// Fails its start with its fault, or else with the status that Init returned.
void dfrt_replica_fail_start(dfrt_replica* replica, int32_t status);
void dfrt_replica_closed(dfrt_replica* replica);
