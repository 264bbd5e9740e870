// What lets one header compile for the host and for any device.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__CUDACC__) || defined(__HIP__)
#define MTA_INLINE __attribute__((host, device, always_inline)) inline
#else
#define MTA_INLINE __attribute__((always_inline)) inline
#endif

// Device arrays stay in registers only if their loops are unrolled. On the host, unrolling would
// get in the vectorizer's way.
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#define MTA_ON_DEVICE 1
#define MTA_UNROLL _Pragma("unroll")
#else
#define MTA_ON_DEVICE 0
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
MTA_INLINE float magnitude(float x) { return ::fabsf(x); }
MTA_INLINE double magnitude(double x) { return ::fabs(x); }

// As in XLA: a NaN wins, and 0 is above -0.
template <class T>
MTA_INLINE T maximum(T a, T b) {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  const T of_equals = bit_cast<T>(bit_cast<Bits>(a) & bit_cast<Bits>(b));
  const T larger = ((a > b) | (a != a)) ? a : b;
  return a == b ? of_equals : larger;
}

// Zeros and NaNs stay as they are.
template <class T>
MTA_INLINE T sign(T x) {
  return x > 0 ? 1 : x < 0 ? -1 : x;
}

}  // namespace mta
