#pragma once

#include "ops/adam.h"

namespace mta::ops {

struct AmsgradRule : AdamRule {
  static constexpr int kMoments = 3;
  static constexpr int kRequiredMoments = 3;

  template <class T>
  static MTA_INLINE T update(const Scalars<T>& s, uint32_t flags, T grad, T param, T* moments) {
    advance(s, grad, moments);
    moments[2] = maximum(moments[2], s.nu_weight * moments[1]);
    return step(s, flags, param, s.mu_weight * moments[0], moments[2]);
  }
};

using Amsgrad = Step<AmsgradRule>;

}  // namespace mta::ops
