// The strength of the edge at each inner pixel of a grey image, and the share of pixels above a threshold.
#include <flow_func/meta_flow_func.h>

#include <cmath>

class Sobel : public dflow::MetaFlowFunc {
 public:
  int32_t Init() override { return context_->GetAttr("threshold", threshold_); }

  int32_t Proc(const std::vector<dflow::FlowMsg>& inputs) override {
    const dflow::Tensor grey = inputs[0].GetTensor();
    const std::vector<int64_t> shape = grey.GetShape();
    if (shape.size() != 2 || shape[0] < 3 || shape[1] < 3) {
      // One bad image should not end the run.
      FLOW_FUNC_LOG_ERROR("an image must have two axes, of 3 or more");
      context_->RaiseException(FLOW_FUNC_ERR_PARAM_INVALID, inputs[0].GetTransactionId());
      return FLOW_FUNC_SUCCESS;
    }
    const int64_t rows = shape[0] - 2, columns = shape[1] - 2;
    const dflow::FlowMsg edges = context_->AllocTensorMsg({rows, columns}, dflow::DataType::kFloat32);
    float* out = edges.GetTensor().GetMutableData<float>();

    int64_t strong = 0;
    for (int64_t row = 0; row < rows; ++row, out += columns) {
      const float* above = grey.GetData<float>() + row * shape[1];
      const float* level = above + shape[1];
      const float* below = level + shape[1];
      for (int64_t x = 0; x < columns; ++x) {
        const float dx =
            (above[x + 2] + 2 * level[x + 2] + below[x + 2]) - (above[x] + 2 * level[x] + below[x]);
        const float dy =
            (below[x] + 2 * below[x + 1] + below[x + 2]) - (above[x] + 2 * above[x + 1] + above[x + 2]);
        out[x] = std::sqrt(dx * dx + dy * dy);
        strong += out[x] > threshold_;
      }
    }

    const dflow::FlowMsg share = context_->AllocTensorMsg({}, dflow::DataType::kFloat64);
    *share.GetTensor().GetMutableData<double>() =
        static_cast<double>(strong) / static_cast<double>(rows * columns);
    context_->SetOutput(0, edges);
    return context_->SetOutput(1, share);
  }

 private:
  float threshold_ = 0;
};
REGISTER_FLOW_FUNC("Sobel", Sobel);
