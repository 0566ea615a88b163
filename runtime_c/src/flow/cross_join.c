// Where orders meet. A junction reads a stage's inputs and makes transactions of a new order from them, so
// the stage and everything below it see one order, as anywhere else.
//
// For a merge, each transaction that arrives becomes one. For a join, those of one trans_id together do. A
// new transaction holds the ones that it was made from, which finish, or fail, with it.
#include <stdlib.h>

#include "flow/upward.h"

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

struct dfrt_cross_join {
  dfrt_stage* stage;
  dfrt_list sets;
  set** buckets;  // by trans_id
  unsigned bucket_bits;
  uint32_t merging;  // the input that the entering transaction comes from
  side sides[];
};

dfrt_cross_join* dfrt_cross_join_create(dfrt_stage* stage) {
  const size_t count = stage->input_count;
  dfrt_cross_join* cross_join = calloc(1, sizeof *cross_join + count * (sizeof(side) + sizeof(dfrt_stream)));
  if (cross_join == NULL || (cross_join->buckets = calloc(1 << FIRST_BUCKET_BITS, sizeof(set*))) == NULL) {
    free(cross_join);
    return NULL;
  }
  cross_join->bucket_bits = FIRST_BUCKET_BITS;
  cross_join->stage = stage;
  stage->own_domain.cross_join = cross_join;
  stage->own_domain.streams = (dfrt_stream*)(cross_join->sides + count);
  return cross_join;
}

dfrt_edge* dfrt_cross_join_edge(dfrt_cross_join* cross_join, uint32_t input) {
  return &cross_join->sides[input].edge;
}

