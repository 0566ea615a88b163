// One proc for each thing that a C++ UDF can do, or do wrong.
#include <flow_func/meta_multi_func.h>

#include <complex>
#include <sstream>

using dflow::DataType;
using dflow::FlowMsg;
using Context = dflow::MetaRunContext;
using Inputs = std::vector<FlowMsg>;

static FlowMsg Text(Context& context, const std::string& text) {
  const FlowMsg msg = context.AllocRawDataMsg(text.size());
  void* data = nullptr;
  uint64_t size = 0;
  msg.GetRawData(data, size);
  text.copy(static_cast<char*>(data), size);
  return msg;
}

static std::string TextOf(const FlowMsg& msg) {
  const void* data = nullptr;
  uint64_t size = 0;
  return msg.GetRawData(data, size) == FLOW_FUNC_SUCCESS ? std::string(static_cast<const char*>(data), size)
                                                         : "";
}

class Kit : public dflow::MetaMultiFunc {
 public:
  int32_t Init(dflow::MetaParams& params) override {
    ++inits_;
    return params.GetAttr("broken") ? FLOW_FUNC_ERR_USER_DEFINE_START + 1 : FLOW_FUNC_SUCCESS;
  }

  int32_t Relay(Context& context, const Inputs& inputs) { return context.SetOutput(0, inputs[0]); }

  int32_t Add(Context& context, const Inputs& inputs) {
    total_ += *inputs[0].GetTensor().GetData<int64_t>();
    return context.SetOutput(0, Text(context, std::to_string(total_)));
  }

  int32_t Describe(Context& context, const Inputs& inputs) {
    const FlowMsg& in = inputs[0];
    char second_byte = 0;
    context.GetUserData(&second_byte, 1, 1);
    std::ostringstream text;
    text << context.GetName() << ' ' << context.GetDevice() << ' ' << context.GetReplica() << ' '
         << context.GetInputNum() << ' ' << context.GetOutputNum() << ' ' << inits_ << ' ' << total_ << ' '
         << in.GetTransactionId() << ' ' << in.GetFlowFlags() << ' ' << in.GetStartTime() << ' '
         << second_byte << ' ' << in.GetRetCode() << ' ' << in.GetRouteLabel() << ' '
         << in.GetTensor().GetDataSize();
    static_assert(FLOW_FUNC_ERR_ATTR_NOT_EXISTS == 164001 && FLOW_FUNC_ERR_ATTR_NOT_EXITS == 164001);
    return context.SetOutput(0, Text(context, text.str()));
  }

  int32_t Attributes(Context& context, const Inputs&) {
    bool flag = false;
    int8_t small = -1;
    uint64_t large = 0;
    double real = 0;
    std::string name;
    DataType dtype = DataType::kOther;
    std::vector<std::vector<int32_t>> grid;
    std::ostringstream text;
    text << context.GetAttr("flag", flag) << context.GetAttr("large", large) << context.GetAttr("real", real)
         << context.GetAttr("text", name) << context.GetAttr("dtype").GetVal(dtype)
         << context.GetAttr("grid", grid);
    text << ' ' << flag << ' ' << large << ' ' << real << ' ' << name << ' ' << (dtype == DataType::kFloat16)
         << ' ' << grid.at(1).at(0) << ' ' << context.GetAttr("large", small) << ' '
         << context.GetAttr("real", small) << ' ' << context.GetAttr("absent", small) << ' ' << int{small};
    return context.SetOutput(0, Text(context, text.str()));
  }

  int32_t Stamp(Context& context, const Inputs& inputs) {
    inputs[0].SetTransactionId(99);
    inputs[0].SetFlowFlags(dflow::FlowFlag::kEos | dflow::FlowFlag::kSeg);
    inputs[0].SetEndTime(7);
    return context.SetOutput(0, inputs[0]);
  }

  int32_t ConjugateFlat(Context& context, const Inputs& inputs) {
    const dflow::Tensor tensor = inputs[0].GetTensor();
    if (tensor.Reshape({tensor.GetElementCnt() + 1}) == FLOW_FUNC_SUCCESS) return FLOW_FUNC_FAILED;
    tensor.Reshape({tensor.GetElementCnt()});
    auto* values = tensor.GetMutableData<std::complex<float>>();
    for (int64_t index = 0; index < tensor.GetElementCnt(); ++index) values[index] = std::conj(values[index]);
    return context.SetOutput(0, context.ToFlowMsg(tensor));
  }

  int32_t Previous(Context& context, const Inputs& inputs) {
    const FlowMsg previous = std::exchange(kept_, inputs[0]);
    return previous ? context.SetOutput(0, previous) : FLOW_FUNC_SUCCESS;
  }

  int32_t Twice(Context& context, const Inputs&) {
    const dflow::Tensor scratch = dflow::FlowBufferFactory::AllocTensor({1}, DataType::kUint8);
    for (uint8_t value = 1; value <= 2; ++value) {
      *scratch.GetMutableData<uint8_t>() = value;
      context.SetOutput(0, context.ToFlowMsg(scratch));
    }
    return FLOW_FUNC_SUCCESS;
  }

  int32_t Misbehave(Context& context, const Inputs& inputs) {
    const std::string how = TextOf(inputs[0]);
    if (how == "status") return FLOW_FUNC_FAILED;
    if (how == "throw") throw std::runtime_error("out of \xff luck");
    if (how == "throw int") throw 5;
    if (how == "index") context.SetOutput(3, inputs[0]);
    if (how == "empty") context.SetOutput(0, FlowMsg());
    if (how == "not a tensor") inputs[0].GetTensor();
    if (how == "dtype") context.AllocTensorMsg({2, 3}, DataType::kFloat64).GetTensor().GetData<float>();
    if (how == "shape") context.AllocTensorMsg({-1}, DataType::kUint8);
    if (how == "memory") context.AllocTensorMsg({1LL << 60}, DataType::kUint8);
    if (how == "raise") context.RaiseException(12, 34);
    if (how == "code") inputs[0].SetRetCode(56);
    return context.SetOutput(0, inputs[0]);
  }

  int32_t Log(Context&, const Inputs&) {
    for (int line = 0; line < 1000; ++line) FLOW_FUNC_LOG_WARN("line %d, 100%%", line);
    return FLOW_FUNC_SUCCESS;
  }

  int32_t Spin(Context&, const Inputs&) {
    std::puts("stuck");
    std::fflush(stdout);
    for (volatile bool forever = true; forever;) continue;
    return FLOW_FUNC_SUCCESS;
  }

 private:
  int inits_ = 0;
  int64_t total_ = 0;
  FlowMsg kept_;
};
FLOW_FUNC_REGISTRAR(Kit)
    .RegProcFunc("Relay", &Kit::Relay)
    .RegProcFunc("Add", &Kit::Add)
    .RegProcFunc("Describe", &Kit::Describe)
    .RegProcFunc("Attributes", &Kit::Attributes)
    .RegProcFunc("Stamp", &Kit::Stamp)
    .RegProcFunc("ConjugateFlat", &Kit::ConjugateFlat)
    .RegProcFunc("Previous", &Kit::Previous)
    .RegProcFunc("Twice", &Kit::Twice)
    .RegProcFunc("Misbehave", &Kit::Misbehave)
    .RegProcFunc("Log", &Kit::Log)
    .RegProcFunc("Spin", &Kit::Spin);
