// The decoded frames of a file with their times, up to its end or its first damage.
#pragma once

#include "demuxer.h"

namespace dflow::video {

struct Picture {
  // NULL after the last.
  Owned<AVFrame> frame;
  double start = 0;
  double end = 0;
};

class Decoder {
 public:
  explicit Decoder(Demuxer& demuxer) : demuxer_(demuxer) {
    const AVStream& track = demuxer.Track();
    const AVCodec* codec = avcodec_find_decoder(track.codecpar->codec_id);
    if (codec == nullptr) {
      throw Error(
          track.codecpar->codec_id == AV_CODEC_ID_NONE ? DFLOW_E_CODEC_FAILED : DFLOW_E_PLUGIN_MISSING,
          std::string("FFmpeg has no decoder for its codec (") + avcodec_get_name(track.codecpar->codec_id) +
              ")");
    }
    codec_.reset(Allocated(avcodec_alloc_context3(codec)));
    log_.Attach(codec_->av_class);
    Check(avcodec_parameters_to_context(codec_.get(), track.codecpar), "its track cannot be decoded");
    codec_->pkt_timebase = track.time_base;
    // The decoder's threads work on the next frames while the caller converts this one. With one more than
    // there are CPUs, none idles while a thread waits for a reference frame.
    const auto cpus = static_cast<int>(detail::api->cpu_count());
    codec_->thread_count = cpus > 1 ? std::min(cpus + 1, kMostThreads) : 1;
    // Lossless codecs carry checksums.
    codec_->err_recognition = AV_EF_CRCCHECK;
    Check(avcodec_open2(codec_.get(), codec, nullptr), "its track cannot be decoded");
    log_.Take();
    log_.SetFilter(TellsOfDamageAtStart);
  }

  Picture Next() {
    Owned<AVFrame> frame(Allocated(av_frame_alloc()));
    while (!has_ended_) {
      // GStreamer's libav plugin sets a log callback of its own whenever it is loaded.
      RouteLogs();
      int status = avcodec_receive_frame(codec_.get(), frame.get());
      const bool has_frame = status >= 0;
      if (status == AVERROR(EAGAIN)) status = Feed();
      if (status == AVERROR(ENOMEM)) Check(status, "it cannot be decoded");
      std::string complaint = log_.Take();
      if (complaint.empty() && status < 0 && status != AVERROR_EOF) complaint = AvErrorText(status);
      if (is_joining_) complaint.clear();
      if (complaint.empty() && has_frame &&
          (frame->decode_error_flags != 0 || (frame->flags & AV_FRAME_FLAG_CORRUPT)))
        complaint = "a frame is garbled";
      if (!complaint.empty() || status == AVERROR_EOF || (status < 0 && is_draining_)) {
        End(complaint);
      } else if (has_frame) {
        return Stamp(std::move(frame));
      }
    }
    return {};
  }

  // After the last frame: what is wrong with the file, or empty.
  const std::string& Damage() const { return damage_; }

 private:
  // FFmpeg's own limit. Each thread holds a frame.
  static constexpr int kMostThreads = 16;

  static bool TellsOfDamage(int level, std::string_view line) {
    // Errors in metadata, and in the bookkeeping after a cut, change no pixel.
    static constexpr const char* kHarmless[] = {
        "SEI", "VUI", "APP fields", "mmco:", "co located POCs", "EOI missing", "number of reference frames"};
    return level <= AV_LOG_ERROR ? !MentionsAny(line, kHarmless) : MentionsAny(line, {"concealing"});
  }

  // A file that was cut at an open GOP begins with frames that refer to what is gone. They are never shown.
  static bool TellsOfDamageAtStart(int level, std::string_view line) {
    return TellsOfDamage(level, line) && !MentionsAny(line, {"reference picture", "Could not find ref"});
  }

  int Feed() {
    const Owned<AVPacket> packet = demuxer_.Next();
    is_draining_ = packet == nullptr;
    if (!std::exchange(has_fed_, true)) is_joining_ = packet != nullptr && !(packet->flags & AV_PKT_FLAG_KEY);
    // An empty packet repeats the last frame, and would tell the decoder that the stream has ended.
    return packet != nullptr && packet->size == 0 ? 0 : avcodec_send_packet(codec_.get(), packet.get());
  }

  Picture Stamp(Owned<AVFrame> frame) {
    if (!std::exchange(has_given_, true)) log_.SetFilter(TellsOfDamage);
    is_joining_ = false;
#if LIBAVUTIL_VERSION_MAJOR >= 58
    const int64_t ticks = frame->duration;
#else
    const int64_t ticks = frame->pkt_duration;
#endif
    const AVRational base = demuxer_.Track().time_base;
    const auto seconds = [&](int64_t time) { return static_cast<double>(time) * base.num / base.den; };
    const int64_t time = frame->best_effort_timestamp;
    const double start = time != AV_NOPTS_VALUE ? seconds(time) : last_end_;
    // A duration that differs from the frame period only by the container's rounding counts as the period.
    const bool is_period = ticks <= 0 || std::abs(seconds(ticks) - demuxer_.Period()) < seconds(1);
    last_end_ = start + (is_period ? demuxer_.Period() : seconds(ticks));
    frame->sample_aspect_ratio = demuxer_.PixelAspect(frame.get());
    return {std::move(frame), start, last_end_};
  }

  void End(const std::string& complaint) {
    has_ended_ = true;
    // A file that is cut short explains whatever the decoder makes of its last packet.
    damage_ =
        complaint.empty() || (is_draining_ && !demuxer_.Damage().empty()) ? demuxer_.Damage() : complaint;
    if (damage_.empty() && !has_given_) damage_ = "its video track has no frame that can be decoded";
  }

  Demuxer& demuxer_;
  LogListener log_;
  Owned<AVCodecContext> codec_;
  bool has_fed_ = false;
  // A recording of a broadcast begins between key frames, and the decoder complains until it has found one.
  bool is_joining_ = false;
  bool is_draining_ = false;
  bool has_given_ = false;
  bool has_ended_ = false;
  double last_end_ = 0;
  std::string damage_;
};

}  // namespace dflow::video
