// The rate limit behind the log macros. It is kept for each node, since all the nodes and runs of a process
// share a library's statics, and one must not use up another's lines or be given its count.
#pragma once

#include <flow_func/detail/base.h>

#include <chrono>
#include <cstdarg>
#include <cstdio>
#include <map>
#include <mutex>
#include <new>
#include <utility>

namespace dflow::detail {

// The node whose code this thread is running. NULL on a thread of the library's own.
FLOW_FUNC_PER_LIBRARY inline thread_local dflow_node* running = nullptr;

class LogLimits {
 public:
  // False if the line is suppressed. Otherwise `suppressed` is how many were since the last that was not.
  bool Admit(const void* site, int32_t level, const char* format, uint64_t& suppressed) {
    const Clock::time_point now = Clock::now();
    const std::lock_guard<std::mutex> lock(mutex_);
    Tally& tally = tallies_[running][site];
    if (now >= tally.second_ends) {
      tally.second_ends = now + std::chrono::seconds(1);
      tally.lines = 0;
    }
    if (tally.lines < kLinesPerSecond) {
      ++tally.lines;
      suppressed = std::exchange(tally.suppressed, 0);
      return true;
    }
    if (tally.suppressed++ == 0) tally.format = format;
    if (tally.suppressed == 1 || level > tally.level) tally.level = level;
    return false;
  }

  // Logs the counts that no later line has carried. Those of the library's own threads go with them.
  void Close(dflow_node* node) {
    for (dflow_node* owner : {node, static_cast<dflow_node*>(nullptr)}) {
      for (const auto& [site, tally] : Take(owner)) {
        if (tally.suppressed == 0) continue;
        const std::string line = std::to_string(tally.suppressed) +
                                 " more were suppressed from the line that logs \"" + tally.format + "\"";
        api->log(node, tally.level, line.c_str());
      }
    }
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr uint32_t kLinesPerSecond = 100;

  struct Tally {
    Clock::time_point second_ends;
    uint32_t lines = 0;
    uint64_t suppressed = 0;
    // Of those that were suppressed.
    int32_t level = 0;
    std::string format;
  };
  using BySite = std::map<const void*, Tally>;

  BySite Take(dflow_node* node) {
    const std::lock_guard<std::mutex> lock(mutex_);
    auto taken = tallies_.extract(node);
    return taken ? std::move(taken.mapped()) : BySite();
  }

  std::mutex mutex_;
  std::map<dflow_node*, BySite> tallies_;
};

FLOW_FUNC_PER_LIBRARY inline LogLimits& ThisLibrarysLogLimits() {
  // Never destroyed: a static's destructor may log, and so may a thread while the process exits.
  alignas(LogLimits) static char storage[sizeof(LogLimits)];
  static LogLimits* const limits = new (storage) LogLimits;
  return *limits;
}

__attribute__((format(printf, 1, 0))) inline std::string FormatLine(const char* format, va_list arguments) {
  constexpr size_t kLongestLine = 2048;
  // With room for the first byte that is cut.
  char text[kLongestLine + 2];
  const int result = std::vsnprintf(text, sizeof text, format, arguments);
  if (result < 0) return std::string(format) + " (its arguments could not be formatted)";
  const auto size = static_cast<size_t>(result);
  if (size <= kLongestLine) return text;
  size_t kept = kLongestLine;
  // Not inside a UTF-8 character, which has up to three bytes after its first.
  while (kept > kLongestLine - 3 && (text[kept] & 0xC0) == 0x80) --kept;
  return std::string(text, kept) + "... (" + std::to_string(size - kept) + " more bytes were cut)";
}

FLOW_FUNC_PER_LIBRARY __attribute__((format(printf, 3, 4))) inline void Log(const void* site, int32_t level,
                                                                            const char* format, ...) {
  uint64_t suppressed = 0;
  if (!ThisLibrarysLogLimits().Admit(site, level, format, suppressed)) return;
  va_list arguments;
  va_start(arguments, format);
  std::string line = FormatLine(format, arguments);
  va_end(arguments);
  if (suppressed > 0) line += " (" + std::to_string(suppressed) + " more from this line were suppressed)";
  if (api != nullptr) {
    api->log(nullptr, level, line.c_str());
  } else {
    // A static initialiser, which runs before the runtime has entered the library.
    std::fprintf(stderr, "%s\n", line.c_str());
  }
}

}  // namespace dflow::detail
