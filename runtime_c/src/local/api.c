// The table of functions that every UDF library is handed. They are called without the run's lock.
#include <stdio.h>
#include <string.h>

#include "base/codes.h"
#include "base/resources.h"
#include "local/call_api.h"
#include "local/cancellation.h"
#include "local/hold.h"
#include "local/interpreter.h"
#include "local/replica.h"
#include "sched/parallel_for.h"

static const dflow_attr_value* attr(const dfrt_replica* replica, const char* name) {
  for (uint32_t index = 0; index < replica->desc->attr_count; index++) {
    if (strcmp(replica->desc->attrs[index].name, name) == 0) return &replica->desc->attrs[index].value;
  }
  return NULL;
}

static void fail(dfrt_replica* replica, dflow_code code, const char* message) {
  const bool is_known = code != DFLOW_OK && code != DFLOW_E_EXECUTOR_DIED && dfrt_code_name(code) != NULL;
  dfrt_replica_fail(replica, is_known ? code : DFLOW_E_NODE_FAILED, message, NULL);
}

static dflow_msg* alloc_tensor(dfrt_replica* replica, dflow_dtype dtype, int32_t rank, const int64_t* shape) {
  if (replica == NULL) replica = dfrt_current_node();
  return replica != NULL ? dfrt_msg_alloc_tensor(replica->flow->pool, dtype, rank, shape) : NULL;
}

static dflow_msg* wrap_tensor(dfrt_replica* replica, dflow_dtype dtype, int32_t rank, const int64_t* shape,
                              const dflow_foreign* memory) {
  if (replica == NULL) replica = dfrt_current_node();
  return replica != NULL ? dfrt_msg_wrap_tensor(replica->flow->pool, dtype, rank, shape, memory) : NULL;
}

static dflow_msg* alloc_scalar(dfrt_replica* replica, dflow_dtype dtype) {
  dflow_msg* msg = alloc_tensor(replica, dtype, 0, NULL);
  if (msg != NULL) msg->host_kind = DFRT_HOST_SCALAR;
  return msg;
}

static dflow_msg* alloc_raw(dfrt_replica* replica, int32_t type, uint64_t size) {
  if (replica == NULL) replica = dfrt_current_node();
  if (replica == NULL || (type != DFLOW_MSG_RAW && type < DFLOW_MSG_USER)) return NULL;
  return dfrt_msg_alloc_raw(replica->flow->pool, type, size);
}

static const dflow_payload* payload(const dflow_msg* msg) { return &msg->payload; }
static const dflow_meta* meta(const dflow_msg* msg) { return &msg->meta; }
static const dflow_meta* call_meta(const dflow_call* call) { return &call->lead->meta; }

#define ABI_FIELDS (2 * DFLOW_META_RET_CODE - 1)

static void set_meta(dflow_msg* msg, uint32_t fields, const dflow_meta* values) {
  fields &= ABI_FIELDS;
  dfrt_meta_assign(&msg->meta, fields, values);
  msg->own_meta |= fields;
}

static const void* user_data(const dflow_call* call, uint32_t* size) {
  const dfrt_extras* extras = dfrt_msg_extras(call->lead);
  *size = extras->user_data_size;
  return call->lead->extras != NULL ? extras->user_data : NULL;
}

static void raise_exception(dflow_call* call, int32_t code, uint64_t context_id) {
  if (call->has_raised) return;
  call->has_raised = true;
  call->exception_code = code;
  call->exception_context_id = context_id;
}

static bool get_exception(dflow_call* call, int32_t* code, uint64_t* context_id) {
  if (!call->is_exception_unread) return false;
  call->is_exception_unread = false;
  *code = call->exception_code;
  *context_id = call->exception_context_id;
  return true;
}

