// What relay.c and sprint.c share. All need the run's lock.
#ifndef DFRT_RELAY_H_
#define DFRT_RELAY_H_

#include "internal.h"

static inline bool dfrt_relay_may_begin(const dfrt_processor* processor) {
  const dfrt_stage* stage = processor->stage;
  return stage->tasks.count == 0 && stage->txn == NULL && !stage->is_gated && !processor->node->is_suspended;
}

// Whether a message that came now would be its next call.
static inline bool dfrt_relay_is_idle(const dfrt_processor* reader) {
  const dfrt_stage* stage = reader->stage;
  return stage->inputs->edge.queue.count + stage->held_count == 0 && reader->node->worker == NULL &&
         !reader->node->is_scheduled && dfrt_relay_may_begin(reader);
}

// Whether a source's next transaction would be admitted as it is, given an idle reader.
static inline bool dfrt_relay_may_admit(const dfrt_processor* source) {
  const dfrt_order* order = &source->stage->own_order;
  return !source->node->is_suspended && order->waiting.count == 0 && !order->has_dropped_seg &&
         !dfrt_outputs_hold_back(order);
}

static inline bool dfrt_has_simply_returned(const dfrt_task* task, int32_t status) {
  return (status | task->status | task->has_raised | (int32_t)task->node->fault.code) == 0;
}

// The one plain message that the call has given, or else NULL.
static inline dflow_msg* dfrt_only_output(const dfrt_task* task) {
  dflow_msg* msg = dfrt_list_first(task->staged);
  return task->staged->count == 1 && msg->marks == 0 ? msg : NULL;
}

// The same of a source, unless that may be its last.
static inline dflow_msg* dfrt_only_item(const dfrt_task* task) {
  dflow_msg* msg = dfrt_only_output(task);
  return msg != NULL && !(msg->own_meta & DFLOW_META_FLAGS) && !task->ends_source ? msg : NULL;
}

// Makes that message what the stage sends.
static inline dflow_msg* dfrt_take_output(dfrt_task* task, const dflow_meta* meta, dfrt_buffer* extras) {
  dflow_msg* msg = dfrt_list_first(task->staged);
  *task->staged = (dfrt_list){0};
  dfrt_msg_inherit(msg, meta, extras);
  msg->meta.data_label = 0;
  msg->marks = DFRT_MARK_END;
  return msg;
}

// All that the call itself reads.
static inline void dfrt_relay_aim(dfrt_task* task, const dfrt_processor* processor, dflow_msg* argument) {
  task->stage = processor->stage;
  task->node = processor->node;
  task->lead = task->arguments[0] = argument;
}

// NULL if the run has failed.
dfrt_task* dfrt_relay_create_task(dfrt_stage* stage);
// Makes it the processor's task, and the node the worker's.
void dfrt_relay_begin(dfrt_processor* processor, dfrt_worker* worker, dfrt_task* task);
// Admits a transaction of the source's, whose message is in no queue, and lets go of the source.
void dfrt_relay_admit(dfrt_processor* source, dfrt_txn* txn);

// sprint.c
typedef struct dfrt_sprint_end {
  dfrt_processor* processor;  // whose node the worker has; NULL if there was no sprint
  bool is_unconcluded;        // its call has returned this status, and nothing has been done about it
  int32_t status;
} dfrt_sprint_end;
dfrt_sprint_end dfrt_sprint(dfrt_processor* source, dfrt_worker* worker);

#endif  // DFRT_RELAY_H_
