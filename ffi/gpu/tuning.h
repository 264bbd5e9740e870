#pragma once

#include "core/table.h"

namespace mta::gpu {

constexpr int kThreads = 256;
constexpr int kVector = 8;  // Elements that a thread holds of each array: 128 bits of a half type.
constexpr int kSweep = kThreads * kVector;  // Elements that a block covers in one go.
// Of a block of an op without tiles. Registers are handed out by the block, so more threads fit.
// If the op has sums, the block takes several sweeps to its chunk, and adds up only once.
constexpr int kPlainThreads = 128;
constexpr int kNarrowThreads = 64;   // Of a block of a call whose leaves are mostly small.
constexpr int kTotalThreads = 1024;  // The most of a block that folds partial sums.

// A tiled op that loads one array has too few bytes under way, so it prefetches this many turns.
constexpr int kTurnsAhead = 3;

// What a block keeps of its rows lies in shared memory, if it is no more than this.
constexpr int kMaxSharedRowBytes = 32768;

// A call that is mostly skipped gives a block up to this many sweeps, but keeps this many blocks.
constexpr int kMaxSweeps = 8;
constexpr int kMinSweepingBlocks = 2048;

template <class Op>
constexpr int kMostThreads = Op::kTiled ? kThreads : kPlainThreads;

// Threads of an elementwise op that should fit on a multiprocessor. It caps their registers.
// A positional op has narrow arrays and long arithmetic, so it needs more threads to hide latency.
template <class T, class Op>
MTA_INLINE constexpr int resident_threads() {
  if (sizeof(T) == 8) return Op::kArrays <= 6 && !Op::kTiled ? 512 : 256;
  if (Op::kTiled) return Op::kArrays <= 4 ? 768 : 512;
  const int arrays = Op::kArrays - (Op::kPositional ? 4 : 0);
  if (Op::kSums > 2 && (arrays == 4 || arrays == 5)) return 640;
  return arrays <= 3 ? 1024 : arrays == 4 ? 896 : arrays == 5 ? 768 : 512;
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
