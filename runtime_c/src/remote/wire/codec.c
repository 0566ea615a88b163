#include "remote/wire/codec.h"

#include <inttypes.h>
#include <string.h>

// Limits how deeply lists nest, which bounds the decoder's stack.
#define MAX_NESTING 256

// Far more than can be in flight. It bounds what a corrupt record can make the decoder allocate.
#define MAX_REUSE_SLOTS (1u << 24)

// KEPT: the executor has the payload from an earlier call.
typedef enum form { WITHOUT_DATA, COPIED, LENT, ITEMS, KEPT } form;

// It is followed by the shape, the extras, the annex and, according to `form`, bytes, a lease or items.
typedef struct header {
  dflow_meta meta;
  uint64_t size;      // or the number of items
  uint64_t reuse_id;  // or 0
  uint32_t reuse_slot;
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
  uint32_t padding;  // named, so that it is sent as zeros
} header;

static bool is_list(const dflow_msg* msg) { return msg->payload.type == DFLOW_MSG_TENSOR_LIST; }

uint64_t dfrt_wire_size(const dflow_msg* msg) {
  uint64_t size = msg->payload.size;
  for (size_t index = 0; is_list(msg) && msg->reuse == NULL && index < dfrt_msg_item_count(msg); index++)
    size += dfrt_wire_size(dfrt_msg_item(msg, index));
  return size;
}

