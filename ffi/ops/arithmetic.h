#pragma once

#include "core/op.h"
#include "rules/foreach.h"

namespace mta::ops {

// The list operations of a few instructions, on x, y and z. The flags hold the operation's code,
// and say which operands are scalars.
struct Arithmetic : Elementwise, ArithmeticTable {
  static constexpr int kArrays = 3;
  static constexpr uint32_t kRequiredArrays = 1, kWrittenArrays = 1;

  template <class T>
  struct Scalars {
    T y, z, alpha;
  };

  static constexpr int kUsualCount = 7;
  static MTA_INLINE constexpr Usual usual(int index) {
    constexpr uint32_t kX = 0b11, kXY = 0b111;
    constexpr Usual kLeaves[kUsualCount] = {{kX, kCopy},
                                            {kXY, kAdd},
                                            {kXY, kSub},
                                            {kXY, kMul},
                                            {kXY, kDiv},
                                            {kX, kMul | kScalarY},
                                            {kXY, kLerp | kScalarZ}};
    return kLeaves[index];
  }

  static MTA_INLINE bool reads_inputs(uint32_t flags) { return reads(flags & kCodeMask); }

  template <class BF16, class F16, class Codes, class T, int N>
  static MTA_INLINE void apply(const Scalars<T>& s, Codes codes, T (&tile)[kArrays][N]) {
    const uint32_t flags = codes.flags();
    if (flags & kScalarY) fill(tile[1], s.y);
    if (flags & kScalarZ) fill(tile[2], s.z);
    evaluate<N>(flags & kCodeMask, tile[0], tile[1], tile[2], s.alpha);
  }
};

}  // namespace mta::ops
