#pragma once

#include "core/step.h"

namespace mta::ops {

// Adam, AdamW, their Nesterov forms, and LAMB's second pass. Bias correction and Nesterov's
// look-ahead are in the weights, which jax_mta/_optax/optimizers/adam.py computes.
struct AdamRule {
  static constexpr int kMoments = 2;
  static constexpr int kRequiredMoments = 2;
  static constexpr uint32_t kDecay = 1;
  static constexpr uint32_t kAdvanced = 2;  // A first pass has already advanced the moments.

  template <class T>
  struct Scalars {
    T step_size, b1, one_minus_b1, b2, one_minus_b2, eps, eps_root;
    T mu_weight, grad_weight, nu_weight, weight_decay;
  };

  template <class T>
  static MTA_INLINE void advance(const Scalars<T>& s, T grad, T* moments) {
    moments[0] = s.one_minus_b1 * grad + s.b1 * moments[0];
    moments[1] = s.one_minus_b2 * (grad * grad) + s.b2 * moments[1];
  }

  template <class T>
  static MTA_INLINE T step(const Scalars<T>& s, uint32_t flags, T param, T mu_hat, T nu_hat) {
    T direction = mu_hat / (root(nu_hat + s.eps_root) + s.eps);
    if (flags & kDecay) direction += s.weight_decay * param;
    return s.step_size * direction;
  }

  template <class T>
  static MTA_INLINE T update(const Scalars<T>& s, uint32_t flags, T grad, T param, T* moments) {
    if (!(flags & kAdvanced)) advance(s, grad, moments);
    const T mu_hat = s.mu_weight * moments[0] + s.grad_weight * grad;
    return step(s, flags, param, mu_hat, s.nu_weight * moments[1]);
  }
};

using Adam = Step<AdamRule>;

}  // namespace mta::ops
