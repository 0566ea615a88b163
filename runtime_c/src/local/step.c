#include "local/step.h"

#include "local/concurrent.h"
#include "local/dispatch.h"
#include "local/inline_call.h"
#include "local/life_cycle.h"
#include "local/origin.h"
#include "local/processor.h"

void dfrt_step(dfrt_worker* worker, dfrt_processor* processor) {
  dfrt_flow* flow = processor->replica->flow;
  processor->replica->worker = worker;
  if (processor->replica->is_pipelined || processor->replica->is_stepping) {
    processor->replica->backend->step(processor->replica, worker);
  } else if (processor->replica->desc->has_loop) {
    dfrt_concurrent_step(processor, worker);
  } else if (dfrt_is_origin(processor->stage)) {
    dfrt_origin_step(processor, worker);
    processor->sequence_at_step = flow->last_sequence;
    if (processor->stage->inline_reader != NULL) processor = dfrt_call_inline(processor, worker);
  } else if (processor->stage->calls_inline && processor->task == NULL) {
    processor = dfrt_call_inline(processor, worker);
  } else {
    dfrt_processor_step(processor, worker);
  }
  dfrt_processor_rest(processor);
  dfrt_advance(flow);

  dfrt_replica* replica = processor->replica;
  replica->worker = NULL;
  dfrt_schedule_after_step(replica);
  if (!flow->is_halted) return;
  dfrt_replica_retire(replica);
  if (replica->own_worker_count > 1) dfrt_wake_all_workers(replica->scheduler);
}

bool dfrt_replica_step(dfrt_runnable* runnable, dfrt_worker* worker) {
  const dfrt_replica* replica = (dfrt_replica*)runnable;
  dfrt_processor* processor = replica->worker == NULL && !replica->flow->is_stopping
                                  ? dfrt_replica_next_processor(replica, worker)
                                  : NULL;
  if (processor != NULL) dfrt_step(worker, processor);
  return processor != NULL;
}
