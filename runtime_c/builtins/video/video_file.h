// One file that a sink writes, from its first frame until it is finished.
#pragma once

#include <climits>
#include <optional>

#include "encoder.h"
#include "output_paths.h"
#include "timeline.h"

namespace dflow::video {

struct Container {
  const char* format;
  // With these, each second reaches the disk in a form that plays, even if the process is then killed.
  const char* options;
  Codec codec;
  int ticks_per_second;
  // Between two frames, in ticks.
  int64_t longest_gap;
  // Whether it is written in fragments, and then again with one index, which many programs need to count or
  // seek.
  bool is_fragmented;
};

// An MP4's tick divides a millisecond, and a frame at 24, 25, 30 or 60 a second, or at 1000/1001 of 24, 30
// or 60.
constexpr Container kContainers[] = {
    {"mp4", "movflags=empty_moov+default_base_moof,frag_duration=1000000", kH264, 120000, INT_MAX - 1, true},
    {"matroska", "cluster_time_limit=1000", kH264, 1000, INT64_MAX, false},
    {"webm", "cluster_time_limit=1000", kVp8, 1000, INT64_MAX, false},
};

class VideoFile {
 public:
  // `fps` is 0 for the frames' own times. Nothing is on disk until the first Write().
  VideoFile(const Container& container, double fps, OutputPaths& paths, const RgbFrame& first,
            double first_duration)
      : container_(container),
        paths_(paths),
        source_(first.Source()),
        shape_(first.Describe()),
        timeline_(fps, container.ticks_per_second, container.longest_gap),
        encoder_(container.codec, first,
                 fps > 0 ? av_inv_q(timeline_.TimeBase()) : NominalRate(first_duration)) {}

  const std::string& Source() const { return source_; }
  void EndClip() { timeline_.EndClip(); }

  void Write(const RgbFrame& frame, double start, double end) {
    if (failure_) throw *failure_;
    if (frame.Describe() != shape_) {
      throw Error(DFLOW_E_TYPE, "a file's frames have one size: the first was " + shape_ + ", and this is " +
                                    frame.Describe() + "\nhint: resize them, e.g. with df.vision.resize");
    }
    try {
      last_ = timeline_.Place(start, end);
      if (!muxer_) Open();
      muxer_->Write(encoder_.Encode(frame), last_.start - delay_, last_.duration);
      muxer_->Flush();
    } catch (const Error& error) {
      // Later frames would refer to one that is missing.
      failure_ = error;
      throw;
    }
  }

  void Finish() {
    // Write() has reported it.
    if (failure_ || !muxer_) return;
    muxer_->Finish();
    std::error_code ignored;
    if (container_.is_fragmented && fs::is_regular_file(output_.draft, ignored)) Defragment();
    paths_.Commit(output_);
  }

 private:
  // For the encoder's level and rate control, and for players that look no further than the stream's header.
  static AVRational NominalRate(double duration) {
    if (!(duration >= 0.001 && duration <= 0.2)) return {25, 1};
    // Matroska and FLV round a duration to milliseconds, so that 30 frames a second look like 30.3.
    const double whole = std::round(1 / duration);
    const bool is_rounded =
        std::abs(std::remainder(duration, 0.001)) < 1e-6 && std::abs(1 / whole - duration) < 0.001;
    return av_d2q(is_rounded ? whole : 1 / duration, 60000);
  }

  void Open() {
    output_ = paths_.Choose(source_);
    if (container_.is_fragmented) delay_ = last_.start;
    muxer_.emplace(output_.draft, container_.format, container_.options,
                   Track{encoder_.Context(), timeline_.TimeBase(), timeline_.IsFixed()}, output_.mark);
  }

  // If this fails, the fragmented file stays, with every frame.
  void Defragment() {
    const fs::path fragmented = Resolved(output_.draft);
    Owned<AVFormatContext> input;
    CheckFile(OpenWritten(fragmented, container_.format, input), fragmented);
    const AVRational read_base = input->streams[0]->time_base, time_base = timeline_.TimeBase();
    const fs::path indexed = CreateDraft(fragmented);
    try {
      // The first frame's time is kept in the movie's time scale, which is otherwise milliseconds.
      Muxer muxer(indexed, container_.format, "movie_timescale=" + std::to_string(read_base.den),
                  {encoder_.Context(), time_base, timeline_.IsFixed(), input->streams[0]->codecpar},
                  output_.mark);
      const Owned<AVPacket> packet(Allocated(av_packet_alloc()));
      for (int64_t start = -1; start < last_.start; av_packet_unref(packet.get())) {
        CheckFile(av_read_frame(input.get(), packet.get()), fragmented);
        start = av_rescale_q(packet->dts, read_base, time_base) + delay_;
        // Only the last frame's duration is stored. The others last until the next.
        muxer.Write(*packet, start, last_.duration);
      }
      muxer.Finish();
      Rename(indexed, fragmented);
    } catch (const Error&) {
      unlink(indexed.c_str());
      throw;
    }
  }

  const Container& container_;
  OutputPaths& paths_;
  std::string source_, shape_;
  Timeline timeline_;
  Encoder encoder_;
  Output output_;
  std::optional<Muxer> muxer_;
  Span last_;
  // The first frame's time, which fragments leave out.
  int64_t delay_ = 0;
  std::optional<Error> failure_;
};

}  // namespace dflow::video
