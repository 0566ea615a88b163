// GStreamer's start, its references as C++ ones, and a way to wait for it that has an end.
#pragma once

#include <gst/gst.h>

#include <chrono>
#include <future>
#include <memory>
#include <string>
#include <thread>

#include "node.h"

namespace dflow::video {

struct Unref {
  void operator()(GstSample* sample) const { gst_sample_unref(sample); }
  void operator()(GstBuffer* buffer) const { gst_buffer_unref(buffer); }
  void operator()(GstCaps* caps) const { gst_caps_unref(caps); }
  void operator()(GError* error) const { g_error_free(error); }
  void operator()(gchar* text) const { g_free(text); }
  void operator()(void* object) const { g_object_unref(object); }
};

template <typename T>
using Ref = std::unique_ptr<T, Unref>;

// Frees it. NULL is empty.
inline std::string TakeText(gchar* text) { return text != nullptr ? Ref<gchar>(text).get() : std::string(); }

inline void StartGStreamer() {
  KeepLibraryLoaded();
  // The process is the user's, and so are its signals.
  gst_segtrap_set_enabled(false);
  GError* error = nullptr;
  if (!gst_init_check(nullptr, nullptr, &error))
    throw Error(DFLOW_E_PLUGIN_MISSING,
                std::string("GStreamer does not start: ") + Ref<GError>(error)->message);
}

// An element may take for ever to stop, on a dead mount or in a broken driver. The work is then left to its
// thread.
template <typename Work>
void FinishOrLeave(const char* what, Work work) {
  std::packaged_task<void()> task(std::move(work));
  const std::future<void> done = task.get_future();
  std::thread(std::move(task)).detach();
  if (done.wait_for(std::chrono::seconds(2)) != std::future_status::ready)
    FLOW_FUNC_LOG_WARN("%s did not stop within 2 s, and is left to do so", what);
}

}  // namespace dflow::video