// A refusal is recorded as well as returned, so that code which ignores it loses nothing silently.
static dflow_code set_output_at(dflow_call* call, uint32_t output, dflow_msg* msg,
                                const dflow_balance* balance) {
  dfrt_replica* replica = call->replica;
  const dfrt_stage* stage = call->stage;
  if (output >= stage->desc->output_count) {
    dfrt_replica_failf(replica, DFLOW_E_NODE_FAILED, "it set output %u, but was declared with outputs=%u",
                       output, stage->desc->output_count);
    return DFLOW_E_GRAPH_SHAPE;
  }
  if (msg->meta.ret_code != 0) {
    raise_exception(call, msg->meta.ret_code, 0);
    return DFLOW_OK;
  }
  dflow_msg* staged =
      msg->marks & DFRT_MARK_GIVEN ? dfrt_msg_retain(msg) : dfrt_msg_clone(replica->flow->pool, msg);
  if (staged == NULL) {
    dfrt_replica_fail(replica, DFLOW_E_MEMORY, "there is no memory for its output", NULL);
    return DFLOW_E_MEMORY;
  }
  staged->marks = 0;
  if (balance != NULL && !dfrt_apply_balance(call, staged, balance)) {
    dfrt_msg_release(staged);
    return DFLOW_E_OPTION;
  }
  if (stage->kind == DFRT_QUEUE && !stage->desc->is_generator && dfrt_current_call() == call) {
    return replica->backend->send(call, output, staged);
  }
  dfrt_list_append(&call->staged[output], staged);
  return DFLOW_OK;
}

static dflow_code set_output(dflow_call* call, uint32_t output, dflow_msg* msg) {
  return set_output_at(call, output, msg, NULL);
}

static dflow_code dequeue(dflow_call* call, uint32_t input, double timeout, dflow_msg** msg) {
  const dfrt_stage* stage = call->stage;
  *msg = NULL;
  if (stage->kind != DFRT_QUEUE || input >= stage->desc->input_count || dfrt_current_call() != call) {
    return DFLOW_E_GRAPH_SHAPE;
  }
  return call->replica->backend->dequeue(call, input, timeout, msg);
}

static dflow_msg* make_list(dfrt_replica* replica, dflow_msg* const* items, uint64_t count) {
  dflow_msg* list = dfrt_msg_create_list(replica->flow->pool, count);
  for (uint64_t index = 0; list != NULL && index < count; index++)
    dfrt_msg_set_item(list, index, dfrt_msg_retain(items[index]));
  return list;
}

static uint64_t list_size(const dflow_msg* list) {
  return list->payload.type == DFLOW_MSG_TENSOR_LIST ? dfrt_msg_item_count(list) : 0;
}

static dflow_msg* list_item(dflow_msg* list, uint64_t index) {
  return index < list_size(list) && dfrt_msg_own_items(list) ? dfrt_msg_retain(dfrt_msg_item(list, index))
                                                             : NULL;
}

static dflow_msg* alloc_like(dfrt_replica* replica, const dflow_msg* model, int32_t rank,
                             const int64_t* shape) {
  return dfrt_msg_alloc_like(replica->flow->pool, model, rank, shape);
}

static void copy_meta(dflow_msg* msg, const dflow_msg* source) {
  msg->own_meta = 0;
  dfrt_msg_inherit(msg, &source->meta, source->extras);
  msg->own_meta = ABI_FIELDS | DFRT_META_EXTRAS;
}

static bool set_attributes(dflow_msg* msg, const char* json, uint64_t size) {
  if (size > UINT32_MAX) return false;
  dfrt_extras head = *dfrt_msg_extras(msg);
  head.attributes_size = (uint32_t)size;
  dfrt_buffer* extras = dfrt_extras_create(msg->pool, &head, json);
  if (extras == NULL) return false;
  dfrt_buffer_release(msg->extras);
  msg->extras = extras;
  msg->own_meta |= DFRT_META_EXTRAS;
  return true;
}

static const char* attributes(const dflow_msg* msg, uint64_t* size) {
  *size = dfrt_msg_extras(msg)->attributes_size;
  return *size > 0 ? dfrt_msg_extras(msg)->attributes : "";
}

static const char* stream_name(const dflow_msg* msg, uint64_t* size) {
  const dfrt_stream_name* name = dfrt_msg_stream_name(msg);
  *size = name != NULL ? name->size : 0;
  return name != NULL ? name->text : NULL;
}

static dflow_code set_stream_name(dflow_msg* msg, const char* text, uint64_t size) {
  dfrt_stream_name name;
  if (!dfrt_stream_name_set(&name, text, size)) return DFLOW_E_OPTION;
  dfrt_buffer* extras = dfrt_extras_rename(msg->pool, msg->extras, &name);
  if (extras == NULL) return DFLOW_E_MEMORY;
  dfrt_buffer_release(msg->extras);
  msg->extras = extras;
  set_meta(msg, DFLOW_META_STREAM_ID, &(dflow_meta){.stream_id = name.number});
  return DFLOW_OK;
}

static void end_source(dflow_call* call) { call->ends_source = true; }