bool dfrt_is_portable(const dfrt_replica* replica, const dflow_msg* msg, bool keeps_objects) {
  if (msg->buffer == NULL) return true;
  if (dfrt_msg_is_live_object(msg)) return keeps_objects || msg->buffer->storage == DFRT_REMOTE_REF;
  if (!is_list(msg))
    return replica->desc->is_cross_host || msg->payload.size <= DFRT_INLINE_BYTES ||
           msg->buffer->storage == DFRT_SHARED;
  // A list that a join reuses is walked only once, by dfrt_make_portable().
  if (msg->reuse != NULL) {
    const dflow_msg* portable = atomic_load(&msg->reuse->portable);
    return portable != NULL && portable->buffer == msg->buffer;
  }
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

// A lease that an executor kept would count against the memory limit after its transaction. So over shared
// memory it keeps only lists, whose cost grows with their items, and copies those.
static bool is_worth_keeping(const dfrt_codec* codec, const dflow_msg* msg) {
  return msg->buffer != NULL && (codec->caches_reused || is_list(msg));
}

static void put_reuse(dfrt_pipe* pipe, const dfrt_codec* codec, dfrt_sent_reuses* sent, const dflow_msg* msg,
                      header* head) {
  head->reuse_id = msg->reuse->id;
  head->reuse_slot = dfrt_sent_reuses_find(sent, msg->reuse);
  if (head->reuse_slot == DFRT_NO_REUSE_SLOT) {
    head->reuse_slot = dfrt_sent_reuses_add(sent, msg->reuse);
    pipe->is_broken |= head->reuse_slot == DFRT_NO_REUSE_SLOT;
  } else if (is_worth_keeping(codec, msg)) {
    head->form = KEPT;
    head->is_handed_over = false;
  }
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
static void put_message(dfrt_pipe* pipe, const dfrt_codec* codec, dfrt_sent_reuses* sent,
                        const dflow_msg* msg, bool is_in_shared_list) {
  const bool has_other_readers = is_in_shared_list || (msg->buffer != NULL && !dfrt_msg_is_private(msg));
  header head = {.meta = msg->meta,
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
                 .is_shared = msg->is_shared || (msg->buffer != NULL && !dfrt_msg_has_one_holder(msg)),
                 .is_handed_over = dfrt_msg_is_live_object(msg) && !has_other_readers};
  if (msg->reuse != NULL && sent != NULL) put_reuse(pipe, codec, sent, msg, &head);
  dfrt_put(pipe, &head, sizeof head);
  if (head.rank > 0) dfrt_put(pipe, msg->shape, (size_t)head.rank * sizeof *msg->shape);
  if (msg->extras != NULL) dfrt_put(pipe, msg->extras->bytes, msg->extras->size);
  if (msg->annex != NULL) dfrt_put(pipe, msg->annex->bytes, msg->annex->size);
  if (head.form == COPIED && head.size > 0) dfrt_put(pipe, dfrt_msg_bytes(msg), head.size);
  for (size_t index = 0; head.form == ITEMS && index < head.size; index++)
    put_message(pipe, codec, sent, dfrt_msg_item(msg, index), has_other_readers);
  if (head.form != LENT) return;
  dfrt_lease lease = {.remote_ref = DFRT_NO_HANDLE,
                      .start = (uintptr_t)dfrt_msg_bytes(msg) - (uintptr_t)msg->buffer->bytes};
  pipe->is_broken |= !codec->lend(codec->side, msg, &lease);
  lease.is_private &= !has_other_readers;
  dfrt_put(pipe, &lease, sizeof lease);
}

void dfrt_put_message(dfrt_pipe* pipe, const dfrt_codec* codec, const dflow_msg* msg) {
  put_message(pipe, codec, NULL, msg, false);
}

void dfrt_put_argument(dfrt_pipe* pipe, const dfrt_codec* codec, dfrt_sent_reuses* sent,
                       const dflow_msg* msg) {
  put_message(pipe, codec, sent, msg, false);
}

// Decoding goes on after an allocation fails, so that every lease in the record is seen and returned.
typedef struct reading {
  dfrt_cursor* cursor;
  const dfrt_codec* codec;
  bool lacks_memory;
  bool is_lost;
  bool is_damaged;
  bool is_in_kept_list;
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
  if (buffer == NULL || state->is_damaged || !state->is_in_kept_list || buffer->storage != DFRT_SHARED)
    return buffer;
  dfrt_buffer* copy = dfrt_buffer_alloc_local(state->codec->pool, size);
  if (copy != NULL) {
    memcpy(copy->bytes, (const char*)buffer->bytes + *offset, size);
    dfrt_count_copy(copy->pool, NULL, size);
  }
  state->lacks_memory |= copy == NULL;
  dfrt_buffer_release(buffer);
  *offset = 0;
  return copy;
}

static dfrt_kept_reuse* slot_of(const reading* state, const header* head) {
  return &state->codec->kept->slots[head->reuse_slot];
}

// Sets the message's payload to the one that came with an earlier call.
static void restore_payload(reading* state, const dfrt_kept_reuse* slot, dflow_msg* msg) {
  if (slot->msg == NULL) {
    *(slot->was_lost ? &state->is_lost : &state->lacks_memory) = true;
    return;
  }
  if ((state->is_damaged |= slot->msg->payload.type != msg->payload.type)) return;
  msg->buffer = dfrt_buffer_retain(slot->msg->buffer);
  msg->payload.data = slot->msg->payload.data;
  msg->payload.size = slot->msg->payload.size;
}

// The payload stays until its slot is reassigned, so it must not take the room of the next transaction's.
static void keep_payload(dfrt_kept_reuse* slot, const dflow_msg* msg) {
  dfrt_msg_release(slot->msg);
  slot->msg = dfrt_msg_clone(msg->pool, msg);
  dfrt_msg_exempt(slot->msg);
}

static bool is_valid(const header* head, const reading* state) {
  const size_t left = state->cursor->left;
  if (head->reuse_id != 0 && (state->codec->kept == NULL || head->reuse_slot >= MAX_REUSE_SLOTS))
    return false;
  const bool has_bytes = head->type == DFLOW_MSG_TENSOR || head->type == DFLOW_MSG_RAW ||
                         head->type == DFLOW_MSG_OBJECT || head->type >= DFLOW_MSG_USER;
  const bool has_its_form = head->form == KEPT ? head->reuse_id != 0
                            : head->type == DFLOW_MSG_TENSOR_LIST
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
                       !is_valid(&head, state) ||
                       (head.rank > 0 && !dfrt_get(state->cursor, shape, (size_t)head.rank * sizeof *shape));
  if (state->is_damaged) return NULL;
  const bool has_slot =
      head.reuse_id != 0 && dfrt_kept_reuses_claim(state->codec->kept, head.reuse_slot, head.reuse_id);
  dfrt_buffer* extras = head.extras_size > 0 ? get_copy(state, head.extras_size) : NULL;
  dfrt_buffer* annex = head.annex_size > 0 ? get_copy(state, head.annex_size - 1) : NULL;
  uint64_t offset = 0;
  dfrt_buffer* buffer = head.form == COPIED ? get_copy(state, head.size)
                        : head.form == LENT ? get_lease(state, head.size, &offset)
                                            : NULL;
  dfrt_pool* pool = state->codec->pool;
  dflow_msg* msg =
      head.form == ITEMS ? dfrt_msg_create_list(pool, head.size) : dfrt_msg_create(pool, head.type);
  state->lacks_memory |= msg == NULL || (head.reuse_id != 0 && !has_slot);
  if (has_slot && msg != NULL && head.form == KEPT) restore_payload(state, slot_of(state, &head), msg);
  const bool was_in_kept_list = state->is_in_kept_list;
  state->is_in_kept_list |= has_slot;
  for (size_t index = 0; head.form == ITEMS && index < head.size && !state->is_damaged; index++) {
    dflow_msg* item = get_message(state, nesting + 1);
    if (item != NULL) dfrt_msg_set_item(msg, index, item);
  }
  state->is_in_kept_list = was_in_kept_list;
  if (state->lacks_memory || state->is_lost || state->is_damaged) {
    if (has_slot) slot_of(state, &head)->was_lost = state->is_lost;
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
  if (has_slot) {
    msg->reuse = dfrt_reuse_retain(slot_of(state, &head)->reuse);
    if (head.form != KEPT && is_worth_keeping(state->codec, msg)) keep_payload(slot_of(state, &head), msg);
  }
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
