// The UDFs that the runtime's tests wire together. Each message is one int64.
#include <flow_func/meta_multi_func.h>

#include <atomic>
#include <thread>

using dflow::FlowMsg;
using dflow::MetaRunContext;
using Inputs = std::vector<FlowMsg>;

static int64_t Read(const FlowMsg& msg) { return *msg.GetTensor().GetData<int64_t>(); }

static int32_t Send(MetaRunContext& context, int64_t value) {
  const FlowMsg msg = context.AllocTensorMsg({}, dflow::DataType::kInt64);
  *msg.GetTensor().GetMutableData<int64_t>() = value;
  return context.SetOutput(0, msg);
}

// A test passes the address of a counter as a message, to hold a node up or to see that it has come by.
static std::atomic<int>& Counter(int64_t address) { return *reinterpret_cast<std::atomic<int>*>(address); }

static void Meet(std::atomic<int>& counter, int parties) {
  for (++counter; counter < parties;) std::this_thread::yield();
}

class Ops : public dflow::MetaMultiFunc {
 public:
  Ops() : built_on_(gettid()) {}
  ~Ops() override {
    if (closed_on_ != 0) Counter(closed_on_) = gettid();
  }

  int32_t Init(dflow::MetaParams& params) override {
    int64_t gate = 0, wanted_inits = 1;
    params.GetAttr("n", n_);
    params.GetAttr("closed_on", closed_on_);
    params.GetAttr("hold", hold_);
    params.GetAttr("inits", wanted_inits);
    if (params.GetAttr("gate", gate) == FLOW_FUNC_SUCCESS) Meet(Counter(gate), 2);
    if (wanted_inits < 0) throw std::runtime_error("no such device");
    return ++inits_ < wanted_inits ? FLOW_FUNC_ERR_INIT_AGAIN : FLOW_FUNC_SUCCESS;
  }

