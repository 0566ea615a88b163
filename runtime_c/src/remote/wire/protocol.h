// The records that the driver and an executor exchange. Both are the same build, so there is no version.
//
// The driver schedules every call, with the same code as for threads, and an executor only runs them. Each
// replica in an executor has a channel. A channel has one lane for each of the replica's threads, which
// carries that thread's calls. All of an executor's records return through its one uplink.
#pragma once

#include "base/codes.h"
#include "base/table.h"
#include "local/replica.h"
#include "remote/api.h"
#include "remote/wire/pipe.h"

// Each comment gives the record's body.
typedef enum dfrt_record_kind {
  // From the driver to a lane.
  DFRT_CALL,         // dfrt_call_record; its route; its lead, unless that is an argument; its arguments
  DFRT_ABORT,        // dfrt_call_record: ends a generator, or asks an open call to end
  DFRT_RESUME,       // dfrt_call_record: gives an open call credit for one more step
  DFRT_ANSWER,       // to DFRT_DEQUEUE or DFRT_SEND: a dflow_code, and perhaps a message
  DFRT_RELEASE_REF,  // the handle of a remote reference
  DFRT_CLOSE,
  // Only through a mailbox. From the driver to the executor:
  DFRT_OPEN,      // dfrt_open_record
  DFRT_FOR_LANE,  // records
  DFRT_REVOKE,    // dfrt_revoke_record
  DFRT_CANCEL,    // dfrt_cancel_record
  DFRT_FENCE,     // a call id. It is also sent to lanes, which echo it
  DFRT_RECALL,    // a call id. The channel echoes it if the call has not begun, and then skips the call
  // and from a channel to the driver:
  DFRT_BEGIN,  // a call id
  DFRT_CLOSING,
  // Only through shared memory, from the executor to the driver.
  DFRT_REQUEST_LEASES,  // dfrt_lease_request
  DFRT_RETURN_LEASE,    // the lease's handle
  DFRT_ROOM,            // none: a lane's ring is no longer full
  // From a channel to the driver.
  DFRT_OPENED,  // one byte for each proc: whether it takes queues
  DFRT_LOG,     // a level, and NUL-terminated text
  DFRT_CLOSED,
  DFRT_CANCEL_EARLIER,  // dfrt_cancel_earlier_record
  // The same, with a dfrt_reply_record; a fault's message and cause; and outputs, each after its index.
  DFRT_NOT_OPENED,
  DFRT_LATE_FAULT,
  DFRT_REPLY,
  DFRT_SKIPPED,
  DFRT_DEQUEUE,
  DFRT_SEND,
  // Never sent: the driver makes up these replies for the calls of an executor that has died.
  DFRT_CUT_OFF,
  DFRT_NOT_BEGUN,
} dfrt_record_kind;

// Identifies a pipelined call, and is echoed in its reply. See driver/forwarding.c for hops.
typedef struct dfrt_call_tag {
  uint64_t id;         // grows over the whole run, and every hop has the same; 0 for a blocking call
  uint32_t forwarded;  // the driver's handle of the forwarded call, or of the open call
  uint16_t hop;        // 0 if the driver sent the call itself
  uint16_t hops_left;  // the length of the route
} dfrt_call_tag;

// A route lists the replicas to which a call's output is forwarded in turn.
typedef struct dfrt_route_entry {
  uint32_t mailbox;
  uint32_t channel;
  int64_t deadline;  // for the call there; see dfrt_call_record
} dfrt_route_entry;

// In a reply with DFRT_FORWARDED, the call's sequence and its route come before the outputs.
typedef enum dfrt_forwarding { DFRT_NOT_FORWARDED, DFRT_FORWARDED, DFRT_CANNOT_FORWARD } dfrt_forwarding;

typedef struct dfrt_call_record {
  dfrt_call_tag tag;
  uint32_t proc;
  uint32_t claim;  // an index into the lane's claims, or DFRT_NO_CLAIM
  uint32_t argument_count;
  uint32_t lead;         // the argument whose metadata the outputs inherit; `argument_count` if it is none
  uint64_t sequence;     // of the transaction if the call is pipelined and no batch; else 0
  uint64_t blocking_id;  // stands in for the tag's id when a blocking call is cancelled
  int64_t deadline;      // of its caller's timeout, on the executor's clock; or DFRT_NEVER
  uint64_t item_limit;   // of a step: a larger item ends the credit. 0 for any other call
  uint64_t exception_context_id;
  int32_t exception_code;
  uint32_t window;  // of an open call: how many steps it may make ahead of the driver
  bool has_exception;
  bool is_resumed;    // the next step of a generator: no argument follows, and only a source's lead
  bool is_on_credit;  // it is skipped if the call before it was skipped, or has ended the credit
  bool is_closer;     // see flow/closer.c
  bool is_void;       // fenced off: decoded to release its payloads, but neither run nor answered
} dfrt_call_record;

// An output index that marks the list of a batch's members, which is sent back if any has a fault.
#define DFRT_MEMBERS_OUTPUT UINT32_MAX

typedef struct dfrt_reply_record {
  dfrt_call_tag tag;
  int32_t status;
  uint32_t fault_code;
  uint32_t output_count;
  uint32_t input;  // of DFRT_DEQUEUE
  double timeout;
  dfrt_span span;  // zeros if there was no call
  uint64_t copies;
  uint64_t copied_bytes;
  uint64_t message_size;
  uint64_t cause_size;
  uint64_t exception_context_id;
  int32_t exception_code;
  uint8_t has_raised;
  uint8_t has_yielded;
  uint8_t ends_source;
  uint8_t forwarding;
  uint8_t ends_credit;
  uint8_t has_timed_out;
  uint8_t is_interim;  // of an open call: it says only what the other two do, and the step goes on
  uint8_t is_dying;    // the call is still running, so the executor ends itself after this reply
} dfrt_reply_record;

typedef struct dfrt_lease_request {
  uint64_t size;
  uint64_t
      count;  // blocks after the first are for waiting calls, and are granted only if memory is plentiful
} dfrt_lease_request;

typedef struct dfrt_open_record {
  uint64_t fence;  // calls up to this id were meant for an earlier replica with the same channel number
  uint64_t lane_count;
} dfrt_open_record;

// Tells a call that may be running that nobody waits for it.
typedef struct dfrt_cancel_record {
  uint64_t id;  // its tag's, or its `blocking_id`
  uint32_t claim;
  uint32_t is_open_call;  // then it has no claim, and this one follows from its handle
} dfrt_cancel_record;

typedef struct dfrt_cancel_earlier_record {
  dfrt_call_tag tag;  // of the call that asks
  uint64_t member;
} dfrt_cancel_earlier_record;

typedef struct dfrt_revoke_record {
  uint64_t id;
  uint64_t is_revoked;
} dfrt_revoke_record;
