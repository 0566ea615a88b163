// What generated wrappers of Python UDFs are written in. Not for hand-written code.
//
// It includes nothing of the C++ library, so a wrapper compiles in a few hundredths of a second. Nothing here
// has a destructor: the interpreter may end a thread in mid-call, and the unwinding must run no code.
#ifndef DFLOW_PYTHON_UDF_H_
#define DFLOW_PYTHON_UDF_H_

#include <dflow/udf.h>

namespace dflow::python {

// Static, since a wrapper is one file: an inline variable could be shared between libraries.
static const dflow_api* api;

// One axis of a spec.
struct Size {
  int64_t value;     // the size itself, or for a name its index among the proc's names
  const char* name;  // nullptr for a fixed size
};

constexpr Size Fixed(int64_t size) { return {size, nullptr}; }
constexpr Size Named(int64_t index, const char* name) { return {index, name}; }

constexpr int32_t kAnyRank = -1;

struct Spec {
  const char* port;        // the parameter's name, or "" for an output
  const char* text;        // as shown in an error
  dflow_dtype dtype;       // DFLOW_DTYPE_OTHER leaves the check to dtype_name
  const char* dtype_name;  // nullptr for any dtype
  int32_t rank;
  const Size* shape;
  bool allows_none;
};

// One call of a proc whose specs use kNames named sizes. Each step returns false once the call has failed.
template <int kNames>
class Frame {
 public:
  Frame(dflow_call* call, dflow_msg* const* inputs, uint32_t count)
      : call_(call), inputs_(inputs), count_(count), parameters_(api->python->parameters(call)) {
    for (int64_t& size : sizes_) size = kUnbound;
  }

  // Checks and passes the streams that feed a parameter: none for a constant, several for *args.
  bool Take(uint32_t parameter, const Spec* spec = nullptr) {
    for (uint32_t input = 0; input < count_; ++input) {
      if (parameters_[input] != parameter) continue;
      if (spec != nullptr && !Check(inputs_[input], *spec, false, input)) return false;
      if (!api->python->view(call_, input, inputs_[input])) return false;
    }
    return true;
  }

  // A generator is called again for each item, and this then resumes it.
  bool Invoke(uint32_t output_count) { return api->python->invoke(call_, output_count); }

  // Adopts, checks and sends one result.
  bool Give(uint32_t output, const Spec* spec = nullptr) {
    dflow_msg* msg = nullptr;
    if (!api->python->adopt(call_, output, &msg)) return false;
    if (msg == nullptr) return true;
    const bool sent = (spec == nullptr || Check(msg, *spec, true, output)) &&
                      api->set_output(call_, output, msg) == DFLOW_OK;
    api->release(msg);
    return sent;
  }

  int32_t Finish(bool succeeded) {
    if (succeeded) return DFLOW_STATUS_OK;
    api->python->finish(call_);
    return DFLOW_STATUS_FAILED;
  }

 private:
  static constexpr int64_t kUnbound = -1;

  static bool HasDtype(dflow_msg* msg, const dflow_payload& payload, const Spec& spec) {
    if (spec.dtype_name == nullptr) return true;
    if (spec.dtype != DFLOW_DTYPE_OTHER) return payload.dtype == spec.dtype;
    return api->python->has_dtype(msg, spec.dtype_name);
  }

  bool Check(dflow_msg* msg, const Spec& spec, bool is_output, uint32_t index) {
    const dflow_payload& payload = *api->payload(msg);
    if (spec.allows_none && payload.type == DFLOW_MSG_NONE) return true;
    dflow_mismatch mismatch = {is_output, index, spec.port, spec.text, nullptr, 0};
    bool fits = payload.rank >= 0 && HasDtype(msg, payload, spec) &&
                (spec.rank == kAnyRank || spec.rank == payload.rank);
    for (int32_t axis = 0; fits && axis < spec.rank; ++axis) {
      const Size& size = spec.shape[axis];
      if (size.name == nullptr) {
        fits = payload.shape[axis] == size.value;
      } else if (sizes_[size.value] == kUnbound) {
        sizes_[size.value] = payload.shape[axis];
      } else if (sizes_[size.value] != payload.shape[axis]) {
        fits = false;
        mismatch.size_name = size.name;
        mismatch.size = sizes_[size.value];
      }
    }
    if (!fits) api->python->reject(call_, msg, &mismatch);
    return fits;
  }

  dflow_call* call_;
  dflow_msg* const* inputs_;
  uint32_t count_;
  const uint32_t* parameters_;
  int64_t sizes_[kNames > 0 ? kNames : 1];
};

static inline int32_t Construct(dflow_node* node) { return api->python->construct(node); }
static inline int32_t Close(dflow_node* node) { return api->python->close(node); }

template <uint32_t kCount>
constexpr dflow_factory Function(const char* name, const dflow_proc (&procs)[kCount]) {
  return {name, DFLOW_SINGLE_FUNC, true, procs, kCount, nullptr, nullptr, nullptr, nullptr, nullptr};
}

// A class, a generator or a Queue function.
template <uint32_t kCount>
constexpr dflow_factory WithOwnThread(const char* name, const dflow_proc (&procs)[kCount]) {
  dflow_factory_kind kind = DFLOW_MULTI_FUNC;
  for (const dflow_proc& proc : procs) kind = proc.takes_queues ? DFLOW_MULTI_FUNC_WITH_QUEUES : kind;
  return {name, kind, true, procs, kCount, nullptr, nullptr, nullptr, Construct, Close};
}

}  // namespace dflow::python

#define DFLOW_EXPORT_PYTHON_UDF(factory)                                                      \
  extern "C" __attribute__((visibility("default"))) const dflow_library* dflow_library_entry( \
      const dflow_api* df_api) {                                                              \
    static const dflow_factory* const df_factories[] = {&(factory)};                          \
    static const dflow_library df_library = {DFLOW_ABI_VERSION, 1, df_factories};             \
    if (dflow::python::api != df_api) dflow::python::api = df_api;                            \
    return &df_library;                                                                       \
  }

#endif  // DFLOW_PYTHON_UDF_H_
