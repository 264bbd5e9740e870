// Written by `make rules` from jax_mta/_optax/optimizers/radam.py. Do not edit.
// clang-format off
#pragma once

#include "core/step.h"

namespace mta::ops {

struct RadamRule {
  static constexpr int kMoments = 2;
  static constexpr int kRequiredMoments = 2;
  static constexpr uint32_t kNesterov = 1;

  template <class T>
  struct Scalars {
    T step_size, b1, one_minus_b1, b2, one_minus_b2, eps, eps_root, mu_weight, grad_weight,
    nu_weight, r, is_rectified;
  };

  template <class T>
  static MTA_INLINE T update(const Scalars<T>& s, [[maybe_unused]] uint32_t flags, T grad,
                             [[maybe_unused]] T param, T* moments) {
    const T old_mu = moments[0];
    const T old_nu = moments[1];
    const T v0 = (s.one_minus_b1 * grad) + (s.b1 * old_mu);
    const T v1 = s.mu_weight * v0;
    const T v2 = v1 + (s.grad_weight * grad);
    const T v3 = bool(flags & kNesterov) ? v2 : v1;
    const T v4 = (s.one_minus_b2 * (grad * grad)) + (s.b2 * old_nu);
    const T v5 = (s.r * v3) / (root((s.nu_weight * v4) + s.eps_root) + s.eps);
    moments[0] = v0;
    moments[1] = v4;
    return s.step_size * ((s.is_rectified != T(0.0)) ? v5 : v3);
  }
};

using Radam = Step<RadamRule>;

}  // namespace mta::ops
