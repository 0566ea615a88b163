// Where domains meet. A cross-domain join reads a stage's inputs and makes transactions of a new domain from
// them, so the stage and everything below it see one domain, as anywhere else.
//
// For a merge, each transaction that arrives becomes one. For a join, those of one trans_id together do. A
// new transaction holds the ones that it was made from, which finish, or fail, with it.
#include "flow/internal.h"

typedef struct set set;

// One transaction's messages on one input.
typedef struct part {
  dfrt_link link;         // among its input's parts, oldest first
  dfrt_link stream_link;  // in its partition's `unmatched`, while it is in a set and can be cancelled
  bool is_cancellable;
  dfrt_txn* txn;
  set* set;  // NULL until its end has come
  dfrt_list messages;
} part;

// The groups of one stream_id; or all of them, at a join that pairs across streams.
typedef struct shelf {
  dfrt_entry entry;
  dfrt_map groups;
} shelf;

// The sets of one trans_id. Ids may repeat, and then the nth part of each input goes in the nth set.
typedef struct group {
  dfrt_entry entry;
  shelf* shelf;
  dfrt_list sets;
  set* lacking[];  // by input, the first set that lacks it
} group;

struct set {
  dfrt_link link;  // among the join's sets, oldest first
  dfrt_link group_link;
  group* group;
  int64_t deadline;
  part* parts[];  // by input
};

typedef struct side {
  dfrt_list parts;
  dfrt_list arriving;
  bool has_ended;
} side;

struct dfrt_cross_join {
  dfrt_list sets;
  dfrt_map shelves;  // by stream_id
  shelf common;      // is used in their place, unless the join pairs within streams
  side sides[];
};

bool dfrt_cross_join_create(dfrt_stage* stage) {
  const size_t count = stage->input_count;
  stage->cross_join =
      calloc(1, sizeof(dfrt_cross_join) + count * (sizeof(side) + sizeof(dfrt_edge) + sizeof(dfrt_stream)));
  if (dfrt_need(stage->flow, stage->cross_join) == NULL) return false;
  stage->inlets = (dfrt_edge*)(stage->cross_join->sides + count);
  stage->own_domain.streams = (dfrt_stream*)(stage->inlets + count);
  return true;
}

// Returns a transaction like the lead's, with room for this many parents.
static dfrt_txn* create_child(dfrt_stage* stage, const dflow_msg* lead, uint32_t parent_count) {
  dfrt_txn* child = dfrt_txn_create(&stage->own_domain);
  if (child == NULL) return NULL;
  child->parents = dfrt_need(stage->flow, malloc(parent_count * sizeof *child->parents));
  if (child->parents == NULL || !dfrt_partition_join(child, (int64_t)lead->txn->partition->entry.key)) {
    dfrt_txn_abort(child);
    return NULL;
  }
  const bool has_data = !(lead->marks & DFRT_MARK_EMPTY);
  child->has_trans_id = true;
  child->meta = has_data ? lead->meta : lead->txn->meta;
  child->meta.data_label = child->meta.route_label = 0;
  child->extras = dfrt_buffer_retain(has_data ? lead->extras : lead->txn->extras);
  child->context = dfrt_buffer_retain(lead->txn->context);
  return child;
}

// Gives the child a hold on the parent.
static void adopt(dfrt_txn* child, dfrt_txn* parent) {
  child->parents[child->parent_count++] = parent;
  child->flush_flags |= parent->flush_flags;
}

// ---- Merging

static dfrt_txn* begin_merging(dfrt_stage* stage, const dfrt_edge* inlet, const dflow_msg* first) {
  dfrt_txn* parent = first->txn;
  dfrt_txn* child = create_child(stage, first, 1);
  if (child == NULL) return NULL;
  adopt(child, parent);
  parent->holds++;
  parent->place_holds += parent->place_holds > 0;
  child->is_merged = true;
  child->is_blank = parent->is_blank && (first->marks & DFRT_MARK_EMPTY);
  dfrt_activation* activation = dfrt_txn_open(child) ? dfrt_activate(stage, child) : NULL;
  if (activation == NULL) return NULL;
  for (uint32_t input = 0; input < stage->input_count; input++)
    activation->ports[input].has_ended = input != inlet->index;
  dfrt_back_up_flags(child);
  return child;
}

