// The packets of a local file's video track. The track and the times are those that the ffmpeg program takes.
#pragma once

#include <unistd.h>

#include <deque>

#include "av_log.h"
#include "truncation.h"

namespace dflow::video {

class Demuxer {
 public:
  explicit Demuxer(const std::string& path) : path_(path) {
    Open();
    ChooseTrack();
    const bool is_broadcast = input_->iformat->flags & AVFMT_TS_DISCONT;
    if (is_broadcast && track_->start_time != AV_NOPTS_VALUE) {
      offset_ = -track_->start_time;
    } else if (input_->start_time != AV_NOPTS_VALUE) {
      offset_ = -av_rescale_q(input_->start_time, kMicroseconds, track_->time_base);
    }
    const AVRational rate = av_guess_frame_rate(input_.get(), track_, nullptr);
    if (rate.num > 0 && rate.den > 0) period_ = av_q2d(av_inv_q(rate));
    // Only this demuxer passes over damaged chunks without a word.
    if (IsFormat("avi")) indexed_ = IndexedPositions();
  }

  const AVStream& Track() const { return *track_; }
  // How long a frame lasts at the track's rate, in seconds.
  double Period() const { return period_; }
  AVRational PixelAspect(AVFrame* frame) const {
    return av_guess_sample_aspect_ratio(input_.get(), track_, frame);
  }

  // NULL at the end of the file, or where it is damaged.
  Owned<AVPacket> Next() {
    while (!has_ended_ && ahead_.size() <= kLookAhead) Read();
    if (ahead_.empty()) return nullptr;
    if ((ahead_.front()->flags & AV_PKT_FLAG_CORRUPT) && !IsAtSplice()) {
      ahead_.clear();
      End("a packet is incomplete");
      return nullptr;
    }
    Owned<AVPacket> packet = std::move(ahead_.front());
    ahead_.pop_front();
    return packet;
  }

  // After the last packet: what is wrong with the file, or empty.
  const std::string& Damage() const { return damage_; }

 private:
  static constexpr AVRational kMicroseconds = {1, AV_TIME_BASE};
  // The parser of a transport stream flags a packet up to this many before the break.
  static constexpr size_t kLookAhead = 3;
  // As ffmpeg's -dts_delta_threshold.
  static constexpr double kLongestGap = 10;
  static constexpr char kMissingFrames[] = "frames that its index lists are missing";

  // The protocol whitelist keeps playlists from the network. DASH and IMF ignore it in some releases, SDP and
  // RTP describe nothing but the network, scripts run code, and "tty" would take any text file for a film.
  static std::string AllowedFormats() {
    std::string names;
    void* position = nullptr;
    while (const AVInputFormat* format = av_demuxer_iterate(&position)) {
      if (!av_match_name(format->name, "dash,imf,sdp,rtp,rtsp,sap,avisynth,vapoursynth,tty"))
        names += std::string(names.empty() ? "" : ",") + format->name;
    }
    return names;
  }

  static bool TellsOfLoss(int level, std::string_view line) {
    // A playlist goes on after a segment that it cannot open, with a warning.
    return level <= AV_LOG_ERROR || MentionsAny(line, {"Failed to open segment"});
  }

  bool IsFormat(const char* names) const { return av_match_name(input_->iformat->name, names); }

  void Open() {
    if (access(path_.c_str(), R_OK) != 0) throw Error(CodeOfErrno(errno), AvErrorText(AVERROR(errno)));
    if (std::error_code ignored; std::filesystem::is_directory(path_, ignored))
      throw Error(DFLOW_E_FILE_NOT_FOUND, "it is a folder");
    RouteLogs();
    static const std::string formats = AllowedFormats();
    AVFormatContext* input = Allocated(avformat_alloc_context());
    log_.Attach(input->av_class);
    input->protocol_whitelist = Allocated(av_strdup("file"));
    input->format_whitelist = Allocated(av_strdup(formats.c_str()));
    AVDictionary* options = nullptr;
    av_dict_set(&options, "scan_all_pmts", "1", 0);
    // A "%d" in a name is no pattern, and a playlist that was never finished is read once, from its
    // beginning.
    av_dict_set(&options, "pattern_type", "none", 0);
    av_dict_set(&options, "live_start_index", "0", 0);
    av_dict_set(&options, "m3u8_hold_counters", "2", 0);
    // The prefix keeps a name with a colon from being read as a URL.
    int status = avformat_open_input(&input, ("file:" + path_).c_str(), nullptr, &options);
    av_dict_free(&options);
    input_.reset(input);
    const std::string complaint = log_.Take();
    if (complaint.find("not on whitelist") != std::string::npos)
      throw Error(DFLOW_E_CODEC_FAILED,
                  "it is text, a script or a list of network streams, and no video file");
    if (status < 0) Refuse(complaint.empty() ? AvErrorText(status) : complaint);
    // A header may have harmless errors, but the packets that are read from here on count.
    log_.SetFilter([this](int level, std::string_view line) {
      if (!TellsOfLoss(level, line)) return false;
      if (input_ != nullptr && input_->pb != nullptr)
        damaged_at_ = std::min(damaged_at_, avio_tell(input_->pb));
      return true;
    });
    status = avformat_find_stream_info(input, nullptr);
    if (status < 0 && input->nb_streams == 0) Refuse(AvErrorText(status));
    early_complaint_ = log_.Take();
  }

  [[noreturn]] void Refuse(const std::string& reason) const {
    const std::string shortfall = Shortfall(path_);
    throw Error(DFLOW_E_CODEC_FAILED,
                shortfall.empty() ? "it cannot be read as video: " + reason : shortfall);
  }

