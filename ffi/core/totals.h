// The second level of a reduction: from the partial sums of blocks to a call's results.
#pragma once

#include "core/dtype.h"

namespace mta {

constexpr int kMaxSums = 16;

// How terms are combined. An op with several sums has a bit for each, which `fold_of` takes out.
enum class Fold : uint16_t { kSum, kMax };

MTA_INLINE constexpr Fold fold_of(Fold folds, int sum) {
  return static_cast<Fold>(static_cast<int>(folds) >> sum & 1);
}

template <class T>
MTA_INLINE T neutral(Fold fold) {
  return fold == Fold::kSum ? T{0} : -T{infinity()};
}

template <class T>
MTA_INLINE T combine(Fold fold, T a, T b) {
  return fold == Fold::kSum ? a + b : maximum(a, b);
}

// What the second sum of squares multiplies each element by: see ops/sum_squares.h.
template <class T>
MTA_INLINE constexpr T shrinkage() {
  return static_cast<T>(sizeof(T) == 4 ? 0x1p-96 : 0x1p-768);
}

template <class T>
MTA_INLINE T norm_from(T squares, T shrunk_squares) {
  return squares == infinity() ? root(shrunk_squares) * (1 / shrinkage<T>()) : root(squares);
}

// The blocks of a leaf, or of all leaves, and where their total goes.
struct Segment {
  static constexpr uint64_t kMaxBlocks = (1u << 30) - 1;

  void* result;
  uint32_t first_block;
  uint32_t blocks : 30;
  uint32_t dtype : kDTypeBits;
};

// What the segments of a call share. Partial sums lie by row, then by block, then by sum.
struct Totals {
  void* partials = nullptr;
  uint32_t blocks_per_row = 0;
  uint32_t results_per_row = 0;  // In a segment's buffer.
  uint8_t sums = 0;
  uint8_t written_sums = 0;
  Fold fold = Fold::kSum;
  bool take_root = false;  // The one result is `norm_from` of the two sums.

  template <class T>
  MTA_INLINE const T* partials_of(const Segment& segment, uint64_t row) const {
    return static_cast<const T*>(partials) + (row * blocks_per_row + segment.first_block) * sums;
  }

  template <class T>
  MTA_INLINE void write(const Segment& segment, uint64_t row, int sum, T value) const {
    const uint64_t at = row * results_per_row + sum;
    const auto dtype = static_cast<DType>(segment.dtype);
    if (dtype == DType::kF64) {
      static_cast<double*>(segment.result)[at] = value;
    } else if (dtype == DType::kF32) {
      static_cast<float*>(segment.result)[at] = value;
    } else {
      static_cast<uint16_t*>(segment.result)[at] =
          dtype == DType::kBF16 ? SoftwareBF16::encode(value) : SoftwareF16::encode(value);
    }
  }
};

}  // namespace mta
