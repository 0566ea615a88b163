// What FFmpeg logs about one demuxer or decoder.
//
// Much damage shows only in the log: a demuxer skips to the next good packet, or a decoder conceals a hole,
// and both report success. FFmpeg has one log callback for the process, and the process may have several
// copies of this library, so the callback can keep no table of listeners. Instead, a context that has a
// listener gets a marked copy of its AVClass, from which the callback of any copy finds that listener.
#pragma once

#include <algorithm>
#include <cstring>
#include <functional>
#include <mutex>
#include <string_view>

#include "av.h"

namespace dflow::video {

struct ListenedClass {
  // Other releases may be loaded too, so a change to this struct needs another name.
  static constexpr char kName[] = "dflowc.listened.1";

  AVClass base;
  void (*hear)(void* listener, int level, const char* line);
  void* listener;
};

// Lines that have no listener are dropped, and do not go to the program's stderr.
inline void RouteLogs() {
  av_log_set_callback([](void* context, int level, const char* format, va_list arguments) {
    const AVClass* type = context != nullptr ? *static_cast<const AVClass**>(context) : nullptr;
    level &= 0xFF;  // The bits above are a colour.
    if (level > AV_LOG_INFO || type == nullptr || std::strcmp(type->class_name, ListenedClass::kName) != 0)
      return;
    char line[256];
    std::vsnprintf(line, sizeof line, format, arguments);
    const auto* listened = reinterpret_cast<const ListenedClass*>(type);
    listened->hear(listened->listener, level, line);
  });
}

template <size_t kCount>
bool MentionsAny(std::string_view line, const char* const (&phrases)[kCount]) {
  return std::any_of(phrases, phrases + kCount,
                     [&](const char* each) { return line.find(each) != line.npos; });
}

// Keeps the first line that its filter accepts. It must outlive the context, whose threads call it.
class LogListener {
 public:
  using Filter = std::function<bool(int level, std::string_view line)>;

  void Attach(const AVClass*& context_class) {
    class_ = {*context_class, Hear, this};
    class_.base.class_name = ListenedClass::kName;
    context_class = &class_.base;
  }

  void SetFilter(Filter filter) {
    const std::lock_guard lock(mutex_);
    filter_ = std::move(filter);
  }

  // Empty if there is none.
  std::string Take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(first_, {});
  }

 private:
  static void Hear(void* listener, int level, const char* line) {
    LogListener& self = *static_cast<LogListener*>(listener);
    const std::lock_guard lock(self.mutex_);
    if (self.first_.empty() && self.filter_(level, line)) self.first_.assign(line, std::strcspn(line, "\n"));
  }

  ListenedClass class_{};
  std::mutex mutex_;
  Filter filter_ = [](int level, std::string_view) { return level <= AV_LOG_ERROR; };
  std::string first_;
};

}  // namespace dflow::video
