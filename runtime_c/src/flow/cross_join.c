// Where orders meet. A junction reads a stage's inputs and makes transactions of a new order from them, so
// the stage and everything below it see one order, as anywhere else.
//
// For a merge, each transaction that arrives becomes one. For a join, those of one trans_id together do. A
// new transaction holds the ones that it was made from, which finish, or fail, with it.
#include <stdlib.h>

#include "internal.h"

#define FIRST_BUCKET_BITS 6

// The transactions of one trans_id that have come so far.
typedef struct set {
  dfrt_link link;  // oldest first
  struct set* next_in_bucket;
  uint64_t trans_id;
  int64_t deadline;
  dfrt_list messages;
  dfrt_txn** parts;  // by input
} set;

typedef struct side {
  dfrt_edge edge;
  dfrt_list arriving;  // of a transaction whose end has yet to come
  uint64_t cached;     // its parts in sets
  bool has_ended;
} side;

struct dfrt_junction {
  dfrt_stage* stage;
  dfrt_list sets;
  set** buckets;  // by trans_id
  unsigned bucket_bits;
  uint32_t merging;  // the input that the entering transaction comes from
  side sides[];
};

dfrt_junction* dfrt_junction_create(dfrt_stage* stage) {
  const size_t count = stage->input_count;
  dfrt_junction* junction = calloc(1, sizeof *junction + count * (sizeof(side) + sizeof(dfrt_stream)));
  if (junction == NULL || (junction->buckets = calloc(1 << FIRST_BUCKET_BITS, sizeof(set*))) == NULL) {
    free(junction);
    return NULL;
  }
  junction->bucket_bits = FIRST_BUCKET_BITS;
  junction->stage = stage;
  stage->own_order.junction = junction;
  stage->own_order.streams = (dfrt_stream*)(junction->sides + count);
  return junction;
}

dfrt_edge* dfrt_junction_edge(dfrt_junction* junction, uint32_t input) {
  return &junction->sides[input].edge;
}

// Takes the array, and moves the parents to its front.
static dfrt_txn* create_child(dfrt_stage* stage, dfrt_txn** parents, uint32_t count, const dflow_msg* lead) {
  dfrt_txn* child = dfrt_txn_create(&stage->own_order);
  if (child == NULL) {
    free(parents);
    return NULL;
  }
  child->parents = parents;
  for (uint32_t index = 0; index < count; index++) {
    if (parents[index] != NULL) parents[child->parent_count++] = parents[index];
  }
  const bool has_data = !(lead->marks & DFRT_MARK_EMPTY);
  child->has_trans_id = true;
  child->meta = has_data ? lead->meta : lead->txn->meta;
  child->meta.data_label = child->meta.route_label = 0;
  child->extras = dfrt_buffer_retain(has_data ? lead->extras : lead->txn->extras);
  child->context = dfrt_buffer_retain(lead->txn->context);
  return child;
}

static bool is_empty_carrier(const dflow_msg* msg) {
  return msg->txn->is_carrier && (msg->marks & DFRT_MARK_EMPTY) && (msg->marks & DFRT_MARK_END);
}

static void discard(dflow_msg* end) {
  dfrt_txn_release_hold(end->txn, DFRT_FINISHED);
  dfrt_msg_release(end);
}

static bool begin_merging(dfrt_junction* junction) {
  dfrt_stage* stage = junction->stage;
  const dflow_msg* oldest = NULL;
  for (uint32_t index = 0; index < stage->input_count; index++) {
    const dflow_msg* head = dfrt_list_first(&junction->sides[index].edge.queue);
    if (head == NULL || (oldest != NULL && oldest->txn->sequence <= head->txn->sequence)) continue;
    oldest = head;
    junction->merging = index;
  }
  if (oldest == NULL || !dfrt_order_has_room(&stage->own_order)) return false;
  if (is_empty_carrier(oldest)) {
    discard(dfrt_edge_pop(stage->run, &junction->sides[junction->merging].edge));
    return true;
  }
  dfrt_txn** parents = dfrt_need(stage->run, malloc(sizeof *parents));
  if (parents == NULL) return false;
  *parents = oldest->txn;
  dfrt_txn* child = create_child(stage, parents, 1, oldest);
  if (child == NULL) return false;
  oldest->txn->holds++;
  dfrt_order_open(child);
  for (uint32_t index = 0; index < stage->input_count && !stage->run->is_stopping; index++) {
    if (index == junction->merging) continue;
    stage->own_order.streams[index].has_ended = true;
    dfrt_stream_send_marks(stage->run, &stage->own_order.streams[index], DFRT_MARK_END, 0, child);
  }
  return true;
}

