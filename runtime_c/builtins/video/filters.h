// FFmpeg's filters, and those with which the ffmpeg program turns a frame upright.
#pragma once

extern "C" {
#include <libavfilter/avfilter.h>
#include <libavfilter/buffersink.h>
#include <libavfilter/buffersrc.h>
#include <libavutil/display.h>
}

#include <cmath>

#include "av.h"

namespace dflow::video {

// As in ffmpeg's -vf.
struct Filter {
  std::string name;
  std::string arguments;

  bool operator==(const Filter& other) const { return name == other.name && arguments == other.arguments; }
};

// Filters that give one frame for each that they take.
class FilterChain {
 public:
  // It is built again whenever the filters or the kind of frame change.
  Owned<AVFrame> Apply(std::vector<Filter> filters, AVFrame& frame) {
    filters.insert(filters.begin(), {"buffer", Describe(frame)});
    filters.push_back({"buffersink", ""});
    if (filters != filters_) Build(std::move(filters));
    Owned<AVFrame> result(Allocated(av_frame_alloc()));
    Check(av_buffersrc_add_frame_flags(first_, &frame, AV_BUFFERSRC_FLAG_KEEP_REF), kProblem);
    Check(av_buffersink_get_frame(last_, result.get()), kProblem);
    return result;
  }

 private:
  static constexpr char kProblem[] = "its frames cannot be converted";

  struct Free {
    void operator()(AVFilterGraph* graph) const { avfilter_graph_free(&graph); }
  };

  static std::string Describe(const AVFrame& frame) {
    using std::to_string;
    std::string text = "time_base=1/1:video_size=" + to_string(frame.width) + "x" + to_string(frame.height) +
                       ":pix_fmt=" + to_string(frame.format);
#if LIBAVFILTER_VERSION_MAJOR >= 10
    text += ":colorspace=" + to_string(frame.colorspace) + ":range=" + to_string(frame.color_range);
#endif
    return text;
  }

  void Build(std::vector<Filter> filters) {
    filters_.clear();
    graph_.reset(Allocated(avfilter_graph_alloc()));
    graph_->nb_threads = static_cast<int>(detail::api->cpu_count());
    graph_->scale_sws_opts = Allocated(av_strdup("flags=bicubic"));
    last_ = nullptr;
    for (const Filter& each : filters) {
      const AVFilter* type = avfilter_get_by_name(each.name.c_str());
      if (type == nullptr) throw Error(DFLOW_E_PLUGIN_MISSING, "FFmpeg has no filter " + each.name);
      AVFilterContext* filter = nullptr;
      const char* arguments = each.arguments.empty() ? nullptr : each.arguments.c_str();
      Check(avfilter_graph_create_filter(&filter, type, nullptr, arguments, nullptr, graph_.get()), kProblem);
      if (last_ == nullptr) first_ = filter;
      if (last_ != nullptr) Check(avfilter_link(last_, 0, filter, 0), kProblem);
      last_ = filter;
    }
    Check(avfilter_graph_config(graph_.get(), nullptr), kProblem);
    filters_ = std::move(filters);
  }

  std::vector<Filter> filters_;
  std::unique_ptr<AVFilterGraph, Free> graph_;
  AVFilterContext* first_ = nullptr;
  AVFilterContext* last_ = nullptr;
};

// NULL unless the track has side data of this type and at least this size.
inline const uint8_t* SideData(const AVStream& track, AVPacketSideDataType type, size_t size) {
#if LIBAVCODEC_VERSION_INT >= AV_VERSION_INT(60, 31, 100)
  const AVPacketSideData* all = track.codecpar->coded_side_data;
  const int count = track.codecpar->nb_coded_side_data;
#else
  const AVPacketSideData* all = track.side_data;
  const int count = track.nb_side_data;
#endif
  for (int index = 0; index < count; ++index) {
    if (all[index].type == type && static_cast<size_t>(all[index].size) >= size) return all[index].data;
  }
  return nullptr;
}

struct Orientation {
  std::vector<Filter> filters;
  bool swaps_sides = false;
};

// From the frame's display matrix, or else the track's.
inline Orientation Orient(const AVStream& track, const AVFrame& frame) {
  int32_t matrix[9];
  const AVFrameSideData* own = av_frame_get_side_data(&frame, AV_FRAME_DATA_DISPLAYMATRIX);
  const uint8_t* data =
      own != nullptr ? own->data : SideData(track, AV_PKT_DATA_DISPLAYMATRIX, sizeof matrix);
  if (data == nullptr) return {};
  std::memcpy(matrix, data, sizeof matrix);
  const double angle = av_display_rotation_get(matrix);
  if (std::isnan(angle)) return {};
  const long clockwise = (360 - std::lround(angle)) % 360;
  if (clockwise == 90) return {{{"transpose", matrix[3] > 0 ? "cclock_flip" : "clock"}}, true};
  if (clockwise == 270) return {{{"transpose", matrix[3] < 0 ? "clock_flip" : "cclock"}}, true};
  Orientation result;
  if (clockwise == 180 && matrix[0] < 0) result.filters.push_back({"hflip", ""});
  if (clockwise % 180 == 0 && matrix[4] < 0) result.filters.push_back({"vflip", ""});
  if (clockwise % 180 != 0 && clockwise > 1)
    result.filters.push_back({"rotate", std::to_string(clockwise) + "*PI/180"});
  return result;
}

}  // namespace dflow::video
