// How the host starts and watches executors, and how an executor connects to its driver. Safe from any
// thread.
#pragma once

#include "run/control.h"

// Executors. The host starts and watches their processes, and the runtime does the rest.
typedef struct dfrt_executor dfrt_executor;
// The memfd that each local executor must map.
int dfrt_arena_descriptor(const dfrt_run* run);
// NULL if there is no memory, or the run is over.
dfrt_executor* dfrt_executor_create(dfrt_run* run);
uint64_t dfrt_executor_offset(const dfrt_executor* executor);
// Assigns a replica to the executor, at first and after each death. Gives no address if the replica is no
// longer wanted.
dfrt_address dfrt_executor_host(dfrt_executor* executor, const dfrt_node_desc* desc, uint32_t replica);
// How many calls the executor's current process has completed.
uint64_t dfrt_executor_completed_calls(dfrt_executor* executor);
// Ask this now and then of a local executor, and kill its process if it is: it has left a call unanswered for
// well beyond its call_timeout.
bool dfrt_executor_is_frozen(dfrt_executor* executor);
// Whether its process was found frozen, or has ended itself since a call outlived its call_timeout.
bool dfrt_executor_has_timed_out(dfrt_executor* executor);
// Call this once the executor's process is gone. Without a `reason`, the exit is no failure in a run that has
// stopped. Returns false if none of its replicas waits for a new process.
bool dfrt_executor_reap(dfrt_executor* executor, const char* reason, bool may_restart);
// Call this after the executor has been reaped for the last time.
void dfrt_executor_release(dfrt_executor* executor);

// A remote executor has a mailbox at each end, in place of shared memory; see transport/mailbox.h.
typedef struct dfrt_mailbox dfrt_mailbox;
// Call this before starting each of the executor's processes. Each gets a new mailbox id.
dfrt_mailbox* dfrt_executor_use_mailbox(dfrt_executor* executor);
uint32_t dfrt_mailbox_id(const dfrt_mailbox* mailbox);
// Makes a message batch due within `delay` seconds, so that the host can send data of its own with it.
void dfrt_mailbox_flush_within(dfrt_mailbox* mailbox, double delay);
// By how many nanoseconds its monotonic clock is ahead of the driver's.
void dfrt_executor_set_clock(dfrt_executor* executor, int64_t lead);
// Passes on the executor's records, in order. Their out-of-band payloads must have been delivered first.
void dfrt_executor_deliver(dfrt_executor* executor, const char* bytes, uint64_t size);
// Call this before reaping an executor whose last records are lost: any call sent to it may have begun.
void dfrt_executor_lose_track(dfrt_executor* executor);
// Fails the start of its nodes that have never run.
void dfrt_executor_refuse(dfrt_executor* executor, const char* code, const char* message);

// Called once in a remote executor, in place of dfrt_local_executor_connect(). The journal is a count of
// bytes, and a ring of the executor's last records.
dfrt_mailbox* dfrt_remote_executor_connect(uint32_t id, void* logbook, uint64_t size);
// These pass on records from the driver, and from another executor that forwards calls to this one.
void dfrt_remote_executor_deliver(const char* bytes, uint64_t size);
void dfrt_remote_executor_deliver_forwarded(const char* bytes, uint64_t size);
// The offset of a dfrt_address, which the driver does not know.
uint64_t dfrt_remote_executor_address(uint32_t channel);

// In an executor, once. It takes the arena's descriptor. A forked child closes `lifeline`.
bool dfrt_local_executor_connect(int arena, uint64_t offset, int lifeline, int driver_pid);
// Reports a failure to start or, if `is_late`, to close. `cause` is a packed exception, or empty.
void dfrt_hosted_fail(uint32_t channel, bool is_late, const char* code, const char* message,
                      const char* cause, uint64_t cause_size);
void dfrt_hosted_close(uint32_t channel);
