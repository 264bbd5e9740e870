#pragma once

#include "core/op.h"

namespace mta::ops {

struct Max : Reduction {
  static constexpr Fold kFold = Fold::kMax;
  static constexpr uint32_t kOfMagnitudes = 1;

  template <class T>
  static MTA_INLINE T term(int, uint32_t flags, T x) {
    return flags & kOfMagnitudes ? magnitude(x) : x;
  }
};

}  // namespace mta::ops
