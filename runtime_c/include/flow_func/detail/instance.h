// One node's object behind the C ABI. No exception gets past it.
#pragma once

#include <cxxabi.h>
#include <flow_func/detail/log.h>
#include <flow_func/flow_msg_queue.h>
#include <flow_func/meta_context.h>
#include <unistd.h>

#include <cstdlib>
#include <typeinfo>

namespace dflow::detail {

// The context of the object that is being constructed, so that its constructor can use it.
FLOW_FUNC_PER_LIBRARY inline thread_local MetaContext* constructing = nullptr;

inline void Fail(dflow_node* node, dflow_code code, const char* step, const std::string& what) {
  api->fail(node, code, (step + what).c_str());
}

inline std::string ThrownType() {
  const std::type_info* type = abi::__cxa_current_exception_type();
  char* demangled = type != nullptr ? abi::__cxa_demangle(type->name(), nullptr, nullptr, nullptr) : nullptr;
  const std::string name = demangled != nullptr ? demangled : "an exception";
  std::free(demangled);
  return name;
}

class RunningScope {
 public:
  explicit RunningScope(dflow_node* node) : slot_(&running) {
    // Or the compiler would look up the thread's variable a second time, by a call.
    __asm__("" : "+r"(slot_));
    outer_ = std::exchange(*slot_, node);
  }
  RunningScope(const RunningScope&) = delete;
  RunningScope& operator=(const RunningScope&) = delete;
  ~RunningScope() { *slot_ = outer_; }

 private:
  dflow_node** slot_;
  dflow_node* outer_;
};

// Inside a catch.
[[gnu::cold, gnu::noinline]] inline void FailWithThrown(dflow_node* node, const char* step) {
  try {
    throw;
#ifdef __GLIBCXX__
  } catch (abi::__forced_unwind&) {
    // An exiting interpreter is ending this thread. Swallowing that would abort the process.
    for (;;) pause();
#endif
  } catch (const Error& error) {
    api->fail(node, error.code, error.what());
  } catch (const std::exception& error) {
    Fail(node, DFLOW_E_NODE_FAILED, step, " threw " + ThrownType() + ": " + error.what());
  } catch (...) {
    Fail(node, DFLOW_E_NODE_FAILED, step, " threw " + ThrownType());
  }
}

template <typename Body>
int32_t Guard(dflow_node* node, const char* step, Body&& body) {
  const RunningScope scope(node);
  try {
    return body();
  } catch (...) {
    FailWithThrown(node, step);
    return FLOW_FUNC_FAILED;
  }
}

inline void CloseLog(dflow_node* node) {
  Guard(node, "the log", [&] {
    ThisLibrarysLogLimits().Close(node);
    return FLOW_FUNC_SUCCESS;
  });
}

struct Instance {
  explicit Instance(dflow_node* node) : context(node) {}
  virtual ~Instance() noexcept(false) {}

  // Runs Init or a proc.
  template <typename Body>
  int32_t Run(const char* step, dflow_call* call, Body&& body) {
    context.call_ = call;
    context.refused_status_ = FLOW_FUNC_SUCCESS;
    const int32_t status = Guard(context.node_, step, [&] {
      const int32_t returned = body();
      if (returned != FLOW_FUNC_SUCCESS && returned == context.refused_status_) FailWithRefusal(step);
      return returned;
    });
    context.call_ = nullptr;
    return status;
  }

  // The runtime holds the messages during the call, so the proc's handles only borrow them.
  template <typename Proc>
  int32_t RunProc(const char* step, dflow_call* call, dflow_msg* const* messages, uint32_t count,
                  Proc&& proc) {
    const int32_t status = Run(step, call, [&] {
      if (inputs.size() != count) inputs.resize(count);
      for (FlowMsg& input : inputs) input.msg_ = *messages++;
      return proc(std::as_const(inputs));
    });
    for (FlowMsg& input : inputs) input.msg_ = nullptr;
    return status;
  }

  [[gnu::cold, gnu::noinline]] void FailWithRefusal(const char* step) const {
    Fail(context.node_, DFLOW_E_NODE_FAILED, step,
         " returned " + std::to_string(context.refused_status_) + ": " + context.refusal_);
  }

  // With a context of its own, since other procs of the object run while it waits.
  template <typename Body>
  int32_t RunWithQueues(const char* step, dflow_call* call, Body&& body) {
    return Guard(context.node_, step, [&] {
      MetaRunContext own(context.node_);
      own.call_ = call;
      std::vector<FlowMsgQueue> queues;
      for (uint32_t input = 0; input < api->input_count(call); ++input) queues.emplace_back(call, input);
      const int32_t status = body(own, queues);
      return status == FLOW_FUNC_ERR_END_OF_STREAM ? FLOW_FUNC_SUCCESS : status;
    });
  }

  static void Destroy(void* self) {
    Instance* instance = static_cast<Instance*>(self);
    dflow_node* node = instance->context.node_;
    Guard(node, "the destructor", [&] {
      delete instance;
      return FLOW_FUNC_SUCCESS;
    });
    CloseLog(node);
  }

  MetaContext context;
  // A member, so that a call allocates nothing.
  std::vector<FlowMsg> inputs;
};

template <typename Func>
struct InstanceOf final : Instance {
  explicit InstanceOf(dflow_node* node) : Instance(node), func((constructing = &context, Func())) {}

  static InstanceOf& From(void* self) { return static_cast<InstanceOf&>(*static_cast<Instance*>(self)); }

  static int32_t Create(dflow_node* node, void** self) {
    const int32_t status = Guard(node, "the constructor", [&] {
      *self = static_cast<Instance*>(new InstanceOf(node));
      return FLOW_FUNC_SUCCESS;
    });
    if (status != FLOW_FUNC_SUCCESS) CloseLog(node);
    return status;
  }

  Func func;
};

}  // namespace dflow::detail
