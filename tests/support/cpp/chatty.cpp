// Logs its "text" attribute as many times as its input says, and once more for each of "farewells" as it
// closes.
#include <flow_func/meta_flow_func.h>

class Chatty : public dflow::MetaFlowFunc {
 public:
  ~Chatty() override {
    for (int64_t line = 0; line < farewells_; ++line) FLOW_FUNC_LOG_ERROR("farewell");
  }

  int32_t Init() override {
    context_->GetAttr("farewells", farewells_);
    FLOW_FUNC_LOG_DEBUG("debug");
    FLOW_FUNC_LOG_INFO("info");
    return context_->GetAttr("text", text_);
  }

  int32_t Proc(const std::vector<dflow::FlowMsg>& inputs) override {
    const int64_t count = *inputs[0].GetTensor().GetData<int64_t>();
    for (int64_t line = 0; line < count; ++line) FLOW_FUNC_LOG_WARN("%s", text_.c_str());
    return context_->SetOutput(0, inputs[0]);
  }

 private:
  std::string text_;
  int64_t farewells_ = 0;
};
REGISTER_FLOW_FUNC("Chatty", Chatty);
