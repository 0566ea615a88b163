// Short cuts for the commonest case: a transaction's only message at a simple stage that is otherwise idle.
// Each leaves the flow as queueing the message, cutting its task and publishing that would have.
#pragma once

#include "flow/internal.h"

static inline bool dfrt_would_begin_at_once(const dfrt_stage* reader, const dfrt_txn* txn) {
  return reader->ready.count + reader->passing.count + reader->waiting_count + reader->running.count == 0 &&
         txn->slots[reader->slot] == NULL && !txn->is_cancelled && reader->gate == DFRT_OPEN_GATE &&
         dfrt_has_passed(reader, dfrt_predecessor(txn)) && dfrt_own_obstacle(reader, txn) == NULL &&
         dfrt_shared_obstacle(reader) == NULL;
}

static inline void dfrt_begin_with(dfrt_stage* reader, dfrt_task* task, dflow_msg* msg) {
  task->lead = task->arguments[0] = msg;
  task->serial = ++reader->last_serial;
  reader->last_sequence = dfrt_larger(reader->last_sequence, task->txn->sequence);
  dfrt_gauge_of(&reader->inputs->edge, task->txn)->tasks++;
  dfrt_edge_count(&reader->inputs->edge, 1);
}

// If the edge's reader would make the message its next task at once, does so, and returns true.
static inline bool dfrt_hand_over(dfrt_edge* edge, dflow_msg* msg) {
  dfrt_stage* reader = edge->reader;
  dfrt_txn* txn = msg->txn;
  // A chain opens only while it has no task, and until then its head lets one message in at a time.
  if (!reader->is_simple || msg->marks != DFRT_MARK_END || msg->hop != NULL || reader->follower != NULL ||
      !dfrt_would_begin_at_once(reader, txn))
    return false;
  dfrt_activation* activation = dfrt_activate(reader, txn);
  dfrt_task* task = activation != NULL ? dfrt_task_create(reader) : NULL;
  if (task == NULL) return false;
  activation->has_turn = activation->has_begun = activation->is_cut = activation->ports->has_ended = true;
  activation->need = DFRT_ALL_CUT;
  activation->first_task = activation->last_task = task;
  task->activation = activation;
  task->txn = txn;
  txn->pins++;
  task->argument_count = 1;
  dfrt_begin_with(reader, task, msg);
  task->phase = DFRT_WAITING;
  DFRT_MOVE_TO(task, &reader->waiting);
  reader->waiting_count++;
  dfrt_wake_stage(reader);
  return true;
}
