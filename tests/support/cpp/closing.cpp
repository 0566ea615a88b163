// For dflow-exec: a node that says when it is closed, and whose procs stall, fail or die on request.
#include <flow_func/meta_multi_func.h>

#include <chrono>
#include <cstdio>
#include <filesystem>
#include <thread>

using Context = dflow::MetaRunContext;
using Inputs = std::vector<dflow::FlowMsg>;

class Closing : public dflow::MetaMultiFunc {
 public:
  ~Closing() override { std::fputs("closed\n", stderr); }

  // Relays a number, unless the working directory has a file named fail-<number> or hold-<number>.
  int32_t Relay(Context& context, const Inputs& inputs) {
    const std::string number = std::to_string(*inputs[0].GetTensor().GetData<int64_t>());
    if (std::filesystem::exists("fail-" + number)) context.RaiseException(1, 0);
    while (std::filesystem::exists("hold-" + number))
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    return context.SetOutput(0, inputs[0]);
  }

  // A source that never ends, or fails after two numbers if there is a file named die.
  int32_t Count(Context& context, const Inputs&) {
    if (++count_ == 3) {
      if (std::filesystem::exists("die")) return FLOW_FUNC_FAILED;
      std::fputs("running\n", stderr);
    }
    const dflow::FlowMsg msg = context.AllocTensorMsg({}, dflow::DataType::kInt64);
    *msg.GetTensor().GetMutableData<int64_t>() = count_;
    return context.SetOutput(0, msg);
  }

 private:
  int64_t count_ = 0;
};

FLOW_FUNC_REGISTRAR(Closing).RegProcFunc("Relay", &Closing::Relay).RegProcFunc("Count", &Closing::Count);
