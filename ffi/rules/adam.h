// Written by `make rules` from jax_mta/_optax/optimizers/adam.py. Do not edit.
// clang-format off
#pragma once

#include "core/step.h"

namespace mta::ops {

struct AdamRule {
  static constexpr int kMoments = 2;
  static constexpr int kRequiredMoments = 2;
  static constexpr uint32_t kDecay = 1;
  static constexpr uint32_t kAdvanced = 2;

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
    const T v0 = (s.one_minus_b1 * grad) + (s.b1 * old_mu);
    const T v1 = bool(flags & kAdvanced) ? old_mu : v0;
    const T v2 = (s.one_minus_b2 * (grad * grad)) + (s.b2 * old_nu);
    const T v3 = bool(flags & kAdvanced) ? old_nu : v2;
    const T v4 = ((s.mu_weight * v1) + (s.grad_weight * grad)) / (root((s.nu_weight * v3) + s.eps_root) + s.eps);
    const T v5 = v4 + (s.weight_decay * param);
    moments[0] = v1;
    moments[1] = v3;
    return s.step_size * (bool(flags & kDecay) ? v5 : v4);
  }
};

using Adam = Step<AdamRule>;
using AdamNorms = Step<AdamRule, /*Norms=*/true>;

}  // namespace mta::ops
