// The state machine of one proc of one node, the same for every kind of UDF.
//
//   Init -> InitFlowFunc -> Ready -> PrepareInputData -> CallFlowFunc -> ScheduleFinish -> Ready
//
// From Ready, a pending exception leads to CallFlowFuncProcExp before any data. From ScheduleFinish, outputs
// that found a full queue lead to RepublishOutputData, until their readers have made room. Suspend stands in
// for Ready while the node discards its input. ProcError is final.
#include <inttypes.h>
#include <stdlib.h>

#include "internal.h"

static bool is_resting(const dfrt_processor* processor) {
  return processor->state == DFRT_READY || processor->state == DFRT_SUSPEND;
}

bool dfrt_processor_has_work(const dfrt_processor* processor) {
  if (is_resting(processor)) return processor->exceptions.count > 0 || !dfrt_aligner_is_starved(processor);
  // Between steps, only a pending call is left in this state.
  return processor->state == DFRT_CALL_FLOW_FUNC && processor->retry_at == DFRT_NEVER;
}

void dfrt_processor_rest(dfrt_processor* processor) {
  processor->state = processor->node->is_suspended ? DFRT_SUSPEND : DFRT_READY;
}

static void release_arguments(dfrt_processor* processor) {
  for (uint32_t index = 0; index < processor->input_count; index++) {
    dfrt_msg_release(processor->arguments[index]);
    processor->arguments[index] = NULL;
  }
  processor->lead = NULL;
}

static void discard_outputs(dfrt_processor* processor) {
  for (uint32_t index = 0; index < processor->desc->output_count; index++) {
    dfrt_msg_release_all(&processor->outputs[index].staged);
  }
}

static void free_exception(dfrt_run* run, dfrt_exception* exception) {
  dfrt_msg_release(exception->lead);
  free(exception);
  run->open_exceptions--;
}

void dfrt_processor_clear(dfrt_processor* processor) {
  release_arguments(processor);
  discard_outputs(processor);
  dfrt_aligner_reset(processor);
  while (processor->exceptions.count > 0) {
    free_exception(processor->node->run, dfrt_list_pop(&processor->exceptions));
  }
  if (processor->state != DFRT_PROC_ERROR) processor->state = DFRT_SCHEDULE_FINISH;
}

static void note_call_time(dflow_node* node, int64_t elapsed) {
  node->timed_calls++;
  node->timed_ns += elapsed;
  if (elapsed > (node->factory->is_python ? DFRT_SLOW_PYTHON_CALL_NS : DFRT_SLOW_CALL_NS)) {
    node->slow_credit = DFRT_SLOW_CREDIT;
  } else if (node->slow_credit > 0) {
    node->slow_credit--;
  }
}

static int32_t call_proc(dfrt_processor* processor, dfrt_worker* worker, uint32_t argument_count) {
  dflow_node* node = processor->node;
  const bool is_quick = node->slow_credit == 0;
  const bool is_timed = !is_quick || node->calls % DFRT_TIMED_CALL_INTERVAL == 0;
  const dflow_proc* proc = processor->proc;
  node->calls++;

  dfrt_worker_begin_call(worker, node, processor->lead, is_quick);
  const int64_t start = is_timed ? dfrt_now() : 0;
  const int32_t status = proc->call(node->self, proc->data, processor, processor->arguments, argument_count);
  const int64_t elapsed = is_timed ? dfrt_now() - start : 0;
  dfrt_worker_end_call(worker);

  if (is_timed) note_call_time(node, elapsed);
  return status;
}

static void broadcast_exception(dfrt_processor* raiser) {
  dfrt_run* run = raiser->node->run;
  for (uint32_t index = 0; index < run->graph->call_count; index++) {
    dfrt_processor* catcher = &run->processors[index];
    if (!catcher->node->desc->catches_exceptions) continue;
    dfrt_exception* exception = malloc(sizeof *exception);
    dflow_msg* lead = exception != NULL ? dfrt_msg_create(run->pool, DFLOW_MSG_NONE) : NULL;
    if (lead == NULL) {
      free(exception);
      raiser->lacks_memory = true;
      return;
    }
    dfrt_msg_inherit(lead, &raiser->lead->meta, raiser->lead->extras);
    *exception =
        (dfrt_exception){.code = raiser->raised_code, .context_id = raiser->raised_context_id, .lead = lead};
    dfrt_list_append(&catcher->exceptions, exception);
    run->open_exceptions++;
    dfrt_schedule(catcher->node);
  }
}

// Turns the node's fault into a failure of the transaction, or of the run.
static void report_failure(dfrt_processor* processor, int32_t status) {
  dflow_node* node = processor->node;
  dfrt_run* run = node->run;
  const char* step = node->factory->kind == DFLOW_SINGLE_FUNC ? "Proc" : processor->proc->name;
  dfrt_failure* failure = dfrt_failure_from_fault(node, DFLOW_E_NODE_FAILED, step, status);
  discard_outputs(processor);
  if (failure == NULL) {
    dfrt_run_fail_for_memory(run);
    return;
  }
  failure->has_trans_id = true;
  failure->trans_id = processor->lead->meta.trans_id;
  *(failure->code == DFLOW_E_SUSPENDED ? &node->dropped : &node->errors) += 1;

  if (failure->code == DFLOW_E_NODE_FAILED) {
    processor->state = DFRT_PROC_ERROR;
    dfrt_run_fail(run, failure);
  } else if (run->is_stopping || processor->exception != NULL) {
    dfrt_post_failure(run, DFRT_EVENT_UNSEEN, failure);
  } else {
    processor->has_failed = true;
    dfrt_txn_fail(processor->txn, failure);
    if (processor->has_raised) broadcast_exception(processor);
  }
}

