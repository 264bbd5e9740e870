#pragma once

#include "core/step.h"

namespace mta::ops {

struct LionRule {
  static constexpr int kMoments = 1;
  static constexpr int kRequiredMoments = 1;
  static constexpr uint32_t kDecay = 1;

  template <class T>
  struct Scalars {
    T step_size, b1, one_minus_b1, b2, one_minus_b2, weight_decay;
  };

  template <class T>
  static MTA_INLINE T update(const Scalars<T>& s, uint32_t flags, T grad, T param, T* moments) {
    T direction = sign(s.one_minus_b1 * grad + s.b1 * moments[0]);
    moments[0] = s.one_minus_b2 * grad + s.b2 * moments[0];
    if (flags & kDecay) direction += s.weight_decay * param;
    return s.step_size * direction;
  }
};

using Lion = Step<LionRule>;

}  // namespace mta::ops