// Takes the array, and moves the parents to its front.
static dfrt_txn* create_child(dfrt_stage* stage, dfrt_txn** parents, uint32_t count, const dflow_msg* lead) {
  dfrt_txn* child = dfrt_txn_create(&stage->own_domain);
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

static bool is_empty_marker(const dflow_msg* msg) {
  return msg->txn->is_flush_marker && (msg->marks & DFRT_MARK_EMPTY) && (msg->marks & DFRT_MARK_END);
}

static void discard(dflow_msg* end) {
  dfrt_txn_release_hold(end->txn, DFRT_FINISHED);
  dfrt_msg_release(end);
}

static bool begin_merging(dfrt_cross_join* cross_join) {
  dfrt_stage* stage = cross_join->stage;
  const dflow_msg* oldest = NULL;
  for (uint32_t index = 0; index < stage->input_count; index++) {
    const dflow_msg* head = dfrt_list_first(&cross_join->sides[index].edge.queue);
    if (head == NULL || (oldest != NULL && oldest->txn->sequence <= head->txn->sequence)) continue;
    oldest = head;
    cross_join->merging = index;
  }
  if (oldest == NULL || !dfrt_domain_has_room(&stage->own_domain)) return false;
  if (is_empty_marker(oldest)) {
    discard(dfrt_edge_pop(stage->flow, &cross_join->sides[cross_join->merging].edge));
    return true;
  }
  dfrt_txn** parents = dfrt_need(stage->flow, malloc(sizeof *parents));
  if (parents == NULL) return false;
  *parents = oldest->txn;
  dfrt_txn* child = create_child(stage, parents, 1, oldest);
  if (child == NULL) return false;
  oldest->txn->holds++;
  dfrt_domain_open(child);
  for (uint32_t index = 0; index < stage->input_count; index++) {
    if (index == cross_join->merging) continue;
    stage->own_domain.streams[index].has_ended = true;
    dfrt_stream_send_marks(stage->flow, &stage->own_domain.streams[index], DFRT_MARK_END, 0, child);
  }
  return true;
}

// A transaction's messages go through as they come. Those of other inputs wait for its end.
static bool merge_once(dfrt_cross_join* cross_join) {
  dfrt_flow* flow = cross_join->stage->flow;
  dfrt_domain* domain = &cross_join->stage->own_domain;
  if (domain->entering == NULL) return begin_merging(cross_join);
  dfrt_edge* edge = &cross_join->sides[cross_join->merging].edge;
  for (uint32_t other = 0; edge->queue.count == 0 && other < cross_join->stage->input_count; other++) {
    if (!dfrt_is_stalled_behind(edge, &cross_join->sides[other].edge)) continue;
    // The rest of it cannot come until that input is read, so it goes on in a transaction of its own.
    dfrt_domain_seal(domain);
    return true;
  }
  if (edge->queue.count == 0 || !dfrt_stream_has_room(flow, &domain->streams[cross_join->merging]))
    return false;
  dflow_msg* msg = dfrt_edge_pop(flow, edge);
  const bool is_end = msg->marks & DFRT_MARK_END;
  // The child has its own hold.
  if (is_end) dfrt_txn_release_hold(msg->txn, DFRT_FINISHED);
  dfrt_domain_send(domain, cross_join->merging, msg);
  if (is_end) dfrt_domain_seal(domain);
  return true;
}

static uint64_t id_of(const dflow_msg* msg) {
  return msg->marks & DFRT_MARK_EMPTY ? msg->txn->meta.trans_id : msg->meta.trans_id;
}

static set** bucket_of(const dfrt_cross_join* cross_join, uint64_t trans_id) {
  return &cross_join->buckets[(trans_id * 0x9E3779B97F4A7C15u) >> (64 - cross_join->bucket_bits)];
}

// Without the memory for it, look-ups only get slower.
static void grow_buckets(dfrt_cross_join* cross_join) {
  set** buckets = calloc((size_t)2 << cross_join->bucket_bits, sizeof *buckets);
  if (buckets == NULL) return;
  free(cross_join->buckets);
  cross_join->buckets = buckets;
  cross_join->bucket_bits++;
  for (set* each = (set*)cross_join->sets.tail; each != NULL; each = (set*)each->link.previous) {
    each->next_in_bucket = *bucket_of(cross_join, each->trans_id);
    *bucket_of(cross_join, each->trans_id) = each;
  }
}

// The link to the oldest set of that id that lacks this input, or to the end of its bucket. Ids may repeat.
static set** find_set(dfrt_cross_join* cross_join, uint64_t trans_id, uint32_t input) {
  set** link = bucket_of(cross_join, trans_id);
  while (*link != NULL &&
         ((*link)->trans_id != trans_id || (input != UINT32_MAX && (*link)->parts[input] != NULL))) {
    link = &(*link)->next_in_bucket;
  }
  return link;
}

static void unlink_set(dfrt_cross_join* cross_join, set* gone) {
  set** link = find_set(cross_join, gone->trans_id, UINT32_MAX);
  while (*link != gone) link = &(*link)->next_in_bucket;
  *link = gone->next_in_bucket;
  dfrt_list_remove(&cross_join->sets, gone);
  for (uint32_t index = 0; index < cross_join->stage->input_count; index++) {
    cross_join->sides[index].cached -= gone->parts[index] != NULL;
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
  dflow_msg* none = dfrt_need(stage->flow, dfrt_msg_create(stage->flow->pool, DFLOW_MSG_NONE));
  if (none == NULL) return;
  dfrt_msg_inherit(none, &lead->meta, lead->extras);
  none->marks = DFRT_MARK_END;
  none->output = input;
  dfrt_list_append(&partial->messages, none);
}

// Makes the set a transaction, with what it has; or drops it, if what it lacks cannot be None.
static void release_set(dfrt_cross_join* cross_join, set* done, bool is_late) {
  dfrt_stage* stage = cross_join->stage;
  const dfrt_node_desc* desc = stage->replicas->desc;
  unlink_set(cross_join, done);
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
  stage->replicas->dropped += is_dropped;
  if (is_dropped) {
    for (uint32_t index = 0; index < stage->input_count; index++) {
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

static uint32_t first_awaited(const dfrt_cross_join* cross_join, const set* partial) {
  for (uint32_t index = 0; index < cross_join->stage->input_count; index++) {
    if (partial->parts[index] == NULL && !cross_join->sides[index].has_ended) return index;
  }
  return UINT32_MAX;
}

uint32_t dfrt_cross_join_missing(const dfrt_cross_join* cross_join) {
  if (cross_join->stage->own_domain.entering != NULL) return cross_join->merging;
  return cross_join->sets.count > 0 ? first_awaited(cross_join, dfrt_list_first(&cross_join->sets))
                                    : UINT32_MAX;
}

bool dfrt_cross_join_oldest(const dfrt_cross_join* cross_join, uint64_t* trans_id) {
  const set* oldest = dfrt_list_first(&cross_join->sets);
  if (oldest != NULL) *trans_id = oldest->trans_id;
  return oldest != NULL;
}

static set* add_set(dfrt_cross_join* cross_join, set** link, uint64_t trans_id) {
  dfrt_stage* stage = cross_join->stage;
  const dfrt_node_desc* desc = stage->replicas->desc;
  set* added = calloc(1, sizeof *added);
  if (added == NULL || (added->parts = calloc(stage->input_count, sizeof *added->parts)) == NULL) {
    free(added);
    return dfrt_need(stage->flow, NULL);
  }
  added->trans_id = trans_id;
  added->deadline = desc->align_max_cache > 0 ? dfrt_deadline_in(desc->align_timeout) : DFRT_NEVER;
  dfrt_list_append(&cross_join->sets, added);
  return *link = added;
}

static void read_side(dfrt_cross_join* cross_join, uint32_t input) {
  side* from = &cross_join->sides[input];
  dflow_msg* msg = dfrt_edge_pop(cross_join->stage->flow, &from->edge);
  if (from->arriving.count == 0 && is_empty_marker(msg)) {
    discard(msg);
    return;
  }
  msg->output = input;
  dfrt_list_append(&from->arriving, msg);
  if (!(msg->marks & DFRT_MARK_END)) return;

  const uint64_t trans_id = id_of(dfrt_list_first(&from->arriving));
  if (cross_join->sets.count >> cross_join->bucket_bits != 0) grow_buckets(cross_join);
  set** link = find_set(cross_join, trans_id, input);
  set* target = *link != NULL ? *link : add_set(cross_join, link, trans_id);
  if (target == NULL) return;
  target->parts[input] = msg->txn;
  from->cached++;
  while (from->arriving.count > 0) dfrt_list_append(&target->messages, dfrt_list_pop(&from->arriving));
  if (first_awaited(cross_join, target) == UINT32_MAX) release_set(cross_join, target, false);
}

// A caller may well push all of one input before the other. A source has no such excuse.
static uint64_t cache_limit(const dfrt_cross_join* cross_join, const side* from) {
  const dfrt_stage* stage = cross_join->stage;
  const dfrt_domain* domain = from->edge.stream->domain;
  if (stage->replicas->desc->align_max_cache > 0) return stage->replicas->desc->align_max_cache;
  const bool is_source = domain->origin != NULL && domain->origin->kind == DFRT_SOURCE;
  return is_source || stage->desc->queue_depth > DFRT_JOIN_CACHE ? stage->desc->queue_depth : DFRT_JOIN_CACHE;
}

static bool may_read(dfrt_cross_join* cross_join, uint32_t input) {
  const side* from = &cross_join->sides[input];
  const dflow_msg* head = dfrt_list_first(&from->edge.queue);
  return from->cached < cache_limit(cross_join, from) || from->arriving.count > 0 || is_empty_marker(head) ||
         *find_set(cross_join, id_of(head), input) != NULL;
}

// Whether to keep holding this input back would be to wait for ever: every other one is full of ids that the
// rest lack, or has ended; or one of them is made from what this one's sender has yet to send.
static bool is_only_way_on(const dfrt_cross_join* cross_join, uint32_t blocked) {
  bool could_get_more = false;
  for (const side* other = cross_join->sides; other < cross_join->sides + cross_join->stage->input_count;
       other++) {
    if (other->edge.queue.count > 0 || other->has_ended) continue;
    if (dfrt_is_stalled_behind(&other->edge, &cross_join->sides[blocked].edge)) return true;
    could_get_more = true;
  }
  return !could_get_more;
}

// Of the inputs that have a message, the least filled is read first: it is the likeliest to complete a set.
static bool read_least_filled(dfrt_cross_join* cross_join) {
  uint32_t chosen = UINT32_MAX, blocked = UINT32_MAX;
  for (uint32_t index = 0; index < cross_join->stage->input_count; index++) {
    const side* from = &cross_join->sides[index];
    if (from->edge.queue.count == 0) continue;
    if (!may_read(cross_join, index)) {
      blocked = index;
    } else if (chosen == UINT32_MAX || from->cached < cross_join->sides[chosen].cached) {
      chosen = index;
    }
  }
  if (chosen == UINT32_MAX && blocked != UINT32_MAX) {
    if (cross_join->stage->replicas->desc->align_max_cache > 0) {
      set* oldest = dfrt_list_first(&cross_join->sets);
      while (oldest->parts[blocked] == NULL) oldest = (set*)oldest->link.next;
      release_set(cross_join, oldest, true);
      return true;
    }
    if (is_only_way_on(cross_join, blocked)) chosen = blocked;
  }
  if (chosen != UINT32_MAX) read_side(cross_join, chosen);
  return chosen != UINT32_MAX;
}

static bool join_once(dfrt_cross_join* cross_join) {
  dfrt_flow* flow = cross_join->stage->flow;
  if (cross_join->stage->own_domain.waiting.count > 0) return false;
  if (read_least_filled(cross_join)) return true;
  set* oldest = dfrt_list_first(&cross_join->sets);
  if (oldest == NULL) return false;
  if (oldest->deadline > flow->timers.clock) {
    dfrt_stage_wake_by(cross_join->stage, oldest->deadline);
    return false;
  }
  release_set(cross_join, oldest, true);
  return true;
}

static bool note_ended_inputs(dfrt_cross_join* cross_join) {
  dfrt_stage* stage = cross_join->stage;
  bool has_news = false, have_all_ended = true;
  for (side* from = cross_join->sides; from < cross_join->sides + stage->input_count; from++) {
    if (!from->has_ended && dfrt_edge_has_ended(&from->edge)) has_news = from->has_ended = true;
    have_all_ended &= from->has_ended;
  }
  stage->own_domain.is_exhausted = have_all_ended;
  for (set *each = dfrt_list_first(&cross_join->sets), *next; has_news && each != NULL; each = next) {
    next = (set*)each->link.next;
    if (first_awaited(cross_join, each) == UINT32_MAX) release_set(cross_join, each, false);
  }
  return has_news;
}

bool dfrt_cross_join_advance(dfrt_cross_join* cross_join) {
  const dfrt_flow* flow = cross_join->stage->flow;
  bool (*const once)(dfrt_cross_join*) = cross_join->stage->kind == DFRT_MERGE ? merge_once : join_once;
  bool has_moved = false;
  while (!flow->is_stopping && once(cross_join)) has_moved = true;
  has_moved |= note_ended_inputs(cross_join);
  if (has_moved) dfrt_stage_note_activity(cross_join->stage);
  return has_moved;
}

void dfrt_cross_join_clear(dfrt_cross_join* cross_join) {
  for (side* from = cross_join->sides; from < cross_join->sides + cross_join->stage->input_count; from++) {
    dfrt_edge_clear(&from->edge);
    dfrt_msg_release_all(&from->arriving);
  }
  for (set* each; (each = dfrt_list_first(&cross_join->sets)) != NULL;) {
    unlink_set(cross_join, each);
    dfrt_msg_release_all(&each->messages);
    free(each->parts);
    free(each);
  }
}

void dfrt_cross_join_free(dfrt_cross_join* cross_join) {
  if (cross_join != NULL) free(cross_join->buckets);
  free(cross_join);
}