// A transaction's messages go through as they come. Those of other inputs wait for its end.
static bool merge_once(dfrt_junction* junction) {
  dfrt_run* run = junction->stage->run;
  dfrt_order* order = &junction->stage->own_order;
  if (order->entering == NULL) return begin_merging(junction);
  dfrt_edge* edge = &junction->sides[junction->merging].edge;
  for (uint32_t other = 0; edge->queue.count == 0 && other < junction->stage->input_count; other++) {
    if (!dfrt_is_stalled_behind(edge, &junction->sides[other].edge)) continue;
    // The rest of it cannot come until that input is read, so it goes on in a transaction of its own.
    dfrt_order_seal(order);
    return true;
  }
  if (edge->queue.count == 0 || !dfrt_stream_has_room(run, &order->streams[junction->merging])) return false;
  dflow_msg* msg = dfrt_edge_pop(run, edge);
  const bool is_end = msg->marks & DFRT_MARK_END;
  // The child has its own hold.
  if (is_end) dfrt_txn_release_hold(msg->txn, DFRT_FINISHED);
  dfrt_order_send(order, junction->merging, msg);
  if (is_end && !run->is_stopping) dfrt_order_seal(order);
  return true;
}

static uint64_t id_of(const dflow_msg* msg) {
  return msg->marks & DFRT_MARK_EMPTY ? msg->txn->meta.trans_id : msg->meta.trans_id;
}

static set** bucket_of(const dfrt_junction* junction, uint64_t trans_id) {
  return &junction->buckets[(trans_id * 0x9E3779B97F4A7C15u) >> (64 - junction->bucket_bits)];
}

// Without the memory for it, look-ups only get slower.
static void grow_buckets(dfrt_junction* junction) {
  set** buckets = calloc((size_t)2 << junction->bucket_bits, sizeof *buckets);
  if (buckets == NULL) return;
  free(junction->buckets);
  junction->buckets = buckets;
  junction->bucket_bits++;
  for (set* each = (set*)junction->sets.tail; each != NULL; each = (set*)each->link.previous) {
    each->next_in_bucket = *bucket_of(junction, each->trans_id);
    *bucket_of(junction, each->trans_id) = each;
  }
}

// The link to the oldest set of that id that lacks this input, or to the end of its bucket. Ids may repeat.
static set** find_set(dfrt_junction* junction, uint64_t trans_id, uint32_t input) {
  set** link = bucket_of(junction, trans_id);
  while (*link != NULL &&
         ((*link)->trans_id != trans_id || (input != UINT32_MAX && (*link)->parts[input] != NULL))) {
    link = &(*link)->next_in_bucket;
  }
  return link;
}

static void unlink_set(dfrt_junction* junction, set* gone) {
  set** link = find_set(junction, gone->trans_id, UINT32_MAX);
  while (*link != gone) link = &(*link)->next_in_bucket;
  *link = gone->next_in_bucket;
  dfrt_list_remove(&junction->sets, gone);
  for (uint32_t index = 0; index < junction->stage->input_count; index++) {
    junction->sides[index].cached -= gone->parts[index] != NULL;
  }
}

// The first input's first message, unless that input has no data.
static const dflow_msg* lead_of(const set* complete) {
  const dflow_msg* lead = dfrt_list_first(&complete->messages);
  DFRT_EACH(dflow_msg, msg, &complete->messages) {
    if (!(msg->marks & DFRT_MARK_EMPTY) && ((lead->marks & DFRT_MARK_EMPTY) || msg->output < lead->output))
      lead = msg;
  }
  return lead;
}

static void fill_with_none(dfrt_stage* stage, set* partial, const dflow_msg* lead, uint32_t input) {
  dflow_msg* none = dfrt_need(stage->run, dfrt_msg_create(stage->run->pool, DFLOW_MSG_NONE));
  if (none == NULL) return;
  dfrt_msg_inherit(none, &lead->meta, lead->extras);
  none->marks = DFRT_MARK_END;
  none->output = input;
  dfrt_list_append(&partial->messages, none);
}

