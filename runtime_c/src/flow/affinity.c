// An object may keep state between one transaction's calls, so they all go to one of its replicas. The first
// of them chooses it, by what each has to do then. Were replicas dealt out in turn, every nth transaction
// would wait for a slow or hung call while other replicas stood idle.
#include <string.h>

#include "flow/internal.h"

void dfrt_lay_out_affinities(dfrt_domain* domain) {
  const uint64_t visit = ++domain->flow->visit;
  DFRT_EACH_STAGE(first, domain->flow) {
    if (first->domain != domain || first->visit == visit || first->replica_count == 1 ||
        first->node->is_stateless)
      continue;
    for (dfrt_stage* stage = first; stage != NULL; stage = stage->next_of_node) {
      if (stage->domain != domain) continue;
      stage->visit = visit;
      stage->first_in_domain = first;
    }
    first->affinity_slot = domain->slot_count++;
  }
}

// Older work weighs more, since a replica that has kept it for long is the most likely to be stuck.
static uint64_t weight_of(const dfrt_task* task, const dfrt_txn* chooser) {
  return chooser->sequence > task->txn->sequence ? chooser->sequence - task->txn->sequence : 1;
}

// Adds the stage's running and waiting tasks to the backlogs of their replicas.
static void add_backlogs(const dfrt_stage* stage, const dfrt_txn* chooser, uint64_t* backlogs) {
  DFRT_EACH(dfrt_task, call, &stage->running) {
    DFRT_EACH_SERVED(task, call) {
      if (task->place != DFRT_ANY_PLACE) backlogs[task->place] += weight_of(task, chooser);
    }
  }
  for (uint32_t place = 0; stage->waiting_count > 0 && place < stage->replica_count; place++) {
    const dfrt_list* waiting = &stage->pinned[place];
    if (waiting->count > 0) backlogs[place] += waiting->count * weight_of(dfrt_list_first(waiting), chooser);
  }
}

uint32_t dfrt_least_backlog(const dfrt_stage* stage, const dfrt_txn* txn) {
  // Equals take turns, so that light loads are spread too.
  uint32_t best = (uint32_t)(txn->sequence % stage->replica_count);
  for (uint32_t turn = 1, start = best; turn < stage->replica_count; turn++) {
    const uint32_t place = (start + turn) % stage->replica_count;
    if (stage->backlogs[place] < stage->backlogs[best]) best = place;
  }
  return best;
}

uint32_t dfrt_affine_place(const dfrt_task* task) {
  const dfrt_stage* first = task->stage->first_in_domain;
  // The slot points to the chosen replica's entry in `backlogs`.
  void** chosen = &task->txn->slots[first->affinity_slot];
  if (*chosen == NULL) {
    memset(first->backlogs, 0, first->replica_count * sizeof *first->backlogs);
    for (const dfrt_stage* stage = first; stage != NULL; stage = stage->next_of_node)
      add_backlogs(stage, task->txn, first->backlogs);
    *chosen = &first->backlogs[dfrt_least_backlog(first, task->txn)];
  }
  return (uint32_t)((uint64_t*)*chosen - first->backlogs);
}
