// The layout of a message's header. Each reader of a message has its own header, and they share its buffer.
#pragma once

#include "base/list.h"
#include "memory/extras.h"

// On an edge, each transaction is any number of data messages and then its end: a mark on the last of them,
// or a message that is nothing but marks.
enum {
  DFRT_MARK_END = 1,
  DFRT_MARK_EMPTY = 2,       // no data
  DFRT_MARK_FAILED = 4,      // with the end: a node above failed this transaction
  DFRT_MARK_ITEM = 8,        // one of several, told apart by data_label; with EMPTY, a gap among them
  DFRT_MARK_PLACED = 16,     // not yet on an edge: its sender chose its labels
  DFRT_MARK_GIVEN = 64,      // not on an edge: made only to be sent, so its header need not be copied
  DFRT_MARK_SKIP = 32,       // not on an edge: it stands for df.SKIP
  DFRT_MARK_OF_FLUSH = 128,  // in the tap: its transaction is a flush marker
};

// In own_meta, beside the ABI's fields.
enum { DFRT_META_LABELS = 1 << 16, DFRT_META_EXTRAS = 1 << 17 };

enum {
  DFRT_HOST_PLAIN,
  DFRT_HOST_SCALAR,  // a tensor of rank 0 that was a NumPy scalar
  DFRT_HOST_SHAPED,  // an array that cannot be a read-only view: of a subclass, of objects, or an odd one of
                     // torch's
  DFRT_HOST_TORCH,   // a tensor that was torch's
  DFRT_HOST_FUSED,   // a list of results on their way down a fused chain; no host sees it
  DFRT_HOST_UNSTACKED,  // a list of a batch's members, which its executor is to stack
};

// What the calls of one transaction share when a join gives each of them the same message, so that it is
// copied or pickled once and not for each call.
typedef struct dfrt_reuse {
  atomic_uint references;
  atomic_uint watchers;          // these keep only the struct alive. All the references together count as one
  uint64_t id;                   // by which an executor knows it again
  _Atomic(dflow_msg*) portable;  // the message in a form that another process can read, or NULL
  dfrt_buffer* values;           // the host's copy for each replica, or NULL
} dfrt_reuse;

typedef struct dfrt_lineage dfrt_lineage;

// Which of its transaction's items a message is. The run's lock guards it.
typedef struct dfrt_item {
  uint64_t position;     // rises along an edge; see dfrt_position_of()
  uint32_t scope;        // names the stage that gave it its label
  dfrt_lineage* parent;  // the item that it was made from, where a join may ask; else NULL
} dfrt_item;

struct dfrt_lineage {
  uint32_t references;
  dfrt_item item;
};

// A position is a label, in the upper half. The marks of childless items take no label, so they are counted
// in the lower half, just before the next one.
static inline uint64_t dfrt_position_of(uint32_t label) { return (uint64_t)label << 32 | UINT32_MAX; }
static inline uint64_t dfrt_childless_position(uint32_t next_label, uint32_t count) {
  return (uint64_t)next_label << 32 | count % UINT32_MAX;
}
static inline bool dfrt_is_childless(uint64_t position) { return (uint32_t)position != UINT32_MAX; }
static inline uint32_t dfrt_label_at(uint64_t position) { return (uint32_t)(position >> 32); }

static inline dfrt_item dfrt_item_copy(const dfrt_item* item) {
  if (item->parent != NULL) item->parent->references++;
  return *item;
}

struct dflow_msg {
  dfrt_link link;
  dfrt_pool* pool;
  atomic_uint references;

  // Its place in the flow.
  uint32_t marks;
  struct dfrt_txn* txn;  // only while on an edge
  union {
    int64_t arrived;    // at a join that has a timeout
    uint64_t sequence;  // of its transaction, once it has left the graph
  };
  dfrt_item
      item;  // only while on an edge, but for a sample, whose position is its rank among those to be pulled
  struct dfrt_hop* hop;  // if it was forwarded to its reader; see remote/driver/forwarding.c
  uint32_t output;       // of the graph; or its stream, before its transaction is admitted and in the tap

  uint32_t own_meta;    // the DFLOW_META_* fields that it does not inherit
  uint8_t host_kind;    // how the host turns it back into the value that was sent
  bool is_shared;       // it has been given to several readers, even if the others are done with it by now
  bool is_buffered;     // it counts in the flow's `buffered_bytes`
  bool is_handed_over;  // a remote reference that has no other reader in the driver
  dfrt_reuse* reuse;    // or NULL. A clone has none
  dflow_meta meta;
  dfrt_buffer* extras;  // a dfrt_extras, or NULL
  dfrt_buffer* annex;   // a dtype that dflow_dtype lacks, in the host's encoding; or NULL
  dfrt_buffer* buffer;
  dfrt_buffer* former;  // the buffer before a copy for writing, which its holder may still be reading
  dflow_payload payload;
  int64_t shape[DFLOW_MAX_RANK];
};

// The part of a header that is read for a tensor of low rank, and so is worth prefetching.
#define DFRT_MSG_HOT_BYTES (offsetof(dflow_msg, shape) + 16)
