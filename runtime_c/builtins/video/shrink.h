// Shrinks a plane of 8-bit samples with libswscale's bicubic kernel, several times faster than libswscale.
//
// libswscale filters every source row horizontally and then combines rows. Combining rows first needs no
// shuffling of bytes, and leaves only the target's rows to be filtered horizontally. It needs AVX2.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#include "avx2.h"

namespace dflow::video {

// For each target sample along one axis, the weights of `count` neighbouring source samples.
struct Taps {
  static constexpr int kBits = 14;

  // `count` is padded with zero weights to a multiple of `step`.
  Taps(int from, int to, size_t step) {
    const double ratio = static_cast<double>(from) / to, stretch = std::max(ratio, 1.0);
    const auto span = static_cast<int>(std::ceil(4 * stretch));
    count = (static_cast<size_t>(span) + step - 1) / step * step;
    for (int target = 0; target < to; ++target) {
      const double centre = (target + 0.5) * ratio - 0.5;
      const int first = static_cast<int>(std::floor(centre - 2 * stretch)) + 1;
      starts.push_back(std::max(first, 0));
      std::vector<double> exact(count);
      double total = 0;
      for (int source = first; source < first + span; ++source) {
        const double weight = Cubic(std::abs(source - centre) / stretch);
        // Beyond the edge, the edge's sample is repeated.
        exact[static_cast<size_t>(std::clamp(source, 0, from - 1) - starts.back())] += weight;
        total += weight;
      }
      // Rounding the running sum makes the weights add up to exactly one.
      double sum = 0;
      long given = 0;
      for (const double weight : exact) {
        const long due = std::lround((sum += weight) / total * (1 << kBits));
        weights.push_back(static_cast<int16_t>(due - given));
        given = due;
      }
    }
  }

  // Keys's kernel, with libswscale's default sharpness.
  static double Cubic(double x) {
    constexpr double kA = -0.6;
    if (x < 1) return ((kA + 2) * x - (kA + 3)) * x * x + 1;
    return x < 2 ? kA * (((x - 5) * x + 8) * x - 4) : 0;
  }

  size_t count;
  std::vector<int> starts;
  std::vector<int16_t> weights;
};

class PlaneShrinker {
 public:
  // It reads rows in whole blocks of this many bytes, and writes whole groups. Strides must have room for
  // that.
  static constexpr int kBlock = 32, kGroup = 8;

  PlaneShrinker(int from_height, int from_width, int height, int width)
      : from_height_(from_height),
        from_width_(from_width),
        rows_per_row_((from_height + height - 1) / height),
        rows_(from_height, height, 2),
        columns_(from_width, width, 16),
        line_(static_cast<size_t>(from_width + kBlock) + columns_.count),
        sources_(rows_.count) {
    columns_.starts.resize(static_cast<size_t>((width + kGroup - 1) / kGroup * kGroup));
    columns_.weights.resize(columns_.starts.size() * columns_.count);
  }

#ifndef __x86_64__
  void Shrink(const uint8_t*, int, uint8_t*, int) {}
#else
  void Shrink(const uint8_t* source, int source_stride, uint8_t* target, int target_stride) {
    const int16_t* weights = rows_.weights.data();
    for (int row : rows_.starts) {
      for (const uint8_t*& each : sources_)
        each = source + ptrdiff_t{std::min(row++, from_height_ - 1)} * source_stride;
      // The rows that the next target row adds.
      const int ahead = std::min(row, from_height_ - 1),
                added = std::min(rows_per_row_, from_height_ - ahead);
      CombineRows(weights, source + ptrdiff_t{ahead} * source_stride, added);
      FilterLine(target);
      weights += rows_.count;
      target += target_stride;
    }
  }

 private:
  // The bits of fraction that the line keeps between the two passes.
  static constexpr int kFraction = 6;

  [[gnu::target("avx2")]] static __m256i AddProducts(__m256i sum, __m256i samples, __m256i weights) {
    return _mm256_add_epi32(sum, _mm256_madd_epi16(samples, weights));
  }

