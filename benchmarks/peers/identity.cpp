// What GStreamer's fakesrc, identity and fakesink do.
#include <flow_func/meta_flow_func.h>

using dflow::FlowMsg;

class Source : public dflow::MetaFlowFunc {
 public:
  int32_t Init() override { return context_->GetAttr("count", left_); }

  int32_t Proc(const std::vector<FlowMsg>&) override {
    const FlowMsg msg = context_->AllocRawDataMsg(64);
    if (--left_ == 0) msg.SetFlowFlags(dflow::kEos);
    return context_->SetOutput(0, msg);
  }

 private:
  int64_t left_ = 0;
};
REGISTER_FLOW_FUNC("Source", Source);

class Identity : public dflow::MetaFlowFunc {
 public:
  int32_t Proc(const std::vector<FlowMsg>& inputs) override { return context_->SetOutput(0, inputs[0]); }
};
REGISTER_FLOW_FUNC("Identity", Identity);

class Sink : public dflow::MetaFlowFunc {
 public:
  int32_t Proc(const std::vector<FlowMsg>&) override { return FLOW_FUNC_SUCCESS; }
};
REGISTER_FLOW_FUNC("Sink", Sink);
