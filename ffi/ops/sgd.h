#pragma once

#include "core/step.h"

namespace mta::ops {

// SGD, and LARS's second pass. The gradient's weight holds the dampening or the trust ratio.
struct SgdRule {
  static constexpr int kMoments = 1;
  static constexpr int kRequiredMoments = 0;
  static constexpr uint32_t kMomentum = 1;
  static constexpr uint32_t kNesterov = 2;

  template <class T>
  struct Scalars {
    T step_size, momentum, grad_weight;
  };

  template <class T>
  static MTA_INLINE T update(const Scalars<T>& s, uint32_t flags, T grad, T, T* moments) {
    return s.step_size * with_momentum(flags, s.momentum, s.grad_weight * grad, moments[0]);
  }

  template <class T>
  static MTA_INLINE T with_momentum(uint32_t flags, T momentum, T value, T& trace) {
    trace = value + momentum * trace;
    const T ahead = flags & kNesterov ? value + momentum * trace : trace;
    return flags & kMomentum ? ahead : value;
  }
};

using Sgd = Step<SgdRule>;

}  // namespace mta::ops
