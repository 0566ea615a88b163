// One file, as the frames that a node gives: at the rate that was asked for, with their times, the last with
// EOS.
#pragma once

#include "converter.h"
#include "decoder.h"

namespace dflow::video {

class Clip {
 public:
  // Throws unless the file has a first frame.
  Clip(const std::string& path, const OutputOptions& options)
      : fps_(options.fps), demuxer_(path), decoder_(demuxer_), converter_(demuxer_.Track(), options) {
    next_ = decoder_.Next();
    tick_ = TickAt(next_.start);
    upcoming_ = Choose();
    if (upcoming_.frame == nullptr) ThrowIfDamaged();
  }

  // When the frame that Next() will give begins.
  double NextStart() const { return upcoming_.start; }

  // Empty after the last. A damaged file throws instead, and none of its frames has EOS.
  // Other metadata is that of `request`, if there is one.
  FlowMsg Next(const MetaContext& context, const FlowMsg& request = {}) {
    if (upcoming_.frame == nullptr) {
      ThrowIfDamaged();
      return {};
    }
    // Choosing first hands the decoder's threads their next packet, to work on during the conversion.
    const Picture picture = std::exchange(upcoming_, Choose());
    FlowMsg frame = converter_.Convert(context, *picture.frame);
    if (request) detail::api->copy_meta(frame.Handle(), request.Handle());
    frame.SetStartTime(picture.start);
    frame.SetEndTime(picture.end);
    given_end_ = picture.end;
    frame.SetFlowFlags(upcoming_.frame == nullptr && decoder_.Damage().empty() ? uint32_t{kEos} : 0);
    return frame;
  }

  PixelAspect Aspect() const { return converter_.Aspect(); }

 private:
  // A frame lasts until the next begins.
  Picture Decode() {
    if (next_.frame == nullptr) return {};
    Picture picture = std::exchange(next_, decoder_.Next());
    if (next_.frame != nullptr && next_.start > picture.start) picture.end = next_.start;
    return picture;
  }

  // The margin keeps a time that is exactly between two ticks from rounding down by floating-point error.
  int64_t TickAt(double time) const { return std::llround(time * fps_ + 1e-7); }

  // As ffmpeg's fps filter does, each tick of the new rate takes the last frame whose time rounds to it or
  // earlier.
  Picture Choose() {
    if (fps_ == 0) return Decode();
    while (next_.frame != nullptr && (current_.frame == nullptr || TickAt(current_.end) <= tick_))
      current_ = Decode();
    // A clip that is shorter than half a tick still gives a frame, so that it has an EOS.
    const bool is_first = !std::exchange(has_chosen_, true);
    if (current_.frame == nullptr || (TickAt(current_.end) <= tick_ && !is_first)) return {};
    const auto tick = static_cast<double>(tick_++);
    return {Owned<AVFrame>(Allocated(av_frame_clone(current_.frame.get()))), tick / fps_, (tick + 1) / fps_};
  }

  void ThrowIfDamaged() const {
    if (decoder_.Damage().empty()) return;
    if (!given_end_) throw Error(DFLOW_E_CODEC_FAILED, decoder_.Damage());
    char seconds[32];
    std::snprintf(seconds, sizeof seconds, "%.3f", *given_end_);
    throw Error(
        DFLOW_E_CODEC_FAILED,
        std::string("it is damaged after ") + seconds + " s: " + decoder_.Damage() +
            "\nhint: the frames up to there were given; encoding it again with ffmpeg saves what is left");
  }

  const double fps_;
  Demuxer demuxer_;
  Decoder decoder_;
  Converter converter_;
  // The decoder's latest, the one before it (only with a new rate), and the next to be given.
  Picture next_, current_, upcoming_;
  int64_t tick_ = 0;
  bool has_chosen_ = false;
  std::optional<double> given_end_;
};

}  // namespace dflow::video
