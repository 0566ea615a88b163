// An endless line of trivial calls, and a clock that counts its messages.
#include <flow_func/meta_multi_func.h>

#include <atomic>

using Context = dflow::MetaRunContext;
using Inputs = std::vector<dflow::FlowMsg>;

static std::atomic<int64_t> sent;

class Line : public dflow::MetaMultiFunc {
 public:
  int32_t Source(Context& context, const Inputs&) {
    ++sent;
    return context.SetOutput(0, context.AllocRawDataMsg(8));
  }

  int32_t Sink(Context&, const Inputs&) { return FLOW_FUNC_SUCCESS; }

  int32_t SentSince(Context& context, const Inputs& inputs) {
    *inputs[0].GetTensor().GetMutableData<int64_t>() = sent - *inputs[0].GetTensor().GetData<int64_t>();
    return context.SetOutput(0, inputs[0]);
  }
};
FLOW_FUNC_REGISTRAR(Line)
    .RegProcFunc("Source", &Line::Source)
    .RegProcFunc("Sink", &Line::Sink)
    .RegProcFunc("SentSince", &Line::SentSince);
