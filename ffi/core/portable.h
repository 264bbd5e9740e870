// What lets one header compile for the host and for any device.
#pragma once

#include <cmath>
#include <cstring>

#if defined(__CUDACC__) || defined(__HIP__)
#define MTA_INLINE __attribute__((host, device, always_inline)) inline
#else
#define MTA_INLINE __attribute__((always_inline)) inline
#endif

// Device arrays stay in registers only if their loops are unrolled. On the host, unrolling would
// get in the vectorizer's way.
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#define MTA_UNROLL _Pragma("unroll")
#else
#define MTA_UNROLL
#endif

namespace mta {

template <class To, class From>
MTA_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

MTA_INLINE float root(float x) { return ::sqrtf(x); }
MTA_INLINE double root(double x) { return ::sqrt(x); }

}  // namespace mta
