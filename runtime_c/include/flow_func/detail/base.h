// What all the headers share. Nothing in `detail` is for users.
#pragma once

#include <flow_func/flow_func_defines.h>

#include <stdexcept>
#include <string>

// Each library must have its own, even one that is built with default visibility.
#define FLOW_FUNC_PER_LIBRARY __attribute__((visibility("hidden")))

namespace dflow::detail {

// NULL until the runtime has entered the library.
FLOW_FUNC_PER_LIBRARY inline const dflow_api* api = nullptr;

// A misuse of the API. It ends the call with this code, and never crosses the ABI.
class Error : public std::runtime_error {
 public:
  Error(dflow_code error_code, const std::string& message) : std::runtime_error(message), code(error_code) {}
  dflow_code code;
};

inline std::string NameOf(dflow_dtype dtype) {
#define FLOW_FUNC_DTYPE_CASE(enumerator, name, size) \
  case enumerator:                                   \
    return name;
  switch (dtype) { DFLOW_DTYPES(FLOW_FUNC_DTYPE_CASE) }
#undef FLOW_FUNC_DTYPE_CASE
  return "unknown";
}

inline std::string Describe(dflow_dtype dtype, size_t rank, const int64_t* shape) {
  std::string text = (dtype == DFLOW_DTYPE_OTHER ? "a dtype that C++ lacks " : NameOf(dtype)) + "[";
  for (size_t axis = 0; axis < rank; ++axis) text += (axis > 0 ? " " : "") + std::to_string(shape[axis]);
  return text + "]";
}

}  // namespace dflow::detail
