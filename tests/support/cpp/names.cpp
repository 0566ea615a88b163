// Reads and sets the names of streams.
#include <flow_func/meta_multi_func.h>

using dflow::FlowMsg;
using Context = dflow::MetaRunContext;
using Inputs = std::vector<FlowMsg>;

class Names : public dflow::MetaMultiFunc {
 public:
  // Gives the stream's number, and sets that number on the output.
  int32_t Number(Context& context, const Inputs& inputs) {
    const FlowMsg msg = context.AllocTensorMsg({}, dflow::DataType::kInt64);
    *msg.GetTensor().GetMutableData<int64_t>() = inputs[0].GetStreamId();
    msg.SetStreamId(inputs[0].GetStreamId());
    return context.SetOutput(0, msg);
  }

  // Passes the message on, in the stream "left/NAME", or "left/#NUMBER" for an int.
  int32_t Rename(Context& context, const Inputs& inputs) {
    const FlowMsg& msg = inputs[0];
    msg.SetStreamName("left/" + msg.GetStreamName().value_or("#" + std::to_string(msg.GetStreamId())));
    return context.SetOutput(0, msg);
  }
};
FLOW_FUNC_REGISTRAR(Names).RegProcFunc("number", &Names::Number).RegProcFunc("rename", &Names::Rename);
