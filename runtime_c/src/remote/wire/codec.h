// Encodes messages in records. A small payload is copied, and a large one is replaced by a lease.
#pragma once

#include "remote/wire/protocol.h"
#include "remote/wire/reuse_cache.h"

#define DFRT_LOST_PAYLOAD "a large message was lost on its way between hosts"

// Names a payload that is not in the record: a block of the arena, an out-of-band payload, or a remote
// reference, which is a value that stays in the executor that made it.
typedef struct dfrt_lease {
  uint32_t handle;      // in the driver's table of leases
  uint32_t remote_ref;  // the executor's handle of the value, or DFRT_NO_HANDLE
  union {
    uint64_t offset;  // in the arena
    uint64_t key;     // of an out-of-band payload
  };
  uint64_t size;
  uint64_t start;  // where the message begins in the payload
  uint64_t is_private;
} dfrt_lease;

// Each side of each transport has its own.
typedef struct dfrt_codec {
  dfrt_pool* pool;
  void* side;  // the context of `lend` and `resolve`
  bool (*lend)(void* side, const dflow_msg* msg, dfrt_lease* lease);
  // Returns a new reference, or NULL.
  dfrt_buffer* (*resolve)(const struct dfrt_codec* codec, const dfrt_lease* lease);
  uint64_t copied_bytes;   // a payload up to this size is copied into the record
  bool may_lose;           // payloads can be lost in transit, so an unresolved lease is not corruption
  bool caches_reused;      // the executor keeps any payload that a join reuses, and not only a list
  dfrt_kept_reuses* kept;  // of an executor's lane; else NULL
} dfrt_codec;

// The size of its payload, or of its items'. A list that a join reuses crosses once, so its items do not
// count.
uint64_t dfrt_wire_size(const dflow_msg* msg);
// Whether the message can be encoded as it is. With `keeps_objects`, live objects may stay unpickled.
bool dfrt_is_portable(const dfrt_replica* replica, const dflow_msg* msg, bool keeps_objects);
// Pickles objects, and copies large arrays into the arena. The worker must be inside a call of the replica,
// without the lock. On failure it records a fault on the replica.
bool dfrt_make_portable(dfrt_worker* worker, dfrt_replica* replica, dflow_msg* msg, bool keeps_objects);

void dfrt_put_message(dfrt_pipe* pipe, const dfrt_codec* codec, const dflow_msg* msg);
// The same for a call's argument. It leaves out what the lane's executor has kept from an earlier call.
void dfrt_put_argument(dfrt_pipe* pipe, const dfrt_codec* codec, dfrt_sent_reuses* sent,
                       const dflow_msg* msg);
// Returns DFLOW_E_VERSION if the record is corrupt. After DFLOW_E_MEMORY, or DFLOW_E_EXECUTOR_DIED for a lost
// payload, the cursor is past the message and decoding can go on.
dflow_code dfrt_get_message(dfrt_cursor* cursor, const dfrt_codec* codec, dflow_msg** msg);
