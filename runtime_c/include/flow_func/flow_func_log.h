// printf-style logging, which arrives in Python's logging under "dflowc.<node>".
//
// Each line of code that logs may do so 100 times a second. The next line that it logs says how many it
// dropped.
#ifndef FLOW_FUNC_FLOW_FUNC_LOG_H_
#define FLOW_FUNC_FLOW_FUNC_LOG_H_

#include <flow_func/detail/base.h>

#include <atomic>
#include <cstdarg>
#include <cstdio>
#include <ctime>

namespace dflow::detail {

class LogSite {
 public:
  __attribute__((format(printf, 3, 4))) void Log(int32_t level, const char* format, ...) {
    const std::time_t now = std::time(nullptr);
    if (second_.exchange(now, std::memory_order_relaxed) != now) lines_.store(0, std::memory_order_relaxed);
    if (lines_.fetch_add(1, std::memory_order_relaxed) >= kLinesPerSecond) {
      dropped_.fetch_add(1, std::memory_order_relaxed);
      return;
    }
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    std::vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    std::string line = text;
    if (const uint64_t dropped = dropped_.exchange(0, std::memory_order_relaxed)) {
      line += " (" + std::to_string(dropped) + " more from this line were suppressed)";
    }
    if (api != nullptr) {
      api->log(nullptr, level, line.c_str());
    } else {
      // A static initialiser, which runs before the runtime has entered the library.
      std::fprintf(stderr, "%s\n", line.c_str());
    }
  }

 private:
  static constexpr uint64_t kLinesPerSecond = 100;

  std::atomic<std::time_t> second_{0};
  std::atomic<uint64_t> lines_{0};
  std::atomic<uint64_t> dropped_{0};
};

}  // namespace dflow::detail

#define FLOW_FUNC_LOG(level, ...)                       \
  do {                                                  \
    static ::dflow::detail::LogSite flow_func_log_site; \
    flow_func_log_site.Log(level, __VA_ARGS__);         \
  } while (false)

#define FLOW_FUNC_LOG_DEBUG(...) FLOW_FUNC_LOG(DFLOW_LOG_DEBUG, __VA_ARGS__)
#define FLOW_FUNC_LOG_INFO(...) FLOW_FUNC_LOG(DFLOW_LOG_INFO, __VA_ARGS__)
#define FLOW_FUNC_LOG_WARN(...) FLOW_FUNC_LOG(DFLOW_LOG_WARNING, __VA_ARGS__)
#define FLOW_FUNC_LOG_ERROR(...) FLOW_FUNC_LOG(DFLOW_LOG_ERROR, __VA_ARGS__)

#endif  // FLOW_FUNC_FLOW_FUNC_LOG_H_
