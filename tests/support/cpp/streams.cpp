// Sources, queue procs, tensor lists, exceptions and balance. test_low_level.py has the same class in Python.
#include <flow_func/meta_multi_func.h>

using dflow::DataType;
using dflow::FlowMsg;
using Context = dflow::MetaRunContext;
using Inputs = std::vector<FlowMsg>;

static int64_t Read(const FlowMsg& msg) { return *msg.GetTensor().GetData<int64_t>(); }

static FlowMsg Number(Context& context, int64_t value) {
  const FlowMsg msg = context.AllocTensorMsg({}, DataType::kInt64);
  *msg.GetTensor().GetMutableData<int64_t>() = value;
  return msg;
}

class Streams : public dflow::MetaMultiFunc {
 public:
  int32_t Init(dflow::MetaParams& params) override {
    params.GetAttr("affinity", affinity_);
    params.GetAttr("weights", weights_);
    return ++inits_ < 3 ? FLOW_FUNC_ERR_INIT_AGAIN : FLOW_FUNC_SUCCESS;
  }

  int32_t Count(Context& context, const Inputs&) {
    if (++calls_ % 2 == 1) return FLOW_FUNC_ERR_PROC_PENDING;
    const FlowMsg msg = Number(context, inits_ * 100 + calls_);
    if (calls_ == 6) msg.SetFlowFlags(dflow::FlowFlag::kEos);
    return context.SetOutput(0, msg);
  }

  int32_t Add(Context& context, const Inputs& inputs) {
    return context.SetOutput(0, Number(context, total_ += Read(inputs[0])));
  }

  int32_t Drain(Context& context, std::vector<dflow::FlowMsgQueue>& queues) {
    FlowMsg msg;
    if (queues[0].Dequeue(msg, 0.001) != FLOW_FUNC_ERR_TIME_OUT_ERROR) return FLOW_FUNC_FAILED;
    context.SetOutput(1, Number(context, -1));
    int32_t status;
    while ((status = queues[0].Dequeue(msg)) == FLOW_FUNC_SUCCESS) {
      for (int64_t index = 0; index < Read(msg); ++index) {
        context.SetOutput(0, Number(context, total_));
        context.SetOutput(1, Number(context, index));
      }
    }
    return status;
  }

  int32_t Sizes(Context& context, const Inputs& inputs) {
    const std::vector<dflow::Tensor> tensors = inputs[0].GetTensorList();
    const FlowMsg out = context.AllocTensorListMsg({{}, {static_cast<int64_t>(tensors.size())}},
                                                   {DataType::kInt64, DataType::kInt64});
    *out.GetTensorList()[0].GetMutableData<int64_t>() = static_cast<int64_t>(tensors.size());
    int64_t* doubled = out.GetTensorList()[1].GetMutableData<int64_t>();
    for (const dflow::Tensor& tensor : tensors) *doubled++ = *tensor.GetMutableData<int64_t>() *= 2;
    return context.SetOutput(0, out);
  }

  int32_t Raise(Context& context, const Inputs& inputs) {
    if (Read(inputs[0]) < 0) context.RaiseException(5, 60);
    return context.SetOutput(0, inputs[0]);
  }

  int32_t Catch(Context& context, const Inputs& inputs) {
    int32_t code = 0;
    uint64_t id = 0;
    while (context.GetException(code, id)) total_ += code + static_cast<int64_t>(id);
    return inputs.empty() ? FLOW_FUNC_SUCCESS : context.SetOutput(0, Number(context, total_));
  }

  // A grid of 2 rows and 3 columns, sent backwards.
  int32_t Place(Context& context, const Inputs&) {
    dflow::OutOptions options;
    dflow::BalanceConfig* config = options.MutableBalanceConfig();
    config->SetAffinityPolicy(static_cast<dflow::AffinityPolicy>(affinity_));
    config->SetBalanceWeight({2, 3, weights_});
    std::vector<FlowMsg> messages;
    std::vector<dflow::BalanceConfig::Position> positions;
    for (int32_t cell = 5; cell >= 0; --cell) {
      messages.push_back(Number(context, cell));
      positions.emplace_back(cell / 3, cell % 3);
    }
    config->SetDataPos(positions);
    return context.SetMultiOutputs(0, messages, options);
  }

 private:
  int32_t affinity_ = 0;
  std::vector<int32_t> weights_;
  int64_t inits_ = 0, calls_ = 0, total_ = 0;
};
FLOW_FUNC_REGISTRAR(Streams)
    .RegProcFunc("count", &Streams::Count)
    .RegProcFunc("add", &Streams::Add)
    .RegProcFuncWithQ("drain", &Streams::Drain)
    .RegProcFunc("sizes", &Streams::Sizes)
    .RegProcFunc("fail", &Streams::Raise)
    .RegProcFunc("catch", &Streams::Catch)
    .RegProcFunc("place", &Streams::Place);
