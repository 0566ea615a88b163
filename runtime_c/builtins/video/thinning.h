// fps= for a GStreamer pipeline: drops frames before they are scaled and converted, and delays none.
#pragma once

#include <cmath>
#include <optional>

#include "gst.h"

namespace dflow::video {

// Lets through the first frame of each period of 1 / fps.
class Thinning {
 public:
  static void Install(GstElement* element, double fps) {
    const Ref<GstPad> pad(gst_element_get_static_pad(element, "sink"));
    gst_pad_add_probe(pad.get(), GST_PAD_PROBE_TYPE_BUFFER, Judge, new Thinning(fps),
                      [](gpointer self) { delete static_cast<Thinning*>(self); });
  }

 private:
  // A camera's frame that comes this many seconds early still counts for its period.
  static constexpr double kJitter = 0.005;

  explicit Thinning(double fps) : fps_(fps) {}

  static GstPadProbeReturn Judge(GstPad*, GstPadProbeInfo* info, gpointer held) {
    Thinning& self = *static_cast<Thinning*>(held);
    const GstClockTime stamp = GST_BUFFER_PTS(GST_PAD_PROBE_INFO_BUFFER(info));
    if (!GST_CLOCK_TIME_IS_VALID(stamp)) return GST_PAD_PROBE_OK;
    const double periods = static_cast<double>(stamp) / GST_SECOND * self.fps_;
    if (!self.first_) self.first_ = periods;
    const double period = std::floor(periods - *self.first_ + kJitter * self.fps_);
    return std::exchange(self.last_period_, period) != period ? GST_PAD_PROBE_OK : GST_PAD_PROBE_DROP;
  }

  const double fps_;
  std::optional<double> first_;
  std::optional<double> last_period_;
};

}  // namespace dflow::video
