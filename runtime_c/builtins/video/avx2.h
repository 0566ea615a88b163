// Whether the CPU has AVX2, and what the conversions that use it share. Without it, libswscale does their
// work.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace dflow::video {

#ifdef __x86_64__
inline bool HasAvx2() { return __builtin_cpu_supports("avx2"); }

[[gnu::target("avx2")]] inline __m256i Load(const void* data) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(data));
}

[[gnu::target("avx2")]] inline void Store(void* data, __m256i value) {
  _mm256_storeu_si256(static_cast<__m256i*>(data), value);
}
#else
inline bool HasAvx2() { return false; }
#endif

}  // namespace dflow::video
