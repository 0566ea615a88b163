// df.video.source of a camera or a URL, and df.video.gst_source: frames from an appsink.
//
// No call waits long, so that the run can always end. A failure at the start fails the start. A later one is
// one failed transaction, after the frames that came before it, and ends only this source.
#include <gst/app/gstappsink.h>

#include <optional>

#include "bt601.h"
#include "frames.h"
#include "output.h"
#include "pipeline.h"
#include "thinning.h"

namespace dflow::video {
namespace {

// After an error, frames that were decoded before it may still be on their way.
constexpr Seconds kDrainTime{0.5};
constexpr Seconds kFirstBackoff{0.1}, kLongestBackoff{5.0};

double ToSeconds(GstClockTime time) { return static_cast<double>(time) / GST_SECOND; }

YuvColours ColoursOf(const GstVideoInfo& info) {
  YuvColours colours;
  // It leaves them as they are if the matrix is unknown.
  gst_video_color_matrix_get_Kr_Kb(info.colorimetry.matrix, &colours.red, &colours.blue);
  colours.is_full_range = info.colorimetry.range == GST_VIDEO_COLOR_RANGE_0_255;
  return colours;
}

// One try at a stream, from connecting to its end.
class Connection {
 public:
  Connection(const Recipe& recipe, const std::string& property, double timeout, const OutputOptions& options)
      : pipeline_(recipe), sink_(GST_APP_SINK(pipeline_.Element("frames"))), timeout_(timeout) {
    if (!property.empty())
      g_object_set(pipeline_.Element("source"), property.c_str(), recipe.location.c_str(), nullptr);
    if (options.fps > 0)
      Thinning::Install(pipeline_.Element(options.height > 0 ? "dflowc_scale" : "convert"), options.fps);
    is_live_ = pipeline_.Play();
  }

  bool IsLive() const { return is_live_; }
  bool HasGivenFrames() const { return has_given_; }

  // How long ago a live source captured this frame, which may have waited while other nodes started.
  double AgeOf(GstSample* sample) const {
    const GstClockTime now = gst_element_get_current_running_time(GST_ELEMENT(sink_));
    const GstClockTime then = gst_segment_to_running_time(gst_sample_get_segment(sample), GST_FORMAT_TIME,
                                                          gst_sample_get_buffer(sample)->pts);
    return is_live_ && GST_CLOCK_TIME_IS_VALID(now) && then < now ? ToSeconds(now - then) : 0;
  }

  // Time in which the graph did not ask for a frame does not count towards the stream's timeout.
  void Resume() { last_look_ = Clock::now(); }

  Ref<GstSample> Pull(Seconds patience) {
    Ref<GstSample> sample(
        gst_app_sink_try_pull_sample(sink_, static_cast<GstClockTime>(patience.count() * GST_SECOND)));
    const Clock::time_point now = Clock::now();
    silence_ = sample != nullptr ? Seconds{} : silence_ + Seconds(now - last_look_);
    last_look_ = now;
    has_given_ |= sample != nullptr;
    if (sample != nullptr) pipeline_.LogWarnings();
    return sample;
  }

  // After a Pull() that gave nothing: whether the stream has ended, and the reason if that is a failure.
  bool IsOver(std::optional<Error>& failure) const {
    const Bus::News news = pipeline_.Await();
    const bool is_drained = gst_app_sink_is_eos(sink_);
    Fault fault = news.fault;
    if (fault.code != DFLOW_OK) {
      if (has_given_ && !is_drained && silence_ < kDrainTime) return false;
    } else if (is_drained && news.has_ended) {
      if (news.has_lost_connection)
        fault = {DFLOW_E_CONNECTION_FAILED, "the connection was lost", kReconnectHint};
    } else if (timeout_ > 0 && silence_.count() > timeout_) {
      fault = {DFLOW_E_CONNECTION_FAILED, TakeText(g_strdup_printf("no frame came for %g s", timeout_)),
               "check that it is sending, or allow it a longer timeout="};
    } else {
      return false;
    }
    if (fault.code != DFLOW_OK) failure = pipeline_.Failure(fault);
    return true;
  }

 private:
  static constexpr char kReconnectHint[] = "reconnect=True waits for the server to come back";

  Pipeline pipeline_;
  GstAppSink* sink_;
  double timeout_;
  bool is_live_ = false;
  bool has_given_ = false;
  Seconds silence_{};
  Clock::time_point last_look_ = Clock::now();
};

class Source : public MetaFlowFunc {
 public:
  int32_t Init() override {
    if (connection_ == nullptr) Configure();
    // A launch string may wait for its sender, and a camera that is away must not keep the others from
    // starting.
    if (reconnects_ || (connection_->IsLive() && timeout_ == 0)) return Refuse();
    if (Ref<GstSample> sample = connection_->Pull({})) {
      first_ = std::move(sample);
      return FLOW_FUNC_SUCCESS;
    }
    if (!connection_->IsOver(failure_)) return FLOW_FUNC_ERR_INIT_AGAIN;
    if (failure_) throw *failure_;
    return FLOW_FUNC_SUCCESS;
  }

  int32_t Proc(const std::vector<FlowMsg>&) override {
    if (failure_) {
      detail::api->end_source(context_->Handle());
      throw *failure_;
    }
    if (connection_ == nullptr && !Reconnect()) return FLOW_FUNC_SUCCESS;
    connection_->Resume();
    if (Ref<GstSample> sample = first_ != nullptr ? std::move(first_) : connection_->Pull(kLongestCall))
      return Give(ToFrame(std::move(sample)));
    if (!connection_->IsOver(failure_)) return FLOW_FUNC_SUCCESS;
    if (reconnects_ && (!failure_ || MayPass(failure_->code))) return Disconnect();
    if (held_ && !failure_) held_.SetFlowFlags(held_.GetFlowFlags() | kEos);
    if (!failure_) detail::api->end_source(context_->Handle());
    return held_ ? context_->SetOutput(0, std::exchange(held_, {})) : FLOW_FUNC_SUCCESS;
  }

