// A kernel's library: the procs of each level, and the choice among them.
//
// DFLOW_LEVEL is the one being compiled: 1 for the baseline, and 3 or 4 for x86-64-v3 or v4. The lowest that
// a library has is compiled with DFLOW_LEVELS, in which bit n says that it has level n, and holds the entry.
#pragma once

#include <dflow/kernel/frame.h>

#ifndef DFLOW_LEVEL
#define DFLOW_LEVEL 1
#define DFLOW_LEVELS 2
#endif

extern "C" char* getenv(const char* name) noexcept;

namespace dflow::kernel {

template <int kLevel>
const dflow_factory* FactoryOfLevel(const dflow_api* given);
template <>
const dflow_factory* FactoryOfLevel<1>(const dflow_api* given);
template <>
const dflow_factory* FactoryOfLevel<3>(const dflow_api* given);
template <>
const dflow_factory* FactoryOfLevel<4>(const dflow_api* given);

namespace {

// 0 if the name is not that of a level.
inline int AllowedLevel() {
  const char* name = getenv("DFLOWC_CPU");
  if (name == nullptr || name[0] == 0 || __builtin_strcmp(name, "x86-64-v4") == 0) return 4;
  return __builtin_strcmp(name, "x86-64-v3") == 0 ? 3 : __builtin_strcmp(name, "baseline") == 0;
}

inline int ProcessorLevel() {
#ifdef __x86_64__
  __builtin_cpu_init();
#define DFLOW_HAS(feature) __builtin_cpu_supports(feature)
  if (DFLOW_HAS("avx2") && DFLOW_HAS("fma") && DFLOW_HAS("bmi") && DFLOW_HAS("bmi2")) {
    const bool has_v4 = DFLOW_HAS("avx512f") && DFLOW_HAS("avx512bw") && DFLOW_HAS("avx512cd") &&
                        DFLOW_HAS("avx512dq") && DFLOW_HAS("avx512vl");
    return has_v4 ? 4 : 3;
  }
#undef DFLOW_HAS
#endif
  return 1;
}

inline int32_t Create(dflow_node* node, void** self) {
  *self = node;
  if (AllowedLevel() > 0) return DFLOW_STATUS_OK;
  api->fail(node, DFLOW_E_OPTION, "DFLOWC_CPU must be baseline, x86-64-v3 or x86-64-v4");
  return DFLOW_STATUS_FAILED;
}

template <uint32_t kCount>
constexpr dflow_factory Factory(const char* name, const dflow_proc (&procs)[kCount]) {
  return {name, DFLOW_SINGLE_FUNC, false, procs, kCount, Create, nullptr, nullptr, nullptr, nullptr};
}

// Each level has its own list, since one may still be in use when the choice is made again.
template <int kLevel, int kLevels>
const dflow_library* BestLibrary(const dflow_api* given, int level) {
  constexpr bool kHasLower = (kLevels & ((1 << kLevel) - 1)) != 0;
  if constexpr ((kLevels >> kLevel & 1) != 0) {
    static const dflow_factory* factories[1];
    static const dflow_library library = {DFLOW_ABI_VERSION, 1, factories};
    if (level >= kLevel || !kHasLower) {
      factories[0] = FactoryOfLevel<kLevel>(given);
      return &library;
    }
  }
  if constexpr (kHasLower) return BestLibrary<kLevel - 1, kLevels>(given, level);
  return nullptr;
}

}  // namespace
}  // namespace dflow::kernel

#ifdef DFLOW_LEVELS
extern "C" __attribute__((visibility("default")))
const dflow_library* dflow_library_entry(const dflow_api* given) {
  using namespace dflow::kernel;
  return BestLibrary<4, DFLOW_LEVELS>(given, Minimum(AllowedLevel(), ProcessorLevel()));
}
#endif

#define DFLOW_EXPORT_KERNEL(factory)                                                         \
  template <>                                                                                \
  const dflow_factory* dflow::kernel::FactoryOfLevel<DFLOW_LEVEL>(const dflow_api* df_api) { \
    if (api != df_api) api = df_api;                                                         \
    return &(factory);                                                                       \
  }
