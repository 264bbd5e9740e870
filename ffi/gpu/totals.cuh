// The kernel that folds the partial sums of blocks into a call's results.
#pragma once

#include "core/kernels.h"
#include "gpu/reduce.cuh"

namespace mta::gpu {

struct SegmentsHeader {
  Totals totals;
  uint32_t first_row;
  uint32_t threads;  // Fewer than kTotalThreads only if no segment has more blocks than that.
};

template <size_t Bytes>
struct Segments : SegmentsHeader {
  static constexpr size_t kCapacity = (Bytes - sizeof(SegmentsHeader)) / sizeof(Segment);

  Segment items[kCapacity];
};

constexpr size_t kOneSegmentBytes = sizeof(SegmentsHeader) + sizeof(Segment);
static_assert(sizeof(Segments<kSmallArgBytes>) <= kSmallArgBytes);
static_assert(sizeof(Segments<kLargeArgBytes>) <= kLargeArgBytes);

// One block per segment, row, and pair of sums.
template <class T, size_t Bytes>
__global__ void __launch_bounds__(kTotalThreads)
    total_kernel(const MTA_GRID_CONSTANT Segments<Bytes> argument) {
  const Segments<Bytes>& segments = in_place(argument);
  const Totals& totals = segments.totals;
  const Segment segment = segments.items[blockIdx.x];
  const uint64_t row = uint64_t{segments.first_row} + blockIdx.y;
  const T* partials = totals.partials_of<T>(segment, row);
  assume_global(partials);

  // An odd sum is paired with itself, which keeps a branch out of the loop.
  const int first = 2 * blockIdx.z, second = min(first + 1, totals.sums - 1);
  const Fold folds = static_cast<Fold>(static_cast<int>(totals.fold) >> first);
  double sums[2];
  const auto fold_partials = [&](Fold own) {
    sums[0] = neutral<double>(fold_of(own, 0)), sums[1] = neutral<double>(fold_of(own, 1));
#pragma unroll 8
    for (uint64_t i = threadIdx.x; i < segment.blocks; i += kTotalThreads) {
      sums[0] = combine<double>(fold_of(own, 0), sums[0], partials[i * totals.sums + first]);
      sums[1] = combine<double>(fold_of(own, 1), sums[1], partials[i * totals.sums + second]);
    }
    block_fold<kTotalThreads>(own, sums, segments.threads);
  };
  // With a constant, the usual case has no selects on its long chain of additions.
  if (totals.fold == Fold::kSum) {
    fold_partials(Fold::kSum);
  } else {
    fold_partials(folds);
  }
  if (threadIdx.x != 0) return;
  const T own[2] = {static_cast<T>(sums[0]), static_cast<T>(sums[1])};
  totals.write(segment, row, first, totals.take_root ? norm_from(own[0], own[1]) : own[0]);
  if (totals.written_sums > first + 1) totals.write(segment, row, second, own[1]);
}

template <size_t Bytes>
Kernels total_kernels() {
  return {reinterpret_cast<const void*>(total_kernel<float, Bytes>),
          reinterpret_cast<const void*>(total_kernel<double, Bytes>)};
}

// Null in a build without 32KB kernels.
Kernels large_total_kernels();

}  // namespace mta::gpu
