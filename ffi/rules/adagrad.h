// Written by `make rules` from jax_mta/_optax/optimizers/adagrad.py. Do not edit.
// clang-format off
#pragma once

#include "core/step.h"

namespace mta::ops {

struct AdagradRule {
  static constexpr int kMoments = 1;
  static constexpr int kRequiredMoments = 1;

  template <class T>
  struct Scalars {
    T step_size, eps;
  };

  template <class T>
  static MTA_INLINE T update(const Scalars<T>& s, [[maybe_unused]] uint32_t flags, T grad,
                             [[maybe_unused]] T param, T* moments) {
    const T old_sum_of_squares = moments[0];
    const T v0 = (grad * grad) + old_sum_of_squares;
    const T v1 = 1 / root((v0 + s.eps));
    moments[0] = v0;
    return s.step_size * (((v0 > T(0.0)) ? v1 : T(0.0)) * grad);
  }
};

using Adagrad = Step<AdagradRule>;

}  // namespace mta::ops
