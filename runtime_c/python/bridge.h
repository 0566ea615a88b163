// The bridge holds every call to CPython and NumPy. All of it expects the GIL unless it says otherwise, and a
// function that returns NULL or false has set an exception.
#ifndef DFPY_BRIDGE_H_
#define DFPY_BRIDGE_H_

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL dfpy_array_api
#ifndef DFPY_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include "base/sync.h"
#include "local/interpreter.h"
#include "run/exchange.h"

// CPython's method tables want one type for functions of several.
#define DFPY_METHOD(name, function, flags) {name, (PyCFunction)(void (*)(void))function, flags, NULL}

// module.c: what Python handed over in configure().
extern PyObject* dfpy_skip;
extern PyObject* dfpy_hooks;

// gil.c. How long others should spin for the GIL, before they sleep for it, while it is held by:
#define DFPY_WORKER_PATIENCE_NS 400000  // a worker that makes quick calls until its queues are empty
#define DFPY_CALLER_PATIENCE_NS 100000  // a caller that is likely to wait for the run next
#define DFPY_BRIEF_PATIENCE_NS 15000    // a caller that may do anything next
extern const dfrt_interpreter dfpy_interpreter;
void dfpy_claim_gil(int patience);
PyThreadState* dfpy_release_gil(void);
// Without the GIL.
void dfpy_take_gil(PyThreadState* state, int patience);
void dfpy_bar_workers(void);
// Forgets an exception that was sent to this thread, and that it has not raised yet.
void dfpy_discard_interrupt(void);

// reference.c. A buffer that holds a reference to the object, and may be released without the GIL.
dfrt_buffer* dfpy_hold(dfrt_pool* pool, PyObject* object);
// The same, with a copy of these bytes.
dfrt_buffer* dfpy_hold_with(dfrt_pool* pool, PyObject* object, PyObject* bytes);
// Borrowed: the object of a buffer from dfpy_hold(). NULL, with no exception, for any other buffer.
PyObject* dfpy_held_object(const dfrt_buffer* buffer);
// Counts the memory of such a buffer's object against the limit.
void dfpy_charge(dfrt_buffer* buffer, uint64_t size);
void dfpy_drop_released(void);

// snapshot.c. The purposes differ only in what becomes of the arrays inside a value.
typedef enum dfpy_purpose {
  DFPY_TO_SEND,     // for a message: one that something else can write to is copied
  DFPY_TO_OWN,      // the same, for a message's only reader
  DFPY_TO_READ,     // for one of several readers: they are shared, and read-only
  DFPY_TO_KEEP,     // for the caller: they are writable, and do not count against the memory limit
  DFPY_TO_MEASURE,  // for its bytes alone: they are left as they are
  DFPY_TO_EXEMPT,   // the same, but they stop counting against the memory limit
} dfpy_purpose;

typedef struct dfpy_walk {
  dfrt_pool* pool;
  dfpy_purpose purpose;
  bool must_not_share;
  uint64_t bytes;  // that the snapshot keeps alive, and that are not counted elsewhere
  uint64_t copied_bytes;
} dfpy_walk;

// A value whose plain data nothing else can change. `is_given` if the caller's one reference is about to be
// dropped: then whatever only that reference leads to is reused.
PyObject* dfpy_snapshot(dfpy_walk* walk, PyObject* value, bool is_given);

// array.c
extern PyTypeObject dfpy_memory_type;
bool dfpy_init_dtypes(void);
dflow_dtype dfpy_dtype_of(PyArray_Descr* descr);
// The annex for a dtype, or for the name of one.
dfrt_buffer* dfpy_annex_of(dfrt_pool* pool, PyObject* dtype);
// Borrowed: the dtype of a tensor or of a shaped object.
PyObject* dfpy_descr_of(const dflow_msg* msg);
PyObject* dfpy_alloc_array(dfrt_pool* pool, PyObject* shape, PyObject* dtype);
// `is_given` if the caller's one reference is about to be dropped.
dflow_msg* dfpy_array_to_message(dfrt_pool* pool, PyArrayObject* array, bool is_given);
// The same for an array that nothing else can write to for as long as `owner`, which has its memory, lives.
dflow_msg* dfpy_owned_array_to_message(dfrt_pool* pool, PyArrayObject* array, PyObject* owner);
PyObject* dfpy_view(const dflow_msg* msg);
PyObject* dfpy_view_of_copy(const dflow_msg* msg);
// A writable array: over the message's own buffer if `may_take`, and else a copy.
PyObject* dfpy_own_array(const dflow_msg* msg, bool may_take);
PyObject* dfpy_view_of_bytes(dfrt_buffer* buffer, void* data, uint64_t size, bool is_writable);
// All its bytes, read-only.
PyObject* dfpy_view_of_buffer(dfrt_buffer* buffer);
// Copies a shared buffer first. A raw message shows as uint8.
PyObject* dfpy_mutable_view(dflow_msg* msg);
// What stands for an array inside a snapshot.
PyObject* dfpy_snapshot_array(dfpy_walk* walk, PyArrayObject* array, bool is_given);
// torch writes to an array even if it is read-only, so where it may be used, readers share no arrays.
bool dfpy_may_use_torch(void);
// For code that will import it later.
void dfpy_expect_torch(long change);

// Whether it is an array that a buffer can hold.
static inline bool dfpy_is_plain_array(PyObject* value) {
  return PyArray_CheckExact(value) && !PyDataType_REFCHK(PyArray_DESCR((PyArrayObject*)value));
}

