// One GStreamer pipeline, and what its bus has said.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>

#include "faults.h"
#include "lost_errors.h"
#include "recipe.h"

namespace dflow::video {

// Written on GStreamer's threads, which may outlast the node. Nothing stays on the bus, so no loop has to
// run.
class Bus {
 public:
  struct News {
    Fault fault;  // the first
    std::deque<std::string> lines;
    bool has_lost_connection = false;
    bool has_ended = false;
  };

  static GstBusSyncReply Hear(GstBus*, GstMessage* message, gpointer self) {
    (*static_cast<std::shared_ptr<Bus>*>(self))->Note(message);
    gst_message_unref(message);
    return GST_BUS_DROP;
  }

  // As soon as it has failed or ended, or else after the timeout.
  News Await(Seconds timeout) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, timeout, [&] { return news_.has_ended || news_.fault.code != DFLOW_OK; });
    return news_;
  }

  std::vector<std::string> TakeWarnings() {
    const std::lock_guard lock(mutex_);
    return std::exchange(warnings_, {});
  }

 private:
  static constexpr size_t kMostLines = 8;

  void Note(GstMessage* message) {
    const GstMessageType type = GST_MESSAGE_TYPE(message);
    if (!(type & (GST_MESSAGE_ERROR | GST_MESSAGE_WARNING | GST_MESSAGE_EOS | GST_MESSAGE_ELEMENT))) return;
    const std::lock_guard lock(mutex_);
    news_.has_ended |= type == GST_MESSAGE_EOS;
    if (type == GST_MESSAGE_ELEMENT && missing_.empty()) missing_ = MissingPlugin(message);
    if (type == GST_MESSAGE_ERROR || type == GST_MESSAGE_WARNING)
      NoteTrouble(message, type == GST_MESSAGE_ERROR);
    changed_.notify_all();
  }

  void NoteTrouble(GstMessage* message, bool is_error) {
    GError* parsed = nullptr;
    gchar* text = nullptr;
    (is_error ? gst_message_parse_error : gst_message_parse_warning)(message, &parsed, &text);
    const Ref<GError> error(parsed);
    const std::string debug = TakeText(text);
    // Its first line is a place in GStreamer's source.
    std::string reason = debug.substr(debug.find('\n') + 1);
    std::replace(reason.begin(), reason.end(), '\n', ' ');
    const std::string line = std::string(is_error ? "error" : "warning") + " from " +
                             GST_MESSAGE_SRC_NAME(message) + ": " + error->message +
                             (reason.empty() ? "" : " (" + reason + ")");
    if (news_.fault.code == DFLOW_OK && news_.lines.size() == kMostLines) news_.lines.pop_front();
    if (news_.lines.size() < kMostLines) news_.lines.push_back(line);
    if (is_error && news_.fault.code == DFLOW_OK)
      news_.fault = FaultOfMessage(message, *error, debug, missing_);
    if (is_error) return;
    // rtspsrc says no more than this when its server has gone, and then ends as if all were well.
    news_.has_lost_connection |= g_error_matches(error.get(), GST_RESOURCE_ERROR, GST_RESOURCE_ERROR_READ) &&
                                 IsOfClass(GST_MESSAGE_SRC(message), "Network");
    if (warnings_.size() < kMostLines) warnings_.push_back(line);
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  News news_;
  std::string missing_;
  std::vector<std::string> warnings_;
};

class Pipeline {
 public:
  // The recipe must outlive it.
  explicit Pipeline(const Recipe& recipe) : recipe_(recipe) {
    GError* error = nullptr;
    GstElement* parsed =
        gst_parse_launch_full(recipe.launch.c_str(), nullptr, GST_PARSE_FLAG_FATAL_ERRORS, &error);
    if (parsed != nullptr) root_.reset(GST_ELEMENT(gst_object_ref_sink(parsed)));
    if (error != nullptr) throw Failure(FaultOfLaunch(*Ref<GError>(error)));
    const Ref<GstBus> bus(gst_element_get_bus(root_.get()));
    gst_bus_set_sync_handler(bus.get(), Bus::Hear, new std::shared_ptr<Bus>(bus_),
                             [](gpointer held) { delete static_cast<std::shared_ptr<Bus>*>(held); });
    ErrorBypass::Install(root_.get());
  }

  ~Pipeline() {
    if (!has_started_) return;
    FinishOrLeave("GStreamer", [root = std::move(root_)]() mutable {
      gst_element_set_state(root.get(), GST_STATE_NULL);
      root.reset();
    });
  }

  // Borrowed.
  GstElement* Element(const char* name) const {
    const Ref<GstElement> element(gst_bin_get_by_name(GST_BIN(root_.get()), name));
    if (element == nullptr)
      throw Error(DFLOW_E_OPTION, std::string("its launch string has no element ") + name);
    return element.get();
  }

  // Whether its source is live. A failure shows on the bus.
  bool Play() {
    has_started_ = true;
    const GstStateChangeReturn paused = gst_element_set_state(root_.get(), GST_STATE_PAUSED);
    has_refused_ = paused == GST_STATE_CHANGE_FAILURE ||
                   gst_element_set_state(root_.get(), GST_STATE_PLAYING) == GST_STATE_CHANGE_FAILURE;
    return paused == GST_STATE_CHANGE_NO_PREROLL;
  }

  Bus::News Await(Seconds timeout = {}) const {
    Bus::News news = bus_->Await(timeout);
    if (has_refused_ && news.fault.code == DFLOW_OK)
      news.fault = {DFLOW_E_CODEC_FAILED, "it does not start", ""};
    return news;
  }

  void LogWarnings() const {
    for (const std::string& line : bus_->TakeWarnings())
      FLOW_FUNC_LOG_WARN("%s", recipe_.WithoutPasswords(line).c_str());
  }

  // With the bus's messages.
  Error Failure(const Fault& fault) const {
    std::string text = (recipe_.location.empty() ? "" : recipe_.location + ": ") + fault.what;
    for (const std::string& line : bus_->Await({}).lines) text += "\n" + line;
    return recipe_.Failure(fault.code, text, fault.hint);
  }

 private:
  const Recipe& recipe_;
  Ref<GstElement> root_;
  std::shared_ptr<Bus> bus_ = std::make_shared<Bus>();
  bool has_started_ = false;
  bool has_refused_ = false;
};

}  // namespace dflow::video