static void yield(dflow_call* call) {
  if (call->stage->desc->is_generator) call->status = DFRT_STATUS_YIELDED;
}

static bool is_resumed(const dflow_call* call) { return call->has_yielded; }

static uint32_t cpu_count(void) { return dfrt_usable_cpus("").count; }

static dflow_flush flush_reason(const dflow_call* call) { return call->flush; }

static int64_t call_time(const dflow_call* call) { return call->time; }

static void request_flush(dflow_call* call, int64_t time) {
  dfrt_flow* flow = call->stage->flow;
  dfrt_acquire(&flow->lock);
  if (call->stage->kind == DFRT_WINDOW && !flow->is_stopping)
    dfrt_window_set_deadline(call->stage, call->lead->meta.stream_id, time);
  dfrt_unlock(&flow->lock);
}

static void log_line(dfrt_replica* replica, int32_t level, const char* text) {
  if (replica == NULL) replica = dfrt_current_node();
  if (replica == NULL) {
    // A thread of the library's own belongs to no run.
    if (level >= DFLOW_LOG_WARNING) fprintf(stderr, "%s\n", text);
  } else if (replica->backend->log != NULL) {
    replica->backend->log(replica, level, text);
  } else {
    dfrt_acquire(&replica->flow->lock);
    dfrt_post_log(replica->flow, replica->index, level, text);
    dfrt_unlock(&replica->flow->lock);
  }
}

// Executors use no helper threads, since each of them would count the same cores as spare.
static void split(dflow_call* call, uint64_t count, void (*work)(void* context, uint64_t piece),
                  void* context) {
  dfrt_parallel_for(call->replica->scheduler, dfrt_call_is_remote(call) ? 0 : DFRT_MAX_HELPERS, count, work,
                    context);
}

static dflow_msg* run_model(dflow_call* call, const char* name, dflow_msg* inputs) {
  dfrt_replica* replica = call->replica;
  if (dfrt_current_call() != call) return NULL;
  if (replica->desc->models == NULL || inputs->payload.type != DFLOW_MSG_TENSOR_LIST) {
    dfrt_replica_failf(replica, DFLOW_E_UDF_FAILED,
                       "there is no model '%s' to run here: give the node models=", name);
    return NULL;
  }
  dfrt_worker* worker = dfrt_current_worker();
  dfrt_worker_enter_python(worker, false);
  dflow_msg* outputs = dfrt_the_interpreter->run_model(replica, name, inputs);
  dfrt_worker_leave_python(worker);
  return outputs;
}

static dflow_api api = {
    .abi_version = DFLOW_ABI_VERSION,
    .params = dfrt_replica_params,
    .attr = attr,
    .log = log_line,
    .fail = fail,
    .alloc_tensor = alloc_tensor,
    .alloc_raw = alloc_raw,
    .retain = dfrt_msg_retain,
    .release = dfrt_msg_release,
    .payload = payload,
    .meta = meta,
    .mutable_data = dfrt_msg_mutable_data,
    .reshape = dfrt_msg_reshape,
    .set_meta = set_meta,
    .call_meta = call_meta,
    .user_data = user_data,
    .set_output = set_output,
    .raise_exception = raise_exception,
    .get_exception = get_exception,
    .set_output_at = set_output_at,
    .input_count = dfrt_call_input_count,
    .dequeue = dequeue,
    .make_list = make_list,
    .list_size = list_size,
    .list_item = list_item,
    .alloc_like = alloc_like,
    .have_one_dtype = dfrt_msg_dtypes_equal,
    .copy_meta = copy_meta,
    .flush_reason = flush_reason,
    .call_time = call_time,
    .request_flush = request_flush,
    .alloc_scalar = alloc_scalar,
    .split = split,
    .run_model = run_model,
    .wrap_tensor = wrap_tensor,
    .set_attributes = set_attributes,
    .end_source = end_source,
    .hold = dfrt_hold,
    .settle = dfrt_settle,
    .attributes = attributes,
    .yield = yield,
    .is_resumed = is_resumed,
    .cpu_count = cpu_count,
    .stream_name = stream_name,
    .set_stream_name = set_stream_name,
    .is_cancelled = dfrt_call_is_cancelled,
};

const dflow_api* dfrt_api(void) { return &api; }

void dfrt_set_interpreter(const dfrt_interpreter* given) {
  dfrt_the_interpreter = given;
  api.python = given->steps;
}
