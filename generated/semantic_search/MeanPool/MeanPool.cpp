// One unit vector for a text: the mean of its tokens' vectors, leaving out padding.
#include <flow_func/meta_flow_func.h>

#include <cmath>

class MeanPool : public dflow::MetaFlowFunc {
 public:
  int32_t Proc(const std::vector<dflow::FlowMsg>& inputs) override {
    const dflow::Tensor tokens = inputs.at(0).GetTensor();
    const dflow::Tensor mask = inputs.at(1).GetTensor();
    const std::vector<int64_t> shape = tokens.GetShape();
    if (shape.size() != 2 || shape[0] != mask.GetElementCnt()) return FLOW_FUNC_ERR_PARAM_INVALID;
    const size_t width = static_cast<size_t>(shape[1]);

    // The sum will do: dividing by the count changes only the length.
    sum_.assign(width, 0);
    const float* token = tokens.GetData<float>();
    const int64_t* is_real = mask.GetData<int64_t>();
    for (int64_t index = 0; index < shape[0]; ++index, token += width) {
      for (size_t axis = 0; is_real[index] != 0 && axis < width; ++axis) sum_[axis] += token[axis];
    }
    double squares = 0;
    for (const double value : sum_) squares += value * value;
    const double scale = squares > 0 ? 1 / std::sqrt(squares) : 0;

    const dflow::FlowMsg out = context_->AllocTensorMsg({shape[1]}, dflow::DataType::kFloat32);
    float* vector = out.GetTensor().GetMutableData<float>();
    for (size_t axis = 0; axis < width; ++axis) vector[axis] = static_cast<float>(sum_[axis] * scale);
    return context_->SetOutput(0, out);
  }

 private:
  std::vector<double> sum_;
};
REGISTER_FLOW_FUNC("MeanPool", MeanPool);
