// The one load and store family. Loading is apart from decoding, so that a thread has all of its
// arrays in flight before it waits for any.
#pragma once

#include "core/dtype.h"
#include "gpu/tuning.h"
#include "gpu/vendor.h"

namespace mta::gpu {

// Undecoded elements, with room for the widest dtype that math in T can meet.
template <class T, int N>
struct Raw {
  uint32_t words[N * sizeof(T) / 4] = {};
};

struct Load {
  static constexpr bool kLoads = true;

  template <class Word>
  static MTA_DEVICE void move(char* memory, uint32_t* words) {
    assume_global(memory);
    const Word word = *reinterpret_cast<const Word*>(memory);
    if constexpr (sizeof(Word) == 16) {
      words[0] = word.x, words[1] = word.y, words[2] = word.z, words[3] = word.w;
    } else if constexpr (sizeof(Word) == 8) {
      words[0] = word.x, words[1] = word.y;
    } else {
      words[0] = word;
    }
  }
};

struct Store {
  static constexpr bool kLoads = false;

  template <class Word>
  static MTA_DEVICE void move(char* memory, uint32_t* words) {
    assume_global(memory);
    Word& word = *reinterpret_cast<Word*>(memory);
    if constexpr (sizeof(Word) == 16) {
      word = make_uint4(words[0], words[1], words[2], words[3]);
    } else if constexpr (sizeof(Word) == 8) {
      word = make_uint2(words[0], words[1]);
    } else {
      word = static_cast<Word>(words[0]);
    }
  }
};

// A lane is a thread's share of a chunk. The two vector lanes cover up to a sweep of the `count`
// elements from `begin`, where `count` is a multiple of kVector.
MTA_DEVICE bool has_vector_work(int count) {
  return static_cast<int>(threadIdx.x) * kVector < count;
}

MTA_DEVICE bool is_word(DType dtype) { return dtype == DType::kF32 || dtype == DType::kBits32; }

// Eight adjacent elements, for leaves with no array wider than a half type.
class HalfLane {
 public:
  static constexpr int kCount = kVector;

  MTA_DEVICE HalfLane(uint64_t begin, int) : first_(begin + threadIdx.x * kVector) {}

  template <class Direction, class T>
  MTA_DEVICE void transfer(char* data, DType dtype, Raw<T, kCount>& raw) const {
    if (dtype == DType::kBits8) {
      Direction::template move<uint2>(data + first_, raw.words);
    } else {
      Direction::template move<uint4>(data + 2 * first_, raw.words);
    }
  }

 private:
  uint64_t first_;
};

// Two groups of four elements, one in each half of what 32 threads cover together, so that their
// 128-bit accesses to f32 are contiguous.
class WideLane {
 public:
  static constexpr int kCount = kVector;

  MTA_DEVICE WideLane(uint64_t begin, int count) {
    const int thread = threadIdx.x, lane = thread % kShuffleWidth;
    const int group_begin = (thread - lane) * kVector;
    first_ = begin + (group_begin + lane * (kVector / 2));
    gap_ = min(count - group_begin, kShuffleWidth * kVector) / 2;
  }

  template <class Direction, class T>
  MTA_DEVICE void transfer(char* data, DType dtype, Raw<T, kCount>& held) const {
    // Through the reference, clang merges the branches' writes, and then needs the stack for them.
    Raw<T, kCount> raw = held;
    if (dtype == DType::kBits8) {
      Direction::template move<uint32_t>(data + first_, raw.words);
      Direction::template move<uint32_t>(data + first_ + gap_, raw.words + 1);
    } else if (is_word(dtype)) {
      data += 4 * first_;
      Direction::template move<uint4>(data, raw.words);
      Direction::template move<uint4>(data + 4 * gap_, raw.words + 4);
    } else if (sizeof(T) == 4 || dtype != DType::kF64) {
      data += 2 * first_;
      Direction::template move<uint2>(data, raw.words);
      Direction::template move<uint2>(data + 2 * gap_, raw.words + 2);
    } else if constexpr (sizeof(T) == 8) {
      data += 8 * first_;
      MTA_UNROLL
      for (int i = 0; i < 4; ++i) {
        Direction::template move<uint4>(data + i / 2 * 8 * gap_ + i % 2 * 16, raw.words + 4 * i);
      }
    }
    held = raw;
  }

 private:
  uint64_t first_;
  uint32_t gap_;
};

// One element: for the end of a leaf, and for pointers that are not 16-byte aligned.
struct ScalarLane {
  static constexpr int kCount = 1;

  uint64_t at;

  template <class Direction, class T>
  MTA_DEVICE void transfer(char* data, DType dtype, Raw<T, kCount>& raw) const {
    if (dtype == DType::kBits8) {
      Direction::template move<uint8_t>(data + at, raw.words);
    } else if (is_word(dtype)) {
      Direction::template move<uint32_t>(data + 4 * at, raw.words);
    } else if (sizeof(T) == 4 || dtype != DType::kF64) {
      Direction::template move<uint16_t>(data + 2 * at, raw.words);
    } else if constexpr (sizeof(T) == 8) {
      Direction::template move<uint2>(data + 8 * at, raw.words);
    }
  }
};

// Moves the elements that a lane `holds` one by one. Each lies at its `index` after `begin`.
template <class Direction, class Lane, class T>
MTA_DEVICE void transfer_singly(const Lane& lane, uint64_t begin, char* data, DType dtype,
                                Raw<T, kVector>& raw) {
  constexpr int kWords = sizeof(T) / 4;
  const int bits = 8 * byte_width(dtype);
  MTA_UNROLL
  for (int i = 0; i < kVector; ++i) {
    uint32_t* words = raw.words + i * bits / 32;
    const int shift = i * bits % 32;
    Raw<T, 1> one;
    if (!Direction::kLoads) {
      one.words[kWords - 1] = words[bits / 64];
      one.words[0] = words[0] >> shift;
    }
    if (lane.holds(i)) ScalarLane{begin + lane.index(i)}.transfer<Direction>(data, dtype, one);
    if (Direction::kLoads) {
      words[0] |= one.words[0] << shift;
      if (bits == 64) words[1] = one.words[kWords - 1];
    }
  }
}

// Eight adjacent elements, for a positional op. Unless the lane is `Whole`, they may be unaligned,
// or past the end of the leaf.
template <bool Whole>
struct AdjacentLane {
  static constexpr int kCount = kVector;

