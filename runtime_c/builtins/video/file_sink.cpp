// df.video.file_sink: frames into one file, or into a file for each clip.
#include "av_log.h"
#include "video_file.h"

namespace dflow::video {
namespace {

// In seconds. Below this, a time fits in 64 bits of any container's ticks.
constexpr double kLatestTime = 1e12;

class FileSink : public MetaFlowFunc {
 public:
  // A file is opened for its first frame, so that a run that fails to start leaves an earlier one as it was.
  int32_t Init() override {
    KeepLibraryLoaded();
    RouteLogs();
    const auto format = Attribute<std::string>(*context_, "format");
    const auto location = Attribute<std::vector<std::string>>(*context_, "location");
    for (const Container& each : kContainers) {
      if (format == each.format) container_ = &each;
    }
    if (container_ == nullptr || location.size() != 1)
      throw Error(DFLOW_E_OPTION, "its format or location is not valid");
    FindEncoder(container_->codec);
    fps_ = Attribute<double>(*context_, "fps");
    const auto frames_nodes = Attribute<int32_t>(*context_, "frames_nodes");
    paths_.emplace(location[0], container_->format, frames_nodes > 0);
    clips_at_once_ = static_cast<size_t>(std::max(frames_nodes, 1));
    return FLOW_FUNC_SUCCESS;
  }

  int32_t Proc(const std::vector<FlowMsg>& inputs) override {
    const FlowMsg& msg = inputs[0];
    const RgbFrame frame(msg);
    paths_->NoteClip(frame.Source());
    const Stream stream = paths_->HasStem() ? Stream(msg.GetStreamId(), msg.GetStreamName()) : Stream();
    OpenFiles& files = files_[stream];
    std::unique_ptr<VideoFile> file = TakeFile(frame.Source(), files);
    Attempt([&] { Write(file, frame, msg.GetStartTime(), msg.GetEndTime()); });
    if (file != nullptr && (msg.GetFlowFlags() & kEos)) {
      file->EndClip();
      if (paths_->HasStem()) Finish(file);
    }
    if (file != nullptr) files.push_back(std::move(file));
    if (files.empty()) files_.erase(stream);
    if (failure_) throw *std::exchange(failure_, {});
    return FLOW_FUNC_SUCCESS;
  }

  ~FileSink() override {
    for (auto& [stream, files] : files_) {
      for (std::unique_ptr<VideoFile>& file : files) Finish(file);
    }
    if (failure_) detail::api->fail(detail::running, failure_->code, failure_->what());
  }

 private:
  using Stream = std::pair<int64_t, std::optional<std::string>>;
  // In the order of their latest writes, oldest first.
  using OpenFiles = std::vector<std::unique_ptr<VideoFile>>;

  // NULL for a new clip. If that leaves no room, the clip that has waited longest has ended without an EOS.
  std::unique_ptr<VideoFile> TakeFile(const std::string& source, OpenFiles& files) {
    auto found = std::find_if(files.begin(), files.end(), [&](const auto& file) {
      return !paths_->HasStem() || file->Source() == source;
    });
    if (found == files.end()) {
      if (files.size() < clips_at_once_) return nullptr;
      found = files.begin();
      Finish(*found);
    }
    std::unique_ptr<VideoFile> file = std::move(*found);
    files.erase(found);
    return file;
  }

  void Write(std::unique_ptr<VideoFile>& file, const RgbFrame& frame, double start, double end) {
    if (fps_ == 0 && !(std::abs(start) < kLatestTime && std::abs(end) < kLatestTime))
      throw Error(DFLOW_E_TYPE,
                  "the frame's start_time or end_time is no time in seconds\nhint: give the sink an fps");
    if (file == nullptr) file = std::make_unique<VideoFile>(*container_, fps_, *paths_, frame, end - start);
    file->Write(frame, start, end);
  }

  void Finish(std::unique_ptr<VideoFile>& file) {
    Attempt([&] { std::exchange(file, nullptr)->Finish(); });
  }

  // Keeps a failure for the end of the call, since one file's must not cost another file a frame.
  template <typename Step>
  void Attempt(Step step) {
    try {
      step();
    } catch (const Error& error) {
      if (failure_) FLOW_FUNC_LOG_ERROR("%s", failure_->what());
      failure_ = error;
    }
  }

  const Container* container_ = nullptr;
  double fps_ = 0;
  std::optional<OutputPaths> paths_;
  // Merged clips take turns, and must not finish each other's files. Sources have a stream_id each, but the
  // clips of df.video.frames nodes share that of their transaction.
  std::map<Stream, OpenFiles> files_;
  size_t clips_at_once_ = 1;
  std::optional<Error> failure_;
};

}  // namespace
}  // namespace dflow::video

REGISTER_FLOW_FUNC("_BuiltIn_VideoFileSink", dflow::video::FileSink);