 private:
  void Configure() {
    StartGStreamer();
    recipe_ = Recipe(*context_);
    property_ = Attribute<std::string>(*context_, "property");
    attributes_ = Attribute<std::string>(*context_, "attributes");
    timeout_ = Attribute<double>(*context_, "timeout");
    reconnects_ = Attribute<bool>(*context_, "reconnect");
    options_ = OutputOptions(*context_);
    connection_ = std::make_unique<Connection>(recipe_, property_, timeout_, options_);
  }

  // Fails the start for what is known to be wrong already, and will stay so.
  int32_t Refuse() {
    std::optional<Error> failure;
    if (connection_->IsOver(failure) && failure && !(reconnects_ && MayPass(failure->code))) throw *failure;
    return FLOW_FUNC_SUCCESS;
  }

  static bool MayPass(dflow_code code) {
    return code == DFLOW_E_CONNECTION_FAILED || code == DFLOW_E_FILE_NOT_FOUND ||
           code == DFLOW_E_CODEC_FAILED;
  }

  int32_t Disconnect() {
    if (connection_->HasGivenFrames()) backoff_ = {};
    const std::string why = failure_ ? failure_->what() : "the stream has ended";
    // Once for each outage, however many tries it takes.
    if (backoff_ == Seconds{}) FLOW_FUNC_LOG_WARN("%s; reconnecting", why.substr(0, why.find('\n')).c_str());
    has_gap_ |= connection_->HasGivenFrames();
    failure_.reset();
    connection_.reset();
    clock_offset_.reset();
    backoff_ = std::clamp(2 * backoff_, kFirstBackoff, kLongestBackoff);
    retry_at_ = Clock::now() + std::chrono::duration_cast<Clock::duration>(backoff_);
    return FLOW_FUNC_SUCCESS;
  }

  bool Reconnect() {
    std::this_thread::sleep_for(std::min<Seconds>(retry_at_ - Clock::now(), kLongestCall));
    if (Clock::now() >= retry_at_)
      connection_ = std::make_unique<Connection>(recipe_, property_, timeout_, options_);
    return connection_ != nullptr;
  }

  bool IsLive() const { return reconnects_ || connection_->IsLive(); }

  FlowMsg ToFrame(Ref<GstSample> sample) {
    GstVideoInfo info;
    GstCaps* caps = gst_sample_get_caps(sample.get());
    if (caps == nullptr || !gst_video_info_from_caps(&info, caps))
      throw Error(DFLOW_E_CODEC_FAILED, "a frame has no format");
    Ref<GstBuffer> buffer(gst_buffer_ref(gst_sample_get_buffer(sample.get())));
    const GstClockTime time =
        gst_segment_to_stream_time(gst_sample_get_segment(sample.get()), GST_FORMAT_TIME, buffer->pts);
    const double length = GST_BUFFER_DURATION_IS_VALID(buffer.get()) ? ToSeconds(buffer->duration)
                          : info.fps_n > 0 ? static_cast<double>(info.fps_d) / info.fps_n
                                           : 0;
    const double start = GST_CLOCK_TIME_IS_VALID(time) ? ToSeconds(time) : last_end_;
    last_end_ = start + std::max(length, options_.fps > 0 ? 1 / options_.fps : 0);
    // A live stream begins at 0 on each connection. The wall clock goes on, and is the same for all cameras.
    if (!clock_offset_)
      clock_offset_ =
          IsLive() ? 1e-6 * static_cast<double>(g_get_real_time()) - connection_->AgeOf(sample.get()) - start
                   : 0;
    // The appsink keeps this sample to use again, and with it a reference that would make the buffer
    // read-only.
    sample.reset();

    const FlowMsg frame = ToTensor(*context_, info, std::move(buffer));
    frame.SetStartTime(*clock_offset_ + start);
    frame.SetEndTime(*clock_offset_ + last_end_);
    if (!options_.is_rgb) ConvertToBt601(frame, ColoursOf(info));
    Label(frame, options_, attributes_, {std::max(info.par_n, 1), std::max(info.par_d, 1)});
    if (std::exchange(has_gap_, false)) {
      frame.SetFlowFlags(kSeg);
      FLOW_FUNC_LOG_INFO("reconnected");
    }
    return frame;
  }

  // Where it delays nothing, a frame waits for the next, so that the last can be flagged.
  int32_t Give(FlowMsg frame) {
    if (!IsLive()) std::swap(frame, held_);
    return frame ? context_->SetOutput(0, frame) : FLOW_FUNC_SUCCESS;
  }

  Recipe recipe_;
  std::string property_;
  std::string attributes_;
  OutputOptions options_;
  double timeout_ = 0;
  bool reconnects_ = false;

  std::unique_ptr<Connection> connection_;
  Ref<GstSample> first_;
  FlowMsg held_;
  std::optional<Error> failure_;
  std::optional<double> clock_offset_;
  double last_end_ = 0;
  bool has_gap_ = false;
  Seconds backoff_{};
  Clock::time_point retry_at_;
};

}  // namespace
}  // namespace dflow::video

REGISTER_FLOW_FUNC("_BuiltIn_VideoSource", dflow::video::Source);
