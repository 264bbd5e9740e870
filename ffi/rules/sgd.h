// Written by `make rules` from jax_mta/_optax/optimizers/sgd.py. Do not edit.
// clang-format off
#pragma once

#include "core/step.h"

namespace mta::ops {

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
  static MTA_INLINE T update(const Scalars<T>& s, [[maybe_unused]] uint32_t flags, T grad,
                             [[maybe_unused]] T param, T* moments) {
    const T old_trace = moments[0];
    const T v0 = s.grad_weight * grad;
    const T v1 = v0 + (s.momentum * old_trace);
    const T v2 = v0 + (s.momentum * (bool(flags & kNesterov) ? v1 : old_trace));
    moments[0] = bool(flags & kMomentum) ? v1 : old_trace;
    return s.step_size * (bool(flags & kMomentum) ? v2 : v0);
  }
};

using Sgd = Step<SgdRule>;
using SgdNorms = Step<SgdRule, /*Norms=*/true>;

}  // namespace mta::ops