  uint32_t first;
  int count;

  MTA_DEVICE bool holds(int i) const { return Whole || i < count; }
  MTA_DEVICE uint32_t index(int i) const { return first + i; }

  // Of values that are not negative. All of 32 neighbouring threads have to call it.
  MTA_DEVICE void scale_block_max(int32_t (&values)[kCount]) const {
    int32_t largest = 0;
    MTA_UNROLL
    for (int i = 0; i < kCount; ++i) largest = holds(i) ? max(largest, values[i]) : largest;
    MTA_UNROLL
    for (int mask = 1; mask < kScaleBlock / kCount; mask *= 2) {
      largest = max(largest, shuffle_xor(largest, mask));
    }
    MTA_UNROLL
    for (int32_t& value : values) value = largest;
  }

  template <class Direction, class T>
  MTA_DEVICE void transfer(char* data, DType dtype, Raw<T, kCount>& raw) const {
    const int width = byte_width(dtype);
    if (dtype == DType::kBytePerScaleBlock) {
      if (holds(0) && (Direction::kLoads || first % kScaleBlock == 0)) {
        Direction::template move<uint8_t>(data + first / kScaleBlock, raw.words);
      }
    } else if (!Whole) {
      transfer_singly<Direction>(*this, 0, data, dtype, raw);
    } else if (width == 1) {
      Direction::template move<uint2>(data + first, raw.words);
    } else {
      MTA_UNROLL
      for (int i = 0; i < width / 2; ++i) {
        Direction::template move<uint4>(data + uint64_t{first} * width + 16 * i, raw.words + 4 * i);
      }
    }
  }
};

template <class Codec, class T, int N>
MTA_DEVICE void decode_halves(const Raw<T, N>& raw, T (&values)[N]) {
  MTA_UNROLL
  for (int i = 0; i < N; ++i)
    values[i] = Codec::decode((raw.words[i / 2] >> (i % 2 * 16)) & 0xffff);
}

template <class T, int N>
MTA_DEVICE void decode(const Raw<T, N>& raw, DType dtype, T (&values)[N]) {
  if (dtype == DType::kBytePerScaleBlock) {
    MTA_UNROLL
    for (T& value : values) value = holding<T>(raw.words[0]);
  } else if (dtype >= DType::kBits8) {
    const int bits = 8 * byte_width(dtype);
    MTA_UNROLL
    for (int i = 0; i < N; ++i) {
      values[i] = holding<T>(raw.words[i * bits / 32] >> (i * bits % 32) & ~0u >> (32 - bits));
    }
  } else if (dtype == DType::kBF16) {
    decode_halves<BF16>(raw, values);
  } else if (dtype == DType::kF16) {
    decode_halves<F16>(raw, values);
  } else if (sizeof(T) == 4 || dtype == DType::kF32) {
    MTA_UNROLL
    for (int i = 0; i < N; ++i) values[i] = bit_cast<float>(raw.words[i]);
  } else if constexpr (sizeof(T) == 8) {
    MTA_UNROLL
    for (int i = 0; i < N; ++i) {
      values[i] = bit_cast<double>(uint64_t{raw.words[2 * i + 1]} << 32 | raw.words[2 * i]);
    }
  }
}

template <class Codec>
MTA_DEVICE uint32_t pair(Codec, float low, float high) {
  return Codec::encode(low) | Codec::encode(high) << 16;
}

template <class Codec, class T, int N>
MTA_DEVICE void encode_halves(const T (&values)[N], Raw<T, N>& raw) {
  MTA_UNROLL
  for (int i = 0; i < N; i += 2) raw.words[i / 2] = pair(Codec{}, values[i], values[i + (N > 1)]);
}

template <class T, int N>
MTA_DEVICE Raw<T, N> encode(const T (&values)[N], DType dtype) {
  Raw<T, N> raw;
  if (dtype >= DType::kBits8) {
    const int bits = 8 * byte_width(dtype);
    MTA_UNROLL
    for (int i = 0; i < N; ++i) {
      const uint32_t low = static_cast<uint32_t>(bits_of(values[i])) & ~0u >> (32 - bits);
      raw.words[i * bits / 32] |= low << (i * bits % 32);
    }
  } else if (dtype == DType::kBF16) {
    encode_halves<BF16>(values, raw);
  } else if (dtype == DType::kF16) {
    encode_halves<F16>(values, raw);
  } else if (sizeof(T) == 4 || dtype == DType::kF32) {
    MTA_UNROLL
    for (int i = 0; i < N; ++i) raw.words[i] = bit_cast<uint32_t>(static_cast<float>(values[i]));
  } else if constexpr (sizeof(T) == 8) {
    MTA_UNROLL
    for (int i = 0; i < N; ++i) {
      const auto bits = bit_cast<uint64_t>(values[i]);
      raw.words[2 * i] = static_cast<uint32_t>(bits);
      raw.words[2 * i + 1] = static_cast<uint32_t>(bits >> 32);
    }
  }
  return raw;
}

}  // namespace mta::gpu
