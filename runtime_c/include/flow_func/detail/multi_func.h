// The base class of a UDF with several procs. Include <flow_func/meta_multi_func.h>.
#pragma once

#include <flow_func/detail/library.h>

namespace dflow {

// Its procs share the one object, one call at a time.
class MetaMultiFunc {
 public:
  virtual ~MetaMultiFunc() = default;

  // Once for all the procs. Statuses are as for MetaFlowFunc.
  virtual int32_t Init(MetaParams&) { return FLOW_FUNC_SUCCESS; }
};

namespace detail {

template <typename Func>
class Registrar {
  static_assert(std::is_base_of_v<MetaMultiFunc, Func>, "FLOW_FUNC_REGISTRAR takes a dflow::MetaMultiFunc");

 public:
  using Proc = int32_t (Func::*)(MetaRunContext&, const std::vector<FlowMsg>&);
  using QueueProc = int32_t (Func::*)(MetaRunContext&, std::vector<FlowMsgQueue>&);

  explicit Registrar(const std::string& name)
      : registration_(&ThisLibrary().Register<Func>(name, DFLOW_MULTI_FUNC, Init)) {}

  Registrar RegProcFunc(const std::string& name, Proc proc) const {
    registration_->AddProc(name, Call, std::make_shared<Named<Proc>>(Named<Proc>{name, proc}));
    return *this;
  }

  // It is called once, and reads its inputs itself.
  Registrar RegProcFuncWithQ(const std::string& name, QueueProc proc) const {
    registration_->AddProc(name, CallWithQueues,
                           std::make_shared<Named<QueueProc>>(Named<QueueProc>{name, proc}), true);
    return *this;
  }

 private:
  template <typename Method>
  struct Named {
    std::string name;
    Method method;
  };

  static int32_t Init(void* self) {
    auto& instance = InstanceOf<Func>::From(self);
    MetaMultiFunc& func = instance.func;
    return instance.Run("Init", nullptr, [&] { return func.Init(instance.context); });
  }

  static int32_t Call(void* self, const void* data, dflow_call* call, dflow_msg* const* inputs,
                      uint32_t count) {
    auto& instance = InstanceOf<Func>::From(self);
    const auto& proc = *static_cast<const Named<Proc>*>(data);
    return instance.RunProc(proc.name.c_str(), call, inputs, count, [&](auto& messages) {
      return (instance.func.*proc.method)(instance.context, messages);
    });
  }

  static int32_t CallWithQueues(void* self, const void* data, dflow_call* call, dflow_msg* const*, uint32_t) {
    auto& instance = InstanceOf<Func>::From(self);
    const auto& proc = *static_cast<const Named<QueueProc>*>(data);
    return instance.RunWithQueues(proc.name.c_str(), call, [&](MetaRunContext& context, auto& queues) {
      return (instance.func.*proc.method)(context, queues);
    });
  }

  Registration* registration_;
};

}  // namespace detail
}  // namespace dflow

#define FLOW_FUNC_REGISTRAR(Class) \
  [[maybe_unused]] static const auto FLOW_FUNC_UNIQUE_NAME = ::dflow::detail::Registrar<Class>(#Class)
