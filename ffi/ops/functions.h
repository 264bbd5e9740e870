#pragma once

#include "core/op.h"

namespace mta::ops {

// The functions of one operand, and powers. The flags hold the code, as in
// jax_mta/_foreach/table.py, and say whether y is a scalar.
struct Functions : Elementwise {
  static constexpr int kArrays = 2;
  static constexpr uint32_t kRequiredArrays = 1, kWrittenArrays = 1;
  static constexpr uint32_t kCodeMask = 31, kScalarY = 32;

  template <class T>
  struct Scalars {
    T y, z, alpha;
  };

  template <class BF16, class F16, class T, int N>
  static MTA_INLINE void apply(const Scalars<T>& s, uint32_t flags, DType, T (&tile)[kArrays][N]) {
    if (flags & kScalarY) {
      MTA_UNROLL
      for (int i = 0; i < N; ++i) tile[1][i] = s.y;
    }
#if MTA_ON_DEVICE
    // Fully unrolled, these functions would take minutes to compile. Registers cannot be indexed,
    // so the tile turns past its first few elements.
    constexpr int kTurn = sizeof(T) == 4 && N % 4 == 0 ? 4 : 1;
#pragma unroll 1
    for (int done = 0; done < N; done += kTurn) {
      T results[kTurn];
      MTA_UNROLL
      for (int i = 0; i < kTurn; ++i) results[i] = tile[0][i];
      evaluate<kTurn>(flags & kCodeMask, results, tile[1]);
      MTA_UNROLL
      for (int i = kTurn; i < N; ++i) {
        tile[0][i - kTurn] = tile[0][i], tile[1][i - kTurn] = tile[1][i];
      }
      MTA_UNROLL
      for (int i = 0; i < kTurn; ++i) tile[0][N - kTurn + i] = results[i];
    }
#else
    evaluate<N>(flags & kCodeMask, tile[0], tile[1]);
#endif
  }

 private:
  template <int N, class T>
  static MTA_INLINE void evaluate(uint32_t code, T* xs, const T* ys) {
#define MTA_CASE(code, value)                        \
  case code:                                         \
    MTA_UNROLL                                       \
    for (int i = 0; i < N; ++i) {                    \
      [[maybe_unused]] const T x = xs[i], y = ys[i]; \
      xs[i] = value;                                 \
    }                                                \
    break;
    switch (code) {
      MTA_CASE(0, magnitude(x))
      MTA_CASE(1, std::acos(x))
      MTA_CASE(2, std::asin(x))
      MTA_CASE(3, std::atan(x))
      MTA_CASE(4, std::ceil(x))
      MTA_CASE(5, std::cos(x))
      MTA_CASE(6, std::cosh(x))
      MTA_CASE(7, std::erf(x))
      MTA_CASE(8, std::erfc(x))
      MTA_CASE(9, std::exp(x))
      MTA_CASE(10, std::expm1(x))
      MTA_CASE(11, std::floor(x))
      MTA_CASE(12, x - std::trunc(x))
      MTA_CASE(13, log_gamma(x))
      MTA_CASE(14, std::log(x))
      MTA_CASE(15, std::log10(x))
      MTA_CASE(16, std::log1p(x))
      MTA_CASE(17, std::log2(x))
      MTA_CASE(18, -x)
      MTA_CASE(19, 1 / x)
      MTA_CASE(20, std::rint(x))
      MTA_CASE(21, 1 / (1 + std::exp(-x)))
      MTA_CASE(22, sign(x))
      MTA_CASE(23, std::sin(x))
      MTA_CASE(24, std::sinh(x))
      MTA_CASE(25, root(x))
      MTA_CASE(26, std::tan(x))
      MTA_CASE(27, std::tanh(x))
      MTA_CASE(28, std::trunc(x))
      case 29:
        MTA_CASE(30, std::pow(code == 29 ? x : y, code == 29 ? y : x))
    }
#undef MTA_CASE
  }

  // The C library's lgamma writes the sign to a global, which threads would race for.
  template <class T>
  static MTA_INLINE T log_gamma(T x) {
#if MTA_ON_DEVICE
    return std::lgamma(x);
#else
    int sign;
    return static_cast<T>(::lgamma_r(x, &sign));
#endif
  }
};

}  // namespace mta::ops