// Makes the set a transaction, with what it has; or drops it, if what it lacks cannot be None.
static void release_set(dfrt_junction* junction, set* done, bool is_late) {
  dfrt_stage* stage = junction->stage;
  const dfrt_node_desc* desc = stage->nodes->desc;
  unlink_set(junction, done);
  dfrt_stage_set_activity(stage, DFRT_WORKS);
  const dflow_msg* lead = lead_of(done);
  bool is_dropped = false;
  for (uint32_t index = 0; index < stage->input_count && !(lead->marks & DFRT_MARK_EMPTY); index++) {
    if (done->parts[index] != NULL) continue;
    if (desc->align_max_cache > 0 && !desc->align_drops) {
      fill_with_none(stage, done, lead, index);
    } else {
      is_dropped |= is_late || !stage->inputs[index].is_optional;
    }
  }
  stage->nodes->dropped += is_dropped;
  if (is_dropped || stage->run->is_stopping) {
    for (uint32_t index = 0; index < stage->input_count && !stage->run->is_stopping; index++) {
      if (done->parts[index] != NULL) dfrt_txn_release_hold(done->parts[index], DFRT_DROPPED);
    }
    free(done->parts);
  } else {
    dfrt_txn* child = create_child(stage, done->parts, stage->input_count, lead);
    while (child != NULL && done->messages.count > 0)
      dfrt_list_append(&child->messages, dfrt_list_pop(&done->messages));
  }
  dfrt_msg_release_all(&done->messages);
  free(done);
}

static uint32_t first_awaited(const dfrt_junction* junction, const set* partial) {
  for (uint32_t index = 0; index < junction->stage->input_count; index++) {
    if (partial->parts[index] == NULL && !junction->sides[index].has_ended) return index;
  }
  return UINT32_MAX;
}

uint32_t dfrt_junction_missing(const dfrt_junction* junction) {
  if (junction->stage->own_order.entering != NULL) return junction->merging;
  return junction->sets.count > 0 ? first_awaited(junction, dfrt_list_first(&junction->sets)) : UINT32_MAX;
}

bool dfrt_junction_oldest(const dfrt_junction* junction, uint64_t* trans_id) {
  const set* oldest = dfrt_list_first(&junction->sets);
  if (oldest != NULL) *trans_id = oldest->trans_id;
  return oldest != NULL;
}

static set* add_set(dfrt_junction* junction, set** link, uint64_t trans_id) {
  dfrt_stage* stage = junction->stage;
  const dfrt_node_desc* desc = stage->nodes->desc;
  set* added = calloc(1, sizeof *added);
  if (added == NULL || (added->parts = calloc(stage->input_count, sizeof *added->parts)) == NULL) {
    free(added);
    return dfrt_need(stage->run, NULL);
  }
  added->trans_id = trans_id;
  added->deadline = desc->align_max_cache > 0 ? dfrt_deadline_in(desc->align_timeout) : DFRT_NEVER;
  dfrt_list_append(&junction->sets, added);
  return *link = added;
}

static void read_side(dfrt_junction* junction, uint32_t input) {
  side* from = &junction->sides[input];
  dflow_msg* msg = dfrt_edge_pop(junction->stage->run, &from->edge);
  if (from->arriving.count == 0 && is_empty_carrier(msg)) {
    discard(msg);
    return;
  }
  msg->output = input;
  dfrt_list_append(&from->arriving, msg);
  if (!(msg->marks & DFRT_MARK_END)) return;

  const uint64_t trans_id = id_of(dfrt_list_first(&from->arriving));
  if (junction->sets.count >> junction->bucket_bits != 0) grow_buckets(junction);
  set** link = find_set(junction, trans_id, input);
  set* target = *link != NULL ? *link : add_set(junction, link, trans_id);
  if (target == NULL) return;
  target->parts[input] = msg->txn;
  from->cached++;
  while (from->arriving.count > 0) dfrt_list_append(&target->messages, dfrt_list_pop(&from->arriving));
  if (first_awaited(junction, target) == UINT32_MAX) release_set(junction, target, false);
}

// A caller may well push all of one input before the other. A source has no such excuse.
static uint64_t cache_limit(const dfrt_junction* junction, const side* from) {
  const dfrt_stage* stage = junction->stage;
  const dfrt_order* order = from->edge.stream->order;
  if (stage->nodes->desc->align_max_cache > 0) return stage->nodes->desc->align_max_cache;
  const bool is_source = order->origin != NULL && order->origin->kind == DFRT_SOURCE;
  return is_source || stage->desc->queue_depth > DFRT_JOIN_CACHE ? stage->desc->queue_depth : DFRT_JOIN_CACHE;
}

