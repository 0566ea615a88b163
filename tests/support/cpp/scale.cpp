#include <flow_func/meta_flow_func.h>

class Scale : public dflow::MetaFlowFunc {
 public:
  int32_t Init() override { return context_->GetAttr("factor", factor_); }

  int32_t Proc(const std::vector<dflow::FlowMsg>& inputs) override {
    const dflow::Tensor in = inputs[0].GetTensor();
    dflow::FlowMsg out = context_->AllocTensorMsg(in.GetShape(), dflow::DataType::kFloat32);
    const float* x = in.GetData<float>();
    float* y = out.GetTensor().GetMutableData<float>();
    for (int64_t i = 0; i < in.GetElementCnt(); ++i) y[i] = x[i] * factor_;
    return context_->SetOutput(0, out);
  }

 private:
  float factor_ = 1;
};
REGISTER_FLOW_FUNC("Scale", Scale);
