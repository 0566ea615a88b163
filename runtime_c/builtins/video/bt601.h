// Changes an NV12 frame of any matrix and range to BT.601 in limited range, which df.vision.nv12_to_rgb
// expects.
#pragma once

#include <algorithm>
#include <cmath>

#include "node.h"

namespace dflow::video {

struct YuvColours {
  // The shares of red and blue in luma. The defaults are BT.601's.
  double red = 0.299;
  double blue = 0.114;
  bool is_full_range = false;
};

inline void ConvertToBt601(const FlowMsg& nv12, const YuvColours& from) {
  constexpr YuvColours kTo;
  if (!from.is_full_range && std::abs(from.red - kTo.red) + std::abs(from.blue - kTo.blue) < 1e-3) return;
  // Grey stays grey, so the new chroma depends on the old chroma alone, and the new luma on that and the old
  // luma.
  struct Effect {
    int16_t y, u, v;
  };
  const auto fixed = [](double factor) { return static_cast<int16_t>(std::lround(factor * (1 << 14))); };
  const auto effect_of = [&](double u, double v) {
    const double step = from.is_full_range ? 1.0 / 255 : 1.0 / 224;
    const double red = 2 * (1 - from.red) * v * step, blue = 2 * (1 - from.blue) * u * step;
    const double green = -(from.red * red + from.blue * blue) / (1 - from.red - from.blue);
    const double luma = kTo.red * red + (1 - kTo.red - kTo.blue) * green + kTo.blue * blue;
    return Effect{fixed(219 * luma), fixed(112 * (blue - luma) / (1 - kTo.blue)),
                  fixed(112 * (red - luma) / (1 - kTo.red))};
  };
  const Effect of_u = effect_of(1, 0), of_v = effect_of(0, 1);
  const int16_t gain = fixed(from.is_full_range ? 219.0 / 255 : 1);
  const int black = (16 << 14) - (from.is_full_range ? 0 : 16 * gain);
  const auto byte = [](int value) {
    return static_cast<uint8_t>(std::clamp<int16_t>(static_cast<int16_t>((value + (1 << 13)) >> 14), 0, 255));
  };

  const Tensor tensor = nv12.GetTensor();
  const int64_t rows = tensor.GetShape()[0] / 3 * 2, width = tensor.GetShape()[1];
  uint8_t* data = tensor.GetMutableData<uint8_t>();
  for (int64_t row = 0; row < rows; row += 2) {
    uint8_t* __restrict upper = data + row * width;
    uint8_t* __restrict lower = data + (row + 1) * width;
    uint8_t* __restrict chroma = data + (rows + row / 2) * width;
    for (int64_t at = 0; at < width; at += 2) {
      const auto u = static_cast<int16_t>(chroma[at] - 128), v = static_cast<int16_t>(chroma[at + 1] - 128);
      const int shift = black + of_u.y * u + of_v.y * v;
      upper[at] = byte(upper[at] * gain + shift);
      upper[at + 1] = byte(upper[at + 1] * gain + shift);
      lower[at] = byte(lower[at] * gain + shift);
      lower[at + 1] = byte(lower[at + 1] * gain + shift);
      chroma[at] = byte((128 << 14) + of_u.u * u + of_v.u * v);
      chroma[at + 1] = byte((128 << 14) + of_u.v * u + of_v.v * v);
    }
  }
}

}  // namespace dflow::video
