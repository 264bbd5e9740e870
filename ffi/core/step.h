// Makes an elementwise op from an optimizer's rule, and adds what all optimizers share.
//
// The rules are in ffi/rules. One has kMoments, kRequiredMoments, a Scalars<T> struct of T's, and
//   T update(scalars, flags, grad, param, moments)
// which advances the moments and returns the update.
#pragma once

#include "core/op.h"
#include "ops/sum_squares.h"

namespace mta {

// A step's arrays are the gradient, the parameter, then the moments. The gradient's output is the
// update.
constexpr int kGrad = 0;
constexpr int kParam = 1;
constexpr int kFirstMoment = 2;

// The flags below kInPlace are the rule's.
constexpr uint32_t kCoupledDecay = 1 << 5;

// With `Norms`, the update is measured and not applied: the sums are those of SumSquares for it,
// and then for the parameter.
template <class Rule, bool Norms = false>
struct Step : Elementwise {
  static constexpr int kArrays = kFirstMoment + Rule::kMoments;
  static constexpr uint32_t kRequiredArrays = ((1u << Rule::kRequiredMoments) - 1) << kFirstMoment;
  static constexpr uint32_t kWrittenArrays = (1u << kArrays) - (Norms ? 1u << kFirstMoment : 1);
  static constexpr int kSums = Norms ? 2 * ops::SumSquares::kSums : 0;
  static constexpr bool kMaySkip = true;
  static constexpr int kMomentSlots =
      Rule::kMoments ? Rule::kMoments : 1;  // C++ has no empty arrays.

  template <class T>
  struct Scalars {
    T grad_scale, skip, coupled_decay;
    T limit;                     // Of a finite gradient, so that its square does not overflow.
    T thresholds[kMomentSlots];  // For `round_at`.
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

  template <class BF16, class F16, class Codes, class T, int N>
  static MTA_INLINE void apply(const Scalars<T>& s, Codes codes, T (&tile)[kArrays + kSums][N]) {
    if (skips(s)) {
      MTA_UNROLL
      for (int i = 0; i < N; ++i) tile[kGrad][i] = 0;
    } else {
      advance(s, codes.flags(), tile);
      MTA_UNROLL
      for (int m = 0; m < Rule::kMoments; ++m) {
        const int array = kFirstMoment + m;
        round_at(s.thresholds[m], codes.dtype(output_slot(array)), tile[array]);
      }
    }
    if constexpr (Norms) {
      MTA_UNROLL
      for (int sum = 0; sum < kSums; ++sum) {
        const auto& of = tile[sum < 2 ? kGrad : kParam];
        MTA_UNROLL
        for (int i = 0; i < N; ++i)
          tile[kArrays + sum][i] = ops::SumSquares::term(sum % 2, 0, of[i]);
      }
    } else {
      // Rounded first, so that the new parameter has the bits that `param + update` would have.
      round_to<BF16, F16>(codes.dtype(output_slot(kGrad)), tile[kGrad]);
      MTA_UNROLL
      for (int i = 0; i < N; ++i) tile[kParam][i] += tile[kGrad][i];
    }
  }

 private:
  template <class T, int N>
  static MTA_INLINE void limit_spikes(T limit, T (&grads)[N]) {
    bool may_have_one = !MTA_ON_DEVICE;  // A host's loop is vectorized only without the branch.
    MTA_UNROLL
    for (const T grad : grads) may_have_one |= magnitude(grad) > limit;
    if (__builtin_expect(!may_have_one, true)) return;
    MTA_UNROLL
    for (T& grad : grads) {
      const T size = magnitude(grad), limited = grad < 0 ? -limit : limit;
      grad = (size > limit) & (size < infinity()) ? limited : grad;
    }
  }

  template <class T, int N>
  static MTA_INLINE void advance(const Scalars<T>& s, uint32_t flags,
                                 T (&tile)[kArrays + kSums][N]) {
    MTA_UNROLL
    for (int i = 0; i < N; ++i) tile[kGrad][i] *= s.grad_scale;
    if (flags & kCoupledDecay) {
      MTA_UNROLL
      for (int i = 0; i < N; ++i) tile[kGrad][i] += s.coupled_decay * tile[kParam][i];
    }
    limit_spikes(s.limit, tile[kGrad]);
    MTA_UNROLL
    for (int i = 0; i < N; ++i) {
      T moments[kMomentSlots];
      MTA_UNROLL
      for (int m = 0; m < Rule::kMoments; ++m) moments[m] = tile[kFirstMoment + m][i];
      tile[kGrad][i] = Rule::update(s.rule, flags, tile[kGrad][i], tile[kParam][i], moments);
      MTA_UNROLL
      for (int m = 0; m < Rule::kMoments; ++m) tile[kFirstMoment + m][i] = moments[m];
    }
  }
};

}  // namespace mta
