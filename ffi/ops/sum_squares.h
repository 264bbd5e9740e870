#pragma once

#include "core/op.h"

namespace mta::ops {

struct SumSquares {
  static constexpr Kind kKind = Kind::kReduction;

  template <class T>
  static MTA_INLINE T term(T x) {
    return x * x;
  }
};

}  // namespace mta::ops
