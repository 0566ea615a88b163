// Reductions of elements of type T to a result of type R, in the two ways that can be vectorised.
//
// A reducer by itself works along the innermost loop, and takes a tile of its own elements at a time.
// `Each` keeps one for each place of a tile, and takes one element for each.
#pragma once

#include <dflow/kernel/elements.h>

namespace dflow::kernel {
namespace {

// Reduces a vector's lanes by halves, so that the steps do not wait for each other.
template <class T, int kBytes = kVectorBytes, class Lanes, class Step>
DFLOW_INLINE T AcrossLanes(Lanes lanes, Step step) {
  if constexpr (kBytes == 2 * sizeof(T)) {
    return step(T(lanes[0]), T(lanes[1]));
  } else {
    typedef T Narrow __attribute__((vector_size(kBytes / 2)));
    struct Halves {
      Narrow low, high;
    };
    const Halves halves = Bits<Halves>(lanes);
    return AcrossLanes<T, kBytes / 2>(step(halves.low, halves.high), step);
  }
}

// Four vectors at a time, for the same reason. `count` is a whole number of vectors.
template <class T, class Step>
DFLOW_INLINE Vector<T> AlongTile(const T* values, int64_t count, Vector<T> total, Step step) {
  constexpr int64_t n = kLanes<T>;
  int64_t at = 0;
  for (; at + 4 * n <= count; at += 4 * n) {
    total = step(total, step(step(LoadVector(values + at), LoadVector(values + at + n)),
                             step(LoadVector(values + at + 2 * n), LoadVector(values + at + 3 * n))));
  }
  for (; at < count; at += n) total = step(total, LoadVector(values + at));
  return total;
}

template <bool kIsFirst, class First, class Second>
struct Choice {
  using Type = First;
};
template <class First, class Second>
struct Choice<false, First, Second> {
  using Type = Second;
};

template <class T, class R>
class Sum {
 public:
  static constexpr R kStart = 0;
  DFLOW_INLINE static R Step(R total, T value) { return R(total + R(value)); }

  DFLOW_INLINE void Add(const T* values, int64_t count, int64_t) {
    // A tile of short integers cannot overflow 32 bits.
    typename Choice<(sizeof(T) <= 2), int32_t, R>::Type tile = 0;
    int64_t at = 0;
    if constexpr (kIsFloat<T>) {
      const auto add = [](auto x, auto y) { return x + y; };
      at = count - count % kLanes<T>;
      tile = AcrossLanes<T>(AlongTile(values, at, Vector<T>{}, add), add);
    }
    for (; at < count; ++at) tile += values[at];
    total_ += tile;
  }
  R Result() const { return R(total_); }

 private:
  // Floats are summed as doubles, so that the error does not grow with the length.
  typename Choice<kIsFloat<T>, double, R>::Type total_ = 0;
};

template <class T, class R>
class Prod {
 public:
  static constexpr R kStart = 1;
  DFLOW_INLINE static R Step(R total, T value) { return R(total * R(value)); }

  // Works in order, as NumPy does, so that it overflows where NumPy would.
  DFLOW_INLINE void Add(const T* values, int64_t count, int64_t) {
    for (int64_t at = 0; at < count; ++at) total_ = Step(total_, values[at]);
  }
  R Result() const { return total_; }

 private:
  R total_ = kStart;
};

template <class T, bool kIsMax>
class Extreme {
  static constexpr T Worst() {
    if constexpr (kIsFloat<T>) {
      return T(kIsMax ? -kInfinity : kInfinity);
    } else {
      const T lowest = T(uint64_t{kIsSigned<T>} << (8 * sizeof(T) - 1));
      return kIsMax ? lowest : T(~lowest);
    }
  }

 public:
  static constexpr T kStart = Worst();
  template <class Value>
  DFLOW_INLINE static Value Step(Value best, Value value) {
    return kIsMax ? Maximum(value, best) : Minimum(value, best);
  }
  // The first NaN beats every other value.
  DFLOW_INLINE static bool Beats(T value, T best) {
    return !(kIsMax ? value <= best : value >= best) & !Isnan(best);
  }

