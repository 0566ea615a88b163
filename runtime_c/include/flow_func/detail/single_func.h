// The base class of a UDF with one proc. Include <flow_func/meta_flow_func.h>.
#pragma once

#include <flow_func/detail/library.h>

namespace dflow {

class MetaFlowFunc {
 public:
  virtual ~MetaFlowFunc() = default;

  // Any status but FLOW_FUNC_SUCCESS and FLOW_FUNC_ERR_INIT_AGAIN fails the start.
  virtual int32_t Init() { return FLOW_FUNC_SUCCESS; }
  // One call at a time, on any thread. Any status but FLOW_FUNC_SUCCESS and FLOW_FUNC_ERR_PROC_PENDING fails
  // the run.
  virtual int32_t Proc(const std::vector<FlowMsg>& inputs) = 0;

 protected:
  MetaContext* context_ = detail::constructing;
};

namespace detail {

template <typename Func>
bool RegisterSingleFunc(const std::string& name) {
  static_assert(std::is_base_of_v<MetaFlowFunc, Func>, "REGISTER_FLOW_FUNC takes a dflow::MetaFlowFunc");
  const auto init = [](void* self) {
    auto& instance = InstanceOf<Func>::From(self);
    return instance.Run("Init", nullptr, [&] { return static_cast<MetaFlowFunc&>(instance.func).Init(); });
  };
  const auto proc = [](void* self, const void*, dflow_call* call, dflow_msg* const* inputs, uint32_t count) {
    auto& instance = InstanceOf<Func>::From(self);
    MetaFlowFunc& func = instance.func;
    return instance.RunProc("Proc", call, inputs, count, [&](auto& messages) { return func.Proc(messages); });
  };
  ThisLibrary().Register<Func>(name, DFLOW_SINGLE_FUNC, init).AddProc("__call__", proc, nullptr);
  return true;
}

}  // namespace detail
}  // namespace dflow

#define REGISTER_FLOW_FUNC(name, ...)                        \
  [[maybe_unused]] static const bool FLOW_FUNC_UNIQUE_NAME = \
      ::dflow::detail::RegisterSingleFunc<__VA_ARGS__>(name)
