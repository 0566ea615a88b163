// Gives each frame of a file a time that is later than the one before, as containers and players require.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "av.h"

namespace dflow::video {

// In units of the timeline's time base.
struct Span {
  int64_t start = 0;
  int64_t duration = 0;
};

class Timeline {
 public:
  // An `fps` of 0 keeps the frames' own times, in `ticks_per_second`.
  Timeline(double fps, int ticks_per_second, int64_t longest_gap)
      : is_fixed_(fps > 0),
        time_base_(is_fixed_ ? av_inv_q(av_d2q(fps, 1001000)) : AVRational{1, ticks_per_second}),
        longest_gap_(longest_gap) {}

  AVRational TimeBase() const { return time_base_; }
  bool IsFixed() const { return is_fixed_; }

  // Takes the next frame's times, in seconds.
  Span Place(double start, double end) {
    const bool is_first = count_++ == 0;
    if (is_fixed_) return {count_ - 1, 1};
    const int64_t following = last_.start + last_.duration;
    if (is_first && (start < 0 || start >= kEarliestWallClock)) origin_ = start;
    int64_t time = Ticks(start - origin_);
    if (!is_first) {
      const int64_t gap = time - last_.start;
      if (gap > longest_gap_)
        FLOW_FUNC_LOG_WARN("a pause of %.0f s is left out, since an MP4 cannot hold it", InSeconds(gap));
      if (gap > longest_gap_ || gap < -Ticks(kLongestJitter) || (gap <= 0 && has_clip_ended_)) {
        time = following;
        origin_ = start - InSeconds(time);
      } else if (gap <= 0) {
        time = last_.start + 1;
      }
    }
    int64_t duration = Ticks(end - start);
    if (duration <= 0) duration = is_first ? Ticks(kUnknownDuration) : time - last_.start;
    has_clip_ended_ = false;
    return last_ = {time, std::min(duration, longest_gap_)};
  }

  // The next frame is of another clip, whose times may begin again.
  void EndClip() { has_clip_ended_ = true; }

 private:
  // A time past this, which is in 2001, counts from 1970 and not from the start of a clip.
  static constexpr double kEarliestWallClock = 1e9;
  // A frame that is late by up to this much is squeezed in, so that the rest keep their times.
  static constexpr double kLongestJitter = 0.25;
  static constexpr double kUnknownDuration = 0.04;

  int64_t Ticks(double seconds) const { return std::llround(seconds * time_base_.den); }
  double InSeconds(int64_t ticks) const { return static_cast<double>(ticks) / time_base_.den; }

  bool is_fixed_;
  AVRational time_base_;
  int64_t longest_gap_;
  int64_t count_ = 0;
  // The frames' time at which the file's is 0.
  double origin_ = 0;
  Span last_;
  bool has_clip_ended_ = false;
};

}  // namespace dflow::video
