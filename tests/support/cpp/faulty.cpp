// Makes the mistake that its input picks. A test finds each line by the comment at its end.
#include <flow_func/meta_flow_func.h>

#include <climits>

class Faulty : public dflow::MetaFlowFunc {
 public:
  int32_t Proc(const std::vector<dflow::FlowMsg>& inputs) override {
    const int mistake = *inputs[0].GetTensor().GetData<int32_t>();  // start
    const dflow::FlowMsg out = context_->AllocTensorMsg({10}, dflow::DataType::kInt32);
    int32_t* tensor = out.GetTensor().GetMutableData<int32_t>();
    std::vector<int32_t> heap(10, 7);
    for (int at = 0; at < 10; ++at) tensor[at] = heap[at];
    if (mistake == 1) heap.data()[9 + mistake] = 0;       // heap
    if (mistake == 2) tensor[8 + mistake] = 0;            // tensor
    if (mistake == 3) tensor[0] = INT_MAX - 2 + mistake;  // overflow
    if (mistake == 4) throw std::runtime_error("thrown");
    return context_->SetOutput(0, out);
  }
};
REGISTER_FLOW_FUNC("Faulty", Faulty);
