// The quick conversion of 8-bit YUV 4:2:0, which nearly all video is, straight into the output tensor.
#ifndef DFLOW_VIDEO_YUV420_H_
#define DFLOW_VIDEO_YUV420_H_

extern "C" {
#include <libswscale/swscale.h>
}

#include <optional>
#include <tuple>

#include "av.h"
#include "bt601.h"
#include "planes.h"
#include "shrink.h"

namespace dflow::video {

class Yuv420Converter {
 public:
  Yuv420Converter(const AVFrame& model, bool is_rgb, int height, int width)
      : kind_(KindOf(model)), colours_(*ColoursOf(model)), is_rgb_(is_rgb), height_(height), width_(width) {
    AVPixelFormat format = AV_PIX_FMT_YUV420P;
    if (model.height != height || model.width != width) {
      // On the way to RGB, libswscale too keeps a row of chroma for each row.
      if (is_rgb) format = AV_PIX_FMT_YUV422P;
      luma_.emplace(model.height, model.width, height, width);
      chroma_.emplace(model.height / 2, model.width / 2, is_rgb ? height : height / 2, width / 2);
      shrunk_ = AllocateFrame(format);
    }
    const AVPixelFormat output = is_rgb ? AV_PIX_FMT_RGB24 : AV_PIX_FMT_NV12;
    scaler_.reset(Allocated(sws_getContext(width, height, format, width, height, output, SWS_BICUBIC, nullptr,
                                           nullptr, nullptr)));
    const int* matrix = sws_getCoefficients(model.colorspace);
    if (is_rgb)
      sws_setColorspaceDetails(scaler_.get(), matrix, colours_.is_full_range, matrix, 1, 0, 1 << 16, 1 << 16);
    // libswscale writes whole vectors, and so past the end of a row that is not a whole number of them.
    if (width % 32 != 0) padded_ = AllocateFrame(output);
  }

  static bool Takes(const AVFrame& frame, int height, int width) {
    const bool is_420 = frame.format == AV_PIX_FMT_YUV420P || frame.format == AV_PIX_FMT_YUVJ420P;
    if (!is_420 || !ColoursOf(frame) || (frame.height | frame.width | height | width) % 2 != 0) return false;
    if (frame.height == height && frame.width == width) return true;
    const auto is_padded = [](int stride) { return stride > 0 && stride % PlaneShrinker::kBlock == 0; };
    // Cropping on the left would move the last block past the padding.
    const auto is_aligned = [](const uint8_t* data) {
      return reinterpret_cast<uintptr_t>(data) % PlaneShrinker::kBlock == 0;
    };
    return height <= frame.height && width <= frame.width && std::min(height, width) >= kShortestSide &&
           PlaneShrinker::IsAvailable() && std::all_of(frame.linesize, frame.linesize + 3, is_padded) &&
           std::all_of(frame.data, frame.data + 3, is_aligned);
  }

  bool WasMadeFor(const AVFrame& frame) const { return KindOf(frame) == kind_; }

  FlowMsg Convert(const MetaContext& context, const AVFrame& frame) {
    for (int plane = 0; shrunk_ != nullptr && plane < 3; ++plane) {
      (plane == 0 ? luma_ : chroma_)
          ->Shrink(frame.data[plane], frame.linesize[plane], shrunk_->data[plane], shrunk_->linesize[plane]);
    }
    const AVFrame& source = shrunk_ != nullptr ? *shrunk_ : frame;
    const auto write = [&](uint8_t* const* planes, const int* strides) {
      Check(sws_scale(scaler_.get(), source.data, source.linesize, 0, height_, planes, strides),
            "its frames cannot be converted");
    };
    FlowMsg msg;
    if (padded_ != nullptr) {
      write(padded_->data, padded_->linesize);
      msg = CopyToTensor(context, is_rgb_, height_, width_, padded_->data, padded_->linesize);
    } else {
      msg = context.AllocTensorMsg(FrameShape(is_rgb_, height_, width_), DataType::kUint8);
      uint8_t* data = msg.GetTensor().GetMutableData<uint8_t>();
      uint8_t* const planes[4] = {data, is_rgb_ ? nullptr : data + ptrdiff_t{height_} * width_};
      const int strides[4] = {is_rgb_ ? 3 * width_ : width_, is_rgb_ ? 0 : width_};
      write(planes, strides);
    }
    if (!is_rgb_) ConvertToBt601(msg, colours_);
    return msg;
  }

 private:
  // Below this, libswscale cuts its kernel short, and the results would differ.
  static constexpr int kShortestSide = 16;

  using Kind = std::tuple<int, int, int, AVColorSpace, AVColorRange>;

  struct Free {
    void operator()(SwsContext* scaler) const { sws_freeContext(scaler); }
  };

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
  Owned<AVFrame> shrunk_, padded_;
  std::unique_ptr<SwsContext, Free> scaler_;
};

}  // namespace dflow::video

#endif  // DFLOW_VIDEO_YUV420_H_
