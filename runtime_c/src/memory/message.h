// A message: a header that belongs to one reader, and a buffer that all readers share.
#pragma once

#include "memory/header.h"
#include "memory/pool.h"

// Functions that make a message return NULL if there is no memory for it.

// A message of this type with no data, dtype or shape.
dflow_msg* dfrt_msg_create(dfrt_pool* pool, int32_t type);
dflow_msg* dfrt_msg_alloc_raw(dfrt_pool* pool, int32_t type, uint64_t size);
dflow_msg* dfrt_msg_alloc_tensor(dfrt_pool* pool, dflow_dtype dtype, int32_t rank, const int64_t* shape);
dflow_msg* dfrt_msg_wrap_tensor(dfrt_pool* pool, dflow_dtype dtype, int32_t rank, const int64_t* shape,
                                const dflow_foreign* memory);
// A tensor of the same dtype as `model`, whatever that is. The model must have elements, or the new one none.
dflow_msg* dfrt_msg_alloc_like(dfrt_pool* pool, const dflow_msg* model, int32_t rank, const int64_t* shape);
bool dfrt_msg_dtypes_equal(const dflow_msg* first, const dflow_msg* second);
// Set each item before the list is read. dfrt_msg_set_item() takes the item's reference.
dflow_msg* dfrt_msg_create_list(dfrt_pool* pool, size_t count);
void dfrt_msg_set_item(dflow_msg* list, size_t index, dflow_msg* item);
size_t dfrt_msg_item_count(const dflow_msg* list);
// Borrowed, and perhaps shared with other readers of the list.
dflow_msg* dfrt_msg_item(const dflow_msg* list, size_t index);
// Gives the list headers of its own, if it shares them.
bool dfrt_msg_own_items(dflow_msg* list);
// A second header for the same buffer.
dflow_msg* dfrt_msg_clone(dfrt_pool* pool, const dflow_msg* msg);

dflow_msg* dfrt_msg_retain(dflow_msg* msg);
// Accepts NULL.
void dfrt_msg_release(dflow_msg* msg);
void dfrt_msg_release_all(dfrt_list* messages);

// Makes the item a parent for others. NULL if there is no memory.
dfrt_lineage* dfrt_lineage_create(const dfrt_item* item);
void dfrt_lineage_release(dfrt_lineage* lineage);
static inline void dfrt_item_clear(dfrt_item* item) {
  if (item->parent == NULL) return;
  dfrt_lineage_release(item->parent);
  item->parent = NULL;
}

// Stops counting its buffers against the memory limit. Accepts NULL.
void dfrt_msg_exempt(const dflow_msg* msg);

// An `id` of 0 asks for a new id. Returns NULL if there is no memory.
dfrt_reuse* dfrt_reuse_create(uint64_t id);
// Both accept NULL.
dfrt_reuse* dfrt_reuse_retain(dfrt_reuse* reuse);
void dfrt_reuse_release(dfrt_reuse* reuse);
// A watcher holds none of the payload, and can only ask whether the last reference has gone.
dfrt_reuse* dfrt_reuse_watch(dfrt_reuse* reuse);
void dfrt_reuse_unwatch(dfrt_reuse* reuse);
static inline bool dfrt_reuse_is_over(const dfrt_reuse* reuse) {
  return atomic_load_explicit(&reuse->references, memory_order_relaxed) == 0;
}

// True if nothing else holds its header. A batch does hold it, to retry its members.
static inline bool dfrt_msg_has_one_holder(const dflow_msg* msg) {
  return atomic_load_explicit(&msg->references, memory_order_acquire) == 1;
}

// True if nothing else can read its payload, now or later.
static inline bool dfrt_msg_is_private(const dflow_msg* msg) {
  return dfrt_msg_has_one_holder(msg) && (msg->is_handed_over || dfrt_buffer_is_private(msg->buffer));
}

// Whether its dtype, shape and size agree.
bool dfrt_msg_is_consistent(const dflow_msg* msg);
// An object that the host has turned into bytes: the first `payload.size` of its buffer.
static inline bool dfrt_msg_is_packed(const dflow_msg* msg) {
  return msg->payload.type == DFLOW_MSG_OBJECT && msg->buffer->storage < DFRT_HOSTED;
}

static inline bool dfrt_msg_is_live_object(const dflow_msg* msg) {
  return msg->payload.type == DFLOW_MSG_OBJECT && !dfrt_msg_is_packed(msg);
}

static inline const char* dfrt_msg_bytes(const dflow_msg* msg) {
  return msg->payload.type == DFLOW_MSG_OBJECT ? msg->buffer->bytes : msg->payload.data;
}

void dfrt_msg_set_shape(dflow_msg* msg, int32_t rank, const int64_t* shape);
bool dfrt_msg_reshape(dflow_msg* msg, int32_t rank, const int64_t* shape);
void* dfrt_msg_mutable_data(dflow_msg* msg);
void dfrt_meta_assign(dflow_meta* target, uint32_t fields, const dflow_meta* source);
// Takes the extras, and every field of the metadata that it has not set itself.
void dfrt_msg_inherit(dflow_msg* msg, const dflow_meta* meta, dfrt_buffer* extras);

static inline const dfrt_extras* dfrt_msg_extras(const dflow_msg* msg) { return dfrt_extras_in(msg->extras); }

// NULL if its stream_id is an int.
static inline const dfrt_stream_name* dfrt_msg_stream_name(const dflow_msg* msg) {
  return dfrt_stream_name_in(msg->extras, msg->meta.stream_id);
}
