// Sums in a fixed order and with no atomics: the same inputs always give the same bits.
#pragma once

#include "gpu/tuning.h"
#include "gpu/vendor.h"

namespace mta::gpu {

template <class T>
MTA_DEVICE T group_sum(T value) {
  MTA_UNROLL
  for (int distance = kShuffleWidth / 2; distance > 0; distance /= 2) {
    value += shuffle_down(value, distance);
  }
  return value;
}

// Every thread of the block calls this, once per kernel. Thread 0 gets the sum.
template <int Threads, class T>
MTA_DEVICE T block_sum(T value) {
  constexpr int kGroups = Threads / kShuffleWidth;
  static_assert(kGroups <= kShuffleWidth);
  __shared__ T group_sums[kGroups];
  value = group_sum(value);
  if (threadIdx.x % kShuffleWidth == 0) group_sums[threadIdx.x / kShuffleWidth] = value;
  sync_block();
  return group_sum(threadIdx.x < kGroups ? group_sums[threadIdx.x] : T{0});
}

template <class T>
__global__ void __launch_bounds__(kTotalThreads)
    total_kernel(const T* partials, uint64_t count, T* total) {
  double sum = 0;
#pragma unroll 8
  for (uint64_t i = threadIdx.x; i < count; i += kTotalThreads) sum += partials[i];
  sum = block_sum<kTotalThreads>(sum);
  if (threadIdx.x == 0) *total = static_cast<T>(sum);
}

}  // namespace mta::gpu