static bool may_read(dfrt_junction* junction, uint32_t input) {
  const side* from = &junction->sides[input];
  const dflow_msg* head = dfrt_list_first(&from->edge.queue);
  return from->cached < cache_limit(junction, from) || from->arriving.count > 0 || is_empty_carrier(head) ||
         *find_set(junction, id_of(head), input) != NULL;
}

// Whether to keep holding this input back would be to wait for ever: every other one is full of ids that the
// rest lack, or has ended; or one of them is made from what this one's sender has yet to send.
static bool is_only_way_on(const dfrt_junction* junction, uint32_t blocked) {
  bool could_get_more = false;
  for (const side* other = junction->sides; other < junction->sides + junction->stage->input_count; other++) {
    if (other->edge.queue.count > 0 || other->has_ended) continue;
    if (dfrt_is_stalled_behind(&other->edge, &junction->sides[blocked].edge)) return true;
    could_get_more = true;
  }
  return !could_get_more;
}

// Of the inputs that have a message, the least filled is read first: it is the likeliest to complete a set.
static bool read_least_filled(dfrt_junction* junction) {
  uint32_t chosen = UINT32_MAX, blocked = UINT32_MAX;
  for (uint32_t index = 0; index < junction->stage->input_count; index++) {
    const side* from = &junction->sides[index];
    if (from->edge.queue.count == 0) continue;
    if (!may_read(junction, index)) {
      blocked = index;
    } else if (chosen == UINT32_MAX || from->cached < junction->sides[chosen].cached) {
      chosen = index;
    }
  }
  if (chosen == UINT32_MAX && blocked != UINT32_MAX) {
    if (junction->stage->nodes->desc->align_max_cache > 0) {
      set* oldest = dfrt_list_first(&junction->sets);
      while (oldest->parts[blocked] == NULL) oldest = (set*)oldest->link.next;
      release_set(junction, oldest, true);
      return true;
    }
    if (is_only_way_on(junction, blocked)) chosen = blocked;
  }
  if (chosen != UINT32_MAX) read_side(junction, chosen);
  return chosen != UINT32_MAX;
}

static bool join_once(dfrt_junction* junction) {
  dfrt_run* run = junction->stage->run;
  if (junction->stage->own_order.waiting.count > 0) return false;
  if (read_least_filled(junction)) return true;
  set* oldest = dfrt_list_first(&junction->sets);
  if (oldest == NULL) return false;
  if (oldest->deadline > run->clock) {
    dfrt_arm_timer(run, oldest->deadline);
    return false;
  }
  release_set(junction, oldest, true);
  return true;
}

static bool note_ended_inputs(dfrt_junction* junction) {
  dfrt_stage* stage = junction->stage;
  bool has_news = false, have_all_ended = true;
  for (side* from = junction->sides; from < junction->sides + stage->input_count; from++) {
    if (!from->has_ended && dfrt_edge_has_ended(&from->edge)) has_news = from->has_ended = true;
    have_all_ended &= from->has_ended;
  }
  stage->own_order.is_exhausted = have_all_ended;
  for (set *each = dfrt_list_first(&junction->sets), *next; has_news && each != NULL; each = next) {
    next = (set*)each->link.next;
    if (first_awaited(junction, each) == UINT32_MAX) release_set(junction, each, false);
    if (stage->run->is_stopping) break;
  }
  return has_news;
}

bool dfrt_junction_advance(dfrt_junction* junction) {
  const dfrt_run* run = junction->stage->run;
  bool (*const once)(dfrt_junction*) = junction->stage->kind == DFRT_MERGE ? merge_once : join_once;
  bool has_moved = false;
  while (!run->is_stopping && once(junction)) has_moved = true;
  has_moved |= !run->is_stopping && note_ended_inputs(junction);
  if (has_moved) dfrt_stage_note_activity(junction->stage);
  return has_moved;
}

void dfrt_junction_clear(dfrt_junction* junction) {
  for (side* from = junction->sides; from < junction->sides + junction->stage->input_count; from++) {
    dfrt_edge_clear(&from->edge);
    dfrt_msg_release_all(&from->arriving);
  }
  for (set* each; (each = dfrt_list_first(&junction->sets)) != NULL;) {
    unlink_set(junction, each);
    dfrt_msg_release_all(&each->messages);
    free(each->parts);
    free(each);
  }
}

void dfrt_junction_free(dfrt_junction* junction) {
  if (junction != NULL) free(junction->buckets);
  free(junction);
}
