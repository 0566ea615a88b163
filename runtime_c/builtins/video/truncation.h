// Whether a file was cut short. Most demuxers then end as if it were whole.
//
// Durations cannot tell, since the sound may be longer than the picture. But MP4, Matroska, AVI and Ogg begin
// each part with its size, so this looks for a part that ends beyond the file.
#pragma once

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <string>

namespace dflow::video {

class Outline {
 public:
  explicit Outline(const std::string& path) : file_(path, std::ios::binary) {}

  // 0 if its container does not say, as when its writer never finished it.
  uint64_t PromisedSize() {
    if (Text(0) == "RIFF")
      return Number(4, 4) != 0xFFFFFFFF ? 8 + uint64_t{__builtin_bswap32(static_cast<uint32_t>(Number(4, 4)))}
                                        : 0;
    if (Number(0, 4) == kEbmlHeader) return EndOfElement(EndOfElement(0));
    uint64_t end = 0;
    while (Text(end) == "OggS") end = EndOfPage(end);
    for (uint64_t size = 0; Text(4) == "ftyp" && IsBox(Text(end + 4)); end += size) {
      size = Number(end, 4) == 1 ? Number(end + 8, 8) : Number(end, 4);
      if (size < 8 || end + size < end) return 0;
    }
    return end;
  }

 private:
  static constexpr uint64_t kEbmlHeader = 0x1A45DFA3;

  // Phones append data of their own after the last.
  static bool IsBox(const std::string& type) {
    const char* const known[] = {"ftyp", "moov", "mdat", "moof", "free",
                                 "skip", "wide", "uuid", "meta", "sidx"};
    return std::find(std::begin(known), std::end(known), type) != std::end(known);
  }

  // Zeros beyond the end.
  std::string Text(uint64_t offset, size_t size = 4) {
    std::string bytes(size, '\0');
    file_.clear();
    file_.seekg(static_cast<std::streamoff>(offset)).read(bytes.data(), static_cast<std::streamsize>(size));
    return bytes;
  }

  uint64_t Number(uint64_t offset, size_t size) {
    uint64_t number = 0;
    for (const char byte : Text(offset, size)) number = number << 8 | static_cast<uint8_t>(byte);
    return number;
  }

  // The size follows a 4-byte id. Its length in bytes is its leading zero bits plus one; all ones is unknown.
  uint64_t EndOfElement(uint64_t start) {
    const auto first = static_cast<unsigned>(Number(start + 4, 1));
    if (first == 0) return 0;
    const size_t width = static_cast<size_t>(__builtin_clz(first)) - 23;
    const uint64_t mask = (uint64_t{1} << 7 * width) - 1, size = Number(start + 4, width) & mask;
    return size != mask ? start + 4 + width + size : 0;
  }

  // An Ogg page's header ends in the number of its segments, and a byte follows for the size of each.
  uint64_t EndOfPage(uint64_t start) {
    uint64_t end = start + 27;
    for (const char size : Text(start + 27, Number(start + 26, 1))) end += 1u + static_cast<uint8_t>(size);
    return end;
  }

  std::ifstream file_;
};

// Empty unless the file is shorter than it says.
inline std::string Shortfall(const std::string& path) {
  std::error_code is_no_file;
  const uint64_t size = std::filesystem::file_size(path, is_no_file);
  const uint64_t promised = is_no_file ? 0 : Outline(path).PromisedSize();
  if (is_no_file || promised <= size) return {};
  return "it has been cut short, and ends after " + std::to_string(size) + " of " + std::to_string(promised) +
         " bytes";
}

}  // namespace dflow::video
