// Chooses the files that a sink writes, so that none replaces a clip or another clip's copy.
//
// A sink learns of a clip only when its frames come, so any file that exists may be a clip still to be read.
// A path with {stem} therefore replaces only an earlier run's copy of the same clip, which it knows by a mark
// in the file. Where clips come by their paths, a file is also replaced only once the new one is finished,
// and a copy that has been replaced is kept until the run closes, in case it is one of those clips.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <map>
#include <set>

extern "C" {
#include <libavutil/md5.h>
}

#include "muxer.h"

namespace dflow::video {

inline void CheckFile(const std::error_code& error, const fs::path& path) {
  CheckFile(AVERROR(error.value()), path);
}

// Absolute and without links. What cannot be resolved, such as a long URL, stays as it is.
inline fs::path Resolved(const fs::path& path) {
  std::error_code error;
  const fs::path resolved = fs::weakly_canonical(fs::absolute(path, error), error);
  return error ? path : resolved;
}

// "a", "a-2", "a-3" and so on.
inline std::string Numbered(const std::string& stem, int number) {
  return number == 1 ? stem : stem + "-" + std::to_string(number);
}

// False if the name is taken, also by another thread or process in the meantime.
inline bool CreateNew(const fs::path& path) {
  const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (file < 0 && errno != EEXIST) CheckFile(AVERROR(errno), path);
  return file >= 0 && close(file) == 0;
}

// A new file beside `path` that is to take its place, and so has its permissions.
inline fs::path CreateDraft(const fs::path& path) {
  // A name has at most 255 bytes.
  const std::string stem = path.stem().string();
  const std::string name = stem.size() <= 230 ? stem + ".partial" : "partial";
  for (int number = 1;; ++number) {
    const fs::path draft = path.parent_path() / (Numbered(name, number) + path.extension().string());
    if (!CreateNew(draft)) continue;
    // Some file systems have no permissions.
    std::error_code ignored;
    fs::permissions(draft, fs::status(path, ignored).permissions(), ignored);
    return draft;
  }
}

inline void Rename(const fs::path& from, const fs::path& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) CheckFile(AVERROR(errno), to);
}

struct Output {
  fs::path path;
  // Where it is written: `path`, or a file that replaces it when it is finished.
  fs::path draft;
  std::string mark;
};

class OutputPaths {
 public:
  // Throws unless the folder can be written to. With `reads_paths`, the graph opens clips by their paths.
  OutputPaths(const std::string& pattern, const char* format, bool reads_paths)
      : pattern_(pattern), format_(format), reads_paths_(reads_paths) {
    std::error_code error;
    // The program may change its working folder during the run.
    folder_ = fs::current_path(error);
    fs::path existing = folder_ / pattern.substr(0, pattern.find(kStem));
    if (HasStem()) {
      existing = existing.parent_path();
      while (!fs::exists(existing, error) && existing.has_relative_path()) existing = existing.parent_path();
      existing /= ".";
    } else if (fs::is_directory(existing, error)) {
      CheckFile(AVERROR(EISDIR), pattern);
    } else if (!fs::exists(existing, error)) {
      existing = existing.parent_path() / ".";
    }
    if (access(existing.c_str(), W_OK) != 0) CheckFile(AVERROR(errno), pattern);
  }

  OutputPaths(const OutputPaths&) = delete;
  OutputPaths& operator=(const OutputPaths&) = delete;

  ~OutputPaths() {
    for (const fs::path& path : replaced_) unlink(BackupOf(path).c_str());
  }

  bool HasStem() const { return pattern_.find(kStem) != std::string::npos; }

  // Notes that the run reads `source`. If the sink has replaced that file, it puts the file back and throws,
  // since the frames may be those of either version.
  void NoteClip(const std::string& source) {
    if (source.empty() || source == last_source_) return;
    const fs::path clip = Resolved(source);
    if (HasStem() || clip == Resolved(folder_ / pattern_)) clips_.insert(clip);
    if (replaced_.erase(clip) > 0) {
      const fs::path draft = CreateDraft(clip);
      Rename(clip, draft);
      Rename(BackupOf(clip), clip);
      restored_[clip] = draft;
    }
    if (const auto found = restored_.find(clip); found != restored_.end())
      throw WouldOverwrite(clip, ", so the new copy is " + found->second.string());
    last_source_ = source;
  }

