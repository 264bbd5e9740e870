#pragma once

#include "core/op.h"
#include "ops/sum_squares.h"

namespace mta::ops {

// Adds a gradient, the second array, to an accumulator, the first. With `Norms`, the sums are those
// of SumSquares on the new accumulator, so that a clip or a finite check needs no pass of its own.
// It is written by hand, as it rounds to a dtype that is known only at run time, and a rule cannot.
template <bool Norms>
struct Accumulation : Elementwise {
  static constexpr int kArrays = 2;
  static constexpr uint32_t kRequiredArrays = 0b11, kWrittenArrays = 1;
  static constexpr int kSums = Norms ? SumSquares::kSums : 0;
  static constexpr uint32_t kMean = 1;  // The accumulator holds the mean of `count` gradients.

  template <class T>
  struct Scalars {
    T grad_scale, skip, count, threshold;
  };

  template <class BF16, class F16, class Codes, class T, int N>
  static MTA_INLINE void apply(const Scalars<T>& s, Codes codes, T (&tile)[kArrays + kSums][N]) {
    auto &total = tile[0], &grad = tile[1];
    if (s.skip == 0 && codes.flags() & kMean) {
      MTA_UNROLL
      for (int i = 0; i < N; ++i) total[i] += (grad[i] * s.grad_scale - total[i]) / s.count;
    } else if (s.skip == 0) {
      MTA_UNROLL
      for (int i = 0; i < N; ++i) total[i] += grad[i] * s.grad_scale;
    }
    const DType stored = codes.dtype(output_slot(0));
    round_at(s.threshold, stored, total);
    if constexpr (Norms) {
      round_to<BF16, F16>(stored, total);
      MTA_UNROLL
      for (int sum = 0; sum < kSums; ++sum) {
        MTA_UNROLL
        for (int i = 0; i < N; ++i) tile[kArrays + sum][i] = SumSquares::term(sum, 0, total[i]);
      }
    }
  }
};

using Accumulate = Accumulation<false>;
using AccumulateNorms = Accumulation<true>;

}  // namespace mta::ops
