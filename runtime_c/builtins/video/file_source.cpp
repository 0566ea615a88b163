// df.video.source of a file, and df.video.frames: frames from FFmpeg's libraries.
#include <thread>

#include "clip.h"

namespace dflow::video {
namespace {

std::string QuoteForShell(const std::string& word) {
  std::string quoted = "'";
  for (const char letter : word) quoted += letter == '\'' ? "'\\''" : std::string(1, letter);
  return quoted + "'";
}

// Gives each error the file's name, and a command that shows what FFmpeg says of it.
template <typename Work>
auto NamingFile(const std::string& path, Work work) {
  try {
    return work();
  } catch (const Error& error) {
    throw Error(error.code, path + ": " + error.what() +
                                "\nreproduce: ffmpeg -v warning -xerror -protocol_whitelist file -i " +
                                QuoteForShell("file:" + path) + " -an -f null -");
  }
}

// A failure at the start fails the start. A later one is one failed transaction, and ends only this source.
class FileSource : public MetaFlowFunc {
 public:
  int32_t Init() override {
    KeepLibraryLoaded();
    options_ = OutputOptions(*context_);
    for (const std::string& piece : Attribute<std::vector<std::string>>(*context_, "location"))
      path_ += piece;
    attributes_ = Attribute<std::string>(*context_, "attributes");
    is_realtime_ = Attribute<bool>(*context_, "realtime");
    NamingFile(path_, [&] { clip_.emplace(path_, options_); });
    return FLOW_FUNC_SUCCESS;
  }

  int32_t Proc(const std::vector<FlowMsg>&) override {
    if (is_realtime_ && !WaitUntilDue()) return FLOW_FUNC_SUCCESS;
    try {
      return NamingFile(path_, [&] { return Give(); });
    } catch (const Error&) {
      End();
      throw;
    }
  }

 private:
  int32_t Give() {
    const FlowMsg frame = clip_->Next(*context_);
    Label(frame, options_, attributes_, clip_->Aspect());
    if (frame.GetFlowFlags() & kEos) End();
    return context_->SetOutput(0, frame);
  }

  void End() {
    clip_.reset();
    detail::api->end_source(context_->Handle());
  }

  bool WaitUntilDue() {
    const Seconds now = Clock::now().time_since_epoch(), start(clip_->NextStart());
    if (!began_) began_ = now - start;
    const Seconds wait = *began_ + start - now;
    std::this_thread::sleep_for(std::min(wait, kLongestCall));
    return wait <= kLongestCall;
  }

  OutputOptions options_;
  std::string path_;
  std::string attributes_;
  bool is_realtime_ = false;
  std::optional<Clip> clip_;
  // When the file's time 0 was, on the steady clock.
  std::optional<Seconds> began_;
};

// A generator. Its input is the bytes of a path, a zero, and the frames' attributes as JSON.
class Frames : public MetaFlowFunc {
 public:
  int32_t Init() override {
    KeepLibraryLoaded();
    options_ = OutputOptions(*context_);
    return FLOW_FUNC_SUCCESS;
  }

  int32_t Proc(const std::vector<FlowMsg>& inputs) override {
    const bool is_first = !detail::api->is_resumed(context_->Handle());
    if (is_first) Parse(inputs.at(0));
    try {
      return NamingFile(path_, [&] {
        if (is_first) clip_.emplace(path_, options_);
        return Give(inputs[0]);
      });
    } catch (const Error&) {
      clip_.reset();
      throw;
    }
  }

 private:
  void Parse(const FlowMsg& request) {
    const void* data = nullptr;
    uint64_t size = 0;
    request.GetRawData(data, size);
    const std::string_view text(static_cast<const char*>(data), data != nullptr ? size : 0);
    const size_t end = text.find('\0');
    if (end == text.npos) throw Error(DFLOW_E_TYPE, "it takes the path of a video file");
    path_ = text.substr(0, end);
    attributes_ = text.substr(end + 1);
  }

  int32_t Give(const FlowMsg& request) {
    const FlowMsg frame = clip_->Next(*context_, request);
    Label(frame, options_, attributes_, clip_->Aspect());
    if (frame.GetFlowFlags() & kEos) {
      clip_.reset();
    } else {
      detail::api->yield(context_->Handle());
    }
    return context_->SetOutput(0, frame);
  }

  OutputOptions options_;
  std::string path_;
  std::string attributes_;
  std::optional<Clip> clip_;
};

}  // namespace
}  // namespace dflow::video

REGISTER_FLOW_FUNC("_BuiltIn_VideoFileSource", dflow::video::FileSource);
REGISTER_FLOW_FUNC("_BuiltIn_VideoFrames", dflow::video::Frames);
