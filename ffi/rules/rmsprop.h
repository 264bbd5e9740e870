// Written by `make rules` from jax_mta/_optax/optimizers/rmsprop.py. Do not edit.
// clang-format off
#pragma once

#include "core/step.h"

namespace mta::ops {

struct RmspropRule {
  static constexpr int kMoments = 3;
  static constexpr int kRequiredMoments = 1;
  static constexpr uint32_t kMomentum = 1;
  static constexpr uint32_t kNesterov = 2;
  static constexpr uint32_t kCentered = 4;

  template <class T>
  struct Scalars {
    T step_size, decay, one_minus_decay, moment_weight, eps_inside, eps_outside, momentum;
  };

  template <class T>
  static MTA_INLINE T update(const Scalars<T>& s, [[maybe_unused]] uint32_t flags, T grad,
                             [[maybe_unused]] T param, T* moments) {
    const T old_nu = moments[0];
    const T old_mu = moments[1];
    const T old_trace = moments[2];
    const T v0 = (s.one_minus_decay * (grad * grad)) + (s.decay * old_nu);
    const T v1 = s.moment_weight * v0;
    const T v2 = (s.one_minus_decay * grad) + (s.decay * old_mu);
    const T v3 = s.moment_weight * v2;
    const T v4 = v1 - (v3 * v3);
    const T v5 = (v4 < T(0.0)) ? T(0.0) : v4;
    const T v6 = s.step_size * (grad / (root((bool(flags & kCentered) ? v5 : v1) + s.eps_inside) + s.eps_outside));
    const T v7 = v6 + (s.momentum * old_trace);
    const T v8 = v6 + (s.momentum * (bool(flags & kNesterov) ? v7 : old_trace));
    moments[0] = v0;
    moments[1] = bool(flags & kCentered) ? v2 : old_mu;
    moments[2] = bool(flags & kMomentum) ? v7 : old_trace;
    return bool(flags & kMomentum) ? v8 : v6;
  }
};

using Rmsprop = Step<RmspropRule>;

}  // namespace mta::ops
