// Written by `make rules` from jax_mta/_optax/optimizers/adamax.py. Do not edit.
// clang-format off
#pragma once

#include "core/step.h"

namespace mta::ops {

struct AdamaxRule {
  static constexpr int kMoments = 2;
  static constexpr int kRequiredMoments = 2;

  template <class T>
  struct Scalars {
    T step_size, b1, one_minus_b1, b2, eps, correction;
  };

  template <class T>
  static MTA_INLINE T update(const Scalars<T>& s, [[maybe_unused]] uint32_t flags, T grad,
                             [[maybe_unused]] T param, T* moments) {
    const T old_mu = moments[0];
    const T old_nu = moments[1];
    const T v0 = (s.one_minus_b1 * grad) + (s.b1 * old_mu);
    const T v1 = maximum(magnitude(grad) + s.eps, s.b2 * old_nu);
    moments[0] = v0;
    moments[1] = v1;
    return s.step_size * ((v0 / s.correction) / v1);
  }
};

using Adamax = Step<AdamaxRule>;

}  // namespace mta::ops
