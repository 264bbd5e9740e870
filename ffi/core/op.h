// The two kinds of op, and what the engine knows about one.
//
// An elementwise op has kArrays, kRequiredArrays and kWrittenArrays (a bit for each), a Scalars<T>
// struct of T's, and
//   void apply<BF16, F16>(scalars, codes, tile)
// which turns a tile of each input into that of its output, and puts the terms of its sums after
// them. `codes` has the leaf's `flags()`, and the `dtype(slot)` of each array.
// core/step.h makes an op from an optimizer's rule, and core/generated.h from generated code.
// A positional op has `apply<BF16, F16>(scalars, span, tile)` instead. Its tile holds adjacent
// elements, and `span` has the `index(i)` of each, and `scale_block_max(values)`.
// A tiled op is positional, and has the `Access` of each slot: see core/tiles.h.
// An op that can be skipped has `skips(scalars)`. A skipped leaf that is kInPlace is not touched.
// A reduction op has kSums, kFold, kRoot, and
//   T term(sum, flags, x)
// The engine folds the terms of each sum.
#pragma once

#include "core/dtype.h"
#include "core/totals.h"

namespace mta {

enum class Kind { kElementwise, kReduction };

// Each array of a leaf has an input slot and an output slot. An absent input reads as zeros.
constexpr int kMaxArrays = 12;
constexpr int kMaxSlots = 2 * kMaxArrays;
constexpr int kMaxCodedArrays = 6;  // Of an op that reads its dtypes from the launch table.

MTA_INLINE constexpr int input_slot(int array) { return 2 * array; }
MTA_INLINE constexpr int output_slot(int array) { return 2 * array + 1; }

// Elements in one block of work. Sums are taken chunk by chunk, so these decide the last bits of a
// norm.
constexpr int kElementwiseChunk = 2048;
constexpr int kReductionChunk = 8192;

// A flag of the ops that can be skipped: each of the leaf's outputs is in its input's buffer, so
// skipping leaves nothing to write. A block then looks at the scalars before it loads its arrays.
// That takes a little time, so only calls that are mostly skipped have the flag.
constexpr uint32_t kInPlace = 1 << 4;

// A kind of leaf that is common enough to get a loop of its own on the host: see cpu/stream.h.
struct Usual {
  uint32_t slots, flags;
};

struct Elementwise {
  static constexpr Kind kKind = Kind::kElementwise;
  static constexpr int kSums = 0;
  static constexpr Fold kFold = Fold::kSum;
  static constexpr bool kPositional = false;
  static constexpr bool kTiled = false;
  static constexpr bool kHasNext = false;
  static constexpr int kUsualCount = 0;
  static constexpr bool kMaySkip = false;

  template <class Scalars>
  static MTA_INLINE bool skips(const Scalars&) {
    return false;
  }

  static MTA_INLINE bool reads_inputs(uint32_t /*flags*/) { return true; }

  // Calls `run(op, codes)` with the op that a leaf takes, and with what is known of its arrays.
  template <class Op, class T, class Chunk, class Run>
  static MTA_INLINE void dispatch(const Chunk& chunk, Run run) {
    if constexpr (Op::kMaySkip) {
      using Scalars = typename Op::template Scalars<T>;
      if (chunk.codes.flags() & kInPlace && Op::skips(*chunk.template scalars<Scalars>())) return;
    }
    run(Op{}, chunk.codes);
  }
};

struct Reduction {
  static constexpr Kind kKind = Kind::kReduction;
  static constexpr int kSums = 1;
  static constexpr Fold kFold = Fold::kSum;
  static constexpr bool kRoot = false;  // Whether a leaf's own result is `norm_from` of its sums.
};

struct OpSpec {
  const char* name;
  Kind kind;
  int chunk;
  int arrays;
  int scalars;
  uint32_t required_arrays;
  uint32_t written_arrays;
  int sums;
  Fold fold = Fold::kSum;
  bool root = false;
  bool tiled = false;
  bool generated = false;  // Its code knows each leaf's dtypes, which need not be floats.
};

#if !defined(MTA_GENERATED)
template <class Op>
constexpr OpSpec spec_of(const char* name) {
  static_assert(Op::kSums <= kMaxSums);
  if constexpr (Op::kKind == Kind::kElementwise) {
    static_assert(Op::kArrays <= kMaxCodedArrays);
    constexpr int scalars = sizeof(typename Op::template Scalars<float>) / sizeof(float);
    return {name,    Op::kKind,           kElementwiseChunk,  Op::kArrays,
            scalars, Op::kRequiredArrays, Op::kWrittenArrays, Op::kSums};
  } else {
    return {name, Op::kKind, kReductionChunk, 1, 0, 1, 0, Op::kSums, Op::kFold, Op::kRoot};
  }
}
#endif

}  // namespace mta
