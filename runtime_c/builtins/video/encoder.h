// RGB frames to packets of H.264 or VP8, of constant quality.
//
// Neither encoder holds back or reorders a frame, so each frame gives its packet at once. Packets get their
// times from the caller, which keeps irregular times out of the rate control.
#pragma once

extern "C" {
#include <libswscale/swscale.h>
}

#include "av.h"
#include "rgb_frame.h"

namespace dflow::video {

struct Codec {
  const char* name;
  const char* options;
  // Whether its stream can say BT.709, which players assume of HD.
  bool has_bt709;
  // A limit on the bit rate, or 0.
  double bits_per_pixel;
};

constexpr Codec kH264 = {"libx264", "preset=veryfast,tune=zerolatency,crf=21,threads=auto", true, 0};
constexpr Codec kVp8 = {"libvpx", "deadline=realtime,cpu-used=4,lag-in-frames=0,crf=6,qmax=32,threads=4",
                        false, 0.2};

inline const AVCodec* FindEncoder(const Codec& codec) {
  if (const AVCodec* found = avcodec_find_encoder_by_name(codec.name)) return found;
  throw Error(DFLOW_E_PLUGIN_MISSING,
              std::string("FFmpeg has no encoder ") + codec.name +
                  "\nhint: install a libavcodec that was built with it, such as Debian's");
}

class Encoder {
 public:
  // Every frame must have the size of `first`.
  Encoder(const Codec& codec, const RgbFrame& first, AVRational rate)
      : context_(Allocated(avcodec_alloc_context3(FindEncoder(codec)))),
        rgb_(NewFrame(first, AV_PIX_FMT_RGB24)),
        yuv_(NewFrame(first, AV_PIX_FMT_YUV420P)),
        packet_(Allocated(av_packet_alloc())) {
    AVCodecContext& context = *context_;
    const int width = context.width = first.Width(), height = context.height = first.Height();
    const auto [pixel_width, pixel_height] = first.PixelAspectRatio();
    const bool is_bt709 = codec.has_bt709 && height > 576;
    av_reduce(&context.sample_aspect_ratio.num, &context.sample_aspect_ratio.den, pixel_width, pixel_height,
              kLargestRatioTerm);
    context.pix_fmt = AV_PIX_FMT_YUV420P;
    context.color_range = AVCOL_RANGE_MPEG;
    context.colorspace = is_bt709 ? AVCOL_SPC_BT709 : AVCOL_SPC_BT470BG;
    context.color_primaries = AVCOL_PRI_BT709;
    context.color_trc = AVCOL_TRC_BT709;
    context.framerate = rate;
    context.time_base = av_inv_q(rate);
    context.bit_rate = static_cast<int64_t>(codec.bits_per_pixel * width * height * av_q2d(rate));
    if (codec.bits_per_pixel > 0)
      context.bit_rate = std::clamp<int64_t>(context.bit_rate, 100'000, 1'000'000'000);
    context.flags |= AV_CODEC_FLAG_GLOBAL_HEADER;
    AVDictionary* options = nullptr;
    int status = av_dict_parse_string(&options, codec.options, "=", ",", 0);
    if (status >= 0) status = avcodec_open2(&context, nullptr, &options);
    av_dict_free(&options);
    Check(status);

    scaler_.reset(Allocated(sws_getContext(width, height, AV_PIX_FMT_RGB24, width, height, AV_PIX_FMT_YUV420P,
                                           SWS_BILINEAR | SWS_ACCURATE_RND, nullptr, nullptr, nullptr)));
    const int* matrix = sws_getCoefficients(is_bt709 ? SWS_CS_ITU709 : SWS_CS_ITU601);
    Check(sws_setColorspaceDetails(scaler_.get(), matrix, 1, matrix, 0, 0, 1 << 16, 1 << 16));
  }

  const AVCodecContext& Context() const { return *context_; }

  // The packet is valid until the next call.
  AVPacket& Encode(const RgbFrame& frame) {
    // Copied even if its sides are even, since swscale reads past the end of a row.
    frame.CopyTo(rgb_->data[0], static_cast<size_t>(rgb_->linesize[0]));
    Check(av_frame_make_writable(yuv_.get()));
    Check(sws_scale(scaler_.get(), rgb_->data, rgb_->linesize, 0, rgb_->height, yuv_->data, yuv_->linesize));
    yuv_->pts = count_++;
    Check(avcodec_send_frame(context_.get(), yuv_.get()));
    Check(avcodec_receive_packet(context_.get(), packet_.get()));
    return *packet_;
  }

 private:
  // x264 rounds a pixel aspect ratio to this, and the container must agree with it.
  static constexpr int kLargestRatioTerm = 4096;

  static Owned<AVFrame> NewFrame(const RgbFrame& model, AVPixelFormat format) {
    Owned<AVFrame> frame(Allocated(av_frame_alloc()));
    frame->format = format;
    frame->width = model.Width();
    frame->height = model.Height();
    Check(av_frame_get_buffer(frame.get(), 0));
    return frame;
  }

  static void Check(int status) { video::Check(status, "the frame cannot be encoded"); }

  Owned<AVCodecContext> context_;
  Owned<AVFrame> rgb_, yuv_;
  Owned<AVPacket> packet_;
  std::unique_ptr<SwsContext, decltype(&sws_freeContext)> scaler_{nullptr, sws_freeContext};
  int64_t count_ = 0;
};

}  // namespace dflow::video
