// Written by `make rules` from jax_mta/_optax/optimizers/lion.py. Do not edit.
// clang-format off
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
  static MTA_INLINE T update(const Scalars<T>& s, [[maybe_unused]] uint32_t flags, T grad,
                             [[maybe_unused]] T param, T* moments) {
    const T old_mu = moments[0];
    const T v0 = sign((s.one_minus_b1 * grad) + (s.b1 * old_mu));
    const T v1 = v0 + (s.weight_decay * param);
    moments[0] = (s.one_minus_b2 * grad) + (s.b2 * old_mu);
    return s.step_size * (bool(flags & kDecay) ? v1 : v0);
  }
};

using Lion = Step<LionRule>;

}  // namespace mta::ops