  DFLOW_INLINE static T Of(const T* values, int64_t count) {
    const auto step = [](auto best, auto value) { return Step(best, value); };
    if (count >= kLanes<T>) {
      // The last vector overlaps the others, which does no harm here.
      const Vector<T> last = LoadVector(values + count - kLanes<T>);
      return AcrossLanes<T>(AlongTile(values, (count - 1) / kLanes<T> * kLanes<T>, last, step), step);
    }
    T best = kStart;
    for (int64_t at = 0; at < count; ++at) best = Step(best, values[at]);
    return best;
  }

  DFLOW_INLINE void Add(const T* values, int64_t count, int64_t) { best_ = Step(best_, Of(values, count)); }
  T Result() const { return best_; }

 private:
  T best_ = kStart;
};

template <class T, bool kIsMax>
class Position {
  static constexpr int64_t kBlock = 16 * kLanes<T>;

 public:
  // Only the best block is searched.
  DFLOW_INLINE void Add(const T* values, int64_t count, int64_t first) {
    int64_t start = -1;
    for (int64_t block = 0; block < count; block += kBlock) {
      const T best = Extreme<T, kIsMax>::Of(values + block, Minimum(kBlock, count - block));
      const bool wins = Extreme<T, kIsMax>::Beats(best, best_);
      start = Where(wins, block, start);
      best_ = Where(wins, best, best_);
    }
    if (start < 0) return;
    // A search that stopped at it would be mispredicted in every row.
    const int32_t length = int32_t(Minimum(kBlock, count - start));
    int32_t found = INT32_MAX;
    for (int32_t at = 0; at < length; ++at) {
      const T value = values[start + at];
      found = Minimum(found, Where((value == best_) | Isnan(value), at, INT32_MAX));
    }
    position_ = first + start + found;
  }
  int64_t Result() const { return position_; }

 private:
  T best_ = Extreme<T, kIsMax>::kStart;
  int64_t position_ = 0;
};

template <class T, class R>
using Min = Extreme<T, false>;
template <class T, class R>
using Max = Extreme<T, true>;
template <class T, class R>
using Argmin = Position<T, false>;
template <class T, class R>
using Argmax = Position<T, true>;

// The offset may be outside the array.
template <int64_t kCount, class T>
DFLOW_INLINE void Prefetch(const T* array, int64_t offset) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(array) + uintptr_t(offset) * sizeof(T);
  for (uintptr_t at = 0; at < kCount * sizeof(T); at += 64)
    __builtin_prefetch(reinterpret_cast<void*>(start + at));
}

// R is a type that holds the result. For a position, a narrow one makes more lanes.
template <class Reducer, class R, int64_t kTile>
class Each {
 public:
  DFLOW_INLINE explicit Each(int64_t count) {
    for (int64_t lane = 0; lane < count; ++lane) totals_[lane] = Reducer::kStart;
  }
  template <class T>
  DFLOW_INLINE void Add(int64_t lane, T value, int64_t) {
    totals_[lane] = Reducer::Step(totals_[lane], value);
  }
  DFLOW_INLINE R Result(int64_t lane) const { return totals_[lane]; }

 private:
  alignas(kVectorBytes) R totals_[kTile];
};

template <class T, bool kIsMax, class R, int64_t kTile>
class Each<Position<T, kIsMax>, R, kTile> {
 public:
  DFLOW_INLINE explicit Each(int64_t count) {
    for (int64_t lane = 0; lane < count; ++lane)
      best_[lane] = Extreme<T, kIsMax>::kStart, positions_[lane] = 0;
  }
  // Written so that no store looks conditional: masked stores are slow on some processors.
  DFLOW_INLINE void Add(int64_t lane, T value, int64_t position) {
    const R candidate = Where(Extreme<T, kIsMax>::Beats(value, best_[lane]), R(position), R(0));
    positions_[lane] = Maximum(positions_[lane], candidate);
    best_[lane] = Extreme<T, kIsMax>::Step(best_[lane], value);
  }
  DFLOW_INLINE R Result(int64_t lane) const { return positions_[lane]; }

 private:
  alignas(kVectorBytes) T best_[kTile];
  alignas(kVectorBytes) R positions_[kTile];
};

}  // namespace
}  // namespace dflow::kernel
