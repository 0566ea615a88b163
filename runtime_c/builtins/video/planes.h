// Frames from planes, whose rows are padded, to tensors, whose rows are not.
#pragma once

#include <algorithm>
#include <cstring>

#include "node.h"

namespace dflow::video {

// RGB is [h w 3]. NV12 is [h * 3 / 2, w], with both made even.
inline std::vector<int64_t> FrameShape(bool is_rgb, int height, int width) {
  if (is_rgb) return {height, width, 3};
  return {(height + 1) / 2 * 3, (width + 1) / 2 * 2};
}

// An odd side of NV12 is made even by repeating the last row or column.
inline FlowMsg CopyToTensor(const MetaContext& context, bool is_rgb, int height, int width,
                            const uint8_t* const* planes, const int* strides) {
  const std::vector<int64_t> shape = FrameShape(is_rgb, height, width);
  FlowMsg msg = context.AllocTensorMsg(shape, DataType::kUint8);
  uint8_t* target = msg.GetTensor().GetMutableData<uint8_t>();
  const size_t given = static_cast<size_t>(width) * (is_rgb ? 3 : 1);
  const size_t row_bytes = is_rgb ? given : static_cast<size_t>(shape[1]);
  const int64_t rows = is_rgb ? height : shape[0] / 3 * 2;
  for (int64_t row = 0; row < rows; ++row, target += row_bytes) {
    std::memcpy(target, planes[0] + std::min<int64_t>(row, height - 1) * strides[0], given);
    if (row_bytes > given) target[given] = target[given - 1];
  }
  for (int64_t row = 0; row < shape[0] - rows; ++row, target += row_bytes)
    std::memcpy(target, planes[1] + row * strides[1], row_bytes);
  return msg;
}

}  // namespace dflow::video
