// Transcendental functions, on a tile or on one value: from glibc's libmvec where it has them, else from
// libm.
//
// The end of a tile and a single value go through the same vector function as the rest. So a result depends
// neither on an element's place nor on how the work was split.
#pragma once

#include <dflow/kernel/elements.h>

namespace dflow::kernel {
namespace {

// Tiles are whole vectors long, so their ends may be overwritten.
template <class T, class Function, class... Tiles>
DFLOW_INLINE void ForEachVector(Function function, int64_t count, T* results, Tiles*... tiles) {
  // Stale values in the padding lanes could send libmvec down its slow path.
  for (int64_t lane = count; lane % kLanes<T> != 0; ++lane) ((tiles[lane] = tiles[0]), ...);
  for (int64_t lane = 0; lane < count; lane += kLanes<T>) {
    const Vector<T> result = function(LoadVector(tiles + lane)...);
    __builtin_memcpy(results + lane, &result, sizeof result);
  }
}

template <class T>
DFLOW_INLINE Vector<T> Splat(T value) {
  // Not a sum, which would lose the sign of -0.0.
  return value - Vector<T>{};
}

}  // namespace
}  // namespace dflow::kernel

// Their names in the vector function ABI of x86-64.
#if defined(__AVX512F__)
#define DFLOW_LANES_float "_ZGVeN16"
#define DFLOW_LANES_double "_ZGVeN8"
#elif defined(__AVX2__)
#define DFLOW_LANES_float "_ZGVdN8"
#define DFLOW_LANES_double "_ZGVdN4"
#else
#define DFLOW_LANES_float "_ZGVbN4"
#define DFLOW_LANES_double "_ZGVbN2"
#endif

#define DFLOW_FROM_LIBMVEC_1(Name, name, T)                                                            \
  extern "C" Vector<T> dflow_##name(Vector<T>) __asm__(DFLOW_LANES_##T "v_" #name);                    \
  static inline void Name(int64_t count, T* out, T* x) { ForEachVector(dflow_##name, count, out, x); } \
  static inline T Name(T x) { return dflow_##name(Splat(x))[0]; }
#define DFLOW_FROM_LIBMVEC_2(Name, name, T)                                                     \
  extern "C" Vector<T> dflow_##name(Vector<T>, Vector<T>) __asm__(DFLOW_LANES_##T "vv_" #name); \
  static inline void Name(int64_t count, T* out, T* x, T* y) {                                  \
    ForEachVector(dflow_##name, count, out, x, y);                                              \
  }                                                                                             \
  static inline T Name(T x, T y) { return dflow_##name(Splat(x), Splat(y))[0]; }
#define DFLOW_FROM_LIBM_1(Name, name, T)                                    \
  static inline T Name(T x) { return __builtin_##name(x); }                 \
  static inline void Name(int64_t count, T* out, T* x) {                    \
    for (int64_t lane = 0; lane < count; ++lane) out[lane] = Name(x[lane]); \
  }
#define DFLOW_FROM_LIBM_2(Name, name, T)                                             \
  static inline T Name(T x, T y) { return __builtin_##name(x, y); }                  \
  static inline void Name(int64_t count, T* out, T* x, T* y) {                       \
    for (int64_t lane = 0; lane < count; ++lane) out[lane] = Name(x[lane], y[lane]); \
  }
#define DFLOW_FROM(source, arity, Name, name) \
  DFLOW_FROM_##source##_##arity(Name, name##f, float) DFLOW_FROM_##source##_##arity(Name, name, double)

#if defined(__x86_64__) && defined(__GLIBC__)
#define DFLOW_COMMON(...) DFLOW_FROM(LIBMVEC, __VA_ARGS__)
#else
#define DFLOW_COMMON(...) DFLOW_FROM(LIBM, __VA_ARGS__)
#endif
#if defined(__x86_64__) && defined(__GLIBC__) && __GLIBC__ * 100 + __GLIBC_MINOR__ >= 235
#define DFLOW_RECENT(...) DFLOW_FROM(LIBMVEC, __VA_ARGS__)
#else
#define DFLOW_RECENT(...) DFLOW_FROM(LIBM, __VA_ARGS__)
#endif

namespace dflow::kernel {

DFLOW_COMMON(1, Exp, exp)
DFLOW_COMMON(1, Log, log)
DFLOW_COMMON(1, Sin, sin)
DFLOW_COMMON(1, Cos, cos)
DFLOW_COMMON(2, Power, pow)
DFLOW_RECENT(1, Exp2, exp2)
DFLOW_RECENT(1, Expm1, expm1)
DFLOW_RECENT(1, Log2, log2)
DFLOW_RECENT(1, Log10, log10)
DFLOW_RECENT(1, Log1p, log1p)
DFLOW_RECENT(1, Cbrt, cbrt)
DFLOW_RECENT(1, Tan, tan)
DFLOW_RECENT(1, Arcsin, asin)
DFLOW_RECENT(1, Arccos, acos)
DFLOW_RECENT(1, Arctan, atan)
DFLOW_RECENT(1, Sinh, sinh)
DFLOW_RECENT(1, Cosh, cosh)
DFLOW_RECENT(1, Tanh, tanh)
DFLOW_RECENT(1, Arcsinh, asinh)
DFLOW_RECENT(1, Arccosh, acosh)
DFLOW_RECENT(1, Arctanh, atanh)
DFLOW_RECENT(2, Arctan2, atan2)
DFLOW_RECENT(2, Hypot, hypot)

}  // namespace dflow::kernel