// A transaction's messages go through as they come.
static void merge(dfrt_stage* stage, const dfrt_edge* inlet, dflow_msg* msg) {
  dfrt_txn* parent = msg->txn;
  void** child = &parent->slots[inlet->slot];
  if (*child == NULL && (*child = begin_merging(stage, inlet, msg)) == NULL) {
    dfrt_msg_release(msg);
    return;
  }
  const bool is_end = msg->marks & DFRT_MARK_END;
  dfrt_stream_send(&stage->own_domain.streams[inlet->index], msg, *child);
  if (!is_end) return;
  dfrt_txn_end_once(*child);
  dfrt_txn_end_once(parent);
  *child = NULL;
}

// ---- Matching by id

static bool fills_gaps(const dfrt_stage* stage) {
  return stage->node->align_max_cache > 0 && !stage->node->align_drops;
}

static bool is_required(const dfrt_stage* stage, uint32_t input) {
  return !stage->inputs[input].is_optional && !fills_gaps(stage);
}

// The first input that the set is still waiting for. If one that it needs has ended, it waits for none.
static uint32_t first_awaited(const dfrt_stage* stage, const set* partial) {
  uint32_t awaited = DFRT_NO_INPUT;
  for (uint32_t input = stage->input_count; input-- > 0;) {
    if (partial->parts[input] != NULL) continue;
    if (!stage->cross_join->sides[input].has_ended) {
      awaited = input;
    } else if (is_required(stage, input)) {
      return DFRT_NO_INPUT;
    }
  }
  return awaited;
}

uint32_t dfrt_cross_join_missing(const dfrt_stage* stage, uint64_t* trans_id) {
  const set* oldest = dfrt_list_first(&stage->cross_join->sets);
  if (oldest == NULL) return DFRT_NO_INPUT;
  *trans_id = oldest->group->entry.key;
  return first_awaited(stage, oldest);
}

static set* next_in_group(const set* each) {
  return each->group_link.next != NULL ? DFRT_CONTAINER(set, group_link, each->group_link.next) : NULL;
}

static void unlist(part* each) {
  dfrt_list_remove(&each->txn->partition->unmatched, &each->stream_link);
  each->is_cancellable = false;
}

static void free_group(dfrt_cross_join* join, group* empty) {
  shelf* home = empty->shelf;
  dfrt_map_delete(&home->groups, empty);
  if (home == &join->common || home->groups.count > 0) return;
  dfrt_map_clear(&home->groups);
  dfrt_map_delete(&join->shelves, home);
}

static void free_set(dfrt_stage* stage, set* gone) {
  dfrt_cross_join* join = stage->cross_join;
  for (uint32_t input = 0; input < stage->input_count; input++) {
    if (gone->group->lacking[input] == gone) gone->group->lacking[input] = next_in_group(gone);
    part* each = gone->parts[input];
    if (each == NULL) continue;
    dfrt_list_remove(&join->sides[input].parts, each);
    stage->inlets[input].unmatched--;
    dfrt_discard_all(stage->flow, &each->messages);
    free(each);
  }
  dfrt_list_remove(&join->sets, gone);
  dfrt_list_remove(&gone->group->sets, &gone->group_link);
  if (gone->group->sets.count == 0) free_group(join, gone->group);
  free(gone);
}

static const dflow_msg* first_with_data(const part* each) {
  DFRT_EACH(dflow_msg, msg, &each->messages) {
    if (!(msg->marks & DFRT_MARK_EMPTY)) return msg;
  }
  return NULL;
}

