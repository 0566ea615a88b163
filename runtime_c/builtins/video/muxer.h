// Packets of one video track into a local file.
#pragma once

#include <filesystem>

extern "C" {
#include <libavutil/opt.h>
}

#include "av.h"

namespace dflow::video {

namespace fs = std::filesystem;

// For a status of FFmpeg's, which may be AVERROR(errno).
inline void CheckFile(int status, const fs::path& path) {
  if (status >= 0) return;
  const bool is_errno = AVUNERROR(status) < 256 && status != AVERROR(EINVAL);
  const dflow_code code = status == AVERROR(ENOMEM) ? DFLOW_E_MEMORY
                          : is_errno                ? CodeOfErrno(AVUNERROR(status))
                                                    : DFLOW_E_CODEC_FAILED;
  throw Error(code, path.string() + ": " + AvErrorText(status) +
                        (code == DFLOW_E_MEMORY ? "\nhint: free some space" : ""));
}

// FFmpeg would take a name such as "tcp:a.mp4" for a URL.
inline std::string FileUrl(const fs::path& path) { return "file:" + path.string(); }

// Reads the header of a file that a sink may have written. `format` is a muxer's name.
inline int OpenWritten(const fs::path& path, const char* format, Owned<AVFormatContext>& file) {
  AVFormatContext* opened = nullptr;
  const int status =
      avformat_open_input(&opened, FileUrl(path).c_str(), av_find_input_format(format), nullptr);
  file.reset(opened);
  return status;
}

// Where a file says which clip it is a copy of.
constexpr char kMarkTag[] = "comment";

struct Track {
  const AVCodecContext& encoder;
  AVRational time_base;
  bool has_fixed_rate;
  // The header of the file that the packets are read back from, if any. They are then in its form of H.264.
  const AVCodecParameters* stored = nullptr;
};

class Muxer {
 public:
  // `options` are the format's, as "name=value,...". `mark` may be empty.
  Muxer(fs::path path, const char* format, const std::string& options, const Track& track,
        const std::string& mark)
      : path_(std::move(path)), time_base_(track.time_base) {
    AVFormatContext* context = nullptr;
    CheckFile(avformat_alloc_output_context2(&context, nullptr, format, nullptr), path_);
    context_.reset(context);
    AVStream& stream = *Allocated(avformat_new_stream(context, nullptr));
    CheckFile(avcodec_parameters_from_context(stream.codecpar, &track.encoder), path_);
    if (track.stored != nullptr) {
      av_freep(&stream.codecpar->extradata);
      const auto size = static_cast<size_t>(track.stored->extradata_size) + AV_INPUT_BUFFER_PADDING_SIZE;
      stream.codecpar->extradata = static_cast<uint8_t*>(Allocated(av_memdup(track.stored->extradata, size)));
      stream.codecpar->extradata_size = track.stored->extradata_size;
    }
    stream.time_base = track.time_base;
    stream.sample_aspect_ratio = track.encoder.sample_aspect_ratio;
    if (track.has_fixed_rate) stream.avg_frame_rate = track.encoder.framerate;
    if (!mark.empty()) CheckFile(av_dict_set(&context->metadata, kMarkTag, mark.c_str(), 0), path_);
    CheckFile(av_set_options_string(context->priv_data, options.c_str(), "=", ","), path_);
    CheckFile(avio_open(&context->pb, FileUrl(path_).c_str(), AVIO_FLAG_WRITE), path_);
    CheckFile(avformat_write_header(context, nullptr), path_);
    Flush();
  }

  // The times are in the time base that was given, which the format may have replaced.
  void Write(AVPacket& packet, int64_t start, int64_t duration) {
    packet.pts = packet.dts = start;
    packet.duration = duration;
    av_packet_rescale_ts(&packet, time_base_, context_->streams[0]->time_base);
    CheckFile(av_write_frame(context_.get(), &packet), path_);
  }

  // Hands to the system all that the format has let go of.
  void Flush() {
    avio_flush(context_->pb);
    CheckFile(context_->pb->error, path_);
  }

  void Finish() {
    CheckFile(av_write_trailer(context_.get()), path_);
    Flush();
    CheckFile(avio_closep(&context_->pb), path_);
  }

 private:
  struct Close {
    void operator()(AVFormatContext* context) const {
      avio_closep(&context->pb);
      avformat_free_context(context);
    }
  };

  fs::path path_;
  AVRational time_base_;
  std::unique_ptr<AVFormatContext, Close> context_;
};

}  // namespace dflow::video
