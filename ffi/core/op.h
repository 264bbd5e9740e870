// The two kinds of op, and what the engine knows about one.
//
// A step op has kMoments, kRequiredMoments, a Scalars<T> struct of T's, and
//   T update(scalars, flags, grad, param, moments)
// which advances the moments and returns the update. A reduction op has
//   T term(x)
// and the engine adds up the terms.
#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace mta {

enum class Kind { kStep, kReduction };

// A step's arrays are the gradient, the parameter, then the moments. Each has an input slot and an
// output slot. The gradient's output is the update.
constexpr int kGrad = 0;
constexpr int kParam = 1;
constexpr int kFirstMoment = 2;
constexpr int kMaxArrays = 6;
constexpr int kMaxSlots = 2 * kMaxArrays;

MTA_INLINE constexpr int input_slot(int array) { return 2 * array; }
MTA_INLINE constexpr int output_slot(int array) { return 2 * array + 1; }

// Elements in one block of work. Sums are taken chunk by chunk, so the reduction chunk decides the
// last bits of a norm.
constexpr int kStepChunk = 2048;
constexpr int kReductionChunk = 8192;

template <class Op>
constexpr int kArraysOf = kFirstMoment + Op::kMoments;

struct OpSpec {
  const char* name;
  Kind kind;
  int chunk;
  int arrays;
  int scalars;
  uint32_t required_slots;
};

template <class Op>
constexpr OpSpec spec_of(const char* name) {
  uint32_t required = 1u << input_slot(kGrad);
  if constexpr (Op::kKind == Kind::kStep) {
    static_assert(kArraysOf<Op> <= kMaxArrays);
    for (int i = 0; i < Op::kRequiredMoments; ++i) required |= 1u << input_slot(kFirstMoment + i);
    constexpr int scalars = sizeof(typename Op::template Scalars<float>) / sizeof(float);
    return {name, Kind::kStep, kStepChunk, kArraysOf<Op>, scalars, required};
  } else {
    return {name, Kind::kReduction, kReductionChunk, 1, 0, required};
  }
}

// Turns N elements of a step's inputs into its outputs, in place. The update is rounded to its own
// dtype before it is added, so the new parameter has the bits that `param + update` would have.
template <class Op, class BF16, class F16, class Scalars, class T, int Arrays, int N>
MTA_INLINE void step_tile(const Scalars& scalars, uint32_t flags, DType update_dtype,
                          T (&tile)[Arrays][N]) {
  MTA_UNROLL
  for (int i = 0; i < N; ++i) {
    T moments[Op::kMoments];
    MTA_UNROLL
    for (int m = 0; m < Op::kMoments; ++m) moments[m] = tile[kFirstMoment + m][i];
    const T grad = tile[kGrad][i] * scalars.grad_scale;
    tile[kGrad][i] = Op::update(scalars, flags, grad, tile[kParam][i], moments);
    MTA_UNROLL
    for (int m = 0; m < Op::kMoments; ++m) tile[kFirstMoment + m][i] = moments[m];
  }
  round_to<BF16, F16>(update_dtype, tile[kGrad]);
  MTA_UNROLL
  for (int i = 0; i < N; ++i) tile[kParam][i] += tile[kGrad][i];
}

}  // namespace mta
