// An executor's side. Each node that it hosts is a run of its own, which loads, starts and closes the node as
// any run does, but takes its calls from the driver.
#ifndef DFRT_GUEST_H_
#define DFRT_GUEST_H_

#include "remote/transport/mail.h"

// uplink.c: the one pipe to the driver, and what has been borrowed through it. Safe from any thread.
void* dfrt_uplink_address(uint64_t offset);
dfrt_codec dfrt_uplink_codec(dfrt_pool* pool);
// The pipe is the caller's until it ends the record. No message may be released meanwhile.
dfrt_pipe* dfrt_uplink_begin(dfrt_record_kind kind, uint32_t channel, uint32_t lane);
void dfrt_uplink_end(bool is_forwarded);
void dfrt_uplink_flush(void);
// While a thread has calls to make, what it returns goes with its next record, and it may borrow for
// `waiting_calls` at once. DFRT_IDLE ends that, and returns what is left over.
#define DFRT_IDLE UINT32_MAX
void dfrt_uplink_set_backlog(uint32_t waiting_calls);
void dfrt_uplink_forget(uint32_t remote_ref);
// With the lock: takes the buffer, and gives its handle. And without: a reference to it, or NULL.
uint32_t dfrt_uplink_keep(dfrt_buffer* buffer);
dfrt_buffer* dfrt_uplink_remote_ref(uint32_t remote_ref);
// On another host, records collect in this pipe. Gives the lock that guards it.
dfrt_lock* dfrt_uplink_connect_to(dfrt_pipe* pipe);
_Noreturn void dfrt_uplink_give_up(const char* reason);

#endif  // DFRT_GUEST_H_
