// The steps that a generated wrapper takes to call a Python UDF.
#include "calling.h"
#include "context.h"
#include "failure.h"

#include <structmember.h>

// A generator between two of its items. Its task points to it through dfrt_call_host_state(), but the call
// site owns it: a run that stops frees its tasks without the GIL, and the node's close() then closes it.
typedef struct suspended {
  dfrt_link link;
  PyObject* generator;
  PyObject* context;
} suspended;

// One call in a graph, on one replica. `arguments` and `result` are scratch space for one pass through the
// wrapper. What lasts longer belongs to the task.
typedef struct call_site {
  PyObject ob_base;
  PyObject* function;  // set when the node is constructed
  PyObject* start;     // makes a task of the function's result, on an event loop; or NULL
  PyObject* closer;    // of a node that is per stream: closes the object of the call's stream
  PyObject* owner;     // makes the exceptions for its errors
  PyObject* constants;
  PyObject* keywords;  // a tuple, or NULL
  PyObject** arguments;
  size_t positional_count;
  uint32_t input_count;
  uint32_t* slots;  // of each input, among the arguments
  uint32_t* parameters;
  PyObject* result;
  uint32_t output_count;
  int is_generator;
  int is_batched;
  int wants_tensors;
  dfrt_list generators;     // of `suspended`
  PyObject* spare_context;  // an empty one for the next call to reuse, or NULL
  PyObject* overrides;      // a dict of the context variables that the node's constructor set, or NULL
} call_site;

static void free_generator(call_site* site, suspended* state) {
  dfrt_list_remove(&site->generators, state);
  Py_XDECREF(state->generator);
  Py_DECREF(state->context);
  PyMem_Free(state);
}

// For close(), after the node's last call: (context, generator) of one that is unfinished, or None.
static PyObject* take_generator(call_site* site, PyObject* Py_UNUSED(nothing)) {
  suspended* state = dfrt_list_first(&site->generators);
  if (state == NULL) Py_RETURN_NONE;
  PyObject* pair = PyTuple_Pack(2, state->context, state->generator);
  free_generator(site, state);
  return pair;
}

static void call_site_dealloc(PyObject* self) {
  call_site* site = (call_site*)self;
  Py_XDECREF(site->function);
  Py_XDECREF(site->start);
  Py_XDECREF(site->closer);
  while (site->generators.count > 0) free_generator(site, dfrt_list_first(&site->generators));
  Py_XDECREF(site->spare_context);
  Py_XDECREF(site->overrides);
  Py_XDECREF(site->owner);
  Py_XDECREF(site->constants);
  Py_XDECREF(site->keywords);
  PyMem_Free(site->arguments);
  PyMem_Free(site->slots);
  Py_TYPE(self)->tp_free(self);
}

// CallSite(owner, arguments, keywords, ((slot, parameter), ...), is_generator, is_batched, wants_tensors).
// The arguments in those slots are placeholders.
static PyObject* call_site_new(PyTypeObject* type, PyObject* args, PyObject* Py_UNUSED(kwargs)) {
  PyObject *owner, *constants, *keywords, *inputs;
  int is_generator, is_batched, wants_tensors;
  if (!PyArg_ParseTuple(args, "OO!O!O!ppp", &owner, &PyTuple_Type, &constants, &PyTuple_Type, &keywords,
                        &PyTuple_Type, &inputs, &is_generator, &is_batched, &wants_tensors)) {
    return NULL;
  }
  call_site* site = (call_site*)type->tp_alloc(type, 0);
  if (site == NULL) return NULL;
  const size_t count = (size_t)PyTuple_GET_SIZE(constants);
  site->is_generator = is_generator;
  site->is_batched = is_batched;
  site->wants_tensors = wants_tensors;
  site->owner = Py_NewRef(owner);
  site->constants = Py_NewRef(constants);
  site->keywords = PyTuple_GET_SIZE(keywords) > 0 ? Py_NewRef(keywords) : NULL;
  site->positional_count = count - (size_t)PyTuple_GET_SIZE(keywords);
  site->input_count = (uint32_t)PyTuple_GET_SIZE(inputs);
  // The spare first argument lets a bound method put `self` there.
  site->arguments = PyMem_Calloc(count + 1, sizeof(PyObject*));
  site->slots = PyMem_Calloc(2 * (size_t)site->input_count, sizeof(uint32_t));
  if (site->arguments == NULL || site->slots == NULL) {
    Py_DECREF(site);
    return PyErr_NoMemory();
  }
  site->parameters = site->slots + site->input_count;
  for (size_t slot = 0; slot < count; slot++) site->arguments[slot + 1] = PyTuple_GET_ITEM(constants, slot);
  for (uint32_t input = 0; input < site->input_count; input++) {
    if (!PyArg_ParseTuple(PyTuple_GET_ITEM(inputs, input), "II", &site->slots[input],
                          &site->parameters[input])) {
      Py_DECREF(site);
      return NULL;
    }
    site->arguments[++site->slots[input]] = NULL;
  }
  return (PyObject*)site;
}

