// Moves up to a tile of elements between memory, in any storage type, and the math type.
#pragma once

#include "core/dtype.h"

namespace mta::cpu {

// Small enough that the arrays of a leaf stream side by side, and a multiple of any vector width.
constexpr int kTile = 64;
static_assert(kTile % kScaleBlock == 0);

// Loads come in bursts between the math, so ask for later tiles early. A prefetch never faults.
constexpr int kPrefetchBytes = 1024;
constexpr int kCacheLine = 64;

// Where a tile lies in its leaf, for a positional op.
struct Span {
  uint32_t first;
  int count;

  MTA_INLINE uint32_t index(int i) const { return first + i; }

  MTA_INLINE void scale_block_max(int32_t (&values)[kTile]) const {
    for (int block = 0; block < kTile; block += kScaleBlock) {
      int32_t largest = 0;
      for (int i = block; i < block + kScaleBlock; ++i) {
        const int32_t value = values[i] & -int32_t{i < count};
        largest = value > largest ? value : largest;
      }
      for (int i = block; i < block + kScaleBlock; ++i) values[i] = largest;
    }
  }
};

// These go through memcpy, because nothing promises that a buffer is aligned.
template <class Stored>
MTA_INLINE Stored read_at(const char* data, size_t index) {
  Stored stored;
  __builtin_memcpy(&stored, data + index * sizeof(Stored), sizeof(Stored));
  return stored;
}

template <class Stored>
MTA_INLINE void write_at(char* data, size_t index, Stored stored) {
  __builtin_memcpy(data + index * sizeof(Stored), &stored, sizeof(Stored));
}

template <class Stored, class T, int N, class Convert>
MTA_INLINE void read_as(const char* data, T (&values)[N], Convert convert) {
  for (int i = 0; i < N; ++i) values[i] = convert(read_at<Stored>(data, i));
}

template <class Stored, class T, class Convert>
MTA_INLINE void write_as(char* data, const T (&values)[kTile], Convert convert) {
  for (int i = 0; i < kTile; ++i) write_at<Stored>(data, i, convert(values[i]));
}

// One element, of f32 or bf16.
template <DType Stored>
MTA_INLINE float read_one(const char* data, size_t index) {
  if constexpr (Stored == DType::kF32) {
    return read_at<float>(data, index);
  } else {
    return SoftwareBF16::decode(read_at<uint16_t>(data, index));
  }
}

template <DType Stored>
MTA_INLINE void write_one(char* data, size_t index, float value) {
  if constexpr (Stored == DType::kF32) {
    write_at<float>(data, index, value);
  } else {
    write_at<uint16_t>(data, index, SoftwareBF16::encode(value));
  }
}

MTA_INLINE void prefetch_tile(const char* data, DType dtype) {
  for (int line = 0; line < kTile * byte_width(dtype); line += kCacheLine) {
    __builtin_prefetch(data + line);
  }
}

// Elements past `count`, and all of them if `data` is null, read as zero.
template <class T, int N>
MTA_INLINE void load(const char* data, DType dtype, uint64_t offset, int count, T (&values)[N]) {
  if (!data) {
    for (T& value : values) value = 0;
    return;
  }
  if (dtype == DType::kBytePerScaleBlock) {
    for (int block = 0; block + kScaleBlock <= N; block += kScaleBlock) {
      const T shared =
          holding<T>(block < count ? uint8_t(data[(offset + block) / kScaleBlock]) : 0);
      for (int i = 0; i < kScaleBlock; ++i) values[block + i] = shared;
    }
    return;
  }
  data += offset * byte_width(dtype);
  if (N == kTile) prefetch_tile(data + kPrefetchBytes, dtype);
  // The end of a leaf goes through a whole tile, so that every loop has a constant count.
  char padded[sizeof(values)];
  if (count < N) {
    __builtin_memset(padded, 0, sizeof(padded));
    data = static_cast<const char*>(__builtin_memcpy(padded, data, count * byte_width(dtype)));
  }
  const auto same = [](auto x) { return x; };
  if (dtype == DType::kF32) {
    read_as<float>(data, values, same);
  } else if (dtype == DType::kBF16) {
    read_as<uint16_t>(data, values, [](uint16_t x) { return SoftwareBF16::decode(x); });
  } else if (dtype == DType::kF16) {
    read_as<uint16_t>(data, values, [](uint16_t x) { return SoftwareF16::decode(x); });
  } else if (dtype == DType::kBits8) {
    read_as<uint8_t>(data, values, [](uint8_t x) { return holding<T>(x); });
  } else if (dtype == DType::kBits16) {
    read_as<uint16_t>(data, values, [](uint16_t x) { return holding<T>(x); });
  } else if (dtype == DType::kBits32) {
    read_as<uint32_t>(data, values, [](uint32_t x) { return holding<T>(x); });
  } else if constexpr (sizeof(T) == sizeof(double)) {
    read_as<double>(data, values, same);
  }
}

template <class T>
MTA_INLINE void store(char* data, DType dtype, uint64_t offset, int count,
                      const T (&values)[kTile]) {
  if (!data) return;
  if (dtype == DType::kBytePerScaleBlock) {
    for (int block = 0; block < kTile && block < count; block += kScaleBlock) {
      data[(offset + block) / kScaleBlock] = static_cast<char>(bits_of(values[block]));
    }
    return;
  }
  data += offset * byte_width(dtype);
  char padded[sizeof(values)];
  char* tile = count < kTile ? padded : data;
  const auto same = [](T x) { return x; };
  if (dtype == DType::kF32) {
    write_as<float>(tile, values, same);
  } else if (dtype == DType::kBF16) {
    write_as<uint16_t>(tile, values, [](T x) { return SoftwareBF16::encode(x); });
  } else if (dtype == DType::kF16) {
    write_as<uint16_t>(tile, values, [](T x) { return SoftwareF16::encode(x); });
  } else if (dtype == DType::kBits8) {
    write_as<uint8_t>(tile, values, [](T x) { return bits_of(x); });
  } else if (dtype == DType::kBits16) {
    write_as<uint16_t>(tile, values, [](T x) { return bits_of(x); });
  } else if (dtype == DType::kBits32) {
    write_as<uint32_t>(tile, values, [](T x) { return bits_of(x); });
  } else if constexpr (sizeof(T) == sizeof(double)) {
    write_as<double>(tile, values, same);
  }
  if (count < kTile) __builtin_memcpy(data, padded, count * byte_width(dtype));
}

}  // namespace mta::cpu