// The first message with data of the first input that has any; failing that, any message.
static const dflow_msg* lead_of(const dfrt_stage* stage, const set* done) {
  const dflow_msg* lead = NULL;
  for (uint32_t input = 0; input < stage->input_count; input++) {
    if (done->parts[input] == NULL) continue;
    const dflow_msg* msg = first_with_data(done->parts[input]);
    if (msg != NULL) return msg;
    if (lead == NULL) lead = dfrt_list_first(&done->parts[input]->messages);
  }
  return lead;
}

static void add_none(dfrt_txn* child, const dflow_msg* lead, uint32_t input) {
  dflow_msg* none = dfrt_need(child->flow, dfrt_msg_create(child->flow->pool, DFLOW_MSG_NONE));
  if (none == NULL) return;
  dfrt_msg_inherit(none, &lead->meta, lead->extras);
  none->marks = DFRT_MARK_END;
  none->output = input;
  dfrt_list_append(&child->messages, none);
}

static void drop_set(dfrt_stage* stage, set* done, const dflow_msg* lead) {
  const bool has_data = !(lead->marks & DFRT_MARK_EMPTY);
  stage->dropped += has_data;
  for (uint32_t input = 0; input < stage->input_count; input++) {
    dfrt_txn* parent = done->parts[input] != NULL ? done->parts[input]->txn : NULL;
    if (parent == NULL) continue;
    if (dfrt_needs_flags(&stage->own_domain, parent->flush_flags) && !stage->own_domain.is_exhausted)
      dfrt_send_flush_marker(&stage->own_domain, (int64_t)parent->partition->entry.key, parent->flush_flags);
    dfrt_txn_release_hold(parent, has_data ? DFRT_DROPPED : DFRT_FINISHED);
  }
}

static void admit_set(dfrt_stage* stage, set* done, const dflow_msg* lead) {
  dfrt_txn* child = create_child(stage, lead, stage->input_count);
  if (child == NULL) return;
  const bool has_data = !(lead->marks & DFRT_MARK_EMPTY);
  // A set that cannot give a call is only a gap, so a gather below gives nothing for it.
  child->is_blank = !has_data;
  for (uint32_t input = 0; input < stage->input_count; input++) {
    part* each = done->parts[input];
    if (each == NULL) {
      if (has_data && fills_gaps(stage)) add_none(child, lead, input);
      continue;
    }
    adopt(child, each->txn);
    child->is_blank |= is_required(stage, input) && first_with_data(each) == NULL;
    while (each->messages.count > 0)
      dfrt_list_append(&child->messages, dfrt_unbuffer(stage->flow, dfrt_list_pop(&each->messages)));
  }
  dfrt_txn_admit(child);
}

// Makes the set a transaction, with what it has; or drops it, if what it lacks cannot be None.
static void release_set(dfrt_stage* stage, set* done, bool is_late) {
  const dflow_msg* lead = lead_of(stage, done);
  for (uint32_t input = 0; input < stage->input_count; input++) {
    if (done->parts[input] != NULL && done->parts[input]->is_cancellable) unlist(done->parts[input]);
  }
  bool is_dropped = stage->own_domain.is_exhausted;
  for (uint32_t input = 0; input < stage->input_count && !(lead->marks & DFRT_MARK_EMPTY); input++)
    is_dropped |=
        done->parts[input] == NULL && !fills_gaps(stage) && (is_late || !stage->inputs[input].is_optional);
  (is_dropped ? drop_set : admit_set)(stage, done, lead);
  free_set(stage, done);
  dfrt_stage_set_activity(stage, DFRT_WORKS, dfrt_flow_now(stage->flow));
}

// Take join(frame, track(frame)), where `track` is a Queue function and `frame` merges two cameras. Each
// camera has a frame 1, and the two need not reach both inputs, nor in one order. So if all the inputs have
// their ids from one domain whose streams may each count for themselves, the stream is part of the id.
static bool pairs_within_streams(const dfrt_stage* stage) {
  const dfrt_domain* root = stage->own_domain.id_root;
  return root->origin != NULL ? root->origin->kind == DFRT_MERGE : stage->flow->order != DFRT_ORDER_RUN;
}

