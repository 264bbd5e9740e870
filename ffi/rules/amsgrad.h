// Written by `make rules` from jax_mta/_optax/optimizers/amsgrad.py. Do not edit.
// clang-format off
#pragma once

#include "core/step.h"

namespace mta::ops {

struct AmsgradRule {
  static constexpr int kMoments = 3;
  static constexpr int kRequiredMoments = 3;
  static constexpr uint32_t kDecay = 1;

  template <class T>
  struct Scalars {
    T step_size, b1, one_minus_b1, b2, one_minus_b2, eps, eps_root, mu_weight, grad_weight,
    nu_weight, weight_decay;
  };

  template <class T>
  static MTA_INLINE T update(const Scalars<T>& s, [[maybe_unused]] uint32_t flags, T grad,
                             [[maybe_unused]] T param, T* moments) {
    const T old_mu = moments[0];
    const T old_nu = moments[1];
    const T old_nu_max = moments[2];
    const T v0 = (s.one_minus_b1 * grad) + (s.b1 * old_mu);
    const T v1 = (s.one_minus_b2 * (grad * grad)) + (s.b2 * old_nu);
    const T v2 = maximum(old_nu_max, s.nu_weight * v1);
    const T v3 = (s.mu_weight * v0) / (root(v2 + s.eps_root) + s.eps);
    const T v4 = v3 + (s.weight_decay * param);
    moments[0] = v0;
    moments[1] = v1;
    moments[2] = v2;
    return s.step_size * (bool(flags & kDecay) ? v4 : v3);
  }
};

using Amsgrad = Step<AmsgradRule>;

}  // namespace mta::ops
