#pragma once

#include "core/op.h"

namespace mta::ops {

struct SumAbs : Reduction {
  template <class T>
  static MTA_INLINE T term(int, uint32_t, T x) {
    return magnitude(x);
  }
};

}  // namespace mta::ops
