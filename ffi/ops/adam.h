#pragma once

#include "core/op.h"

namespace mta::ops {

// Adam, AdamW and their Nesterov forms. Bias correction and Nesterov's look-ahead are in the
// weights, which jax_mta/optimizers/adam.py computes.
struct Adam {
  static constexpr Kind kKind = Kind::kStep;
  static constexpr int kMoments = 2;
  static constexpr int kRequiredMoments = 2;
  static constexpr uint32_t kDecay = 1;

  template <class T>
  struct Scalars {
    T grad_scale, step_size, b1, one_minus_b1, b2, one_minus_b2, eps, eps_root;
    T mu_weight, grad_weight, nu_weight, weight_decay;
  };

  template <class T>
  static MTA_INLINE T update(const Scalars<T>& s, uint32_t flags, T grad, T param, T* moments) {
    const T mu = moments[0] = s.one_minus_b1 * grad + s.b1 * moments[0];
    const T nu = moments[1] = s.one_minus_b2 * (grad * grad) + s.b2 * moments[1];
    const T mu_hat = s.mu_weight * mu + s.grad_weight * grad;
    T direction = mu_hat / (root(s.nu_weight * nu + s.eps_root) + s.eps);
    if (flags & kDecay) direction += s.weight_decay * param;
    return s.step_size * direction;
  }
};

}  // namespace mta::ops