static void* find_or_add(dfrt_flow* flow, dfrt_map* map, uint64_t key, size_t size) {
  void* found = dfrt_map_find(map, key);
  return found != NULL ? found : dfrt_need(flow, dfrt_map_add(map, key, size));
}

// The oldest set of this id that lacks the input, which may be a new one.
static set* set_for(dfrt_stage* stage, const dflow_meta* meta, uint32_t input) {
  dfrt_cross_join* join = stage->cross_join;
  const size_t pointers = stage->input_count * sizeof(void*);
  shelf* home = pairs_within_streams(stage)
                    ? find_or_add(stage->flow, &join->shelves, (uint64_t)meta->stream_id, sizeof *home)
                    : &join->common;
  group* same =
      home != NULL ? find_or_add(stage->flow, &home->groups, meta->trans_id, sizeof *same + pointers) : NULL;
  if (same == NULL) return NULL;
  same->shelf = home;
  if (same->lacking[input] != NULL) return same->lacking[input];
  set* added = dfrt_need(stage->flow, calloc(1, sizeof *added + pointers));
  if (added == NULL) return NULL;
  added->group = same;
  added->deadline =
      stage->node->align_max_cache > 0 ? dfrt_deadline_in(stage->node->align_timeout) : DFRT_NEVER;
  dfrt_list_append(&join->sets, added);
  dfrt_list_append(&same->sets, &added->group_link);
  for (uint32_t each = 0; each < stage->input_count; each++) {
    if (same->lacking[each] == NULL) same->lacking[each] = added;
  }
  return added;
}

static void match(dfrt_stage* stage, dfrt_edge* inlet, part* whole) {
  const dflow_msg* first = dfrt_list_first(&whole->messages);
  side* from = &stage->cross_join->sides[inlet->index];
  set* target =
      set_for(stage, first->marks & DFRT_MARK_EMPTY ? &whole->txn->meta : &first->meta, inlet->index);
  if (target == NULL) return;
  target->group->lacking[inlet->index] = next_in_group(target);
  target->parts[inlet->index] = whole;
  whole->set = target;
  dfrt_list_remove(&from->arriving, whole);
  dfrt_list_append(&from->parts, whole);
  inlet->unmatched++;
  whole->txn->holds++;
  if ((whole->is_cancellable = !whole->txn->is_blank && first_with_data(whole) != NULL))
    dfrt_list_append(&whole->txn->partition->unmatched, &whole->stream_link);
  dfrt_txn_end_once(whole->txn);
  if (first_awaited(stage, target) == DFRT_NO_INPUT) {
    release_set(stage, target, false);
  } else if (inlet->may_give_up && from->parts.count > stage->node->align_max_cache) {
    release_set(stage, ((part*)dfrt_list_first(&from->parts))->set, true);
  }
}

static void collect(dfrt_stage* stage, dfrt_edge* inlet, dflow_msg* msg) {
  dfrt_txn* txn = msg->txn;
  part* arriving = txn->slots[inlet->slot];
  if (arriving == NULL) {
    if ((arriving = txn->slots[inlet->slot] = dfrt_need(stage->flow, calloc(1, sizeof *arriving))) == NULL) {
      dfrt_msg_release(msg);
      return;
    }
    arriving->txn = txn;
    dfrt_list_append(&stage->cross_join->sides[inlet->index].arriving, arriving);
  }
  msg->output = inlet->index;
  dfrt_list_append(&arriving->messages, msg);
  const bool is_beyond_bound = inlet->allowance > 0 || arriving->messages.count > inlet->capacity;
  if (is_beyond_bound && !dfrt_buffer_message(stage->flow, msg)) dfrt_fail_for_cycle(inlet);
  if (msg->marks & DFRT_MARK_END) match(stage, inlet, arriving);
}

