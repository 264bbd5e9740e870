#pragma once

#include "core/op.h"

namespace mta::ops {

struct Sgd {
  static constexpr Kind kKind = Kind::kStep;
  static constexpr int kMoments = 1;
  static constexpr int kRequiredMoments = 0;
  static constexpr uint32_t kMomentum = 1;
  static constexpr uint32_t kNesterov = 2;

  template <class T>
  struct Scalars {
    T grad_scale, step_size, momentum;
  };

  template <class T>
  static MTA_INLINE T update(const Scalars<T>& s, uint32_t flags, T grad, T, T* moments) {
    const T trace = moments[0] = grad + s.momentum * moments[0];
    T direction = flags & kMomentum ? trace : grad;
    if (flags & kNesterov) direction = grad + s.momentum * trace;
    return s.step_size * direction;
  }
};

}  // namespace mta::ops
