#pragma once

#include "core/op.h"

namespace mta::ops {

// Sets an accumulator to zero, unless it is skipped, as it is in most micro-steps. It is written
// by hand, as it has no math: all of it is about what the engine loads.
struct Clear : Elementwise {
  static constexpr int kArrays = 1;
  static constexpr uint32_t kRequiredArrays = 1, kWrittenArrays = 1;
  static constexpr bool kMaySkip = true;

  template <class T>
  struct Scalars {
    T skip;
  };

  template <class T>
  static MTA_INLINE bool skips(const Scalars<T>& s) {
    return s.skip != 0;
  }

  // In place, it runs only if it is not skipped.
  static MTA_INLINE bool reads_inputs(uint32_t flags) { return !(flags & kInPlace); }

  template <class BF16, class F16, class Codes, class T, int N>
  static MTA_INLINE void apply(const Scalars<T>& s, Codes, T (&tile)[kArrays][N]) {
    MTA_UNROLL
    for (int i = 0; i < N; ++i) tile[0][i] = skips(s) ? tile[0][i] : 0;
  }
};

}  // namespace mta::ops
