// Scatters an image as a grid of tiles, and gathers each row of the grid on one replica.
#include <flow_func/meta_multi_func.h>

#include <algorithm>
#include <numeric>

using dflow::FlowMsg;
using Inputs = std::vector<FlowMsg>;

class Tiles : public dflow::MetaMultiFunc {
 public:
  int32_t Init(dflow::MetaParams& params) override {
    const int32_t status = params.GetAttr("grid", grid_);
    return status == FLOW_FUNC_SUCCESS && grid_ < 1 ? FLOW_FUNC_ERR_PARAM_INVALID : status;
  }

  // What is left over at the right and the bottom is left out.
  int32_t Split(dflow::MetaRunContext& context, const Inputs& inputs) {
    const dflow::Tensor image = inputs[0].GetTensor();
    const int64_t stride = image.GetShape().at(1), height = image.GetShape()[0] / grid_,
                  width = stride / grid_;
    std::vector<FlowMsg> tiles;
    std::vector<dflow::BalanceConfig::Position> positions;
    for (int32_t cell = 0; cell < grid_ * grid_; ++cell) {
      const auto [row, column] = positions.emplace_back(cell / grid_, cell % grid_);
      const uint8_t* source = image.GetData<uint8_t>() + row * height * stride + column * width;
      tiles.push_back(context.AllocTensorMsg({height, width}, dflow::DataType::kUint8));
      uint8_t* target = tiles.back().GetTensor().GetMutableData<uint8_t>();
      for (int64_t y = 0; y < height; ++y) std::copy_n(source + y * stride, width, target + y * width);
    }
    return context.SetMultiOutputs(0, tiles, Options(dflow::AffinityPolicy::kNone, positions));
  }

  int32_t Sum(dflow::MetaRunContext& context, const Inputs& inputs) {
    const dflow::Tensor tile = inputs[0].GetTensor();
    const FlowMsg sum = context.AllocTensorMsg({}, dflow::DataType::kInt64);
    const uint8_t* pixels = tile.GetData<uint8_t>();
    *sum.GetTensor().GetMutableData<int64_t>() =
        std::accumulate(pixels, pixels + tile.GetElementCnt(), int64_t{0});
    const auto cell = static_cast<int32_t>(inputs[0].GetDataLabel());
    return context.SetOutput(0, sum, Options(dflow::AffinityPolicy::kRow, {{cell / grid_, cell % grid_}}));
  }

 private:
  dflow::OutOptions Options(dflow::AffinityPolicy affinity,
                            std::vector<dflow::BalanceConfig::Position> positions) const {
    dflow::BalanceConfig config;
    config.SetAffinityPolicy(affinity);
    config.SetBalanceWeight({grid_, grid_});
    config.SetDataPos(std::move(positions));
    return config;
  }

  int32_t grid_ = 1;
};
FLOW_FUNC_REGISTRAR(Tiles).RegProcFunc("Split", &Tiles::Split).RegProcFunc("Sum", &Tiles::Sum);
