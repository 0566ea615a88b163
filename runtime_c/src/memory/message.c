#include "memory/message.h"

#include <stdlib.h>
#include <string.h>

#include "base/sync.h"
#include "base/tuning.h"

#define DTYPE_SIZE(dtype, name, size) size,
static const uint8_t dtype_sizes[] = {DFLOW_DTYPES(DTYPE_SIZE)};

// Returns false if the shape is invalid or the product overflows.
static bool scale_by_shape(uint64_t* product, int32_t rank, const int64_t* shape) {
  if (rank < 0 || rank > DFLOW_MAX_RANK) return false;
  for (int32_t axis = 0; axis < rank; axis++) {
    if (shape[axis] < 0 || __builtin_mul_overflow(*product, (uint64_t)shape[axis], product)) return false;
  }
  return true;
}

bool dfrt_msg_is_consistent(const dflow_msg* msg) {
  const dflow_payload* payload = &msg->payload;
  if ((size_t)payload->dtype >= sizeof dtype_sizes) return false;
  if (payload->type != DFLOW_MSG_TENSOR) return true;
  uint64_t size = dtype_sizes[payload->dtype];
  return scale_by_shape(&size, payload->rank, msg->shape) &&
         (payload->dtype == DFLOW_DTYPE_OTHER ? msg->annex != NULL : size == payload->size);
}

dflow_msg* dfrt_msg_create(dfrt_pool* pool, int32_t type) {
  dflow_msg* msg = dfrt_header_alloc(pool);
  if (msg == NULL) return NULL;
  msg->pool = pool;
  atomic_init(&msg->references, 1);
  msg->marks = msg->own_meta = msg->host_kind = 0;
  msg->is_shared = msg->is_handed_over = false;
  msg->reuse = NULL;
  msg->meta = (dflow_meta){0};
  msg->hop = NULL;
  msg->item.parent = NULL;
  msg->is_buffered = false;
  msg->extras = msg->annex = msg->buffer = msg->former = NULL;
  msg->payload = (dflow_payload){.type = type, .rank = -1, .shape = msg->shape};
  return msg;
}

DFRT_HOT dflow_msg* dfrt_msg_alloc_raw(dfrt_pool* pool, int32_t type, uint64_t size) {
  dflow_msg* msg = dfrt_msg_create(pool, type);
  if (msg == NULL) return NULL;
  msg->buffer = dfrt_buffer_alloc(pool, size);
  if (msg->buffer == NULL) {
    dfrt_msg_release(msg);
    return NULL;
  }
  msg->payload.data = dfrt_buffer_bytes(msg->buffer);
  msg->payload.size = size;
  return msg;
}

dflow_msg* dfrt_msg_alloc_tensor(dfrt_pool* pool, dflow_dtype dtype, int32_t rank, const int64_t* shape) {
  if (dtype == DFLOW_DTYPE_OTHER || (size_t)dtype >= sizeof dtype_sizes) return NULL;
  uint64_t size = dtype_sizes[dtype];
  if (!scale_by_shape(&size, rank, shape)) return NULL;
  dflow_msg* msg = dfrt_msg_alloc_raw(pool, DFLOW_MSG_TENSOR, size);
  if (msg == NULL) return NULL;
  msg->payload.dtype = dtype;
  dfrt_msg_set_shape(msg, rank, shape);
  return msg;
}

typedef struct lender {
  dflow_foreign memory;
  unsigned fork_count;
} lender;

static void give_back(dfrt_buffer* buffer) {
  lender* owner = buffer->owner;
  // In a forked child, the library that owns the memory has lost its threads and may hold locks.
  if (owner->fork_count == dfrt_fork_count) owner->memory.release(owner->memory.context);
  free(owner);
  dfrt_buffer_recycle(buffer);
}

dflow_msg* dfrt_msg_wrap_tensor(dfrt_pool* pool, dflow_dtype dtype, int32_t rank, const int64_t* shape,
                                const dflow_foreign* memory) {
  if (dtype == DFLOW_DTYPE_OTHER || (size_t)dtype >= sizeof dtype_sizes) return NULL;
  uint64_t size = dtype_sizes[dtype];
  dflow_msg* msg = scale_by_shape(&size, rank, shape) ? dfrt_msg_create(pool, DFLOW_MSG_TENSOR) : NULL;
  lender* owner = msg != NULL ? malloc(sizeof *owner) : NULL;
  if (owner == NULL || (msg->buffer = dfrt_buffer_foreign(pool, DFRT_HOSTED, owner, give_back)) == NULL) {
    free(owner);
    dfrt_msg_release(msg);
    return NULL;
  }
  *owner = (lender){*memory, dfrt_fork_count};
  msg->buffer->is_immutable = !memory->is_writable;
  msg->payload.data = memory->data;
  msg->payload.size = size;
  msg->payload.dtype = dtype;
  dfrt_msg_set_shape(msg, rank, shape);
  return msg;
}

