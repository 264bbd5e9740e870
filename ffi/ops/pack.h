#pragma once

#include "core/op.h"

namespace mta::ops {

// A weighted sum of two arrays, which writes a matrix into its place in a stack.
struct Pack : Elementwise {
  static constexpr int kArrays = 2;
  static constexpr uint32_t kRequiredArrays = 1, kWrittenArrays = 1;
  static constexpr bool kMaySkip = true;  // Nothing reads the stack of a skipped step.

  template <class T>
  struct Scalars {
    T weights[kArrays], skip;
  };

  template <class T>
  static MTA_INLINE bool skips(const Scalars<T>& s) {
    return s.skip != 0;
  }

  static constexpr int kUsualCount = 1;
  static MTA_INLINE constexpr Usual usual(int) {
    return {1u << input_slot(0) | 1u << output_slot(0) | 1u << input_slot(1), 0};
  }

  template <class BF16, class F16, class Codes, class T, int N>
  static MTA_INLINE void apply(const Scalars<T>& s, Codes, T (&tile)[kArrays][N]) {
    if (skips(s)) return;
    MTA_UNROLL
    for (int i = 0; i < N; ++i) tile[0][i] = s.weights[0] * tile[0][i] + s.weights[1] * tile[1][i];
  }
};

}  // namespace mta::ops
