// Given a number other than 0, says that it has begun, and then waits until its call is cancelled.
#include <flow_func/meta_flow_func.h>

#include <chrono>
#include <thread>

class Patient : public dflow::MetaFlowFunc {
 public:
  int32_t Proc(const std::vector<dflow::FlowMsg>& inputs) override {
    if (*inputs[0].GetTensor().GetData<int32_t>() != 0) {
      FLOW_FUNC_LOG_WARN("it has begun");
      while (!context_->IsCancelled()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    return context_->IsCancelled() ? FLOW_FUNC_SUCCESS : context_->SetOutput(0, inputs[0]);
  }
};
REGISTER_FLOW_FUNC("Patient", Patient);
