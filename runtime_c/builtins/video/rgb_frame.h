// What a sink takes: a tensor of RGB pixels, and the shape of a pixel.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "attributes.h"

namespace dflow::video {

class RgbFrame {
 public:
  explicit RgbFrame(const FlowMsg& msg)
      : tensor_(msg.GetTensor()), shape_(tensor_.GetShape()), attributes_(ReadAttributes(msg)) {
    constexpr int64_t kLongestSide = 16384;
    const auto is_side = [&](size_t axis) { return shape_[axis] > 0 && shape_[axis] <= kLongestSide; };
    if (tensor_.GetDataType() != DataType::kUint8 || shape_.size() != 3 || shape_[2] != 3 || !is_side(0) ||
        !is_side(1)) {
      throw detail::Error(
          DFLOW_E_TYPE,
          "a frame is RGB, uint8[h w 3], with sides from 1 to 16384, and this is " + Describe());
    }
  }

  std::string Describe() const {
    return detail::Describe(static_cast<dflow_dtype>(tensor_.GetDataType()), shape_.size(), shape_.data());
  }

  // Made even, as H.264 needs.
  int Height() const { return static_cast<int>(shape_[0] + shape_[0] % 2); }
  int Width() const { return static_cast<int>(shape_[1] + shape_[1] % 2); }

  // Empty if the frame does not say.
  std::string Source() const {
    const auto found = attributes_.find("source");
    return found != attributes_.end() ? found->second : "";
  }

  // A pixel's width and height, as a ratio.
  std::pair<int, int> PixelAspectRatio() const {
    const auto found = attributes_.find("pixel_aspect_ratio");
    if (found == attributes_.end()) return {1, 1};
    const std::string& text = found->second;
    const char* end = text.data() + text.size();
    int width = 0, height = 0;
    const char* colon = std::from_chars(text.data(), end, width).ptr;
    if (*colon != ':' || std::from_chars(colon + 1, end, height).ptr != end || width <= 0 || height <= 0) {
      throw detail::Error(DFLOW_E_TYPE,
                          "a frame's pixel_aspect_ratio is like \"4:3\", and this is \"" + text + "\"");
    }
    return {width, height};
  }

  // Fills Height() rows of Width() pixels. An odd side's last row or column is repeated.
  void CopyTo(uint8_t* target, size_t stride) const {
    const size_t row_bytes = static_cast<size_t>(shape_[1]) * 3;
    const uint8_t* pixels = tensor_.GetData<uint8_t>();
    for (int64_t row = 0; row < Height(); ++row, target += stride) {
      const uint8_t* line = pixels + static_cast<size_t>(std::min(row, shape_[0] - 1)) * row_bytes;
      std::memcpy(target, line, row_bytes);
      if (Width() > shape_[1]) std::memcpy(target + row_bytes, line + row_bytes - 3, 3);
    }
  }

 private:
  Tensor tensor_;
  std::vector<int64_t> shape_;
  std::map<std::string, std::string> attributes_;
};

}  // namespace dflow::video
