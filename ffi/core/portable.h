// What lets one header compile for the host and for any device.
#pragma once

// Generated code includes no system header: run-time GPU compilers have none, and on the host they
// would double its compile time.
#if defined(MTA_GENERATED)
using size_t = decltype(sizeof(0));
using uintptr_t = size_t;
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned int;
#if defined(__HIP__)
using uint64_t = unsigned long long;  // As hipRTC has it, before ROCm 7 drops it.
#else
using uint64_t = size_t;
#endif
#else
#include <cmath>
#include <cstddef>
#include <cstdint>
#endif

#if defined(__CUDACC_RTC__)
#define MTA_INLINE __device__ __forceinline__
#elif defined(__CUDACC__) || defined(__HIP__)
#define MTA_INLINE __attribute__((host, device, always_inline)) inline
#else
#define MTA_INLINE __attribute__((always_inline)) inline
#endif

#if defined(__CUDACC__) || defined(__HIP__)
#define MTA_LIBM(function) ::function
#else
#define MTA_LIBM(function) __builtin_##function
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
#if defined(__CUDACC_RTC__)
  memcpy(&to, &from, sizeof(To));
#else
  __builtin_memcpy(&to, &from, sizeof(To));
#endif
  return to;
}

MTA_INLINE uint32_t bits_of(float x) { return bit_cast<uint32_t>(x); }
MTA_INLINE uint64_t bits_of(double x) { return bit_cast<uint64_t>(x); }

// An integer travels through the engine in the low bits of a T, on which nothing is computed.
template <class T>
MTA_INLINE T holding(uint32_t bits) {
  return bit_cast<T>(static_cast<decltype(bits_of(T{}))>(bits));
}

MTA_INLINE float infinity() { return bit_cast<float>(0x7f800000u); }
MTA_INLINE float root(float x) { return MTA_LIBM(sqrtf)(x); }
MTA_INLINE double root(double x) { return MTA_LIBM(sqrt)(x); }
MTA_INLINE float magnitude(float x) { return MTA_LIBM(fabsf)(x); }
MTA_INLINE double magnitude(double x) { return MTA_LIBM(fabs)(x); }

// As in XLA: a NaN wins, and 0 is above -0.
template <class T>
MTA_INLINE T maximum(T a, T b) {
  const T of_equals = bit_cast<T>(bits_of(a) & bits_of(b));
  const T larger = ((a > b) | (a != a)) ? a : b;
  return a == b ? of_equals : larger;
}

template <class T>
MTA_INLINE T minimum(T a, T b) {
  return -maximum(-a, -b);
}

// Zeros and NaNs stay as they are.
template <class T>
MTA_INLINE T sign(T x) {
  return x > 0 ? 1 : x < 0 ? -1 : x;
}

// The C library's lgamma writes the sign to a global, which threads would race for.
#if !defined(MTA_GENERATED)
template <class T>
MTA_INLINE T log_gamma(T x) {
#if MTA_ON_DEVICE
  return std::lgamma(x);
#else
  int sign;
  return static_cast<T>(::lgamma_r(x, &sign));
#endif
}
#endif

template <class T, int N>
MTA_INLINE void fill(T (&values)[N], T value) {
  MTA_UNROLL
  for (int i = 0; i < N; ++i) values[i] = value;
}

}  // namespace mta
