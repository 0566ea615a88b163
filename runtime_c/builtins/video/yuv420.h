// The quick conversion of 8-bit YUV 4:2:0, which nearly all video is, straight into the output tensor.
#pragma once

#include <optional>
#include <tuple>

#include "av.h"
#include "bt601.h"
#include "planes.h"
#include "shrink.h"
#include "to_rgb.h"

namespace dflow::video {

class Yuv420Converter {
 public:
  Yuv420Converter(const AVFrame& model, bool is_rgb, int height, int width)
      : kind_(KindOf(model)), colours_(*ColoursOf(model)), is_rgb_(is_rgb), height_(height), width_(width) {
    if (model.height == height && model.width == width) return;
    luma_.emplace(model.height, model.width, height, width);
    // On the way to RGB, libswscale too keeps a row of chroma for each row.
    chroma_.emplace(model.height / 2, model.width / 2, is_rgb ? height : height / 2, width / 2);
    shrunk_ = AllocateFrame(is_rgb ? AV_PIX_FMT_YUV422P : AV_PIX_FMT_YUV420P);
  }

  static bool Takes(const AVFrame& frame, int height, int width) {
    const bool is_420 = frame.format == AV_PIX_FMT_YUV420P || frame.format == AV_PIX_FMT_YUVJ420P;
    if (!is_420 || !ColoursOf(frame) || (frame.height | frame.width | height | width) % 2 != 0) return false;
    if (!HasAvx2() || width < RgbWriter::kBlock) return false;
    if (frame.height == height && frame.width == width) return true;
    const auto is_padded = [](int stride) { return stride > 0 && stride % PlaneShrinker::kBlock == 0; };
    // Cropping on the left would move the last block past the padding.
    const auto is_aligned = [](const uint8_t* data) {
      return reinterpret_cast<uintptr_t>(data) % PlaneShrinker::kBlock == 0;
    };
    return height <= frame.height && width <= frame.width && height >= kFewestRows &&
           std::all_of(frame.linesize, frame.linesize + 3, is_padded) &&
           std::all_of(frame.data, frame.data + 3, is_aligned);
  }

  bool WasMadeFor(const AVFrame& frame) const { return KindOf(frame) == kind_; }

  FlowMsg Convert(const MetaContext& context, const AVFrame& frame) {
    for (int plane = 0; shrunk_ != nullptr && plane < 3; ++plane) {
      (plane == 0 ? luma_ : chroma_)
          ->Shrink(frame.data[plane], frame.linesize[plane], shrunk_->data[plane], shrunk_->linesize[plane]);
    }
    const AVFrame& source = shrunk_ != nullptr ? *shrunk_ : frame;
    FlowMsg msg = context.AllocTensorMsg(FrameShape(is_rgb_, height_, width_), DataType::kUint8);
    uint8_t* data = msg.GetTensor().GetMutableData<uint8_t>();
    if (is_rgb_) {
      RgbWriter(colours_).Write(source.data, source.linesize, shrunk_ != nullptr ? 1 : 2, height_, width_,
                                data);
    } else {
      WriteNv12(source, data);
      ConvertToBt601(msg, colours_);
    }
    return msg;
  }

 private:
  // Below this, libswscale cuts its kernel short, and the results would differ.
  static constexpr int kFewestRows = 16;

  using Kind = std::tuple<int, int, int, AVColorSpace, AVColorRange>;

  void WriteNv12(const AVFrame& source, uint8_t* __restrict target) const {
    const auto row_of = [&](int plane, ptrdiff_t row) {
      return source.data[plane] + row * source.linesize[plane];
    };
    for (int row = 0; row < height_; ++row) target = std::copy_n(row_of(0, row), width_, target);
    for (int row = 0; row < height_ / 2; ++row) {
      const uint8_t *u = row_of(1, row), *v = row_of(2, row);
      for (int at = 0, end = width_ / 2; at < end; ++at) {
        *target++ = u[at];
        *target++ = v[at];
      }
    }
  }

  static Kind KindOf(const AVFrame& frame) {
    return {frame.format, frame.height, frame.width, frame.colorspace, frame.color_range};
  }

  // As in FFmpeg, a frame that names no matrix is BT.601 at every size.
  static std::optional<YuvColours> ColoursOf(const AVFrame& frame) {
    const bool is_full = frame.color_range == AVCOL_RANGE_JPEG || frame.format == AV_PIX_FMT_YUVJ420P;
    switch (frame.colorspace) {
      case AVCOL_SPC_UNSPECIFIED:
      case AVCOL_SPC_BT470BG:
      case AVCOL_SPC_SMPTE170M:
        return YuvColours{0.299, 0.114, is_full};
      case AVCOL_SPC_BT709:
        return YuvColours{0.2126, 0.0722, is_full};
      default:
        return std::nullopt;
    }
  }

  Owned<AVFrame> AllocateFrame(AVPixelFormat format) const {
    Owned<AVFrame> frame(Allocated(av_frame_alloc()));
    frame->format = format;
    frame->height = height_;
    frame->width = FFALIGN(width_, 64);
    Check(av_frame_get_buffer(frame.get(), 0), "its frames cannot be converted");
    return frame;
  }

  const Kind kind_;
  const YuvColours colours_;
  const bool is_rgb_;
  const int height_;
  const int width_;
  std::optional<PlaneShrinker> luma_, chroma_;
  Owned<AVFrame> shrunk_;
};

}  // namespace dflow::video
