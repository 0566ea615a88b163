// df.video.file_sink: frames into an appsrc, an encoder and a container.
#include <gst/app/gstappsrc.h>
#include <sys/stat.h>
#include <unistd.h>

#include "frames.h"
#include "pipeline.h"

namespace dflow::video {
namespace {

// Enough to keep the encoder busy, and few enough to be finished quickly after Ctrl-C.
constexpr guint64 kMostWaitingFrames = 2;
constexpr Seconds kLookForRoom{0.001};
constexpr Seconds kLongestFinish{30.0};

class FileSink : public MetaFlowFunc {
 public:
  // The file is opened for the first frame, so that a run that fails to start leaves an earlier one as it
  // was.
  int32_t Init() override {
    StartGStreamer();
    recipe_ = Recipe(*context_);
    fps_ = Attribute<double>(*context_, "fps");
    shortest_side_ = Attribute<int64_t>(*context_, "shortest_side");
    pipeline_ = std::make_unique<Pipeline>(recipe_);
    source_ = GST_APP_SRC(pipeline_->Element("frames"));
    g_object_set(pipeline_->Element("sink"), "location", recipe_.location.c_str(), nullptr);
    if (const int number = WhyUnwritable(recipe_.location.c_str()))
      throw pipeline_->Failure({CodeOfErrno(number), g_strerror(number), ""});
    return FLOW_FUNC_SUCCESS;
  }

  int32_t Proc(const std::vector<FlowMsg>& inputs) override {
    const RgbFrame frame(inputs[0], fps_);
    if (frame.ShorterSide() < shortest_side_) {
      throw Error(DFLOW_E_TYPE, "its container takes no side under " + std::to_string(shortest_side_) +
                                    ", and this is " + frame.Describe() + "\nhint: write an .mkv file");
    }
    if (shape_.empty()) {
      shape_ = frame.Describe();
      gst_app_src_set_caps(source_, frame.Caps().get());
      pipeline_->Play();
    } else if (frame.Describe() != shape_) {
      throw Error(DFLOW_E_TYPE, "a file's frames have one size: the first was " + shape_ + ", and this is " +
                                    frame.Describe() + "\nhint: resize them, e.g. with df.vision.resize");
    }
    Ref<GstBuffer> buffer = frame.ToBuffer();
    buffer->pts = frame.TimeOf(count_);
    buffer->duration = frame.TimeOf(count_ + 1) - buffer->pts;
    // An appsrc that blocks would do so for ever once the encoder has failed.
    const guint64 room = kMostWaitingFrames * gst_buffer_get_size(buffer.get());
    for (Seconds pause{}; Check(pause), gst_app_src_get_current_level_bytes(source_) >= room;)
      pause = kLookForRoom;
    gst_app_src_push_buffer(source_, buffer.release());
    ++count_;
    pipeline_->LogWarnings();
    return FLOW_FUNC_SUCCESS;
  }

  ~FileSink() override {
    if (count_ == 0 || has_failed_) return;
    gst_app_src_end_of_stream(source_);
    Bus::News news = pipeline_->Await(kLongestFinish);
    if (news.fault.code == DFLOW_OK && !news.has_ended)
      news.fault = {DFLOW_E_CODEC_FAILED, "it was not finished in 30 s", ""};
    if (news.fault.code != DFLOW_OK)
      detail::api->fail(detail::running, news.fault.code, pipeline_->Failure(news.fault).what());
  }

 private:
  // An errno, or 0.
  static int WhyUnwritable(const char* path) {
    struct stat status;
    if (stat(path, &status) == 0)
      return S_ISDIR(status.st_mode) ? EISDIR : access(path, W_OK) == 0 ? 0 : errno;
    if (errno != ENOENT) return errno;
    const Ref<gchar> folder(g_path_get_dirname(path));
    return access(folder.get(), W_OK | X_OK) == 0 ? 0 : errno;
  }

  void Check(Seconds pause) {
    const Fault fault = pipeline_->Await(pause).fault;
    if ((has_failed_ = fault.code != DFLOW_OK)) throw pipeline_->Failure(fault);
  }

  Recipe recipe_;
  double fps_ = 0;
  int64_t shortest_side_ = 0;
  std::unique_ptr<Pipeline> pipeline_;
  GstAppSrc* source_ = nullptr;
  std::string shape_;
  uint64_t count_ = 0;
  bool has_failed_ = false;
};

}  // namespace
}  // namespace dflow::video

REGISTER_FLOW_FUNC("_BuiltIn_VideoFileSink", dflow::video::FileSink);