static void judge_call(dfrt_processor* processor, int32_t status) {
  dflow_node* node = processor->node;
  if (processor->has_raised) {
    dfrt_node_failf(node, DFLOW_E_UDF_FAILED, "error code %d (context id %" PRIu64 ")",
                    processor->raised_code, processor->raised_context_id);
  }
  if (status != DFLOW_STATUS_OK || node->fault.code != DFLOW_OK) report_failure(processor, status);
  processor->has_raised = false;
}

static void deliver_exception(dfrt_processor* processor, dfrt_worker* worker) {
  processor->state = DFRT_CALL_FLOW_FUNC_PROC_EXP;
  processor->exception = dfrt_list_pop(&processor->exceptions);
  processor->is_exception_unread = true;
  processor->lead = processor->exception->lead;
  judge_call(processor, call_proc(processor, worker, 0));
  // Their transaction has failed, and may be long over.
  discard_outputs(processor);
  processor->lead = NULL;
  processor->is_exception_unread = false;
  free_exception(processor->node->run, processor->exception);
  processor->exception = NULL;
  if (processor->state != DFRT_PROC_ERROR) dfrt_processor_rest(processor);
  dfrt_run_check_end(processor->node->run);
}

static void label_outputs(dfrt_processor* processor, dfrt_stream* stream) {
  const bool are_items = processor->is_for_item || stream->staged.count > 1;
  if (stream->next_label < processor->label) stream->next_label = processor->label;
  DFRT_EACH(dflow_msg, msg, &stream->staged) {
    dfrt_msg_inherit(msg, &processor->lead->meta, processor->lead->extras);
    msg->marks = are_items ? DFRT_MARK_ITEM : 0;
    msg->meta.data_label = stream->next_label++;
  }
}

static void publish(dfrt_processor* processor, dfrt_stream* stream) {
  dfrt_run* run = processor->node->run;
  if (processor->is_last) {
    stream->next_label = 0;
    if (stream->staged.count == 0 && stream->edges != NULL) {
      dflow_msg* end = dfrt_msg_create(run->pool, DFLOW_MSG_NONE);
      if (end == NULL) {
        dfrt_run_fail_for_memory(run);
        return;
      }
      end->marks = DFRT_MARK_EMPTY | (processor->has_failed ? DFRT_MARK_FAILED : 0);
      dfrt_list_append(&stream->staged, end);
    }
    if (stream->staged.count > 0) ((dflow_msg*)stream->staged.tail)->marks |= DFRT_MARK_END;
  }
  while (stream->staged.count > 0) {
    dfrt_stream_send(run, stream, dfrt_list_pop(&stream->staged), processor->txn);
  }
}

static void finish_step(dfrt_processor* processor) {
  dfrt_run* run = processor->node->run;
  const uint32_t output_count = processor->desc->output_count;
  processor->state = DFRT_SCHEDULE_FINISH;
  for (uint32_t index = 0; index < output_count; index++)
    label_outputs(processor, &processor->outputs[index]);
  // Before anything is sent, so that the next reader of a passed-on buffer finds it private.
  release_arguments(processor);
  for (uint32_t index = 0; index < output_count; index++) publish(processor, &processor->outputs[index]);
  if (run->is_stopping) return;

  if (processor->is_last) {
    dfrt_txn* txn = processor->txn;
    dfrt_aligner_reset(processor);
    dfrt_txn_end_once(txn);
  }
  // A join that is starved now takes more of its oldest transaction than its queues hold.
  for (uint32_t index = 0; processor->input_count > 1 && index < processor->input_count; index++) {
    dfrt_edge_republish(run, &processor->inputs[index].edge);
  }
  if (processor->held_count > 0) {
    processor->state = DFRT_REPUBLISH_OUTPUT_DATA;
  } else {
    dfrt_processor_rest(processor);
  }
}

void dfrt_processor_step(dfrt_processor* processor, dfrt_worker* worker) {
  dflow_node* node = processor->node;
  dfrt_run* run = node->run;
  bool has_call = true;
  if (is_resting(processor)) {
    if (processor->exceptions.count > 0) {
      deliver_exception(processor, worker);
      return;
    }
    processor->state = DFRT_PREPARE_INPUT_DATA;
    processor->backoff = 0;
    has_call = dfrt_aligner_prepare(processor);
    if (run->waiting.count > 0) dfrt_admit_waiting(run);
    if (run->is_stopping) return;
  }

  if (has_call && processor->txn->is_cancelled) {
    node->dropped++;
    discard_outputs(processor);
  } else if (has_call && node->is_suspended) {
    dfrt_node_fail(node, DFLOW_E_SUSPENDED, "it is suspended", NULL);
    report_failure(processor, DFLOW_STATUS_FAILED);
  } else if (has_call) {
    processor->state = DFRT_CALL_FLOW_FUNC;
    const int32_t status = call_proc(processor, worker, processor->desc->input_count);
    if (status == DFLOW_STATUS_PROC_PENDING && node->fault.code == DFLOW_OK && !processor->has_raised) {
      processor->retry_at = dfrt_arm_retry(run, &processor->backoff);
      return;
    }
    judge_call(processor, status == DFLOW_STATUS_PROC_PENDING ? DFLOW_STATUS_OK : status);
  }
  if (processor->lacks_memory) dfrt_run_fail_for_memory(run);
  if (!run->is_stopping) finish_step(processor);
}
