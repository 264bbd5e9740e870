// Storage types as run-time codes, and the conversions of the 16-bit ones.
#pragma once

#include "core/portable.h"

namespace mta {

// The codes are part of the call format: see DTYPE_CODES in jax_mta/_base/dtypes.py.
// Only generated ops take the last four: integers and booleans, and a byte that a block of
// elements shares.
enum class DType : uint8_t {
  kF32,
  kBF16,
  kF16,
  kF64,
  kBits8,
  kBits16,
  kBits32,
  kBytePerScaleBlock
};
// The block of an 8-bit moment. The engine spells it out, to tell it from a block of threads.
constexpr int kScaleBlock = 32;
constexpr int kDTypeBits = 2;  // Of a float's code.
constexpr int kFloatDTypes = 4;

// One nibble per code: a shift is cheaper on a GPU than comparisons.
MTA_INLINE constexpr int byte_width(DType dtype) {
  return (0x14218224 >> (4 * static_cast<int>(dtype))) & 0xf;
}

// The codecs round to nearest even and have no branches, so that host loops vectorize. Bits travel
// in the low half of a word.
struct SoftwareBF16 {
  static MTA_INLINE float decode(uint32_t bits) { return bit_cast<float>(bits << 16); }

  static MTA_INLINE uint32_t encode(float value) {
    const uint32_t bits = bit_cast<uint32_t>(value);
    const uint32_t rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    return value != value ? 0x7fc0 : rounded;
  }
};

struct SoftwareF16 {
  static constexpr uint32_t kBiasGap = (127 - 15) << 23;
  static constexpr uint32_t kInfinity = 0x7c00;

  static MTA_INLINE float decode(uint32_t bits) {
    const int32_t magnitude = bits & 0x7fff;
    const uint32_t subnormal = bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
    const uint32_t rebias = magnitude >= int32_t{kInfinity} ? 2 * kBiasGap : kBiasGap;
    const uint32_t wide = magnitude < 0x400 ? subnormal : (magnitude << 13) + rebias;
    return bit_cast<float>(wide | ((bits & 0x8000) << 16));
  }

  static MTA_INLINE uint32_t encode(float value) {
    const uint32_t bits = bit_cast<uint32_t>(value);
    const uint32_t magnitude = bits & 0x7fffffff;
    // Floats just above 0.5 are 2^-24 apart, like f16 subnormals, so the addition rounds for us.
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - 0x3f000000;
    const uint32_t normal = (magnitude - kBiasGap + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    uint32_t narrow = normal < kInfinity ? normal : kInfinity;
    narrow = magnitude < kBiasGap + (1 << 23) ? subnormal : narrow;
    narrow = magnitude > 0x7f800000 ? 0x7e00 : narrow;
    return narrow | ((bits >> 16) & 0x8000);
  }
};

// Gives each value what it would read back as after a store in `dtype`.
template <class BF16, class F16, class T, int N>
MTA_INLINE void round_to(DType dtype, T (&values)[N]) {
  if (dtype == DType::kBF16) {
    MTA_UNROLL
    for (int i = 0; i < N; ++i) values[i] = BF16::decode(BF16::encode(values[i]));
  } else if (dtype == DType::kF16) {
    MTA_UNROLL
    for (int i = 0; i < N; ++i) values[i] = F16::decode(F16::encode(values[i]));
  } else if (dtype == DType::kF32) {
    MTA_UNROLL
    for (int i = 0; i < N; ++i) values[i] = static_cast<float>(values[i]);
  }
}

// Rounds values that are to be stored in a half type: away from zero if the dropped bits and the
// `threshold`, which is below 2^16, carry. A negative one leaves them to be rounded to the nearest.
// The twin of `round_at` in jax_mta/_optax/formats/rounding.py.
template <class T, int N>
MTA_INLINE void round_at(T threshold, DType dtype, T (&values)[N]) {
  const bool is_on = threshold >= 0;
  // A host's loop is vectorized only if it has no branch on a scalar.
  if (byte_width(dtype) != 2 || (MTA_ON_DEVICE && !is_on)) return;
  const int unused = dtype == DType::kBF16 ? 0 : 3;
  const uint32_t added = is_on ? static_cast<int32_t>(threshold) >> unused : 0;
  const uint32_t kept = is_on ? ~(0xffffu >> unused) : ~0u;
  MTA_UNROLL
  for (int i = 0; i < N; ++i) {
    const float value = values[i];
    values[i] = value != value ? value : bit_cast<float>((bits_of(value) + added) & kept);
  }
}

}  // namespace mta
