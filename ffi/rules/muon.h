// Written by `make rules` from jax_mta/_optax/muon/passes.py. Do not edit.
// clang-format off
#pragma once

#include "core/step.h"

namespace mta::ops {

struct MuonRule {
  static constexpr int kMoments = 1;
  static constexpr int kRequiredMoments = 1;

  template <class T>
  struct Scalars {
    T beta, one_minus_beta, mu_weight, grad_weight;
  };

  template <class T>
  static MTA_INLINE T update(const Scalars<T>& s, [[maybe_unused]] uint32_t flags, T grad,
                             [[maybe_unused]] T param, T* moments) {
    const T old_mu = moments[0];
    const T v0 = (s.one_minus_beta * grad) + (s.beta * old_mu);
    moments[0] = v0;
    return (s.mu_weight * v0) + (s.grad_weight * grad);
  }
};

using Muon = Step<MuonRule>;
using MuonNorms = Step<MuonRule, /*Norms=*/true>;

}  // namespace mta::ops
