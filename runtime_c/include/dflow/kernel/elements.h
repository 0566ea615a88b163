// NumPy's operations on one element, where C++ has no operator for them or leaves a case undefined.
#pragma once

#include <stdint.h>

// A call that is left in a loop keeps it from vectorising.
#define DFLOW_INLINE [[gnu::always_inline]] inline

namespace dflow::kernel {
namespace {

// The bits of a float16, and a bool as it is in memory.
using Half = uint16_t;
using Byte = uint8_t;

constexpr float kInfinity = __builtin_inff();
constexpr float kNan = __builtin_nanf("");

template <class T>
constexpr bool kIsFloat = T(0.5) != T(0);
template <class T>
constexpr bool kIsSigned = T(-1) < T(0);

template <class To, class From>
DFLOW_INLINE To Bits(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To bits;
  __builtin_memcpy(&bits, &value, sizeof bits);
  return bits;
}

template <class T>
DFLOW_INLINE T Where(bool condition, T first, T second) {
  return condition ? first : second;
}

#define DFLOW_BUILTIN(Name, name)                                     \
  DFLOW_INLINE float Name(float x) { return __builtin_##name##f(x); } \
  DFLOW_INLINE double Name(double x) { return __builtin_##name(x); }
DFLOW_BUILTIN(Sqrt, sqrt)
DFLOW_BUILTIN(Floor, floor)
DFLOW_BUILTIN(Ceil, ceil)
DFLOW_BUILTIN(Trunc, trunc)
DFLOW_BUILTIN(Rint, rint)
DFLOW_BUILTIN(Absolute, fabs)
#undef DFLOW_BUILTIN

DFLOW_INLINE float Copysign(float x, float y) { return __builtin_copysignf(x, y); }
DFLOW_INLINE double Copysign(double x, double y) { return __builtin_copysign(x, y); }
DFLOW_INLINE float Fmod(float x, float y) { return __builtin_fmodf(x, y); }
DFLOW_INLINE double Fmod(double x, double y) { return __builtin_fmod(x, y); }
DFLOW_INLINE bool Signbit(float x) { return Bits<int32_t>(x) < 0; }
DFLOW_INLINE bool Signbit(double x) { return Bits<int64_t>(x) < 0; }

template <class T>
DFLOW_INLINE bool Isnan(T x) {
  return x != x;
}
template <class T>
DFLOW_INLINE bool Isinf(T x) {
  return Absolute(x) == T(kInfinity);
}
template <class T>
DFLOW_INLINE bool Isfinite(T x) {
  return Absolute(x) < T(kInfinity);
}
template <class T>
DFLOW_INLINE T Absolute(T x) {
  return x > 0 ? x : T(-x);
}
template <class T>
DFLOW_INLINE T Sign(T x) {
  return x > 0 ? T(1) : x == 0 ? T(0) : Isnan(x) ? x : T(-1);
}

// Minimum and maximum: a NaN wins, and of two equal values, the second. These also take vectors.
template <class T>
DFLOW_INLINE T Maximum(T x, T y) {
  const T larger = x > y ? x : y;
  return x != x ? x : larger;
}
template <class T>
DFLOW_INLINE T Minimum(T x, T y) {
  const T smaller = x < y ? x : y;
  return x != x ? x : smaller;
}
template <class T>
DFLOW_INLINE T Fmax(T x, T y) {
  return Isnan(y) ? x : Where(x > y, x, y);
}
template <class T>
DFLOW_INLINE T Fmin(T x, T y) {
  return Isnan(y) ? x : Where(x < y, x, y);
}

// Whether `/` and `%` would trap. The lowest integer over -1 does.
template <class T>
DFLOW_INLINE bool IsAwkwardDivisor(T y) {
  return y == 0 || (kIsSigned<T> && y == T(-1));
}
template <class T>
DFLOW_INLINE T Fmod(T x, T y) {
  return IsAwkwardDivisor(y) ? T(0) : T(x % y);
}
// Whether the truncated quotient is one above the floor.
template <class T>
DFLOW_INLINE bool Overshoots(T rest, T y) {
  return kIsSigned<T> && (rest != 0) & ((rest > 0) != (y > 0));
}

template <class T>
DFLOW_INLINE T Remainder(T x, T y) {
  const T rest = Fmod(x, y);
  if constexpr (kIsFloat<T>) {
    if (rest == 0) return Copysign(T(0), y);
  }
  return Overshoots(rest, y) ? T(rest + y) : rest;
}

template <class T>
DFLOW_INLINE T FloorDivide(T x, T y) {
  const T rest = Fmod(x, y);
  if constexpr (kIsFloat<T>) {
    // Floor(x / y) would be one too high where the division rounds up to a whole number.
    const T nearly_whole = (x - rest) / y - T(Overshoots(rest, y));
    const T below = Floor(nearly_whole);
    if (y == 0) return x / y;
    return nearly_whole == 0 ? Copysign(T(0), x / y) : below + T(nearly_whole - below > T(0.5));
  } else {
    return IsAwkwardDivisor(y) ? T(x * y) : T(x / y - Overshoots(rest, y));
  }
}

template <class T>
DFLOW_INLINE T IntegerPower(T base, T exponent) {
  T result = 1;
  for (; exponent > 0; exponent = T(exponent / 2), base = T(base * base)) {
    if (exponent % 2 != 0) result = T(result * base);
  }
  return result;
}

template <class T>
DFLOW_INLINE T LeftShift(T x, T count) {
  return uint64_t(count) < 8 * sizeof(T) ? T(uint64_t(x) << count) : T(0);
}
template <class T>
DFLOW_INLINE T RightShift(T x, T count) {
  return uint64_t(count) < 8 * sizeof(T) ? T(x >> count) : T(kIsSigned<T> && x <= T(-1) ? -1 : 0);
}

// x / divisor. The compiler has tried the other form on every x that can occur.
DFLOW_INLINE float Quotient(float x, [[maybe_unused]] float divisor, [[maybe_unused]] float high,
                            [[maybe_unused]] float low) {
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
  return __builtin_fmaf(x, high, x * low);
#else
  return x / divisor;
#endif
}

// If the integer cannot hold the value, NumPy's result depends on the processor. This always gives x86's.
template <class To, class From>
DFLOW_INLINE To ToInteger(From x) {
  constexpr bool kFitsInt32 = sizeof(To) < 4 || (sizeof(To) == 4 && kIsSigned<To>);
  if constexpr (kFitsInt32 && sizeof(From) == 4) {
    // Not a selection, which GCC would move past the narrowing, and then narrow its mask as well.
    const int32_t inside = ((Bits<int32_t>(x) & INT32_MAX) - Bits<int32_t>(0x1p31f)) >> 31;
    return To(int32_t(Bits<float>(Bits<int32_t>(x) & inside)) | (~inside & INT32_MIN));
  } else if constexpr (kFitsInt32) {
    return To(int32_t(Absolute(x) < From(0x1p31) ? x : From(-0x1p31)));
  } else if constexpr (sizeof(To) == 4 || kIsSigned<To>) {
    return To(int64_t(Absolute(x) < From(0x1p63) ? x : From(-0x1p63)));
  } else {
    const bool is_high = x >= From(0x1p63);
    return To(ToInteger<int64_t>(is_high ? x - From(0x1p63) : x)) ^ (To(is_high) << 63);
  }
}

// Reads only bytes of the array. Three come with the one before them, as the upper part of the word, since
// one load is faster than two.
template <class Word>
DFLOW_INLINE Word LoadWord(const void* array, int64_t offset, int64_t length) {
  const char* place = static_cast<const char*>(array) + offset;
  Word word = 0;
  if (length != 3 || __builtin_expect(offset > 0, true)) {
    __builtin_memcpy(&word, place - (length == 3), sizeof word);
  } else {
    word =
        Word(uint32_t(Byte(place[0])) << 8 | uint32_t(Byte(place[1])) << 16 | uint32_t(Byte(place[2])) << 24);
  }
  return word;
}

// These have no branch, so they vectorise at every level.
DFLOW_INLINE float HalfToFloat(Half half) {
  const int32_t rest = half & 0x7fff;
  const int32_t normal = (rest << 13) + Where(rest >= 0x7c00, (255 - 31) << 23, (127 - 15) << 23);
  const int32_t subnormal = Bits<int32_t>(float(rest) * 0x1p-24f);
  return Bits<float>(uint32_t(Where(rest < 0x400, subnormal, normal)) | uint32_t(half & 0x8000) << 16);
}

DFLOW_INLINE Half FloatToHalf(float x) {
  const int32_t rest = Bits<int32_t>(x) & 0x7fffffff;
  // Just under a half is added, and one more if the last bit that stays is odd: ties go to even.
  const int32_t normal = Minimum((rest - ((127 - 15) << 23) + 0xfff + ((rest >> 13) & 1)) >> 13, 0x7c00);
  // Beside 0.5, a float's last place is that of a subnormal half, so the addition does the rounding.
  const int32_t subnormal = Bits<int32_t>(Absolute(x) + 0.5f) - Bits<int32_t>(0.5f);
  const int32_t nan = 0x7c00 | Maximum((rest >> 13) & 0x3ff, 1);
  const int32_t magnitude = Where(rest > 0x7f800000, nan, Where(rest < (127 - 14) << 23, subnormal, normal));
  return Half(magnitude | ((Bits<int32_t>(x) >> 16) & 0x8000));
}

// By way of a float that is rounded to odd, so that rounding twice is rounding once.
DFLOW_INLINE Half DoubleToHalf(double x) {
  const float near = float(x);
  const int32_t toward_zero = Bits<int32_t>(near) - (Absolute(double(near)) > Absolute(x));
  return FloatToHalf(Bits<float>(toward_zero | (double(near) != x)));
}

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kVectorBytes)));
};
template <class T>
using Vector = typename VectorOf<T>::Type;
template <class T>
constexpr int64_t kLanes = kVectorBytes / sizeof(T);

template <class T>
DFLOW_INLINE Vector<T> LoadVector(const T* place) {
  Vector<T> vector;
  __builtin_memcpy(&vector, place, sizeof vector);
  return vector;
}

}  // namespace
}  // namespace dflow::kernel
