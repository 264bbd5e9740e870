#pragma once

#include "core/op.h"

namespace mta::ops {

// The second sum is of elements shrunk so far that it cannot overflow. So it is finite exactly if
// they all are, and it still gives the norm where the first sum overflows.
struct SumSquares : Reduction {
  static constexpr int kSums = 2;
  static constexpr bool kRoot = true;

  template <class T>
  static MTA_INLINE T term(int sum, uint32_t, T x) {
    if (sum == 1) x *= shrinkage<T>();
    return x * x;
  }
};

}  // namespace mta::ops
