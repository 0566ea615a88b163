#include "remote/wire/codec.h"

#include <inttypes.h>

// Limits how deeply lists nest, which bounds the decoder's stack.
#define MAX_NESTING 256

typedef enum form { WITHOUT_DATA, COPIED, LENT, ITEMS } form;

// It is followed by the shape, the extras, the annex and, according to `form`, bytes, a lease or items.
typedef struct header {
  dflow_meta meta;
  uint64_t size;      // or the number of items
  uint64_t reuse_id;  // or 0
  uint32_t extras_size;
  uint32_t annex_size;  // plus 1; 0 if there is no annex
  uint32_t own_meta;
  int32_t type;
  uint8_t form;
  uint8_t dtype;
  int8_t rank;
  uint8_t marks;
  uint8_t host_kind;
  uint8_t is_shared;
  uint16_t is_handed_over;
} header;

static bool is_list(const dflow_msg* msg) { return msg->payload.type == DFLOW_MSG_TENSOR_LIST; }

bool dfrt_is_portable(const dfrt_replica* replica, const dflow_msg* msg, bool keeps_objects) {
  if (msg->buffer == NULL) return true;
  if (dfrt_msg_is_live_object(msg)) return keeps_objects || msg->buffer->storage == DFRT_REMOTE_REF;
  if (!is_list(msg))
    return replica->desc->is_cross_host || msg->payload.size <= DFRT_INLINE_BYTES ||
           msg->buffer->storage == DFRT_SHARED;
  for (size_t index = 0; index < dfrt_msg_item_count(msg); index++) {
    if (!dfrt_is_portable(replica, dfrt_msg_item(msg, index), keeps_objects)) return false;
  }
  return true;
}

static bool refuse_memory(dfrt_replica* replica, uint64_t size) {
  const dfrt_pool_stats stats = dfrt_pool_read_stats(replica->flow->pool);
  dfrt_replica_failf(replica, DFLOW_E_MEMORY,
                     "no room for %" PRIu64 " bytes: %" PRIu64 " of the memory_limit of %" PRIu64
                     " are in use",
                     size, stats.used_at_refusal, stats.limit);
  return false;
}

static bool make_items_portable(dfrt_worker* worker, dfrt_replica* replica, dflow_msg* list,
                                bool keeps_objects) {
  if (!dfrt_msg_own_items(list)) return refuse_memory(replica, list->buffer->size);
  dflow_msg** items = list->buffer->bytes;
  for (size_t index = 0; index < dfrt_msg_item_count(list); index++) {
    // Whoever made the list may still hold the header.
    dflow_msg* item = dfrt_msg_clone(list->pool, items[index]);
    if (item == NULL) return refuse_memory(replica, sizeof *item);
    item->reuse = dfrt_reuse_retain(items[index]->reuse);
    item->is_shared |= !dfrt_msg_has_one_holder(items[index]);
    dfrt_msg_release(items[index]);
    if (!dfrt_make_portable(worker, replica, items[index] = item, keeps_objects)) return false;
  }
  return true;
}

static bool convert(dfrt_worker* worker, dfrt_replica* replica, dflow_msg* msg, bool keeps_objects) {
  if (is_list(msg)) return make_items_portable(worker, replica, msg, keeps_objects);
  if (dfrt_msg_is_live_object(msg)) {
    dfrt_worker_enter_python(worker, true);
    return dfrt_the_interpreter->pack(replica, msg);
  }
  if (!replica->flow->is_in_executor) dfrt_worker_leave_python(worker);
  dfrt_buffer* copy = dfrt_buffer_alloc(replica->flow->pool, msg->payload.size);
  if (copy == NULL) return refuse_memory(replica, msg->payload.size);
  memcpy(copy->bytes, dfrt_msg_bytes(msg), msg->payload.size);
  dfrt_count_copy(msg->pool, &replica->timings->copies, msg->payload.size);
  if (msg->payload.data != NULL) msg->payload.data = copy->bytes;
  dfrt_buffer_release(msg->buffer);
  msg->buffer = copy;
  return true;
}

