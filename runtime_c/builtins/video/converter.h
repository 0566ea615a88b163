// From a decoded frame to an upright tensor of the size and format that the node gives.
#pragma once

#include "filters.h"
#include "output.h"
#include "yuv420.h"

namespace dflow::video {

class Converter {
 public:
  Converter(const AVStream& track, const OutputOptions& options)
      : track_(track), is_rgb_(options.is_rgb), height_(options.height), width_(options.width) {}

  FlowMsg Convert(const MetaContext& context, AVFrame& frame) {
    Orientation orientation = Orient(track_, frame);
    Measure(frame, orientation.swaps_sides);
    const auto [height, width] =
        orientation.swaps_sides ? std::pair(width_, height_) : std::pair(height_, width_);
    const bool is_resized = height != frame.height || width != frame.width;
    std::vector<Filter>& filters = orientation.filters;
    if (Yuv420Converter::Takes(frame, height, width)) {
      const Owned<AVFrame> turned = filters.empty() ? nullptr : turning_.Apply(filters, frame);
      const AVFrame& upright = turned != nullptr ? *turned : frame;
      if (Yuv420Converter::Takes(upright, height_, width_)) {
        if (!quick_ || !quick_->WasMadeFor(upright)) quick_.emplace(upright, is_rgb_, height_, width_);
        return quick_->Convert(context, upright);
      }
    }
    // All else goes through the filters that the ffmpeg program would use.
    if (is_resized)
      filters.push_back({"scale", std::to_string(width_) + ":" + std::to_string(height_) + ":flags=bicubic"});
    if (is_rgb_ || !IsBt601(frame)) filters.push_back({"format", "rgb24"});
    if (!is_rgb_ && !IsBt601(frame))
      filters.push_back({"scale", "flags=area+accurate_rnd:out_color_matrix=bt601:out_range=tv"});
    if (!is_rgb_) filters.push_back({"format", "nv12"});
    const Owned<AVFrame> result = chain_.Apply(std::move(filters), frame);
    return CopyToTensor(context, is_rgb_, height_, width_, result->data, result->linesize);
  }

  // Of the last frame that was converted.
  PixelAspect Aspect() const { return aspect_; }

 private:
  static bool IsBt601(const AVFrame& frame) {
    const AVColorSpace matrix = frame.colorspace;
    return frame.format == AV_PIX_FMT_YUV420P && frame.color_range != AVCOL_RANGE_JPEG &&
           (matrix == AVCOL_SPC_UNSPECIFIED || matrix == AVCOL_SPC_BT470BG || matrix == AVCOL_SPC_SMPTE170M);
  }

  void Measure(const AVFrame& frame, bool swaps_sides) {
    int height = frame.height, width = frame.width;
    AVRational pixel = frame.sample_aspect_ratio.num > 0 ? frame.sample_aspect_ratio : AVRational{1, 1};
    if (swaps_sides) {
      std::swap(height, width);
      pixel = av_inv_q(pixel);
    }
    // As in ffmpeg, a file whose frames change size keeps the size of its first.
    if (height_ == 0) std::tie(height_, width_) = std::pair(height, width);
    aspect_ = {int64_t{pixel.num} * width * height_, int64_t{pixel.den} * height * width_};
  }

  const AVStream& track_;
  const bool is_rgb_;
  int height_;
  int width_;
  PixelAspect aspect_;
  FilterChain turning_;
  std::optional<Yuv420Converter> quick_;
  FilterChain chain_;
};

}  // namespace dflow::video
