// Moves up to a tile of elements between memory, in any storage type, and the math type.
#pragma once

#include "core/dtype.h"

namespace mta::cpu {

// Small enough that the arrays of a leaf stream side by side, and a multiple of any vector width.
constexpr int kTile = 64;

// Loads come in bursts between the math, so ask for later tiles early. A prefetch never faults.
constexpr int kPrefetchBytes = 1024;
constexpr int kCacheLine = 64;

// Goes through memcpy, because nothing promises that a buffer is aligned.
template <class Stored, class T, class Convert>
MTA_INLINE void read_as(const char* data, int count, T (&values)[kTile], Convert convert) {
  for (int i = 0; i < count; ++i) {
    Stored stored;
    std::memcpy(&stored, data + i * sizeof(Stored), sizeof(Stored));
    values[i] = convert(stored);
  }
}

template <class Stored, class T, class Convert>
MTA_INLINE void write_as(char* data, int count, const T (&values)[kTile], Convert convert) {
  for (int i = 0; i < count; ++i) {
    const Stored stored = convert(values[i]);
    std::memcpy(data + i * sizeof(Stored), &stored, sizeof(Stored));
  }
}

// Elements past `count`, and all of them if `data` is null, read as zero.
template <class T>
MTA_INLINE void load(const char* data, DType dtype, uint64_t offset, int count,
                     T (&values)[kTile]) {
  if (!data || count < kTile) {
    for (T& value : values) value = 0;
    if (!data) return;
  }
  data += offset * byte_width(dtype);
  for (int line = 0; line < kTile * byte_width(dtype); line += kCacheLine) {
    __builtin_prefetch(data + kPrefetchBytes + line);
  }
  const auto same = [](auto x) { return x; };
  if (dtype == DType::kF32) {
    read_as<float>(data, count, values, same);
  } else if (dtype == DType::kBF16) {
    read_as<uint16_t>(data, count, values, [](uint16_t x) { return SoftwareBF16::decode(x); });
  } else if (dtype == DType::kF16) {
    read_as<uint16_t>(data, count, values, [](uint16_t x) { return SoftwareF16::decode(x); });
  } else if constexpr (sizeof(T) == sizeof(double)) {
    read_as<double>(data, count, values, same);
  }
}

template <class T>
MTA_INLINE void store(char* data, DType dtype, uint64_t offset, int count,
                      const T (&values)[kTile]) {
  if (!data) return;
  data += offset * byte_width(dtype);
  const auto same = [](T x) { return x; };
  if (dtype == DType::kF32) {
    write_as<float>(data, count, values, same);
  } else if (dtype == DType::kBF16) {
    write_as<uint16_t>(data, count, values, [](T x) { return SoftwareBF16::encode(x); });
  } else if (dtype == DType::kF16) {
    write_as<uint16_t>(data, count, values, [](T x) { return SoftwareF16::encode(x); });
  } else if constexpr (sizeof(T) == sizeof(double)) {
    write_as<double>(data, count, values, same);
  }
}

// Whole tiles get a call of their own, so that the compiler sees a constant count.
template <class Visit>
MTA_INLINE void for_each_tile(uint64_t begin, int size, Visit visit) {
  int done = 0;
  for (; done + kTile <= size; done += kTile) visit(begin + done, kTile);
  if (done < size) visit(begin + done, size - done);
}

}  // namespace mta::cpu
