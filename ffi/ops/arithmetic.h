#pragma once

#include "core/op.h"

namespace mta::ops {

// The list operations of a few instructions, on x, y and z. The flags hold the code, as in
// jax_mta/_foreach/table.py, and say which operands are scalars.
struct Arithmetic : Elementwise {
  static constexpr int kArrays = 3;
  static constexpr uint32_t kRequiredArrays = 1, kWrittenArrays = 1;
  enum Code { kCopy, kZero, kAdd, kSub, kMul, kDiv, kMaximum, kMinimum, kAddcmul, kAddcdiv, kLerp };
  static constexpr uint32_t kCodeMask = 15, kScalarZ = 16, kScalarY = 32;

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

  static MTA_INLINE bool reads_inputs(uint32_t flags) { return (flags & kCodeMask) != kZero; }

  template <class BF16, class F16, class T, int N>
  static MTA_INLINE void apply(const Scalars<T>& s, uint32_t flags, DType, T (&tile)[kArrays][N]) {
    auto &x = tile[0], &y = tile[1], &z = tile[2];
#define MTA_EACH(statement) \
  MTA_UNROLL                \
  for (int i = 0; i < N; ++i) statement
    if (flags & kScalarY) MTA_EACH(y[i] = s.y);
    if (flags & kScalarZ) MTA_EACH(z[i] = s.z);
    // clang-format off
    switch (flags & kCodeMask) {
      case kAdd:     MTA_EACH(x[i] += s.alpha * y[i]); break;
      case kSub:     MTA_EACH(x[i] -= s.alpha * y[i]); break;
      case kMul:     MTA_EACH(x[i] *= y[i]); break;
      case kDiv:     MTA_EACH(x[i] /= y[i]); break;
      case kMaximum: MTA_EACH(x[i] = maximum(x[i], y[i])); break;
      case kMinimum: MTA_EACH(x[i] = -maximum(-x[i], -y[i])); break;
      case kAddcmul: MTA_EACH(x[i] += s.alpha * (y[i] * z[i])); break;
      case kAddcdiv: MTA_EACH(x[i] += s.alpha * (y[i] / z[i])); break;
      case kLerp:    MTA_EACH(x[i] += z[i] * (y[i] - x[i])); break;
      default:       break;  // x is what was read, or zero.
    }
      // clang-format on
#undef MTA_EACH
  }
};

}  // namespace mta::ops
