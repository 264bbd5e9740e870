#pragma once

#include "core/planner.h"

namespace mta::gpu {

constexpr int kThreads = 256;
constexpr int kVector = 8;  // Elements that a thread holds of each array: 128 bits of a half type.
constexpr int kSweep = kThreads * kVector;  // Elements that a block covers in one go.
constexpr int kTotalThreads = 1024;         // The one block that adds a reduction's partial sums.

// Blocks of a step that should fit on a multiprocessor. It caps the registers of a thread.
template <class T>
constexpr int kResidentBlocks = sizeof(T) == 4 ? 3 : 2;

static_assert(kStepChunk == kSweep);
static_assert(kReductionChunk % kSweep == 0);
static_assert(uint64_t{kMaxBlocksPerLaunch} * kThreads <= UINT32_MAX);

}  // namespace mta::gpu