  int32_t Add(MetaRunContext& context, const Inputs& inputs) {
    int64_t sum = n_;
    for (const FlowMsg& input : inputs)
      sum += input.GetMsgType() == dflow::MsgType::kNone ? 1000 : Read(input);
    return Send(context, sum);
  }
  int32_t AddInPlace(MetaRunContext& context, const Inputs& inputs) {
    const int64_t* before = inputs[0].GetTensor().GetData<int64_t>();
    int64_t* after = inputs[0].GetTensor().GetMutableData<int64_t>();
    *after = *before + n_;
    return context.SetOutput(0, inputs[0]);
  }
  int32_t Total(MetaRunContext& context, const Inputs& inputs) {
    return Send(context, total_ += Read(inputs[0]));
  }
  int32_t CountUp(MetaRunContext& context, const Inputs& inputs) {
    for (int64_t value = 0; value < Read(inputs[0]); ++value) Send(context, value);
    return FLOW_FUNC_SUCCESS;
  }
  int32_t KeepMultiples(MetaRunContext& context, const Inputs& inputs) {
    return Read(inputs[0]) % n_ == 0 ? context.SetOutput(0, inputs[0]) : FLOW_FUNC_SUCCESS;
  }
  int32_t RaiseOn(MetaRunContext& context, const Inputs& inputs) {
    if (Read(inputs[0]) == n_) context.RaiseException(7, 70);
    return context.SetOutput(0, inputs[0]);
  }
  int32_t ThrowOn(MetaRunContext& context, const Inputs& inputs) {
    if (Read(inputs[0]) == n_) throw std::out_of_range("too far");
    return context.SetOutput(0, inputs[0]);
  }
  int32_t Catch(MetaRunContext& context, const Inputs& inputs) {
    int32_t code = 0;
    uint64_t id = 0;
    while (context.GetException(code, id)) total_ += code + static_cast<int64_t>(id);
    return inputs.empty() ? FLOW_FUNC_SUCCESS : Send(context, total_);
  }
  int32_t Pend(MetaRunContext& context, const Inputs& inputs) {
    return ++total_ % n_ != 0 ? FLOW_FUNC_ERR_PROC_PENDING : Send(context, Read(inputs[0]) + total_);
  }
  // 0 passes at once.
  int32_t MeetOthers(MetaRunContext& context, const Inputs& inputs) {
    if (Read(inputs[0]) != 0) Meet(Counter(Read(inputs[0])), static_cast<int>(n_));
    return context.SetOutput(0, inputs[0]);
  }
  int32_t HoldOn(MetaRunContext& context, const Inputs& inputs) {
    if (Read(inputs[0]) == n_) Meet(Counter(hold_), 2);
    return context.SetOutput(0, inputs[0]);
  }
  // A sink of what Source gives. n is the address of a count and a sum.
  int32_t Tally(MetaRunContext&, const Inputs& inputs) {
    const int64_t value = Read(inputs[0]);
    const bool is_stamped =
        inputs[0].GetTransactionId() == static_cast<uint64_t>(value) && inputs[0].GetStartTime() > 0;
    if (value <= std::exchange(total_, value) || !is_stamped) std::abort();
    reinterpret_cast<int64_t*>(n_)[0] += 1;
    reinterpret_cast<int64_t*>(n_)[1] += value;
    return FLOW_FUNC_SUCCESS;
  }
  int32_t Source(MetaRunContext& context, const Inputs&) {
    const FlowMsg msg = context.AllocTensorMsg({}, dflow::DataType::kInt64);
    *msg.GetTensor().GetMutableData<int64_t>() = ++total_;
    if (total_ == n_) msg.SetFlowFlags(dflow::FlowFlag::kEos);
    return context.SetOutput(0, msg);
  }
  int32_t Forward(MetaRunContext& context, std::vector<dflow::FlowMsgQueue>& queues) {
    for (FlowMsg msg; queues[0].Dequeue(msg) == FLOW_FUNC_SUCCESS;) Send(context, Read(msg) + n_);
    return FLOW_FUNC_SUCCESS;
  }
  // Of a window, or of what was gathered.
  int32_t SumAll(MetaRunContext& context, const Inputs& inputs) {
    int64_t sum = 0;
    for (const dflow::Tensor& tensor : inputs[0].GetTensorList()) {
      for (int64_t index = 0; index < tensor.GetElementCnt(); ++index)
        sum += tensor.GetData<int64_t>()[index];
    }
    return Send(context, sum);
  }
  int32_t NegateBatch(MetaRunContext& context, const Inputs& inputs) {
    const dflow::Tensor batch = inputs[0].GetTensor();
    int64_t* values = batch.GetMutableData<int64_t>();
    for (int64_t index = 0; index < batch.GetElementCnt(); ++index) {
      if (values[index] == n_) context.RaiseException(7, 70);
      values[index] = -values[index];
    }
    return context.SetOutput(0, inputs[0]);
  }
  int32_t Inits(MetaRunContext& context, const Inputs&) { return Send(context, inits_); }
  int32_t BuiltOn(MetaRunContext& context, const Inputs&) { return Send(context, built_on_); }

 private:
  int64_t n_ = 0;
  int64_t total_ = 0;
  int64_t inits_ = 0;
  int64_t built_on_;
  int64_t closed_on_ = 0;
  int64_t hold_ = 0;
};
FLOW_FUNC_REGISTRAR(Ops)
    .RegProcFunc("Add", &Ops::Add)
    .RegProcFunc("AddInPlace", &Ops::AddInPlace)
    .RegProcFunc("Total", &Ops::Total)
    .RegProcFunc("CountUp", &Ops::CountUp)
    .RegProcFunc("KeepMultiples", &Ops::KeepMultiples)
    .RegProcFunc("RaiseOn", &Ops::RaiseOn)
    .RegProcFunc("ThrowOn", &Ops::ThrowOn)
    .RegProcFunc("Catch", &Ops::Catch)
    .RegProcFunc("Pend", &Ops::Pend)
    .RegProcFunc("Meet", &Ops::MeetOthers)
    .RegProcFunc("HoldOn", &Ops::HoldOn)
    .RegProcFunc("Tally", &Ops::Tally)
    .RegProcFunc("Source", &Ops::Source)
    .RegProcFuncWithQ("Forward", &Ops::Forward)
    .RegProcFunc("SumAll", &Ops::SumAll)
    .RegProcFunc("NegateBatch", &Ops::NegateBatch)
    .RegProcFunc("Inits", &Ops::Inits)
    .RegProcFunc("BuiltOn", &Ops::BuiltOn);

class WhichLibrary : public dflow::MetaFlowFunc {
 public:
  int32_t Proc(const Inputs&) override {
    FLOW_FUNC_LOG_INFO("library %d", LIBRARY_NUMBER);
    return Send(*context_, LIBRARY_NUMBER);
  }
};
REGISTER_FLOW_FUNC("WhichLibrary", WhichLibrary);
