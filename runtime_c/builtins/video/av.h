// FFmpeg's headers, its objects as owning pointers, and its statuses as errors. For FFmpeg 4.4 to 8.
#pragma once

extern "C" {
#include <libavcodec/avcodec.h>
#include <libavformat/avformat.h>
#include <libavutil/avstring.h>
}

#include <memory>

#include "node.h"

namespace dflow::video {

struct AvFree {
  void operator()(AVFormatContext* input) const { avformat_close_input(&input); }
  void operator()(AVCodecContext* codec) const { avcodec_free_context(&codec); }
  void operator()(AVPacket* packet) const { av_packet_free(&packet); }
  void operator()(AVFrame* frame) const { av_frame_free(&frame); }
};

template <typename T>
using Owned = std::unique_ptr<T, AvFree>;

template <typename T>
T* Allocated(T* object) {
  if (object == nullptr) throw Error(DFLOW_E_MEMORY, "there is no memory for FFmpeg");
  return object;
}

inline std::string AvErrorText(int status) {
  char text[AV_ERROR_MAX_STRING_SIZE];
  av_strerror(status, text, sizeof text);
  return text;
}

inline void Check(int status, const char* problem) {
  if (status >= 0) return;
  throw Error(status == AVERROR(ENOMEM) ? DFLOW_E_MEMORY : DFLOW_E_CODEC_FAILED,
              std::string(problem) + ": " + AvErrorText(status));
}

}  // namespace dflow::video
