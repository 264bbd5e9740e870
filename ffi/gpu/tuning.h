#pragma once

#include "core/table.h"

namespace mta::gpu {

constexpr int kThreads = 256;
constexpr int kVector = 8;  // Elements that a thread holds of each array: 128 bits of a half type.
constexpr int kSweep = kThreads * kVector;  // Elements that a block covers in one go.
// Of a block of an op without sums. Registers are handed out by the block, so more threads fit.
constexpr int kPlainThreads = 128;
// Of a block of an op with sums. It takes several sweeps to its chunk, and adds up only once.
constexpr int kSummingThreads = 128;
constexpr int kNarrowThreads = 64;   // Of a block of a call whose leaves are mostly small.
constexpr int kTotalThreads = 1024;  // The most of a block that folds partial sums.

// In a tiled op that loads at most this much of each element, a thread takes two rows at once.
constexpr int kLightRowBytes = 8;

// A call that is mostly skipped gives a block up to this many sweeps, but keeps this many blocks.
constexpr int kMaxSweeps = 8;
constexpr int kMinSweepingBlocks = 2048;

// Blocks of an elementwise op that should fit on a multiprocessor. It caps a thread's registers.
// A positional op has narrow arrays and long arithmetic, so it needs more threads to hide latency.
template <class T, class Op>
MTA_INLINE constexpr int resident_blocks() {
  if (sizeof(T) == 8) return Op::kArrays <= 6 && !Op::kTiled ? 2 : 1;
  if (Op::kTiled) return Op::kArrays <= 8 ? 3 : 2;
  const int arrays = Op::kArrays - (Op::kPositional ? 4 : 0);
  return arrays <= 3 ? 4 : arrays <= 5 ? 3 : 2;
}

// The same for a reduction. Unasked, nvcc takes fewer registers, which is slower on small leaves.
template <class T>
MTA_INLINE constexpr int resident_reduction_blocks() {
  return sizeof(T) == 8 ? 2 : 4;
}

constexpr int kReductionSweeps = kReductionChunk / kSweep;

static_assert(kElementwiseChunk == kSweep);
static_assert(kReductionChunk % kSweep == 0);
static_assert(uint64_t{kMaxBlocksPerLaunch} * kThreads <= ~0u);

}  // namespace mta::gpu