  [[gnu::target("avx2")]] void CombineRows(const int16_t* weights, const uint8_t* ahead, int added) {
    constexpr int kShift = Taps::kBits - kFraction;
    const __m256i zero = _mm256_setzero_si256(), half = _mm256_set1_epi32(1 << (kShift - 1));
    const uint8_t* const* sources = sources_.data();
    const size_t count = rows_.count;
    auto* line = reinterpret_cast<__m256i*>(line_.data());
    for (int column = 0, end = from_width_; column < end; column += kBlock) {
      // Another core has decoded the frame, and waiting for its memory would cost more than the arithmetic.
      for (int each = 0; each < added; ++each, ahead += kBlock) __builtin_prefetch(ahead);
      __m256i sums[4] = {half, half, half, half};
      for (size_t tap = 0; tap < count; tap += 2) {
        int32_t two_weights;
        std::memcpy(&two_weights, weights + tap, sizeof two_weights);
        const __m256i pair = _mm256_set1_epi32(two_weights);
        const __m256i upper = Load(sources[tap] + column), lower = Load(sources[tap + 1] + column);
        const __m256i left = _mm256_unpacklo_epi8(upper, lower), right = _mm256_unpackhi_epi8(upper, lower);
        sums[0] = AddProducts(sums[0], _mm256_unpacklo_epi8(left, zero), pair);
        sums[1] = AddProducts(sums[1], _mm256_unpackhi_epi8(left, zero), pair);
        sums[2] = AddProducts(sums[2], _mm256_unpacklo_epi8(right, zero), pair);
        sums[3] = AddProducts(sums[3], _mm256_unpackhi_epi8(right, zero), pair);
      }
      for (__m256i& sum : sums) sum = _mm256_srai_epi32(sum, kShift);
      const __m256i left = _mm256_packs_epi32(sums[0], sums[1]), right = _mm256_packs_epi32(sums[2], sums[3]);
      // Unpacking and packing work on each 128-bit half alone.
      Store(line++, _mm256_permute2x128_si256(left, right, 0x20));
      Store(line++, _mm256_permute2x128_si256(left, right, 0x31));
    }
  }

  [[gnu::target("avx2")]] void FilterLine(uint8_t* target) const {
    constexpr int kShift = Taps::kBits + kFraction;
    const int16_t *line = line_.data(), *weights = columns_.weights.data();
    const size_t count = columns_.count;
    for (const int *starts = columns_.starts.data(), *end = starts + columns_.starts.size(); starts < end;
         starts += kGroup, weights += kGroup * count, target += kGroup) {
      __m256i sums[kGroup] = {};
      for (size_t tap = 0; tap < count; tap += 16) {
        for (size_t each = 0; each < kGroup; ++each)
          sums[each] =
              AddProducts(sums[each], Load(line + starts[each] + tap), Load(weights + each * count + tap));
      }
      const __m256i first =
          _mm256_hadd_epi32(_mm256_hadd_epi32(sums[0], sums[1]), _mm256_hadd_epi32(sums[2], sums[3]));
      const __m256i last =
          _mm256_hadd_epi32(_mm256_hadd_epi32(sums[4], sums[5]), _mm256_hadd_epi32(sums[6], sums[7]));
      __m256i totals = _mm256_add_epi32(_mm256_permute2x128_si256(first, last, 0x20),
                                        _mm256_permute2x128_si256(first, last, 0x31));
      totals = _mm256_srai_epi32(_mm256_add_epi32(totals, _mm256_set1_epi32(1 << (kShift - 1))), kShift);
      const __m128i words =
          _mm_packs_epi32(_mm256_castsi256_si128(totals), _mm256_extracti128_si256(totals, 1));
      const int64_t bytes = _mm_cvtsi128_si64(_mm_packus_epi16(words, words));
      std::memcpy(target, &bytes, sizeof bytes);
    }
  }
#endif

 private:
  const int from_height_;
  const int from_width_;
  const int rows_per_row_;
  Taps rows_;
  Taps columns_;
  std::vector<int16_t> line_;
  std::vector<const uint8_t*> sources_;
};

}  // namespace dflow::video