PyTypeObject dfpy_call_site_type = {
    DFPY_TYPE("CallSite", call_site, call_site_dealloc),
    .tp_new = call_site_new,
    .tp_methods = (PyMethodDef[]){DFPY_METHOD("take_generator", take_generator, METH_NOARGS), {0}},
    .tp_members = (PyMemberDef[]){{"function", T_OBJECT_EX, offsetof(call_site, function), 0, NULL},
                                  {"start", T_OBJECT_EX, offsetof(call_site, start), 0, NULL},
                                  {"closer", T_OBJECT_EX, offsetof(call_site, closer), 0, NULL},
                                  {"overrides", T_OBJECT, offsetof(call_site, overrides), 0, NULL},
                                  {0}},
};

// The step's name tells Python whether the UDF raised the exception, or the bridge did.
static bool fail_in_udf(dflow_call* call) {
  return dfpy_fail(dfrt_call_node(call), DFLOW_E_UDF_FAILED, "call");
}
static bool fail_in_bridge(dflow_call* call) {
  return dfpy_fail(dfrt_call_node(call), DFLOW_E_UDF_FAILED, "bridge");
}

static int32_t run_node_step(dflow_node* node, dflow_code code, const char* method) {
  PyObject* result = PyObject_CallMethod(dfrt_replica_host(node), method, NULL);
  if (result == NULL) dfpy_fail(node, code, method);
  const int32_t status = result == NULL      ? DFLOW_STATUS_FAILED
                         : result == Py_None ? DFLOW_STATUS_OK
                                             : (int32_t)PyLong_AsLong(result);
  Py_XDECREF(result);
  return status;
}

static int32_t construct(dflow_node* node) { return run_node_step(node, DFLOW_E_INIT_FAILED, "construct"); }

static int32_t close_node(dflow_node* node) {
  // A KeyboardInterrupt that came too late for the node's last call must not cut its close() short.
  dfpy_discard_interrupt();
  return run_node_step(node, DFLOW_E_UDF_FAILED, "close");
}

static const uint32_t* parameters(dflow_call* call) { return ((call_site*)dfrt_call_host(call))->parameters; }

static bool view(dflow_call* call, uint32_t input, dflow_msg* msg) {
  call_site* site = dfrt_call_host(call);
  // A generator that is resumed, or a task that delivers, has its inputs already.
  if (*dfrt_call_host_state(call) != NULL) return true;
  site->arguments[site->slots[input]] = dfpy_to_input(msg, call, (PyObject*)site, site->wants_tensors);
  return site->arguments[site->slots[input]] != NULL || fail_in_bridge(call);
}

static void drop_inputs(call_site* site) {
  for (uint32_t input = 0; input < site->input_count; input++) Py_CLEAR(site->arguments[site->slots[input]]);
}

static bool has_length(PyObject* result, uint32_t length) {
  return (PyTuple_Check(result) || PyList_Check(result)) && PySequence_Fast_GET_SIZE(result) == length;
}

static void end_generator(dflow_call* call, suspended* state) {
  *dfrt_call_host_state(call) = NULL;
  free_generator(dfrt_call_host(call), state);
}

// Gives the generator's next item, or df.SKIP when it has no more.
static PyObject* resume(dflow_call* call, suspended* state) {
  if (PyContext_Enter(state->context) < 0) return NULL;
  PyObject* item = PyIter_Next(state->generator);
  if (item != NULL) {
    dfrt_call_set_status(call, DFRT_STATUS_YIELDED);
  } else {
    Py_CLEAR(state->generator);
    if (!PyErr_Occurred()) item = Py_NewRef(dfpy_skip);
  }
  if (PyContext_Exit(state->context) < 0) Py_CLEAR(item);
  if (state->generator == NULL) end_generator(call, state);
  return item;
}

static PyObject* start_generator(dflow_call* call, call_site* site, PyObject* generator, PyObject* context) {
  // A decorator may have turned the generator function into a plain one, whose result must not be iterated.
  if (!PyIter_Check(generator))
    return PyObject_CallMethod(site->owner, "refuse_non_iterator", "(O)", generator);
  suspended* state = PyMem_Malloc(sizeof *state);
  if (state == NULL) return PyErr_NoMemory();
  *state = (suspended){.generator = Py_NewRef(generator), .context = Py_NewRef(context)};
  dfrt_list_append(&site->generators, state);
  *dfrt_call_host_state(call) = state;
  return resume(call, state);
}

void dfpy_abort_call(dflow_call* call) {
  suspended* state = *dfrt_call_host_state(call);
  PyObject* result = NULL;
  if (PyContext_Enter(state->context) == 0) {
    result = PyObject_CallMethod(dfpy_hooks, "close_generator", "(O)", state->generator);
    PyContext_Exit(state->context);
  }
  if (result == NULL) fail_in_udf(call);
  Py_XDECREF(result);
  end_generator(call, state);
}