dflow_msg* dfrt_msg_alloc_like(dfrt_pool* pool, const dflow_msg* model, int32_t rank, const int64_t* shape) {
  uint64_t model_count = 1, size = 1;
  if (model->payload.type != DFLOW_MSG_TENSOR ||
      !scale_by_shape(&model_count, model->payload.rank, model->shape) ||
      !scale_by_shape(&size, rank, shape)) {
    return NULL;
  }
  const uint64_t item_size =
      model_count > 0 ? model->payload.size / model_count : dtype_sizes[model->payload.dtype];
  if ((model_count == 0 && item_size == 0 && size > 0) || __builtin_mul_overflow(size, item_size, &size))
    return NULL;
  dflow_msg* msg = dfrt_msg_alloc_raw(pool, DFLOW_MSG_TENSOR, size);
  if (msg == NULL) return NULL;
  msg->annex = dfrt_buffer_retain(model->annex);
  if (model->host_kind == DFRT_HOST_TORCH) msg->host_kind = DFRT_HOST_TORCH;
  msg->payload.dtype = model->payload.dtype;
  dfrt_msg_set_shape(msg, rank, shape);
  return msg;
}

bool dfrt_msg_dtypes_equal(const dflow_msg* first, const dflow_msg* second) {
  if (first->payload.dtype != DFLOW_DTYPE_OTHER) return first->payload.dtype == second->payload.dtype;
  const dfrt_buffer *one = first->annex, *other = second->annex;
  return one != NULL && other != NULL && one->size == other->size &&
         (one->size > 0 ? memcmp(one->bytes, other->bytes, one->size) == 0 : one->owner == other->owner);
}

size_t dfrt_msg_item_count(const dflow_msg* list) { return list->buffer->size / sizeof(dflow_msg*); }
dflow_msg* dfrt_msg_item(const dflow_msg* list, size_t index) {
  return ((dflow_msg**)dfrt_buffer_bytes(list->buffer))[index];
}

static void drop_items(dfrt_buffer* buffer) {
  dflow_msg** items = dfrt_buffer_bytes(buffer);
  for (size_t index = 0; index < buffer->size / sizeof *items; index++) dfrt_msg_release(items[index]);
  dfrt_buffer_recycle(buffer);
}

dflow_msg* dfrt_msg_create_list(dfrt_pool* pool, size_t count) {
  dflow_msg* list = dfrt_msg_create(pool, DFLOW_MSG_TENSOR_LIST);
  if (list == NULL || (list->buffer = dfrt_buffer_alloc_local(pool, count * sizeof list)) == NULL) {
    dfrt_msg_release(list);
    return NULL;
  }
  list->payload.size = list->buffer->size;
  memset(dfrt_buffer_bytes(list->buffer), 0, list->payload.size);
  list->buffer->drop = drop_items;
  return list;
}

void dfrt_msg_set_item(dflow_msg* list, size_t index, dflow_msg* item) {
  ((dflow_msg**)dfrt_buffer_bytes(list->buffer))[index] = item;
  list->payload.size += sizeof *item + item->payload.size;
}

bool dfrt_msg_own_items(dflow_msg* list) {
  if (dfrt_buffer_is_private(list->buffer)) return true;
  dflow_msg* copy = dfrt_msg_create_list(list->pool, dfrt_msg_item_count(list));
  bool is_copied = copy != NULL;
  for (size_t index = 0; is_copied && index < dfrt_msg_item_count(list); index++) {
    dflow_msg* item = dfrt_msg_clone(list->pool, dfrt_msg_item(list, index));
    if ((is_copied = item != NULL)) dfrt_msg_set_item(copy, index, item);
  }
  if (is_copied) {
    dfrt_buffer* shared = list->buffer;
    list->buffer = copy->buffer;
    copy->buffer = shared;
  }
  dfrt_msg_release(copy);
  return is_copied;
}

