// What every source is asked to give, and the metadata that it puts on a frame.
#pragma once

#include <numeric>
#include <optional>

#include "node.h"

namespace dflow::video {

// No call waits longer, so that the run can always end.
constexpr Seconds kLongestCall{0.05};

struct OutputOptions {
  OutputOptions() = default;
  explicit OutputOptions(const MetaParams& params)
      : is_rgb(Attribute<std::string>(params, "format") == "RGB"),
        height(Attribute<int32_t>(params, "height")),
        width(Attribute<int32_t>(params, "width")),
        fps(Attribute<double>(params, "fps")) {
    if (int64_t id; params.GetAttr("stream_id").GetVal(id) == FLOW_FUNC_SUCCESS) stream_id = id;
    if (std::string name; params.GetAttr("stream_name").GetVal(name) == FLOW_FUNC_SUCCESS) stream_name = name;
  }

  bool is_rgb = true;
  // These three are 0 to keep the stream's own.
  int height = 0;
  int width = 0;
  double fps = 0;
  std::optional<int64_t> stream_id;
  std::optional<std::string> stream_name;
};

// The shape of one pixel.
struct PixelAspect {
  int64_t width = 1;
  int64_t height = 1;
};

// `attributes` is a JSON object that is not empty.
inline void Label(const FlowMsg& frame, const OutputOptions& options, std::string attributes,
                  PixelAspect pixel) {
  if (options.stream_id) frame.SetStreamId(*options.stream_id);
  if (options.stream_name) frame.SetStreamName(*options.stream_name);
  if (pixel.width != pixel.height) {
    const int64_t common = std::gcd(pixel.width, pixel.height);
    const std::string ratio =
        std::to_string(pixel.width / common) + ":" + std::to_string(pixel.height / common);
    // A ratio that the user has given stands.
    const std::string key = "\"pixel_aspect_ratio\": ";
    if (attributes.find(key) == std::string::npos)
      attributes.insert(attributes.size() - 1, ", " + key + '"' + ratio + '"');
  }
  if (!detail::api->set_attributes(frame.Handle(), attributes.data(), attributes.size()))
    throw Error(DFLOW_E_MEMORY, "memory_limit leaves no room for a frame");
}

}  // namespace dflow::video
