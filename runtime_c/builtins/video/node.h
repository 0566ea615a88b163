// What all video nodes share, whether they use GStreamer or FFmpeg: attributes, failures and clocks.
#pragma once

#include <dlfcn.h>
#include <flow_func/meta_flow_func.h>

#include <cerrno>
#include <chrono>
#include <string>

namespace dflow::video {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// The first line says what went wrong, and the rest is detail.
using Error = detail::Error;

struct Fault {
  dflow_code code = DFLOW_OK;
  std::string what;
  std::string hint;
};

inline dflow_code CodeOfErrno(int number) {
  if (number == EACCES || number == EPERM || number == EROFS) return DFLOW_E_PERMISSION_DENIED;
  if (number == ENOSPC || number == EDQUOT || number == EFBIG) return DFLOW_E_MEMORY;
  return DFLOW_E_FILE_NOT_FOUND;
}

// Python gives every attribute, so a missing one is a bundle that was edited.
template <typename T>
T Attribute(const MetaParams& params, const char* name) {
  T value{};
  if (params.GetAttr(name, value) != FLOW_FUNC_SUCCESS)
    throw Error(DFLOW_E_OPTION, std::string("its attribute ") + name + " is missing or of another type");
  return value;
}

// Threads, log callbacks and frames that outlive their run call into this library after its last node has
// closed.
inline void KeepLibraryLoaded() {
  Dl_info self;
  if (dladdr(reinterpret_cast<void*>(&KeepLibraryLoaded), &self) == 0 ||
      dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_NODELETE) == nullptr) {
    throw Error(DFLOW_E_LOAD, "its library cannot be kept loaded");
  }
}

}  // namespace dflow::video
