#pragma once

#include "ops/sgd.h"

namespace mta::ops {

// The moments are nu, mu if it is centered, and the trace if it has momentum, with SGD's flags.
struct RmspropRule {
  static constexpr int kMoments = 3;
  static constexpr int kRequiredMoments = 1;
  static constexpr uint32_t kCentered = 4;

  // One of the two eps is zero.
  template <class T>
  struct Scalars {
    T step_size, decay, one_minus_decay, moment_weight, eps_inside, eps_outside, momentum;
  };

  template <class T>
  static MTA_INLINE T update(const Scalars<T>& s, uint32_t flags, T grad, T, T* moments) {
    const T nu = moments[0] = s.one_minus_decay * (grad * grad) + s.decay * moments[0];
    const T mu = moments[1] = s.one_minus_decay * grad + s.decay * moments[1];
    const T mean = flags & kCentered ? s.moment_weight * mu : 0;
    const T spread = root(s.moment_weight * nu - mean * mean + s.eps_inside) + s.eps_outside;
    return SgdRule::with_momentum(flags, s.momentum, s.step_size * (grad / spread), moments[2]);
  }
};

using Rmsprop = Step<RmspropRule>;

}  // namespace mta::ops
