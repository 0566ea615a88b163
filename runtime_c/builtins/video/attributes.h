// Reads a message's attributes, which the runtime carries as a JSON object of strings.
#pragma once

#include <flow_func/meta_flow_func.h>

#include <charconv>
#include <map>
#include <string>
#include <string_view>

namespace dflow::video {

inline std::string_view AttributesJson(const FlowMsg& msg) {
  uint64_t size = 0;
  const char* json = detail::api->attributes(msg.Handle(), &size);
  return {json, size};
}

inline void AppendUtf8(std::string& text, uint32_t point) {
  // Python keeps a byte of a file name that is not UTF-8 as one of these surrogates.
  const bool is_raw_byte = point >= 0xDC80 && point <= 0xDCFF;
  const int extra = point < 0x80 || is_raw_byte ? 0 : point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
  constexpr uint32_t kLead[] = {0, 0xC0, 0xE0, 0xF0};
  text += static_cast<char>(kLead[extra] | point >> 6 * extra);
  for (int index = extra - 1; index >= 0; --index)
    text += static_cast<char>(0x80 | (point >> 6 * index & 0x3F));
}

// Removes the next string from `json`, with whatever comes before it, and returns it unescaped.
inline std::string TakeJsonString(std::string_view& json) {
  const auto take = [&](size_t count) {
    const std::string_view taken = json.substr(0, count);
    json.remove_prefix(taken.size());
    return taken;
  };
  const auto take_hex = [&] {
    const std::string_view digits = take(4);
    uint32_t unit = 0;
    std::from_chars(digits.data(), digits.data() + digits.size(), unit, 16);
    return unit;
  };
  take(json.find('"'));
  take(1);
  std::string text;
  while (text += take(json.find_first_of("\"\\")), take(1) == "\\") {
    const std::string_view escape = take(1);
    if (escape == "u") {
      uint32_t point = take_hex();
      if (point >> 10 == 0xD800 >> 10 && json.substr(0, 2) == "\\u") {
        take(2);
        point = 0x10000 + ((point & 0x3FF) << 10 | (take_hex() & 0x3FF));
      }
      AppendUtf8(text, point);
    } else {
      const size_t control = std::string_view("bfnrt").find(escape);
      text += control != std::string_view::npos ? std::string_view("\b\f\n\r\t").substr(control, 1) : escape;
    }
  }
  return text;
}

inline std::map<std::string, std::string> ReadAttributes(const FlowMsg& msg) {
  std::map<std::string, std::string> attributes;
  for (std::string_view json = AttributesJson(msg); json.find('"') != std::string_view::npos;) {
    const std::string name = TakeJsonString(json);
    attributes[name] = TakeJsonString(json);
  }
  return attributes;
}

}  // namespace dflow::video
