// Folds in a fixed order and with no atomics: the same inputs always give the same bits.
#pragma once

#include "gpu/tuning.h"
#include "gpu/vendor.h"

namespace mta::gpu {

template <class T>
MTA_DEVICE T group_fold(Fold fold, T value) {
  MTA_UNROLL
  for (int distance = kShuffleWidth / 2; distance > 0; distance /= 2) {
    value = combine(fold, value, shuffle_down(value, distance));
  }
  return value;
}

// Every thread of the block calls this, once per kernel. Thread 0 gets the results.
template <int MaxThreads, class T, int Sums>
MTA_DEVICE void block_fold(Fold folds, T (&sums)[Sums], uint32_t threads = MaxThreads) {
  constexpr int kGroups = MaxThreads / kShuffleWidth;
  static_assert(kGroups <= kShuffleWidth);
  __shared__ T of_groups[Sums][kGroups];
  MTA_UNROLL
  for (int s = 0; s < Sums; ++s) {
    const T value = group_fold(fold_of(folds, s), sums[s]);
    if (threadIdx.x % kShuffleWidth == 0) of_groups[s][threadIdx.x / kShuffleWidth] = value;
  }
  sync_block();
  if (threadIdx.x >= kShuffleWidth) return;
  const bool has_group = threadIdx.x < threads / kShuffleWidth;
  MTA_UNROLL
  for (int s = 0; s < Sums; ++s) {
    const Fold fold = fold_of(folds, s);
    sums[s] = group_fold(fold, has_group ? of_groups[s][threadIdx.x] : neutral<T>(fold));
  }
}

}  // namespace mta::gpu
