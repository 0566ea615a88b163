// From planar 8-bit YUV to RGB with AVX2, which libswscale did not use for this before FFmpeg 7.1.
//
// The factors have 13 bits of fraction and each product is rounded down, so that the bytes equal
// libswscale's.
#pragma once

#include <array>

#include "avx2.h"
#include "bt601.h"

namespace dflow::video {

class RgbWriter {
 public:
  // Rows must have at least this many pixels, and an even number.
  static constexpr int kBlock = 32;

  explicit RgbWriter(const YuvColours& colours) {
    const auto fixed = [](double factor) { return static_cast<int16_t>(std::lround(factor * (1 << 13))); };
    const double range = colours.is_full_range ? 1 : 255.0 / 224, green = 1 - colours.red - colours.blue;
    const double red = 2 * (1 - colours.red) * range, blue = 2 * (1 - colours.blue) * range;
    factors_ = {static_cast<int16_t>(colours.is_full_range ? 0 : 16),
                fixed(colours.is_full_range ? 1 : 255.0 / 219),
                fixed(red),
                fixed(-blue * colours.blue / green),
                fixed(-red * colours.red / green),
                fixed(blue)};
  }

  // `luma_rows` is how many rows of luma share a row of chroma.
  void Write(const uint8_t* const* planes, const int* strides, int luma_rows, int height, int width,
             uint8_t* rgb) const {
    for (ptrdiff_t row = 0; row < height; ++row, rgb += 3 * width) {
      const ptrdiff_t shared = row / luma_rows;
      WriteRow(planes[0] + row * strides[0], planes[1] + shared * strides[1], planes[2] + shared * strides[2],
               width, rgb);
    }
  }

 private:
  struct Factors {
    int16_t black, luma, v_to_red, u_to_green, v_to_green, u_to_blue;
  };

#ifndef __x86_64__
  void WriteRow(const uint8_t*, const uint8_t*, const uint8_t*, int, uint8_t*) const {}
#else
  // For each third of 16 RGB pixels and each channel, where its bytes lie in a vector that has the channel's
  // even pixels and then its odd ones. -1 gives a zero.
  static constexpr auto kShuffles = [] {
    std::array<std::array<int8_t, 32>, 9> shuffles{};
    for (size_t index = 0; index < 9; ++index) {
      for (size_t lane = 0; lane < 32; ++lane) {
        const size_t byte = index / 3 * 16 + lane % 16, pixel = byte / 3;
        shuffles[index][lane] = static_cast<int8_t>(byte % 3 == index % 3 ? pixel / 2 + pixel % 2 * 8 : 0xFF);
      }
    }
    return shuffles;
  }();

  [[gnu::target("avx2")]] static __m256i Centre(__m256i samples, int16_t zero) {
    return _mm256_slli_epi16(_mm256_sub_epi16(samples, _mm256_set1_epi16(zero)), 3);
  }

  [[gnu::target("avx2")]] static __m256i Scale(__m256i centred, int16_t factor) {
    return _mm256_mulhi_epi16(centred, _mm256_set1_epi16(factor));
  }

  [[gnu::target("avx2")]] static __m256i LoadChroma(const uint8_t* data) {
    return Centre(_mm256_cvtepu8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(data))), 128);
  }

  [[gnu::target("avx2")]] void WriteRow(const uint8_t* luma, const uint8_t* us, const uint8_t* vs, int width,
                                        uint8_t* rgb) const {
    const Factors factors = factors_;
    for (int block = 0; block < width; block += kBlock) {
      // The last block overlaps the one before it.
      const int at = std::min(block, width - kBlock);
      __builtin_prefetch(luma + at + kPrefetchBytes);
      __builtin_prefetch(us + at / 2 + kPrefetchBytes);
      __builtin_prefetch(vs + at / 2 + kPrefetchBytes);
      __builtin_prefetch(rgb + 3 * at + kPrefetchBytes, 1);
      __builtin_prefetch(rgb + 3 * at + kPrefetchBytes + 64, 1);
      const __m256i y = Load(luma + at), u = LoadChroma(us + at / 2), v = LoadChroma(vs + at / 2);
      const __m256i even =
          Scale(Centre(_mm256_and_si256(y, _mm256_set1_epi16(0xFF)), factors.black), factors.luma);
      const __m256i odd = Scale(Centre(_mm256_srli_epi16(y, 8), factors.black), factors.luma);
      __m256i channels[] = {Scale(v, factors.v_to_red),
                            _mm256_add_epi16(Scale(u, factors.u_to_green), Scale(v, factors.v_to_green)),
                            Scale(u, factors.u_to_blue)};
      for (__m256i& each : channels)
        each = _mm256_packus_epi16(_mm256_add_epi16(even, each), _mm256_add_epi16(odd, each));
      __m256i thirds[3] = {};
      for (size_t index = 0; index < 9; ++index)
        thirds[index / 3] = _mm256_or_si256(
            thirds[index / 3], _mm256_shuffle_epi8(channels[index % 3], Load(&kShuffles[index])));
      // Each 128-bit half has made 16 pixels of its own.
      Store(rgb + 3 * at, _mm256_permute2x128_si256(thirds[0], thirds[1], 0x20));
      Store(rgb + 3 * at + 32, _mm256_permute2x128_si256(thirds[2], thirds[0], 0x30));
      Store(rgb + 3 * at + 64, _mm256_permute2x128_si256(thirds[1], thirds[2], 0x31));
    }
  }

  // Memory is the limit, and the hardware stops fetching ahead at the end of each page.
  static constexpr int kPrefetchBytes = 4096;
#endif

  Factors factors_;
};

}  // namespace dflow::video
