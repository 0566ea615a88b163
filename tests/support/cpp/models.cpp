// Runs the model that the user data names.
#include <flow_func/meta_flow_func.h>

class Choose : public dflow::MetaFlowFunc {
 public:
  int32_t Proc(const std::vector<dflow::FlowMsg>& inputs) override {
    std::vector<dflow::FlowMsg> outputs;
    const int32_t status = context_->RunFlowModel(context_->GetUserData(), inputs, outputs);
    return status != FLOW_FUNC_SUCCESS ? status : context_->SetOutput(0, outputs[0]);
  }
};
REGISTER_FLOW_FUNC("Choose", Choose);
