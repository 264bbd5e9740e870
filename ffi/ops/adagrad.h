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
  static MTA_INLINE T update(const Scalars<T>& s, uint32_t, T grad, T, T* moments) {
    const T sum = moments[0] += grad * grad;
    const T scale = 1 / root(sum + s.eps);
    return s.step_size * ((sum > 0 ? scale : 0) * grad);
  }
};

using Adagrad = Step<AdagradRule>;

}  // namespace mta::ops
