// The C ABI between the runtime and a UDF library.
//
// A library imports no symbol of ours. It exports dflow_library_entry(), is handed a table of functions, and
// answers with its factories. Structs and enums only ever grow at the end, and each addition raises
// DFLOW_ABI_VERSION; a runtime loads every library of its own version or an older one.
//
// Ownership: a function that returns `dflow_msg*` gives the caller one reference, to be given back with
// release(). Every other pointer, argument or result, is borrowed. No C++ exception may cross this boundary.
#ifndef DFLOW_UDF_H_
#define DFLOW_UDF_H_

#ifndef DFLOW_DECLARATIONS_ONLY
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#endif

#ifdef __cplusplus
extern "C" {
#endif

enum {
  DFLOW_ABI_VERSION = 3,
  DFLOW_MAX_RANK = 32,
  DFLOW_MAX_USER_DATA = 64,
  DFLOW_MAX_STREAM_NAME = 64,
};

// What a factory's functions and procs return. Any other value is a failure too.
enum {
  DFLOW_STATUS_OK = 0,
  DFLOW_STATUS_FAILED = 564000,
  DFLOW_STATUS_INIT_AGAIN = 564002,    // call init() again after a pause
  DFLOW_STATUS_PROC_PENDING = 564003,  // call the proc again after a pause, with the same inputs
};

#define DFLOW_CODES(X)                                 \
  X(DFLOW_OK, "ok")                                    \
  X(DFLOW_E_GRAPH_SHAPE, "misconfig.graph_shape")      \
  X(DFLOW_E_TYPE, "misconfig.type")                    \
  X(DFLOW_E_OPTION, "misconfig.option")                \
  X(DFLOW_E_VERSION, "misconfig.version")              \
  X(DFLOW_E_LOAD, "build.load")                        \
  X(DFLOW_E_UDF_FAILED, "runtime.udf_failed")          \
  X(DFLOW_E_INIT_FAILED, "runtime.init_failed")        \
  X(DFLOW_E_NODE_FAILED, "runtime.node_failed")        \
  X(DFLOW_E_TIMEOUT, "runtime.timeout")                \
  X(DFLOW_E_CLOSED, "runtime.closed")                  \
  X(DFLOW_E_SUSPENDED, "runtime.suspended")            \
  X(DFLOW_E_DROPPED, "runtime.dropped")                \
  X(DFLOW_E_DEADLOCK, "runtime.deadlock")              \
  X(DFLOW_E_MEMORY, "resource.memory")                 \
  X(DFLOW_E_EXECUTOR_DIED, "runtime.executor_died")    \
  X(DFLOW_E_PLUGIN_MISSING, "build.plugin_missing")    \
  X(DFLOW_E_FILE_NOT_FOUND, "io.file_not_found")       \
  X(DFLOW_E_PERMISSION_DENIED, "io.permission_denied") \
  X(DFLOW_E_CONNECTION_FAILED, "io.connection_failed") \
  X(DFLOW_E_CODEC_FAILED, "codec.failed")              \
  X(DFLOW_E_CANCELLED, "runtime.cancelled")            \
  X(DFLOW_E_OVERLOADED, "runtime.overloaded")          \
  X(DFLOW_E_STATE_LOST, "runtime.state_lost")

#define DFLOW_CODE_ENUMERATOR(code, name) code,
typedef enum dflow_code { DFLOW_CODES(DFLOW_CODE_ENUMERATOR) } dflow_code;

// Enumerator, NumPy's name, bytes an element. All in the machine's byte order.
#define DFLOW_DTYPES(X)              \
  X(DFLOW_DTYPE_OTHER, "other", 0)   \
  X(DFLOW_BOOL, "bool", 1)           \
  X(DFLOW_INT8, "int8", 1)           \
  X(DFLOW_INT16, "int16", 2)         \
  X(DFLOW_INT32, "int32", 4)         \
  X(DFLOW_INT64, "int64", 8)         \
  X(DFLOW_UINT8, "uint8", 1)         \
  X(DFLOW_UINT16, "uint16", 2)       \
  X(DFLOW_UINT32, "uint32", 4)       \
  X(DFLOW_UINT64, "uint64", 8)       \
  X(DFLOW_FLOAT16, "float16", 2)     \
  X(DFLOW_FLOAT32, "float32", 4)     \
  X(DFLOW_FLOAT64, "float64", 8)     \
  X(DFLOW_COMPLEX64, "complex64", 8) \
  X(DFLOW_COMPLEX128, "complex128", 16)

#define DFLOW_DTYPE_ENUMERATOR(dtype, name, size) dtype,
typedef enum dflow_dtype { DFLOW_DTYPES(DFLOW_DTYPE_ENUMERATOR) } dflow_dtype;

enum {
  DFLOW_MSG_TENSOR = 0,
  DFLOW_MSG_RAW = 1,
  DFLOW_MSG_TENSOR_LIST = 2,  // messages; those of df.gather need not be tensors
  DFLOW_MSG_OBJECT = 3,       // a Python object, which C++ can only pass on
  DFLOW_MSG_NONE = 4,         // Python's None
  DFLOW_MSG_USER = 1024       // and above: raw bytes under a type of the user's choosing
};

enum { DFLOW_FLAG_EOS = 1, DFLOW_FLAG_SEG = 2 };

typedef struct dflow_msg dflow_msg;    // a private header, and a shared, counted buffer
typedef struct dflow_node dflow_node;  // valid from create() until destroy() returns, on any thread
typedef struct dflow_call dflow_call;  // valid until the proc returns, on one thread at a time

typedef struct dflow_hold dflow_hold;  // a transaction that a window keeps from finishing

typedef struct dflow_payload {
  int32_t type;  // DFLOW_MSG_*
  dflow_dtype dtype;
  int32_t rank;  // -1 unless the message is a tensor or an object shaped like one
  const int64_t* shape;
  const void* data;  // a tensor is C-contiguous, and aligned at least for its dtype
  uint64_t size;     // in bytes
} dflow_payload;

typedef struct dflow_meta {
  uint64_t trans_id;
  int64_t stream_id;  // or the hash of a str; see stream_name()
  double start_time;  // seconds
  double end_time;
  uint32_t flags;    // DFLOW_FLAG_*
  int32_t ret_code;  // not 0 on an output: the transaction fails
  uint32_t data_label;
  uint32_t route_label;
} dflow_meta;

enum {
  DFLOW_META_TRANS_ID = 1,
  DFLOW_META_STREAM_ID = 2,
  DFLOW_META_START_TIME = 4,
  DFLOW_META_END_TIME = 8,
  DFLOW_META_FLAGS = 16,
  DFLOW_META_RET_CODE = 32,
};

typedef enum dflow_attr_kind {
  DFLOW_ATTR_BOOL,
  DFLOW_ATTR_INT,
  DFLOW_ATTR_FLOAT,
  DFLOW_ATTR_STRING,
  DFLOW_ATTR_DTYPE,
  DFLOW_ATTR_LIST,
} dflow_attr_kind;

typedef struct dflow_attr_value {
  dflow_attr_kind kind;
  int64_t integer;                       // BOOL, INT, DTYPE
  double real;                           // FLOAT
  const char* text;                      // STRING: UTF-8, `size` bytes
  const struct dflow_attr_value* items;  // LIST: `size` values
  uint64_t size;
} dflow_attr_value;

typedef struct dflow_params {
  const char* name;
  const char* device;
  uint32_t replica;
  uint32_t input_count;  // over all the procs that the graph calls
  uint32_t output_count;
} dflow_params;

typedef enum dflow_affinity { DFLOW_AFFINITY_NONE, DFLOW_AFFINITY_ROW, DFLOW_AFFINITY_COLUMN } dflow_affinity;

// Where an output lies in a grid of work.
typedef struct dflow_balance {
  dflow_affinity affinity;
  int32_t rows;
  int32_t columns;
  const int32_t* weights;  // row by row; NULL for all 1
  int32_t row;
  int32_t column;
} dflow_balance;

// Which window a call must send, after it has taken its input if it has one.
typedef enum dflow_flush {
  DFLOW_FLUSH_NONE,
  DFLOW_FLUSH_STREAM,  // that of this call's stream_id, because of an EOS or SEG flag
  DFLOW_FLUSH_DUE,     // that of this call's stream_id, if its timeout has passed
  DFLOW_FLUSH_ANY,     // any, at the end of the stream; calls repeat until none is sent
} dflow_flush;

// Python's logging levels.
enum { DFLOW_LOG_DEBUG = 10, DFLOW_LOG_INFO = 20, DFLOW_LOG_WARNING = 30, DFLOW_LOG_ERROR = 40 };

// Memory that is not the pool's, and does not count against the memory limit.
typedef struct dflow_foreign {
  const void* data;
  bool is_writable;  // by its only reader
  // Called when the last reference goes: on any thread, perhaps under a lock of the runtime's or after the
  // run has closed, so its library must stay loaded. It may call none of the runtime's functions.
  void (*release)(void* context);
  void* context;
} dflow_foreign;

// One spec that a message did not meet.
typedef struct dflow_mismatch {
  bool is_output;
  uint32_t index;         // of the input or output
  const char* port;       // the parameter's name
  const char* expected;   // the spec, as text
  const char* size_name;  // a named size that an earlier axis had fixed, or NULL
  int64_t size;
} dflow_mismatch;

// The steps of a Python call, for generated wrappers. A step that returns false has failed the call.
typedef struct dflow_python_api {
  int32_t (*construct)(dflow_node* node);
  int32_t (*close)(dflow_node* node);
  // For each input, the index of the parameter that it feeds.
  const uint32_t* (*parameters)(dflow_call* call);
  bool (*view)(dflow_call* call, uint32_t input, dflow_msg* msg);
  bool (*invoke)(dflow_call* call, uint32_t output_count);
  // Leaves NULL in `msg` for df.SKIP.
  bool (*adopt)(dflow_call* call, uint32_t output, dflow_msg** msg);
  // Drops whatever the steps above still hold.
  void (*finish)(dflow_call* call);
  // For dtypes that dflow_dtype does not list.
  bool (*has_dtype)(dflow_msg* msg, const char* dtype);
  void (*reject)(dflow_call* call, dflow_msg* msg, const dflow_mismatch* mismatch);
} dflow_python_api;

typedef struct dflow_api {
  uint32_t abi_version;
  const dflow_python_api* python;  // NULL where there is no interpreter

  const dflow_params* (*params)(const dflow_node* node);
  const dflow_attr_value* (*attr)(const dflow_node* node, const char* name);  // NULL if there is none
  // Here and in the alloc functions, a NULL node is the one whose code this thread is running.
  void (*log)(dflow_node* node, int32_t level, const char* text);
  // Says why the running create(), init() or proc is about to return a failure. In a proc,
  // DFLOW_E_NODE_FAILED (also the default) fails the run and any other code fails one transaction.
  // The first line says what; last lines that begin "hint: " and "reproduce: " go to those fields of the
  // report.
  void (*fail)(dflow_node* node, dflow_code code, const char* message);

  // Contents are not initialised. NULL if the pool is at its limit or an argument is out of range.
  dflow_msg* (*alloc_tensor)(dflow_node* node, dflow_dtype dtype, int32_t rank, const int64_t* shape);
  dflow_msg* (*alloc_raw)(dflow_node* node, int32_t type, uint64_t size);
  dflow_msg* (*retain)(dflow_msg* msg);
  void (*release)(dflow_msg* msg);

  // The pointers stay valid, and up to date, for as long as the message does.
  const dflow_payload* (*payload)(const dflow_msg* msg);
  const dflow_meta* (*meta)(const dflow_msg* msg);
  // Copies the buffer first if it has another reader. NULL if the pool is at its limit.
  void* (*mutable_data)(dflow_msg* msg);
  // False, changing nothing, unless the message is a tensor of as many elements.
  bool (*reshape)(dflow_msg* msg, int32_t rank, const int64_t* shape);
  // Sets the DFLOW_META_* `fields`. An output inherits all others from the call's first input.
  void (*set_meta)(dflow_msg* msg, uint32_t fields, const dflow_meta* meta);

  const dflow_meta* (*call_meta)(const dflow_call* call);
  const void* (*user_data)(const dflow_call* call, uint32_t* size);
  // Sends the message as it is now, once the proc has returned. May be called several times for one output.
  // DFLOW_E_GRAPH_SHAPE if there is no such output.
  dflow_code (*set_output)(dflow_call* call, uint32_t output, dflow_msg* msg);
  // Fails this call's transaction and tells the nodes that catch exceptions.
  void (*raise_exception)(dflow_call* call, int32_t code, uint64_t context_id);
  // True, once, in a call made to deliver an exception.
  bool (*get_exception)(dflow_call* call, int32_t* code, uint64_t* context_id);
  // set_output() on a scatter or gather node. DFLOW_E_OPTION if the node does not allow this balance.
  dflow_code (*set_output_at)(dflow_call* call, uint32_t output, dflow_msg* msg,
                              const dflow_balance* balance);

  // A proc that takes queues is called once, without inputs, and its set_output() sends at once and waits for
  // room.
  uint32_t (*input_count)(const dflow_call* call);
  // Gives the caller a reference. A negative timeout waits for ever. Fails with DFLOW_E_TIMEOUT, with
  // DFLOW_E_CLOSED at the end of the stream, and with DFLOW_E_GRAPH_SHAPE on any thread but the proc's.
  dflow_code (*dequeue)(dflow_call* call, uint32_t input, double timeout, dflow_msg** msg);

  dflow_msg* (*make_list)(dflow_node* node, dflow_msg* const* items, uint64_t count);
  uint64_t (*list_size)(const dflow_msg* list);
  // A change to the item is a change to this list, and to no other reader's.
  dflow_msg* (*list_item)(dflow_msg* list, uint64_t index);

  // These two work for DFLOW_DTYPE_OTHER too.
  dflow_msg* (*alloc_like)(dflow_node* node, const dflow_msg* model, int32_t rank, const int64_t* shape);
  bool (*have_one_dtype)(const dflow_msg* first, const dflow_msg* second);
  // Sets every field, and the user data and attributes.
  void (*copy_meta)(dflow_msg* msg, const dflow_msg* source);

  // For the built-in windows. Times are monotonic nanoseconds. request_flush() replaces any earlier request
  // for this call's stream_id (before version 3, for any stream), and INT64_MAX means never.
  dflow_flush (*flush_reason)(const dflow_call* call);
  int64_t (*call_time)(const dflow_call* call);
  void (*request_flush)(dflow_call* call, int64_t time);

  // A tensor of rank 0 that Python gets as a NumPy scalar.
  dflow_msg* (*alloc_scalar)(dflow_node* node, dflow_dtype dtype);
  // Calls `work` once for each piece from 0 to `count`, here and on workers that are idle, and returns when
  // all are done. A piece may not block, or call any of these functions.
  void (*split)(dflow_call* call, uint64_t count, void (*work)(void* context, uint64_t piece), void* context);

  // Runs one of the node's models, from a list of tensors to a list of tensors. It gives NULL on failure,
  // which also fails the transaction if this is the proc's own thread.
  dflow_msg* (*run_model)(dflow_call* call, const char* name, dflow_msg* inputs);

  // As alloc_tensor(), over memory that the message then owns. If it fails, the caller still owns the memory.
  dflow_msg* (*wrap_tensor)(dflow_node* node, dflow_dtype dtype, int32_t rank, const int64_t* shape,
                            const dflow_foreign* memory);
  // A JSON object of strings. The message then inherits neither attributes nor user data, but keeps user data
  // that it has. False without memory.
  bool (*set_attributes)(dflow_msg* msg, const char* json, uint64_t size);
  // In a source: this call is its last, whatever it gives.
  void (*end_source)(dflow_call* call);

  // Since version 2, for the built-in windows, which may learn only in a later call that a member cannot go
  // out. hold() leaves the outcome of this call's transaction open; it gives NULL in any other node.
  dflow_hold* (*hold)(dflow_call* call);
  // Ends a hold, in any call of the same node. DFLOW_OK keeps the member, DFLOW_E_DROPPED counts it as
  // dropped, and any other code fails its transaction with `message`. With a NULL hold, only the node counts
  // it; then the call may be NULL too, as in destroy().
  void (*settle)(dflow_call* call, dflow_hold* hold, dflow_code code, const char* message);

  // Since version 2. The message's attributes as a JSON object of strings, which is not NUL-terminated. Its
  // size is 0 if there are none.
  const char* (*attributes)(const dflow_msg* msg, uint64_t* size);

  // Since version 2, for the built-in generators. After yield(), what this call has set goes out as one item
  // of its transaction, and the proc is called again with the same inputs when there is room. If the
  // transaction has failed or was cancelled meanwhile, the next call is for another one, so is_resumed() says
  // whether a call continues the last.
  void (*yield)(dflow_call* call);
  bool (*is_resumed)(const dflow_call* call);
  // How many threads of this process can compute at once, within its affinity and its cgroup's quota.
  uint32_t (*cpu_count)(void);

  // Since version 3. The message's stream_id if that is a str, as UTF-8 that is not NUL-terminated; else
  // NULL.
  const char* (*stream_name)(const dflow_msg* msg, uint64_t* size);
  // Sets the stream_id to a str. DFLOW_E_OPTION beyond DFLOW_MAX_STREAM_NAME bytes, or DFLOW_E_MEMORY.
  dflow_code (*set_stream_name)(dflow_msg* msg, const char* text, uint64_t size);
  // Since version 3. Whether nobody waits for this call any more, so that it may as well return. Any thread
  // may ask while the call is under way.
  bool (*is_cancelled)(dflow_call* call);
} dflow_api;

typedef struct dflow_proc {
  const char* name;  // "__call__" for the one proc of a single func
  int32_t (*call)(void* self, const void* data, dflow_call* call, dflow_msg* const* inputs, uint32_t count);
  const void* data;
  bool takes_queues;
} dflow_proc;

typedef enum dflow_factory_kind {
  DFLOW_SINGLE_FUNC,
  DFLOW_MULTI_FUNC,
  DFLOW_MULTI_FUNC_WITH_QUEUES,
} dflow_factory_kind;

// Any of the functions may be NULL.
typedef struct dflow_factory {
  const char* name;
  dflow_factory_kind kind;
  bool is_python;  // its procs, attach() and detach() need the interpreter
  const dflow_proc* procs;
  uint32_t proc_count;
  // On the loader thread. destroy() follows every create() that succeeded.
  int32_t (*create)(dflow_node* node, void** self);
  int32_t (*init)(void* self);
  void (*destroy)(void* self);
  // With attach(), the node gets a thread of its own for attach(), every call and detach().
  int32_t (*attach)(dflow_node* node);
  int32_t (*detach)(dflow_node* node);
} dflow_factory;

typedef struct dflow_library {
  uint32_t abi_version;  // first in every version
  uint32_t factory_count;
  const dflow_factory* const* factories;
} dflow_library;

// The type of dflow_library_entry(). It may be called again after dlclose(), which often unloads nothing.
typedef const dflow_library* (*dflow_library_entry_fn)(const dflow_api* api);

#ifdef __cplusplus
}
#endif

#endif  // DFLOW_UDF_H_