bool dfrt_make_portable(dfrt_worker* worker, dfrt_replica* replica, dflow_msg* msg, bool keeps_objects) {
  if (dfrt_is_portable(replica, msg, keeps_objects)) return true;
  const dflow_msg* earlier = msg->reuse != NULL ? atomic_load(&msg->reuse->portable) : NULL;
  if (earlier != NULL) {
    dfrt_buffer_release(msg->buffer);
    msg->buffer = dfrt_buffer_retain(earlier->buffer);
    msg->payload.data = earlier->payload.data;
    msg->payload.size = earlier->payload.size;
    return true;
  }
  if (!convert(worker, replica, msg, keeps_objects)) return false;
  // Keep the result for the join's other calls, unless another replica has done so meanwhile.
  dflow_msg *kept = msg->reuse != NULL ? dfrt_msg_clone(msg->pool, msg) : NULL, *none = NULL;
  if (kept != NULL && !atomic_compare_exchange_strong(&msg->reuse->portable, &none, kept))
    dfrt_msg_release(kept);
  return true;
}

static form form_of(const dfrt_codec* codec, const dflow_msg* msg) {
  if (msg->buffer == NULL) return WITHOUT_DATA;
  if (is_list(msg)) return ITEMS;
  const dfrt_storage storage = msg->buffer->storage;
  const bool has_bytes =
      storage != DFRT_STORED && storage != DFRT_REMOTE_REF && !dfrt_msg_is_live_object(msg);
  return has_bytes && msg->payload.size <= codec->copied_bytes ? COPIED : LENT;
}

// An item's only holder is its list, so `is_in_shared_list` must say whether the list has other readers.
static void put_message(dfrt_pipe* pipe, const dfrt_codec* codec, const dflow_msg* msg,
                        bool is_in_shared_list) {
  const bool has_other_readers = is_in_shared_list || (msg->buffer != NULL && !dfrt_msg_is_private(msg));
  const header head = {.meta = msg->meta,
                       .size = is_list(msg) ? dfrt_msg_item_count(msg) : msg->payload.size,
                       .extras_size = msg->extras != NULL ? (uint32_t)msg->extras->size : 0,
                       .annex_size = msg->annex != NULL ? (uint32_t)msg->annex->size + 1 : 0,
                       .own_meta = msg->own_meta,
                       .type = msg->payload.type,
                       .form = (uint8_t)form_of(codec, msg),
                       .dtype = (uint8_t)msg->payload.dtype,
                       .rank = (int8_t)msg->payload.rank,
                       .marks = (uint8_t)(msg->marks & (DFRT_MARK_PLACED | DFRT_MARK_SKIP)),
                       .host_kind = msg->host_kind,
                       .reuse_id = msg->reuse != NULL ? msg->reuse->id : 0,
                       .is_shared = msg->is_shared || (msg->buffer != NULL && !dfrt_msg_has_one_holder(msg)),
                       .is_handed_over = dfrt_msg_is_live_object(msg) && !has_other_readers};
  dfrt_put(pipe, &head, sizeof head);
  if (head.rank > 0) dfrt_put(pipe, msg->shape, (size_t)head.rank * sizeof *msg->shape);
  if (msg->extras != NULL) dfrt_put(pipe, msg->extras->bytes, msg->extras->size);
  if (msg->annex != NULL) dfrt_put(pipe, msg->annex->bytes, msg->annex->size);
  if (head.form == COPIED && head.size > 0) dfrt_put(pipe, dfrt_msg_bytes(msg), head.size);
  for (size_t index = 0; head.form == ITEMS && index < head.size; index++)
    put_message(pipe, codec, dfrt_msg_item(msg, index), has_other_readers);
  if (head.form != LENT) return;
  dfrt_lease lease = {.remote_ref = DFRT_NO_HANDLE,
                      .start = (uintptr_t)dfrt_msg_bytes(msg) - (uintptr_t)msg->buffer->bytes};
  pipe->is_broken |= !codec->lend(codec->side, msg, &lease);
  lease.is_private &= !has_other_readers;
  dfrt_put(pipe, &lease, sizeof lease);
}

void dfrt_put_message(dfrt_pipe* pipe, const dfrt_codec* codec, const dflow_msg* msg) {
  put_message(pipe, codec, msg, false);
}

// Decoding goes on after an allocation fails, so that every lease in the record is seen and returned.
typedef struct reading {
  dfrt_cursor* cursor;
  const dfrt_codec* codec;
  bool lacks_memory;
  bool is_lost;
  bool is_damaged;
} reading;

static dfrt_buffer* get_copy(reading* state, uint64_t size) {
  const void* bytes = dfrt_take(state->cursor, size);
  dfrt_buffer* buffer = bytes != NULL ? dfrt_buffer_alloc_local(state->codec->pool, size) : NULL;
  if (buffer != NULL) memcpy(buffer->bytes, bytes, size);
  state->is_damaged |= bytes == NULL;
  state->lacks_memory |= buffer == NULL;
  return buffer;
}