DFRT_HOT dflow_msg* dfrt_msg_clone(dfrt_pool* pool, const dflow_msg* msg) {
  dflow_msg* clone = dfrt_header_alloc(pool);
  if (clone == NULL) return NULL;
  clone->pool = pool;
  atomic_init(&clone->references, 1);
  clone->marks = msg->marks;
  clone->own_meta = msg->own_meta;
  clone->host_kind = msg->host_kind;
  clone->is_shared = msg->is_shared;
  clone->is_handed_over = false;
  clone->reuse = NULL;
  clone->meta = msg->meta;
  clone->extras = dfrt_buffer_retain(msg->extras);
  clone->annex = dfrt_buffer_retain(msg->annex);
  clone->buffer = dfrt_buffer_retain(msg->buffer);
  clone->former = NULL;
  clone->hop = NULL;
  clone->item.parent = NULL;
  clone->is_buffered = false;
  clone->payload = msg->payload;
  clone->payload.shape = clone->shape;
  dfrt_msg_set_shape(clone, msg->payload.rank, msg->shape);
  return clone;
}

dflow_msg* dfrt_msg_retain(dflow_msg* msg) {
  atomic_fetch_add_explicit(&msg->references, 1, memory_order_relaxed);
  return msg;
}

DFRT_HOT void dfrt_msg_release(dflow_msg* msg) {
  if (msg == NULL) return;
  // Most headers have one holder, who needs no locked instruction: nobody else can add a reference.
  if (atomic_load_explicit(&msg->references, memory_order_acquire) != 1 &&
      atomic_fetch_sub_explicit(&msg->references, 1, memory_order_acq_rel) != 1) {
    return;
  }
  dfrt_buffer_release(msg->buffer);
  dfrt_buffer_release(msg->former);
  dfrt_buffer_release(msg->annex);
  dfrt_buffer_release(msg->extras);
  if (msg->reuse != NULL) dfrt_reuse_release(msg->reuse);
  dfrt_item_clear(&msg->item);
  dfrt_header_recycle(msg->pool, msg);
}

dfrt_lineage* dfrt_lineage_create(const dfrt_item* item) {
  dfrt_lineage* lineage = malloc(sizeof *lineage);
  if (lineage != NULL) *lineage = (dfrt_lineage){1, dfrt_item_copy(item)};
  return lineage;
}

DFRT_NOINLINE void dfrt_lineage_release(dfrt_lineage* lineage) {
  for (dfrt_lineage* parent; lineage != NULL && --lineage->references == 0; lineage = parent) {
    parent = lineage->item.parent;
    free(lineage);
  }
}

void dfrt_msg_release_all(dfrt_list* messages) {
  while (messages->count > 0) dfrt_msg_release(dfrt_list_pop(messages));
}

void dfrt_msg_exempt(const dflow_msg* msg) {
  if (msg == NULL || msg->buffer == NULL) return;
  dfrt_buffer_exempt(msg->buffer);
  for (size_t index = 0; msg->payload.type == DFLOW_MSG_TENSOR_LIST && index < dfrt_msg_item_count(msg);
       index++)
    dfrt_msg_exempt(dfrt_msg_item(msg, index));
}

dfrt_reuse* dfrt_reuse_create(uint64_t id) {
  static atomic_ullong last_id;
  dfrt_reuse* reuse = calloc(1, sizeof *reuse);
  if (reuse == NULL) return NULL;
  atomic_init(&reuse->references, 1);
  atomic_init(&reuse->watchers, 1);
  reuse->id = id != 0 ? id : atomic_fetch_add(&last_id, 1) + 1;
  return reuse;
}

dfrt_reuse* dfrt_reuse_retain(dfrt_reuse* reuse) {
  if (reuse != NULL) atomic_fetch_add_explicit(&reuse->references, 1, memory_order_relaxed);
  return reuse;
}

DFRT_NOINLINE void dfrt_reuse_release(dfrt_reuse* reuse) {
  if (reuse == NULL || atomic_fetch_sub_explicit(&reuse->references, 1, memory_order_acq_rel) != 1) return;
  dfrt_msg_release(atomic_load(&reuse->portable));
  dfrt_buffer_release(reuse->values);
  dfrt_reuse_unwatch(reuse);
}

dfrt_reuse* dfrt_reuse_watch(dfrt_reuse* reuse) {
  atomic_fetch_add_explicit(&reuse->watchers, 1, memory_order_relaxed);
  return reuse;
}

void dfrt_reuse_unwatch(dfrt_reuse* reuse) {
  if (atomic_fetch_sub_explicit(&reuse->watchers, 1, memory_order_acq_rel) == 1) free(reuse);
}

