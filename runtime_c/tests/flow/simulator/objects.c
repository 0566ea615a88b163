// The objects of the nodes that are per stream, as their replicas would keep them.
#include "simulator.h"

// Whether the node gets each transaction as the inputs or a source gave it.
static bool is_in_one_domain(const dfrt_stage* stage) {
  for (const dfrt_stage* each = stage->sessions->stages; each != NULL; each = each->next_of_node) {
    if (each->domain != stage->domain || each->window_level > 0) return false;
  }
  return true;
}

// Whether it is certain that `first` was not admitted after `second`, or would not have been.
static bool comes_first(const dfrt_txn* first, const dfrt_txn* second) {
  if (first->delivery != DFRT_PULLED || second->delivery == DFRT_PULLED)
    return first->meta.trans_id <= second->meta.trans_id;
  // A call may pass a push.
  return first->sequence != 0 && first->sequence < second->sequence;
}

// No EOS may have come between the object's first call and `next`, which is NULL for the end.
static void check_no_eos(const dfrt_stage* stage, int64_t stream_id, const dfrt_txn* next) {
  const object* own = &sim.objects[stage->desc->node][stream_id];
  EACH(origin, own->is_open && own->first != NULL && is_in_one_domain(stage) ? MAX_ORIGINS : 0) {
    EACH_REQUEST(each, origin) {
      const dfrt_txn* txn = each->txn;
      if (txn->domain == stage->domain && each->stream_id == stream_id && txn != next &&
          (txn->is_accepted || txn->delivery != DFRT_PULLED) && (txn->meta.flags & DFLOW_FLAG_EOS))
        EXPECT(!comes_first(own->first, txn) || (next != NULL && !comes_first(txn, next)));
    }
  }
}

void call_object(processor* self, const dfrt_task* task) {
  const dflow_meta* meta = &task->lead->meta;
  object* own = &sim.objects[self->stage->desc->node][meta->stream_id];
  EXPECT(!own->is_open || own->place == self->replica->place);
  self->object_before = *own;
  if (task->is_closer) {
    own->is_open = false;
    return;
  }
  check_no_eos(self->stage, meta->stream_id, task->txn);
  const bool is_request = task->txn->domain->is_counted && !task->txn->is_blank;
  if (!own->is_open) *own = (object){true, self->replica->place, is_request ? task->txn : NULL};
}

void undo_object_call(const processor* self, const dfrt_task* task) {
  sim.objects[self->stage->desc->node][task->lead->meta.stream_id] = self->object_before;
}

void forget_objects(dfrt_stage* stage) {
  dfrt_sessions_forget(stage);
  EACH(stream_id, STREAM_IDS) sim.objects[stage->desc->node][stream_id].is_open = false;
}

void check_objects(void) {
  DFRT_EACH_STAGE(stage, &sim.flow) {
    if (stage->sessions == NULL) continue;
    const bool idles = stage->node->idle_time >= 0;
    EXPECT(!idles || stage->sessions->by_stream.count == 0);
    EACH(stream_id, STREAM_IDS) {
      if (!sim.objects[stage->desc->node][stream_id].is_open) continue;
      EXPECT(!idles && dfrt_map_find(&stage->sessions->by_stream, stream_id) != NULL);
      check_no_eos(stage, stream_id, NULL);
    }
  }
}
