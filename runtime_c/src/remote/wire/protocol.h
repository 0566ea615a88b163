// What the driver and an executor say to each other. Both are the same build, so it has no version.
//
// The driver schedules every call, with the same code as for threads, and an executor only makes them.
// Payloads stay in the arena, where the driver does not look at them: records carry headers and loans. Each
// loan is in the driver's books until it is returned or its borrower dies, so a death leaks nothing and
// repairs nothing.
//
// An executor has one pipe up. Each node in it has a channel, with a lane down for each of its threads.
#ifndef DFRT_PROTOCOL_H_
#define DFRT_PROTOCOL_H_

#include "base/table.h"
#include "internal.h"
#include "remote/wire/pipe.h"

// The arena begins with the bell of the driver's pump.

// A block that the driver has lent.
typedef struct dfrt_lease {
  uint32_t handle;
  uint32_t remote_ref;  // in place of a block, the executor's own handle of an object; else DFRT_NO_HANDLE
  union {
    uint64_t offset;
    uint64_t key;  // of an enclosure, between hosts
  };
  uint64_t size;
  uint64_t start;  // of a message in it
  uint64_t is_private;
} dfrt_lease;

typedef struct dfrt_uplink_memory {
  dfrt_ring ring;
  dfrt_doorbell doorbell;  // for room in the ring, and for an answer to DFRT_BORROW
  atomic_uint answers;
  uint32_t lease_count;
  uint64_t used_bytes;
  dfrt_lease leases[DFRT_MAX_CALLS_AHEAD];
} dfrt_uplink_memory;

// A call's claim. Whichever of the two bits is set first decides whether it starts.
enum { DFRT_BEGUN = 1, DFRT_REVOKED = 2 };

typedef struct dfrt_lane_memory {
  dfrt_ring ring;
  dfrt_doorbell doorbell;
  atomic_uint claims[DFRT_MAX_CALLS_AHEAD];
  atomic_bool is_closing;
} dfrt_lane_memory;

typedef enum dfrt_record_kind {
  // Down.
  DFRT_CALL,    // dfrt_call_record; its hops; its own lead, if it has one; its arguments
  DFRT_ABORT,   // dfrt_call_record: ends a generator
  DFRT_ANSWER,  // to DFRT_DEQUEUE or DFRT_SEND: a dflow_code, and perhaps a message
  DFRT_FORGET,  // the handle of a resident object
  DFRT_CLOSE,
  // Only between hosts. Down, for the executor:
  DFRT_OPEN,      // dfrt_open_record
  DFRT_FOR_LANE,  // records
  DFRT_REVOKE,    // dfrt_revoke_record
  DFRT_FENCE,     // the number of a call. Also for a lane, which sends it back
  // Up, for a channel:
  DFRT_BEGIN,  // the number of a call
  DFRT_CLOSING,
  // Up, for the executor.
  DFRT_REQUEST_LEASES,  // dfrt_borrow_record
  DFRT_RETURN_LEASE,    // the handle of a loan
  DFRT_ROOM,            // in a lane that was full
  // Up, for a channel.
  DFRT_OPENED,  // for each proc, whether it takes queues
  DFRT_LOG,     // a level, and text with its end
  DFRT_CLOSED,
  // The rest are a dfrt_reply_record; a fault's message and cause; and outputs, each after its index.
  DFRT_NOT_OPENED,
  DFRT_LATE_FAULT,
  DFRT_REPLY,
  DFRT_SKIPPED,
  DFRT_DEQUEUE,
  DFRT_SEND,
  // Only the driver makes these, for calls that were under way at a death.
  DFRT_CUT_OFF,
  DFRT_NOT_BEGUN,
} dfrt_record_kind;

// Names a call to another host.
typedef struct dfrt_call_tag {
  uint64_t id;
  uint32_t forwarded;
  uint16_t hop;        // 0 if it comes from the driver
  uint16_t hops_left;  // after this one
} dfrt_call_tag;

// What became of the output of a call that has hops. If it was passed on, the call's sequence and its hops
// follow the reply's record.
typedef enum dfrt_forwarding { DFRT_NOT_FORWARDED, DFRT_FORWARDED, DFRT_CANNOT_FORWARD } dfrt_forwarding;

typedef struct dfrt_call_record {
  dfrt_call_tag tag;
  uint32_t proc;
  uint32_t claim;
  uint32_t argument_count;
  uint32_t lead;      // the index of an argument, or their count
  uint64_t sequence;  // of a call that was sent ahead; else 0
  uint64_t exception_context_id;
  int32_t exception_code;
  bool has_exception;
  bool is_resumed;  // only its lead follows
  bool is_void;     // it is only read, and gets no reply
} dfrt_call_record;

typedef struct dfrt_lease_request {
  uint64_t size;
  uint64_t count;  // beyond the first, for the calls that are waiting, if there is room to spare
} dfrt_lease_request;

// In place of an output's index: the members of a batch, some of which have faults.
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
} dfrt_reply_record;

// codec.c: messages. Each side says how a buffer that is not copied is named.
typedef struct dfrt_codec {
  dfrt_pool* pool;
  void* side;
  bool (*lend)(void* side, const dflow_msg* msg, dfrt_lease* lease);
  // Gives a reference, or NULL.
  dfrt_buffer* (*resolve)(const struct dfrt_codec* codec, const dfrt_lease* lease);
  uint64_t copied_bytes;  // up to this size, a payload goes with its record
  bool may_lose;          // a buffer that cannot be resolved is then no sign of damage
} dfrt_codec;

// Whether it can be written as it is. `keeps_objects` if those may stay where they are.
bool dfrt_is_portable(const dfrt_replica* replica, const dflow_msg* msg, bool keeps_objects);
// Makes it so, by packing objects and copying large arrays into the arena. On a worker that is in a call of
// the node, without the lock. It records a fault where it fails.
bool dfrt_make_portable(dfrt_worker* worker, dfrt_replica* replica, dflow_msg* msg, bool keeps_objects);
void dfrt_put_message(dfrt_pipe* pipe, const dfrt_codec* codec, const dflow_msg* msg);
#define DFRT_LOST_PAYLOAD "a large message was lost on its way between hosts"
// DFLOW_E_MEMORY, or DFLOW_E_EXECUTOR_DIED if it was lost, which leave the cursor behind it; or
// DFLOW_E_VERSION, if it makes no sense.
dflow_code dfrt_get_message(dfrt_cursor* cursor, const dfrt_codec* codec, dflow_msg** msg);

#endif  // DFRT_PROTOCOL_H_
