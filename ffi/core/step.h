// Makes an elementwise op from an optimizer's rule, and adds what all optimizers share.
//
// The rules are in ffi/rules. One has kMoments, kRequiredMoments, a Scalars<T> struct of T's, and
//   T update(scalars, flags, grad, param, moments)
// which advances the moments and returns the update.
#pragma once

#include "core/op.h"

namespace mta {

// A step's arrays are the gradient, the parameter, then the moments. The gradient's output is the
// update.
constexpr int kGrad = 0;
constexpr int kParam = 1;
constexpr int kFirstMoment = 2;

// The flags below kInPlace are the rule's.
constexpr uint32_t kCoupledDecay = 1 << 5;

// With `Norms`, the update is measured and not applied: the sums are its squared norm and the
// parameter's.
template <class Rule, bool Norms = false>
struct Step : Elementwise {
  static constexpr int kArrays = kFirstMoment + Rule::kMoments;
  static constexpr uint32_t kRequiredArrays = ((1u << Rule::kRequiredMoments) - 1) << kFirstMoment;
  static constexpr uint32_t kWrittenArrays = (1u << kArrays) - (Norms ? 1u << kFirstMoment : 1);
  static constexpr int kSums = Norms ? 2 : 0;
  static constexpr bool kMaySkip = true;

  template <class T>
  struct Scalars {
    T grad_scale, skip, coupled_decay;
    typename Rule::template Scalars<T> rule;
  };

  // Steps that write no update: the plainest, and one with all moments and the rule's first flag.
  static constexpr int kUsualCount = Norms ? 0 : 2;
  static MTA_INLINE constexpr Usual usual(int index) {
    const int arrays = kFirstMoment + (index ? Rule::kMoments : Rule::kRequiredMoments);
    return {((1u << 2 * arrays) - 1) & ~(1u << output_slot(kGrad)), uint32_t(index)};
  }

  template <class T>
  static MTA_INLINE bool skips(const Scalars<T>& s) {
    return s.skip != 0;
  }

  template <class BF16, class F16, class T, int N>
  static MTA_INLINE void apply(const Scalars<T>& s, uint32_t flags, DType update_dtype,
                               T (&tile)[kArrays + kSums][N]) {
    if (skips(s)) {
      MTA_UNROLL
      for (int i = 0; i < N; ++i) tile[kGrad][i] = 0;
    } else {
      advance(s, flags, tile);
    }
    if constexpr (Norms) {
      MTA_UNROLL
      for (int i = 0; i < N; ++i) {
        tile[kArrays][i] = tile[kGrad][i] * tile[kGrad][i];
        tile[kArrays + 1][i] = tile[kParam][i] * tile[kParam][i];
      }
    } else {
      // Rounded first, so that the new parameter has the bits that `param + update` would have.
      round_to<BF16, F16>(update_dtype, tile[kGrad]);
      MTA_UNROLL
      for (int i = 0; i < N; ++i) tile[kParam][i] += tile[kGrad][i];
    }
  }

 private:
  template <class T, int N>
  static MTA_INLINE void advance(const Scalars<T>& s, uint32_t flags,
                                 T (&tile)[kArrays + kSums][N]) {
    MTA_UNROLL
    for (int i = 0; i < N; ++i) tile[kGrad][i] *= s.grad_scale;
    if (flags & kCoupledDecay) {
      MTA_UNROLL
      for (int i = 0; i < N; ++i) tile[kGrad][i] += s.coupled_decay * tile[kParam][i];
    }
    MTA_UNROLL
    for (int i = 0; i < N; ++i) {
      T moments[Rule::kMoments ? Rule::kMoments : 1];  // C++ has no empty arrays.
      MTA_UNROLL
      for (int m = 0; m < Rule::kMoments; ++m) moments[m] = tile[kFirstMoment + m][i];
      tile[kGrad][i] = Rule::update(s.rule, flags, tile[kGrad][i], tile[kParam][i], moments);
      MTA_UNROLL
      for (int m = 0; m < Rule::kMoments; ++m) tile[kFirstMoment + m][i] = moments[m];
    }
  }
};

}  // namespace mta