// Each call has a context of its own, which a generator keeps until it ends.
static PyObject* call_function(dflow_call* call, call_site* site) {
  PyObject *context = site->spare_context, *result = NULL;
  site->spare_context = NULL;
  if (dfpy_prepare_context(call, site->overrides, &context) && PyContext_Enter(context) == 0) {
    result = PyObject_Vectorcall(site->function, site->arguments + 1,
                                 site->positional_count | PY_VECTORCALL_ARGUMENTS_OFFSET, site->keywords);
    if (PyContext_Exit(context) < 0) Py_CLEAR(result);
  }
  if (result != NULL && site->start != NULL) {
    Py_SETREF(result, dfpy_open_call(call, site->start, result, context));
  } else if (result != NULL && site->is_generator) {
    Py_SETREF(result, start_generator(call, site, result, context));
  }
  if (result != NULL && Py_REFCNT(context) == 1 && dfpy_context_is_empty(context)) {
    site->spare_context = context;
  } else {
    Py_XDECREF(context);
  }
  return result;
}

// The closer is called as `start` is, and gives a task if it has anything to await.
static PyObject* call_closer(dflow_call* call, call_site* site) {
  PyObject* context = PyContext_New();
  PyObject* result = context != NULL ? dfpy_open_call(call, site->closer, dfpy_skip, context) : NULL;
  Py_XDECREF(context);
  return result;
}

static bool invoke(dflow_call* call, uint32_t output_count) {
  call_site* site = dfrt_call_host(call);
  site->output_count = output_count;
  suspended* state = *dfrt_call_host_state(call);
  if (site->closer != NULL && dfrt_call_is_closer(call)) {
    site->result = state == NULL ? call_closer(call, site) : dfpy_take_outcome(call);
  } else {
    site->result = state == NULL         ? call_function(call, site)
                   : site->start != NULL ? dfpy_take_outcome(call)
                                         : resume(call, state);
  }
  if (site->result != NULL && (PyCoro_CheckExact(site->result) || PyAsyncGen_CheckExact(site->result))) {
    dfpy_raise(PyObject_CallMethod(site->owner, "unawaited", "(O)", site->result));
    return fail_in_bridge(call);
  }
  if (site->result != NULL && site->is_batched)
    Py_SETREF(site->result, dfpy_screen_batch(call, site->owner, site->result, output_count));
  if (site->result == NULL) return fail_in_udf(call);
  drop_inputs(site);
  if (output_count == 0) Py_CLEAR(site->result);
  if (output_count < 2 || site->result == dfpy_skip) return true;
  if (!has_length(site->result, output_count)) {
    dfpy_raise(PyObject_CallMethod(site->owner, "wrong_count", "(O)", site->result));
    return fail_in_bridge(call);
  }
  // Another thread could change a list between two outputs.
  if (PyList_Check(site->result)) Py_SETREF(site->result, PyList_AsTuple(site->result));
  return site->result != NULL || fail_in_bridge(call);
}

static bool adopt(dflow_call* call, uint32_t output, dflow_msg** msg) {
  call_site* site = dfrt_call_host(call);
  PyObject* value = site->result;
  bool is_given = true;
  if (site->output_count > 1 && value != dfpy_skip) {
    is_given = Py_REFCNT(value) == 1;
    value = PyTuple_GET_ITEM(value, output);
  }
  if (value != dfpy_skip) {
    const unsigned sending =
        (is_given ? DFPY_GIVEN : 0) | (dfrt_output_is_pickled(call, output) ? DFPY_PICKLED : 0);
    *msg = (site->is_batched ? dfpy_batch_to_message : dfpy_to_message)(
        dfrt_replica_pool(dfrt_call_node(call)), value, sending);
    if (*msg == NULL) return fail_in_bridge(call);
    // Not for a Queue function, which sends at once: another thread could have it before the wrapper lets go.
    if (site->is_generator || site->input_count > 0) (*msg)->marks = DFRT_MARK_GIVEN;
  }
  if (output + 1 == site->output_count) Py_CLEAR(site->result);
  return true;
}

static void finish(dflow_call* call) {
  call_site* site = dfrt_call_host(call);
  drop_inputs(site);
  Py_CLEAR(site->result);
}

static bool has_dtype(dflow_msg* msg, const char* dtype) {
  // A NULL descr has set an exception, which the call passes on.
  PyObject* answer = PyObject_CallMethod(dfpy_hooks, "dtype_matches", "sO", dtype, dfpy_descr_of(msg));
  if (answer == NULL) return dfpy_fail(dfrt_current_node(), DFLOW_E_UDF_FAILED, "bridge");
  const bool matches = answer == Py_True;
  Py_DECREF(answer);
  return matches;
}

static void reject(dflow_call* call, dflow_msg* msg, const dflow_mismatch* mismatch) {
  const call_site* site = dfrt_call_host(call);
  dfpy_raise(PyObject_CallMethod(site->owner, "mismatch", "NiIsszL", dfpy_to_value(msg, false),
                                 mismatch->is_output, mismatch->index, mismatch->port, mismatch->expected,
                                 mismatch->size_name, (long long)mismatch->size));
  fail_in_bridge(call);
}

const dflow_python_api dfpy_steps = {construct, close_node, parameters, view,  invoke,
                                     adopt,     finish,     has_dtype,  reject};
