// The host kernels: a range of a table's blocks, tile by tile.
#pragma once

#include "core/backend.h"
#include "cpu/access.h"
#include "cpu/isa.h"

namespace mta::cpu {

template <size_t Bytes>
using Kernel = void (*)(const Table<Bytes>& table, uint32_t first_block, uint32_t end_block);

template <class Op, class T, size_t Bytes>
MTA_INLINE void step_block(const Table<Bytes>& table, uint32_t block) {
  constexpr int kArrays = kArraysOf<Op>;
  const Chunk<Bytes> chunk(table, block, kStepChunk);
  const Codes codes = chunk.codes;
  typename Op::template Scalars<T> scalars;
  std::memcpy(&scalars, table.header.scalars, sizeof(scalars));
  char* data[2 * kArrays];
  for (int slot = 0; slot < 2 * kArrays; ++slot) data[slot] = chunk.array(slot);

  for_each_tile(chunk.begin, chunk.size, [&](uint64_t offset, int count) MTA_INLINE_LAMBDA {
    alignas(64) T tile[kArrays][kTile];
    for (int a = 0; a < kArrays; ++a) {
      load(data[input_slot(a)], codes.dtype(input_slot(a)), offset, count, tile[a]);
    }
    step_tile<Op, SoftwareBF16, SoftwareF16>(scalars, codes.flags(),
                                             codes.dtype(output_slot(kGrad)), tile);
    for (int a = 0; a < kArrays; ++a) {
      store(data[output_slot(a)], codes.dtype(output_slot(a)), offset, count, tile[a]);
    }
  });
}

// One running sum per tile position fixes the order of additions, whatever the vector width.
template <class Op, class T, size_t Bytes>
MTA_INLINE void reduce_block(const Table<Bytes>& table, uint32_t block) {
  const Chunk<Bytes> chunk(table, block, kReductionChunk);
  const char* data = chunk.array(0);
  alignas(64) T sums[kTile] = {};
  for_each_tile(chunk.begin, chunk.size, [&](uint64_t offset, int count) MTA_INLINE_LAMBDA {
    alignas(64) T values[kTile];
    load(data, chunk.codes.dtype(0), offset, count, values);
    for (int i = 0; i < count; ++i) sums[i] += Op::term(values[i]);
  });
  for (int half = kTile / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) sums[i] += sums[i + half];
  }
  static_cast<T*>(table.header.partials)[block] = sums[0];
}

template <class Op, class T, size_t Bytes>
struct Blocks {
  static void baseline(const Table<Bytes>& table, uint32_t first, uint32_t end) {
    for (uint32_t block = first; block < end; ++block) {
      if constexpr (Op::kKind == Kind::kStep) {
        step_block<Op, T>(table, block);
      } else {
        reduce_block<Op, T>(table, block);
      }
    }
  }

  MTA_TARGET("avx2")
  static void avx2(const Table<Bytes>& table, uint32_t first, uint32_t end) {
    baseline(table, first, end);
  }

  MTA_TARGET("avx512f,avx512bw,avx512vl")
  static void avx512(const Table<Bytes>& table, uint32_t first, uint32_t end) {
    baseline(table, first, end);
  }

  static const void* best() {
    const Isa isa = best_isa();
    const Kernel<Bytes> kernel = isa == Isa::kAvx512 ? avx512 : isa == Isa::kAvx2 ? avx2 : baseline;
    return reinterpret_cast<const void*>(kernel);
  }
};

template <class Op, size_t Bytes>
Kernels make_kernels() {
  return {Blocks<Op, float, Bytes>::best(), Blocks<Op, double, Bytes>::best()};
}

}  // namespace mta::cpu
