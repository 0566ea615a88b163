// Python values as messages (value.c), as bytes for another process (packing.c), and back (reading.c).
#pragma once

#include "array.h"

enum {
  DFPY_GIVEN = 1,    // the sender's one reference is about to be dropped
  DFPY_PICKLED = 2,  // an object is pickled before its sender goes on, so it needs no snapshot
};
dflow_msg* dfpy_to_message(dfrt_pool* pool, PyObject* value, unsigned sending);
// The result of a batch, as a message that the runtime can split.
dflow_msg* dfpy_batch_to_message(dfrt_pool* pool, PyObject* value, unsigned sending);
// An int or a str.
PyObject* dfpy_stream_id(const dflow_msg* msg);
// The message's metadata, as the tuple that _bridge.pyi describes.
PyObject* dfpy_meta_tuple(const dflow_msg* msg);

bool dfpy_init_packing(void);
// Replaces the message's object with its pickle. `node` is named in errors.
bool dfpy_pack(PyObject* packer, const char* node, dflow_msg* msg);
// Unpickles the message. Large arrays stay in the message's buffer if `may_take`, and else are copies.
PyObject* dfpy_unpack(const dflow_msg* msg, bool may_take);
bool dfpy_pack_for_node(dflow_node* node, dflow_msg* msg);
dfrt_buffer* dfpy_pack_cause(dflow_node* node, const char* step, const dfrt_buffer* cause);

// With `is_result`, the value is the caller's own, and the message must not be read again. Otherwise the
// message stays as it is, and the value's arrays are read-only.
PyObject* dfpy_to_value(dflow_msg* msg, bool is_result);
// For a call that reads the message once, and so may take what nobody else reads. `site` identifies its
// replica. With `wants_tensor`, an array arrives as a torch tensor.
PyObject* dfpy_to_input(dflow_msg* msg, const dflow_call* call, PyObject* site, bool wants_tensor);
// Borrowed: a dict that lives as long as a join reuses the message. It maps each call site to its copy of the
// value, and holds the spec checks that the value has passed.
PyObject* dfpy_reuse_cache(const dflow_msg* msg);
