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

#include "internal.h"
#include "pipe.h"
#include "table.h"

// The arena begins with the bell of the driver's pump.

// A block that the driver has lent.
typedef struct dfrt_loan {
  uint32_t handle;
  uint32_t resident;  // in place of a block, the executor's own handle of an object; else DFRT_NO_HANDLE
  uint64_t offset;
  uint64_t size;
  uint64_t is_private;
} dfrt_loan;

typedef struct dfrt_uplink_memory {
  dfrt_ring ring;
  dfrt_bell bell;  // for room in the ring, and for an answer to DFRT_BORROW
  atomic_uint answers;
  uint32_t loan_count;
  uint64_t used_bytes;
  dfrt_loan loans[DFRT_MAX_CALLS_AHEAD];
} dfrt_uplink_memory;

// A call's claim. Whichever of the two bits is set first decides whether it starts.
enum { DFRT_BEGUN = 1, DFRT_REVOKED = 2 };

typedef struct dfrt_lane_memory {
  dfrt_ring ring;
  dfrt_bell bell;
  atomic_uint claims[DFRT_MAX_CALLS_AHEAD];
  atomic_bool is_closing;
} dfrt_lane_memory;

typedef enum dfrt_record_kind {
  // Down.
  DFRT_CALL,    // dfrt_call_record; its own lead, if it has one; its arguments
  DFRT_ABORT,   // dfrt_call_record: ends a generator
  DFRT_ANSWER,  // to DFRT_DEQUEUE or DFRT_SEND: a dflow_code, and perhaps a message
  DFRT_FORGET,  // the handle of a resident object
  DFRT_CLOSE,
  // Up, for the executor.
  DFRT_BORROW,  // dfrt_borrow_record
  DFRT_RETURN,  // the handle of a loan
  DFRT_ROOM,    // in a lane that was full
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

typedef struct dfrt_call_record {
  uint32_t proc;
  uint32_t claim;
  uint32_t argument_count;
  uint32_t lead;      // the index of an argument, or their count
  uint64_t sequence;  // of a call that was sent ahead; else 0
  uint64_t exception_context_id;
  int32_t exception_code;
  bool has_exception;
  bool is_resumed;  // only its lead follows
} dfrt_call_record;

typedef struct dfrt_borrow_record {
  uint64_t size;
  uint64_t count;  // beyond the first, for the calls that are waiting, if there is room to spare
} dfrt_borrow_record;

typedef struct dfrt_reply_record {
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
  uint16_t ends_source;
} dfrt_reply_record;

// codec.c: messages. Each side says how a buffer that is not copied is named.
typedef struct dfrt_codec {
  dfrt_pool* pool;
  void* side;
  bool (*lend)(void* side, dfrt_buffer* buffer, dfrt_loan* loan);
  // Gives a reference, or NULL.
  dfrt_buffer* (*resolve)(const struct dfrt_codec* codec, const dfrt_loan* loan);
} dfrt_codec;

// Whether it can be written as it is. `keeps_objects` if those may stay where they are.
bool dfrt_is_portable(const dflow_msg* msg, bool keeps_objects);
// Makes it so, by packing objects and copying large arrays into the arena. On a worker that is in a call of
// the node, without the lock. It records a fault where it fails.
bool dfrt_make_portable(dfrt_worker* worker, dflow_node* node, dflow_msg* msg, bool keeps_objects);
void dfrt_put_message(dfrt_pipe* pipe, const dfrt_codec* codec, const dflow_msg* msg);
// DFLOW_E_MEMORY, which leaves the cursor behind it; or DFLOW_E_VERSION, if it makes no sense.
dflow_code dfrt_get_message(dfrt_cursor* cursor, const dfrt_codec* codec, dflow_msg** msg);

#endif  // DFRT_PROTOCOL_H_