static dfrt_buffer* get_lease(reading* state, uint64_t size, uint64_t* offset) {
  dfrt_lease lease;
  if ((state->is_damaged |= !dfrt_get(state->cursor, &lease, sizeof lease))) return NULL;
  dfrt_buffer* buffer = state->codec->resolve(state->codec, &lease);
  *offset = lease.start;
  if (buffer == NULL) {
    *(state->codec->may_lose ? &state->is_lost : &state->is_damaged) = true;
  } else {
    state->is_damaged |= *offset > buffer->size || size > buffer->size - *offset;
  }
  return buffer;
}

static bool is_valid(const header* head, size_t left) {
  const bool has_bytes = head->type == DFLOW_MSG_TENSOR || head->type == DFLOW_MSG_RAW ||
                         head->type == DFLOW_MSG_OBJECT || head->type >= DFLOW_MSG_USER;
  const bool has_its_form = head->type == DFLOW_MSG_TENSOR_LIST
                                ? head->form == ITEMS && head->size <= left / sizeof *head
                            : has_bytes ? head->form == COPIED || head->form == LENT
                                        : head->type == DFLOW_MSG_NONE && head->form == WITHOUT_DATA;
  return has_its_form && head->rank >= -1 && head->rank <= DFLOW_MAX_RANK &&
         (head->extras_size == 0 || head->extras_size >= sizeof(dfrt_extras));
}

static dflow_msg* get_message(reading* state, int nesting) {
  header head;
  int64_t shape[DFLOW_MAX_RANK];
  state->is_damaged |= nesting > MAX_NESTING || !dfrt_get(state->cursor, &head, sizeof head) ||
                       !is_valid(&head, state->cursor->left) ||
                       (head.rank > 0 && !dfrt_get(state->cursor, shape, (size_t)head.rank * sizeof *shape));
  if (state->is_damaged) return NULL;
  dfrt_buffer* extras = head.extras_size > 0 ? get_copy(state, head.extras_size) : NULL;
  dfrt_buffer* annex = head.annex_size > 0 ? get_copy(state, head.annex_size - 1) : NULL;
  uint64_t offset = 0;
  dfrt_buffer* buffer = head.form == COPIED ? get_copy(state, head.size)
                        : head.form == LENT ? get_lease(state, head.size, &offset)
                                            : NULL;
  dfrt_pool* pool = state->codec->pool;
  dflow_msg* msg =
      head.form == ITEMS ? dfrt_msg_create_list(pool, head.size) : dfrt_msg_create(pool, head.type);
  state->lacks_memory |=
      msg == NULL || (head.reuse_id != 0 && (msg->reuse = dfrt_reuse_create(head.reuse_id)) == NULL);
  for (size_t index = 0; head.form == ITEMS && index < head.size && !state->is_damaged; index++) {
    dflow_msg* item = get_message(state, nesting + 1);
    if (item != NULL) dfrt_msg_set_item(msg, index, item);
  }
  if (state->lacks_memory || state->is_lost || state->is_damaged) {
    dfrt_buffer_release(extras);
    dfrt_buffer_release(annex);
    dfrt_buffer_release(buffer);
    dfrt_msg_release(msg);
    return NULL;
  }
  msg->meta = head.meta;
  msg->own_meta = head.own_meta;
  msg->marks = head.marks;
  msg->host_kind = head.host_kind;
  msg->is_shared = head.is_shared;
  // Not for the driver, which holds only a remote reference and counts its readers itself.
  msg->is_handed_over = head.is_handed_over && buffer != NULL && buffer->storage == DFRT_HOSTED;
  msg->extras = extras;
  msg->annex = annex;
  msg->payload.dtype = (dflow_dtype)head.dtype;
  dfrt_msg_set_shape(msg, head.rank, shape);
  if (buffer != NULL) {
    msg->buffer = buffer;
    msg->payload.size = head.size;
    if (head.type != DFLOW_MSG_OBJECT) msg->payload.data = (char*)buffer->bytes + offset;
  }
  state->is_damaged |= !dfrt_msg_is_consistent(msg);
  return msg;
}

dflow_code dfrt_get_message(dfrt_cursor* cursor, const dfrt_codec* codec, dflow_msg** msg) {
  reading state = {.cursor = cursor, .codec = codec};
  *msg = get_message(&state, 0);
  if (!state.is_damaged)
    return state.is_lost ? DFLOW_E_EXECUTOR_DIED : state.lacks_memory ? DFLOW_E_MEMORY : DFLOW_OK;
  dfrt_msg_release(*msg);
  *msg = NULL;
  return DFLOW_E_VERSION;
}