// value.c
enum {
  DFPY_GIVEN = 1,    // the sender's one reference is about to be dropped
  DFPY_PICKLED = 2,  // an object is pickled before its sender goes on, so it needs no snapshot
};
dflow_msg* dfpy_to_message(dfrt_pool* pool, PyObject* value, unsigned sending);
// The result of a batch, as a message that the runtime can split.
dflow_msg* dfpy_batch_to_message(dfrt_pool* pool, PyObject* value, unsigned sending);
// (trans_id, user_data, attributes, start_time, end_time, flags, stream_id, data_label, route_label)
PyObject* dfpy_meta_tuple(const dflow_msg* msg);
// Takes the failure: (code, node, trans_id, message, cause, is_fatal, was_noticed, is_excused). None for
// NULL.
PyObject* dfpy_failure_tuple(dfrt_failure* failure);
// Raises the coded error, and returns NULL.
void* dfpy_refuse_memory(dfrt_pool* pool, uint64_t size);
// The same for a size that the limit could never hold.
void* dfpy_refuse_beyond_limit(dfrt_pool* pool, uint64_t size);
// Raises the exception, which it takes, unless that is NULL. Returns NULL.
void* dfpy_raise(PyObject* exception);
// Clears the exception that is set, and returns it.
PyObject* dfpy_catch(void);

// reading.c. A result is the caller's own, and its message must not be read again. Otherwise the message
// stays as it is, and the value's arrays are read-only.
PyObject* dfpy_to_value(dflow_msg* msg, bool is_result);
// For a call that reads the message once, and so may take what nobody else reads. `site` stands for its
// replica. With `wants_tensor`, an array arrives as a torch tensor.
PyObject* dfpy_to_input(dflow_msg* msg, const dflow_call* call, PyObject* site, bool wants_tensor);

// packing.c: objects on their way to another process.
bool dfpy_init_packing(void);
// `node` is named in errors.
bool dfpy_pack(PyObject* packer, const char* node, dflow_msg* msg);
// Its large arrays lie in the message's buffer if `may_take`, and else are copies.
PyObject* dfpy_unpack(const dflow_msg* msg, bool may_take);
bool dfpy_pack_for_node(dflow_node* node, dflow_msg* msg);
dfrt_buffer* dfpy_pack_cause(dflow_node* node, const char* step, const dfrt_buffer* cause);

// steps.c
// Moves the exception that is set into the node's fault. Returns false.
bool dfpy_fail(dflow_node* node, dflow_code code, const char* step);
extern PyTypeObject dfpy_call_site_type;
extern const dflow_python_api dfpy_steps;
void dfpy_abort_call(dflow_call* call);

// call.c
dflow_msg* dfpy_run_model(dflow_node* node, const char* name, dflow_msg* inputs);
extern PyMethodDef dfpy_call_methods[];

// batch.c
// Fails each member whose place in the result has an exception, and gives what is left to send. `owner` is
// the call site's.
PyObject* dfpy_screen_batch(dflow_call* call, PyObject* owner, PyObject* result, uint32_t output_count);
extern PyMethodDef dfpy_batch_methods[];

// context.c
PyObject* dfpy_snapshot_context(void);
bool dfpy_context_is_empty(PyObject* context);
// Leaves the context for a new call in `context`, which holds NULL or an empty one to reuse. `overrides` is a
// dict of variables, or NULL.
bool dfpy_prepare_context(const dflow_call* call, PyObject* overrides, PyObject** context);
extern PyMethodDef dfpy_context_methods[];

// port.c
typedef struct dfpy_port {
  PyObject ob_base;
  dfrt_run* run;
  unsigned fork_count;
  PyObject* owner;         // keeps the run alive, and words its errors
  PyObject* keys;          // of a graph that returns a dict, or None
  PyObject* list_outputs;  // a bool for each
  bool returns_tuple;
} dfpy_port;

extern PyTypeObject dfpy_port_type;

// `args` are a tuple of values, a timeout and the packed metadata. `context` is a snapshot, or NULL to take
// one.
dfrt_txn* dfpy_submit(dfpy_port* port, PyObject* const* args, PyObject* context, dfrt_request* request,
                      int patience);

typedef dflow_code (*dfpy_attempt)(void* context, double timeout);
// Repeats the attempt without the GIL until it does not time out, or `timeout` passes, and leaves its code.
// False if a signal handler raised, or the wait could never end.
bool dfpy_wait(dfpy_port* port, dfpy_attempt attempt, void* context, double timeout, dflow_code* code);
// Raises the error for this code, or for the failure, which it takes. Returns NULL.
void* dfpy_port_raise(dfpy_port* port, dflow_code code, dfrt_failure* failure, const uint64_t* trans_id);
// Takes the message: (value, output, meta tuple, sequence).
PyObject* dfpy_sample_tuple(dflow_msg* msg);

// tap.c: a method of the port.
PyObject* dfpy_take_tapped(dfpy_port* port, PyObject* nothing);

// mail.c
extern PyMethodDef dfpy_mail_methods[];

// termination.c
extern PyMethodDef dfpy_termination_methods[];

// window.c
extern PyTypeObject dfpy_window_type;

// ticket.c
extern PyTypeObject dfpy_ticket_type;
PyObject* dfpy_ticket_new(dfpy_port* port, dfrt_txn* txn);
bool dfpy_await_answer(dfpy_port* port, dfrt_txn* txn, dfrt_answer* answer);
// Takes what the answer holds, and gives the result in the graph's shape, or raises its failure.
PyObject* dfpy_answer_to_result(dfpy_port* port, dfrt_answer* answer);

#endif  // DFPY_BRIDGE_H_