  // The largest, with a preference for one that has packets and for the default one. Cover art comes last.
  void ChooseTrack() {
    int64_t best = 0;
    for (unsigned index = 0; index < input_->nb_streams; ++index) {
      AVStream* track = input_->streams[index];
      track->discard = AVDISCARD_ALL;
      if (track->codecpar->codec_type != AVMEDIA_TYPE_VIDEO) continue;
      int64_t score = int64_t{track->codecpar->width} * track->codecpar->height;
      if (track->event_flags & AVSTREAM_EVENT_FLAG_NEW_PACKETS) score += 100'000'000;
      if (track->disposition & AV_DISPOSITION_DEFAULT) score += 5'000'000;
      if (track->disposition & AV_DISPOSITION_ATTACHED_PIC) score = 1;
      if (score > best) std::tie(best, track_) = std::pair(score, track);
    }
    if (track_ == nullptr) Refuse("it has no video track");
    if (track_->codecpar->codec_id == AV_CODEC_ID_NONE) Refuse("its codec is unknown");
    track_->discard = AVDISCARD_DEFAULT;
  }

  // Where in the file the index puts each packet.
  std::vector<int64_t> IndexedPositions() const {
    std::vector<int64_t> positions;
#if LIBAVFORMAT_VERSION_MAJOR >= 59
    while (const AVIndexEntry* entry = avformat_index_get_entry(track_, static_cast<int>(positions.size())))
      positions.push_back(entry->pos);
#else
    for (int index = 0; index < track_->nb_index_entries; ++index)
      positions.push_back(track_->index_entries[index].pos);
#endif
    return positions;
  }

  void Read() {
    Owned<AVPacket> packet(Allocated(av_packet_alloc()));
    const int status = av_read_frame(input_.get(), packet.get());
    if (std::string complaint = log_.Take(); !complaint.empty()) return End(complaint);
    if (status == AVERROR(EAGAIN)) return;
    if (status < 0) return End(status == AVERROR_EOF ? ComplaintAtEnd() : AvErrorText(status));
    if (packet->stream_index != track_->index) return;
    if (packet->pos >= damaged_at_ && !early_complaint_.empty()) return End(early_complaint_);
    if (++packets_ < indexed_.size() && packet->pos >= indexed_[packets_]) return End(kMissingFrames);
    read_to_ = packet->pos + packet->size;
    Retime(*packet);
    ahead_.push_back(std::move(packet));
  }

  std::string ComplaintAtEnd() const {
    if (input_->pb != nullptr && input_->pb->error < 0 && input_->pb->error != AVERROR_EOF)
      return AvErrorText(input_->pb->error);
    if (packets_ < indexed_.size()) return kMissingFrames;
    if (IsFormat("yuv4mpegpipe") && read_to_ < avio_size(input_->pb)) return "its last frame is cut short";
    return early_complaint_;
  }

  void End(const std::string& complaint) {
    has_ended_ = true;
    damage_ = Shortfall(path_);
    if (damage_.empty()) damage_ = complaint;
    // Damage that is noticed between two packets has usually begun inside the first, where no decoder may
    // notice.
    if (!complaint.empty() && !ahead_.empty()) ahead_.pop_back();
  }

  // Times count from the start of the file. In a broadcast format they go on smoothly where the clock jumps.
  void Retime(AVPacket& packet) {
    const double tick = av_q2d(track_->time_base);
    if (packet.dts != AV_NOPTS_VALUE && next_dts_ != AV_NOPTS_VALUE &&
        (input_->iformat->flags & AVFMT_TS_DISCONT)) {
      const int64_t jump = packet.dts + offset_ - next_dts_;
      const double seconds = static_cast<double>(jump) * tick;
      if (seconds > kLongestGap || seconds < -period_ - 0.1) offset_ -= jump;
    }
    if (packet.pts != AV_NOPTS_VALUE) packet.pts += offset_;
    if (packet.dts != AV_NOPTS_VALUE) next_dts_ = packet.dts += offset_;
    if (next_dts_ != AV_NOPTS_VALUE)
      next_dts_ += packet.duration > 0 ? packet.duration : std::llround(period_ / tick);
  }

  // Where transport streams were joined, the packet counter breaks as it does at a loss. But then a key frame
  // follows, and no time is missing.
  bool IsAtSplice() const {
    if (!IsFormat("mpegts,hls")) return false;
    for (size_t index = 1; index < ahead_.size(); ++index) {
      const AVPacket &before = *ahead_[index - 1], &packet = *ahead_[index];
      if (before.dts == AV_NOPTS_VALUE || packet.dts == AV_NOPTS_VALUE) return false;
      if (static_cast<double>(packet.dts - before.dts) * av_q2d(track_->time_base) > 1.5 * period_)
        return false;
      if (packet.flags & AV_PKT_FLAG_KEY) return true;
    }
    return false;
  }

  const std::string path_;
  LogListener log_;
  Owned<AVFormatContext> input_;
  AVStream* track_ = nullptr;
  double period_ = 1.0 / 25;
  int64_t offset_ = 0;
  int64_t next_dts_ = AV_NOPTS_VALUE;
  std::deque<Owned<AVPacket>> ahead_;
  size_t packets_ = 0;
  std::vector<int64_t> indexed_;
  int64_t read_to_ = 0;
  bool has_ended_ = false;
  // From the packets that were read to learn the formats, which may lie anywhere in the first seconds.
  std::string early_complaint_;
  int64_t damaged_at_ = INT64_MAX;
  std::string damage_;
};

}  // namespace dflow::video
