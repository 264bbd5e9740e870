// A plain loop for each of an op's usual leaves. A tile passes through the stack at every branch on
// a dtype or a flag, which costs a third more time even at the memory's pace. Here there are none.
#pragma once

#include "core/table.h"
#include "cpu/access.h"
#include "cpu/isa.h"

namespace mta::cpu {

// More arrays than this keep the memory busy by themselves, and prefetching slows them down.
constexpr int kMaxPrefetched = 4;

// A processor's own prefetcher starts anew at each page. This one runs a fixed distance ahead, and
// may pass the end of the array, which is harmless.
template <int Bytes>
MTA_INLINE void prefetch(const char* at) {
  constexpr int kDistance = 1536, kCacheLine = 64;
  MTA_UNROLLED
  for (int line = 0; line < Bytes; line += kCacheLine) {
    __builtin_prefetch(
        reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(at) + kDistance + line));
  }
}

template <DType Stored, uint32_t Flags>
struct UsualCodes {
  MTA_INLINE constexpr DType dtype(int /*slot*/) const { return Stored; }
  MTA_INLINE constexpr uint32_t flags() const { return Flags; }
};

template <class Op, DType Stored, uint32_t Slots, uint32_t Flags, class Scalars>
MTA_INLINE void stream(const Chunk& chunk, const Scalars& scalars, int count) {
  constexpr int kWidth = byte_width(Stored);
  char* arrays[2 * Op::kArrays];
  for (int slot = 0; slot < 2 * Op::kArrays; ++slot) {
    arrays[slot] = Slots >> slot & 1 ? chunk.array(slot) + chunk.begin * kWidth : nullptr;
  }
  for (int first = 0; first < count; first += kTile) {
    MTA_UNROLLED
    for (int a = 0; a < Op::kArrays; ++a) {
      if (Op::kArrays <= kMaxPrefetched && Slots >> input_slot(a) & 1)
        prefetch<kTile * kWidth>(arrays[input_slot(a)] + first * kWidth);
    }
    // An output is either an input, element for element, or apart from all of them.
    MTA_INDEPENDENT
    for (int i = first; i < first + kTile; ++i) {
      float tile[Op::kArrays][1] = {};
      MTA_UNROLLED
      for (int a = 0; a < Op::kArrays; ++a) {
        if (Slots >> input_slot(a) & 1) tile[a][0] = read_one<Stored>(arrays[input_slot(a)], i);
      }
      Op::template apply<SoftwareBF16, SoftwareF16>(scalars, UsualCodes<Stored, Flags>{}, tile);
      MTA_UNROLLED
      for (int a = 0; a < Op::kArrays; ++a) {
        if (Slots >> output_slot(a) & 1) write_one<Stored>(arrays[output_slot(a)], i, tile[a][0]);
      }
    }
  }
}

template <class Op, int Index, class Scalars>
MTA_INLINE bool stream_if_usual(const Chunk& chunk, const Scalars& scalars, uint32_t slots,
                                DType dtype, int count) {
  if constexpr (Index == Op::kUsualCount) {
    return false;
  } else {
    constexpr Usual kLeaf = Op::usual(Index);
    const uint32_t flags = chunk.codes.flags() & ~(Op::kMaySkip ? kInPlace : 0);
    if (slots != kLeaf.slots || flags != kLeaf.flags) {
      return stream_if_usual<Op, Index + 1>(chunk, scalars, slots, dtype, count);
    }
    if (dtype == DType::kF32) {
      stream<Op, DType::kF32, kLeaf.slots, kLeaf.flags>(chunk, scalars, count);
    } else {
      stream<Op, DType::kBF16, kLeaf.slots, kLeaf.flags>(chunk, scalars, count);
    }
    return true;
  }
}

// Returns how many elements are done: the whole tiles of a usual leaf in f32 or in bf16, or none.
template <class Op, class Scalars>
MTA_INLINE int stream_whole_tiles(const Chunk& chunk, const Scalars& scalars) {
  const DType dtype = chunk.codes.dtype(output_slot(0));
  if ((dtype != DType::kF32 && dtype != DType::kBF16) || Op::skips(scalars)) return 0;
  uint32_t slots = 0;
  for (int slot = 0; slot < 2 * Op::kArrays; ++slot) {
    if (!chunk.array(slot)) continue;
    if (chunk.codes.dtype(slot) != dtype) return 0;
    slots |= 1u << slot;
  }
  const int count = chunk.size & -kTile;
  return stream_if_usual<Op, 0>(chunk, scalars, slots, dtype, count) ? count : 0;
}

}  // namespace mta::cpu