uint64_t dfrt_cancel_unmatched(dfrt_partition* partition) {
  dfrt_flow* flow = partition->domain->flow;
  uint64_t count = 0;
  while (partition->unmatched.count > 0 && !flow->is_stopping) {
    part* each = DFRT_CONTAINER(part, stream_link, partition->unmatched.head);
    unlist(each);
    // A gap keeps its place in the set, so that its partners need not wait for ever.
    dflow_msg* gap = dfrt_need(flow, dfrt_msg_create(flow->pool, DFLOW_MSG_NONE));
    if (gap == NULL) break;
    gap->marks = DFRT_MARK_EMPTY | DFRT_MARK_END | DFRT_MARK_FAILED;
    gap->txn = each->txn;
    gap->output = ((dflow_msg*)dfrt_list_first(&each->messages))->output;
    dfrt_discard_all(flow, &each->messages);
    dfrt_list_append(&each->messages, gap);
    count += dfrt_txn_cancel(each->txn);
  }
  return count;
}

static void give_up_late_sets(dfrt_stage* stage) {
  dfrt_timers* timers = &stage->flow->timers;
  set* oldest;
  while ((oldest = dfrt_list_first(&stage->cross_join->sets)) != NULL && oldest->deadline <= timers->clock)
    release_set(stage, oldest, true);
  if (oldest != NULL) dfrt_stage_wake_by(stage, oldest->deadline);
}

static void note_ended_inputs(dfrt_stage* stage) {
  dfrt_cross_join* join = stage->cross_join;
  bool has_news = false, have_all_ended = true, is_in_vain = false;
  for (uint32_t input = 0; input < stage->input_count; input++) {
    side* from = &join->sides[input];
    if (!from->has_ended && dfrt_inlet_has_ended(&stage->inlets[input])) has_news = from->has_ended = true;
  }
  for (set *each = dfrt_list_first(&join->sets), *next; has_news && each != NULL; each = next) {
    next = (set*)each->link.next;
    if (first_awaited(stage, each) == DFRT_NO_INPUT) release_set(stage, each, false);
  }
  for (uint32_t input = 0; input < stage->input_count; input++) {
    const side* from = &join->sides[input];
    have_all_ended &= from->has_ended;
    // Once a needed input has nothing left to match, the join will never give anything again.
    is_in_vain |=
        stage->kind != DFRT_MERGE && from->has_ended && from->parts.count == 0 && is_required(stage, input);
  }
  if (stage->own_domain.is_exhausted || !(have_all_ended || is_in_vain)) return;
  stage->own_domain.is_exhausted = true;
  dfrt_mark_domain(&stage->own_domain);
}

void dfrt_cross_join_advance(dfrt_stage* stage) {
  for (dfrt_edge* inlet = stage->inlets; inlet < stage->inlets + stage->input_count; inlet++) {
    for (dflow_msg* msg; !stage->flow->is_stopping && (msg = dfrt_list_pop(&inlet->queue)) != NULL;) {
      dfrt_txn* txn = msg->txn;
      if (txn->is_flush_marker && (msg->marks & DFRT_MARK_EMPTY) && (msg->marks & DFRT_MARK_END) &&
          txn->slots[inlet->slot] == NULL) {
        dfrt_msg_release(msg);
        dfrt_txn_end_once(txn);
      } else if (stage->kind == DFRT_MERGE) {
        merge(stage, inlet, msg);
      } else {
        collect(stage, inlet, msg);
      }
    }
  }
  if (stage->node->align_max_cache > 0) give_up_late_sets(stage);
  note_ended_inputs(stage);
  for (uint32_t input = 0; input < stage->input_count; input++) dfrt_edge_update(&stage->inlets[input]);
}

void dfrt_cross_join_clear(dfrt_stage* stage) {
  dfrt_cross_join* join = stage->cross_join;
  while (join->sets.count > 0) free_set(stage, dfrt_list_first(&join->sets));
  dfrt_map_clear(&join->common.groups);
  dfrt_map_clear(&join->shelves);
  for (uint32_t input = 0; input < stage->input_count; input++) {
    dfrt_discard_all(stage->flow, &stage->inlets[input].queue);
    for (part* each; (each = dfrt_list_pop(&join->sides[input].arriving)) != NULL; free(each))
      dfrt_discard_all(stage->flow, &each->messages);
  }
}