// A message that has been changed must not be taken for the one that the join gave to the other calls.
static void forget_reuse(dflow_msg* msg) {
  dfrt_reuse_release(msg->reuse);
  msg->reuse = NULL;
}

void dfrt_msg_set_shape(dflow_msg* msg, int32_t rank, const int64_t* shape) {
  msg->payload.rank = rank;
  for (int32_t axis = 0; axis < rank; axis++) msg->shape[axis] = shape[axis];
}

bool dfrt_msg_reshape(dflow_msg* msg, int32_t rank, const int64_t* shape) {
  uint64_t before = 1, after = 1;
  if (msg->payload.type != DFLOW_MSG_TENSOR || !scale_by_shape(&before, msg->payload.rank, msg->shape) ||
      !scale_by_shape(&after, rank, shape) || before != after) {
    return false;
  }
  dfrt_msg_set_shape(msg, rank, shape);
  forget_reuse(msg);
  return true;
}

void* dfrt_msg_mutable_data(dflow_msg* msg) {
  if (msg->payload.data == NULL) return NULL;
  if (!dfrt_buffer_is_private(msg->buffer)) {
    dfrt_buffer* copy = dfrt_buffer_alloc(msg->pool, msg->payload.size);
    if (copy == NULL) return NULL;
    msg->payload.data = memcpy(dfrt_buffer_bytes(copy), msg->payload.data, msg->payload.size);
    dfrt_count_copy(msg->pool, NULL, msg->payload.size);
    dfrt_buffer_release(msg->former);
    msg->former = msg->buffer;
    msg->buffer = copy;
  }
  forget_reuse(msg);
  return (void*)msg->payload.data;
}

void dfrt_meta_assign(dflow_meta* target, uint32_t fields, const dflow_meta* source) {
  if (fields & DFLOW_META_TRANS_ID) target->trans_id = source->trans_id;
  if (fields & DFLOW_META_STREAM_ID) target->stream_id = source->stream_id;
  if (fields & DFLOW_META_START_TIME) target->start_time = source->start_time;
  if (fields & DFLOW_META_END_TIME) target->end_time = source->end_time;
  if (fields & DFLOW_META_FLAGS) target->flags = source->flags;
  if (fields & DFLOW_META_RET_CODE) target->ret_code = source->ret_code;
  if (fields & DFRT_META_LABELS) {
    target->data_label = source->data_label;
    target->route_label = source->route_label;
  }
}

// A message that has set its own stream or its own attributes may need the name from one buffer of extras,
// and the rest from the other. Returns a reference.
DFRT_NOINLINE static dfrt_buffer* combine_extras(const dflow_msg* msg, dfrt_buffer* inherited) {
  // It has both of its own, as a window does, which may be of another stream than the call that flushed it.
  if ((msg->own_meta & DFLOW_META_STREAM_ID) && (msg->own_meta & DFRT_META_EXTRAS))
    return dfrt_buffer_retain(msg->extras);
  const int64_t stream_id = msg->meta.stream_id;
  const dfrt_stream_name* name = msg->own_meta & DFLOW_META_STREAM_ID ? dfrt_msg_stream_name(msg) : NULL;
  if (name == NULL) name = dfrt_stream_name_in(inherited, stream_id);
  dfrt_buffer* rest = msg->own_meta & DFRT_META_EXTRAS ? msg->extras : inherited;
  const bool is_named = name == NULL || dfrt_stream_names_equal(name, dfrt_stream_name_in(rest, stream_id));
  dfrt_buffer* renamed = is_named ? NULL : dfrt_extras_rename(msg->pool, rest, name);
  return renamed != NULL ? renamed : dfrt_buffer_retain(rest);
}

void dfrt_msg_inherit(dflow_msg* msg, const dflow_meta* meta, dfrt_buffer* extras) {
  if (msg->own_meta == 0) {
    msg->meta = *meta;
  } else {
    dfrt_meta_assign(&msg->meta, ~msg->own_meta, meta);
  }
  dfrt_buffer* former = msg->extras;
  if (former != extras) {
    const bool has_own = msg->own_meta & (DFLOW_META_STREAM_ID | DFRT_META_EXTRAS);
    msg->extras = has_own ? combine_extras(msg, extras) : dfrt_buffer_retain(extras);
    dfrt_buffer_release(former);
  }
  msg->own_meta = 0;
}
