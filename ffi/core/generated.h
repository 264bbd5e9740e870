// What the functors of jax_mta/_ir/source.py are made of.
#pragma once

#include "core/tiles.h"

namespace mta {

// Stands in for Codes where the code knows its arrays. `Slots` has a bit for each slot in use.
// `AllHalf` is of all the leaf's arrays, as they decide where its vectors start.
template <uint64_t Slots, bool AllHalf, DType... DTypes>
struct FixedCodes {
  static constexpr bool kKnowsSlots = true;

  MTA_INLINE constexpr bool may_use(int slot) const { return Slots >> slot & 1; }
  MTA_INLINE constexpr DType dtype(int slot) const {
    int at = 0;
    DType found{};
    ((found = at++ == slot ? DTypes : found), ...);
    return found;
  }
  MTA_INLINE constexpr bool all_half() const { return AllHalf; }
  MTA_INLINE constexpr uint32_t flags() const { return 0; }
};

// What the variants of one generated op have in common. Each adds its `Codes` and its `apply`.
template <int Arrays, int ScalarCount, int Sums, Fold OfSums>
struct Generated : Elementwise {
  static constexpr int kArrays = Arrays;
  static constexpr int kSums = Sums;
  static constexpr Fold kFold = OfSums;
  static constexpr uint32_t kWrittenArrays = ~0u;

  template <class T>
  struct Scalars {
    T at[ScalarCount];
  };
};

// The expression of a leaf is one of the next three. `run` takes a functor and its codes.
template <class Functor>
struct Always {
  template <class T, class Run>
  static MTA_INLINE void choose(const Chunk&, Run run) {
    run(Functor{}, typename Functor::Codes{});
  }
};

// For a leaf that stays as it is.
struct Never {
  template <class T, class Run>
  static MTA_INLINE void choose(const Chunk&, Run) {}
};

// A scalar is the same for all elements, so each side moves only the arrays that it needs.
template <class Base, int Scalar, class Then, class Else>
struct Branch {
  template <class T, class Run>
  static MTA_INLINE void choose(const Chunk& chunk, Run run) {
    if (chunk.scalars<typename Base::template Scalars<T>>()->at[Scalar] != 0) {
      Then::template choose<T>(chunk, run);
    } else {
      Else::template choose<T>(chunk, run);
    }
  }
};

// Several expressions in one kernel. A leaf's flags are the number of its own.
template <class Base, bool Positional, bool Tiled, class... Expressions>
struct Combo : Base {
  static constexpr bool kPositional = Positional, kTiled = Tiled;

  template <class, class T, class Run>
  static MTA_INLINE void dispatch(const Chunk& chunk, Run run) {
    uint32_t number = 0;
    (void)((chunk.codes.flags() == number++ &&
            (Expressions::template choose<T>(chunk, run), true)) ||
           ...);
  }
};

// A boolean that waits in an array for a later loop. GCC vectorizes no loop that reads a bool.
#if MTA_ON_DEVICE
using CarriedBool = bool;
#else
using CarriedBool = int32_t;
#endif

// From an element's index in a shard to that in the whole leaf. `halves` hold the words that
// jax_mta/_launch/positions.py describes.
template <int Words, class T>
MTA_INLINE uint32_t position(const T* halves, uint32_t index) {
  const auto word = [&](int at) {
    return static_cast<uint32_t>(static_cast<int32_t>(halves[2 * at])) << 16 |
           static_cast<int32_t>(halves[2 * at + 1]);
  };
  MTA_UNROLL
  for (int at = 1; at < Words; at += 2) index += index / word(at) * word(at + 1);
  return Words ? index + word(0) : index;
}

// The rest gives XLA's results where C's differ, or are undefined.

template <class Codec>
MTA_INLINE float rounded(float value) {
  return Codec::decode(Codec::encode(value));
}

// Codecs for a value that has been rounded already. They keep the sign and the payload of a NaN.
struct ExactBF16 : SoftwareBF16 {
  static MTA_INLINE uint32_t encode(float value) { return bits_of(value) >> 16; }
};

struct ExactF16 : SoftwareF16 {
  static MTA_INLINE uint32_t encode(float value) {
    const uint32_t bits = bits_of(value), nan = (bits >> 16 & 0x8000) | (bits >> 13 & 0x7fff);
    return value != value ? nan : SoftwareF16::encode(value);
  }
};

template <class Integer, class T>
MTA_INLINE Integer saturated(T value, Integer least, Integer most) {
  if (value >= static_cast<T>(most)) return most;
  if (value <= static_cast<T>(least)) return least;
  return value == value ? static_cast<Integer>(value) : 0;
}

// Of an 8-bit or 16-bit integer. NVIDIA's compiler would move later work back into the narrow type,
// for which a GPU has no instructions. The empty statement hides where the value came from.
MTA_INLINE int32_t widened(int32_t x) {
#if defined(__CUDA_ARCH__)
  asm("" : "+r"(x));
#endif
  return x;
}

template <class Integer>
MTA_INLINE uint32_t unsigned_bits(Integer x) {
  return static_cast<uint32_t>(x) & ~0u >> (32 - 8 * sizeof(x));
}

template <class Integer>
MTA_INLINE uint32_t shift_left(Integer x, Integer by) {
  return unsigned_bits(by) < 32 ? unsigned_bits(x) << by : 0;
}

template <class Integer>
MTA_INLINE uint32_t shift_right_logical(Integer x, Integer by) {
  return unsigned_bits(by) < 32 ? unsigned_bits(x) >> by : 0;
}

template <class Integer>
MTA_INLINE int32_t shift_right_arithmetic(Integer x, Integer by) {
  constexpr int kUnused = 32 - 8 * sizeof(x);
  const int32_t extended = static_cast<int32_t>(unsigned_bits(x) << kUnused) >> kUnused;
  return extended >> (unsigned_bits(by) < 32 ? by : 31);
}

}  // namespace mta