  // For the frames of `source`.
  Output Choose(const std::string& source) {
    const std::string stem = HasStem() ? StemOf(source) : "";
    const fs::path wanted = PathFor(stem);
    std::error_code error;
    if (fs::equivalent(wanted, source, error)) throw WouldOverwrite(wanted, "");
    if (!HasStem()) {
      const bool may_be_clip = reads_paths_ && fs::is_regular_file(wanted, error);
      return may_be_clip ? Replacing(wanted, "") : Output{wanted, wanted, ""};
    }
    const std::string mark = MarkOf(source);
    // Kept, so that thousands of clips with one stem do not each try every name.
    int& used_up = used_up_[stem];
    for (int number = used_up + 1;; ++number) {
      const fs::path path = PathFor(Numbered(stem, number)), resolved = Resolved(path);
      if (clips_.count(resolved) > 0 || written_.count(resolved) > 0) {
        used_up += number == used_up + 1;
        continue;
      }
      fs::create_directories(path.parent_path(), error);
      CheckFile(error, path.parent_path());
      // A device or a pipe has nothing to lose.
      const bool is_free = CreateNew(path) || fs::is_other(path, error);
      if (!is_free && ReadMark(path) != mark) continue;
      if (number > 1)
        FLOW_FUNC_LOG_WARN("%s is taken, so %s is written to %s", wanted.c_str(), source.c_str(),
                           path.c_str());
      written_.insert(resolved);
      return is_free ? Output{path, path, mark} : Replacing(path, mark);
    }
  }

  // Puts a finished file in its place.
  void Commit(const Output& output) {
    if (output.draft == output.path) return;
    if (clips_.count(output.path) > 0)
      throw WouldOverwrite(output.path, ", so its frames are in " + output.draft.string());
    // The user may have deleted the old copy in the meantime.
    if (HasStem() && std::rename(output.path.c_str(), BackupOf(output.path).c_str()) == 0)
      replaced_.insert(output.path);
    Rename(output.draft, output.path);
  }

 private:
  static constexpr std::string_view kStem = "{stem}";

  static Error WouldOverwrite(const fs::path& clip, const std::string& outcome) {
    return Error(DFLOW_E_OPTION, "it would overwrite " + clip.string() + ", which the run reads" + outcome +
                                     "\nhint: write to another folder");
  }

  // A link to the file stays a link.
  static Output Replacing(const fs::path& path, const std::string& mark) {
    const fs::path resolved = Resolved(path);
    return {resolved, CreateDraft(resolved), mark};
  }

  static std::string StemOf(const std::string& source) {
    const bool is_url = source.find("://") != std::string::npos;
    const std::string stem = fs::path(is_url ? source.substr(0, source.find_first_of("?#")) : source).stem();
    if (stem.empty() || stem == "." || stem == ".." || source.find('\0') != std::string::npos) {
      throw Error(DFLOW_E_OPTION,
                  "its path has {stem}, and the frame's attributes[\"source\"] names no file: \"" + source +
                      "\"\nhint: take frames from df.video.frames, or give them that attribute");
    }
    return stem;
  }

  // A digest, so that a copy does not tell where its clip was kept.
  static std::string MarkOf(const std::string& source) {
    const std::string clip = Resolved(source);
    uint8_t digest[16];
    av_md5_sum(digest, reinterpret_cast<const uint8_t*>(clip.data()), clip.size());
    std::string mark = "dflowc copy of ";
    for (const uint8_t byte : digest) mark += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
    return mark;
  }

  // The name is the same in every run, so that the next run removes what a killed one has left.
  static fs::path BackupOf(const fs::path& copy) { return copy.parent_path() / ("." + MarkOf(copy)); }

  std::string ReadMark(const fs::path& path) const {
    Owned<AVFormatContext> file;
    if (OpenWritten(path, format_, file) < 0) return "";
    const AVDictionaryEntry* tag = av_dict_get(file->metadata, kMarkTag, nullptr, 0);
    return tag != nullptr ? tag->value : "";
  }

  fs::path PathFor(const std::string& stem) const {
    std::string text = pattern_;
    for (size_t at = 0; (at = text.find(kStem, at)) != std::string::npos; at += stem.size())
      text.replace(at, kStem.size(), stem);
    return folder_ / text;
  }

  std::string pattern_;
  const char* format_;
  bool reads_paths_;
  fs::path folder_;
  std::string last_source_;
  std::set<fs::path> clips_, written_;
  // Earlier runs' copies that have a backup, and those that were put back, each with its new copy.
  std::set<fs::path> replaced_;
  std::map<fs::path, fs::path> restored_;
  // For each stem, how many of its first numbered names are in those sets.
  std::map<std::string, int> used_up_;
};

}  // namespace dflow::video
