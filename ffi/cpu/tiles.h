// The host kernel of a tiled op: a tile's rows in turn, each in steps of kTile columns.
#pragma once

#include "core/tiles.h"
#include "cpu/access.h"
#include "cpu/isa.h"

namespace mta::cpu {

// One running sum per position fixes the order of additions, whatever the vector width.
// It recurses because GCC would keep a loop over the halves, and its sums in memory.
template <class T, int N>
MTA_INLINE T folded(Fold fold, const T (&running)[N]) {
  if constexpr (N == 1) {
    return running[0];
  } else {
    T halved[N / 2];
    MTA_ROLLED
    for (int i = 0; i < N / 2; ++i) halved[i] = combine(fold, running[i], running[i + N / 2]);
    return folded(fold, halved);
  }
}

template <class T>
MTA_INLINE void add_terms(Fold fold, T* running, const T (&terms)[kTile], int count) {
  for (int i = 0; i < kTile; ++i) {
    running[i] = combine(fold, running[i], i < count ? terms[i] : neutral<T>(fold));
  }
}

template <class T>
MTA_INLINE void store_sum(char* data, DType dtype, uint64_t at, T value) {
  if (dtype == DType::kF32) write_at<float>(data, at, value);
  if (dtype == DType::kF64) write_at<double>(data, at, value);
}

// What a tile holds of its arrays from one step to a later one.
template <class Op, class T>
struct Held {
  static constexpr bool is_wide(int array) {
    const int access = Op::Access::of(output_slot(array));
    return access == kColumnSums || access == kKept;
  }
  static constexpr int wide_before(int array) {
    return array ? wide_before(array - 1) + is_wide(array - 1) : 0;
  }

  alignas(64) T by_column[wide_before(Op::kArrays) + 1][kMaxTileWidth];
  T totals[Op::kArrays];
};

// A row's two phases take turns. Each asks for the other's arrays, so that memory never idles.
template <class Op>
MTA_INLINE void prefetch_for(const Chunk& chunk, uint64_t first) {
  for_each_number<Op::kArrays>([&](auto number) MTA_INLINE_LAMBDA {
    constexpr typename Op::Codes codes;
    constexpr int slot = input_slot(number.kValue);
    constexpr DType dtype = codes.dtype(slot);
    if constexpr (codes.may_use(slot) && Op::Access::of(slot) == kFull &&
                  dtype != DType::kBytePerScaleBlock) {
      prefetch_tile(chunk.array(slot) + first * byte_width(dtype), dtype);
    }
  });
}

template <class Op, class First, class T, int Sums>
MTA_INLINE void apply_to_row(const Chunk& chunk, const Tile& at, uint32_t row, uint32_t end,
                             Held<First, T>& held, T (&running)[Sums][kTile]) {
  using Access = typename Op::Access;
  constexpr typename Op::Codes codes;
  const auto scalars = *chunk.scalars<typename Op::template Scalars<T>>();
  alignas(64) T of_row[Op::kArrays][kTile];
  for_each_number<Op::kArrays>([&](auto number) MTA_INLINE_LAMBDA {
    constexpr int a = number.kValue, in = Access::of(input_slot(a)),
                  out = Access::of(output_slot(a));
    if constexpr (out == kRowSums || out == kRowTotal) {
      fill(of_row[a], neutral<T>(Access::fold(a)));
    } else if constexpr (in == kRowTotal) {
      fill(of_row[a], held.totals[a]);
    } else if constexpr (in < kFull && !(in & kByColumn) && codes.may_use(input_slot(a))) {
      T value[1];
      load(chunk.array(input_slot(a)), codes.dtype(input_slot(a)), at.offset(in, row), 1, value);
      fill(of_row[a], value[0]);
    }
  });

  for (uint32_t column = at.first_column; column < end; column += kTile) {
    const int count = end - column < kTile ? end - column : kTile,
              within = column - at.first_column;
    const uint64_t first = at.offset(kFull, row) + column;
    if constexpr (Op::kHasNext) {
      prefetch_for<typename Op::Next>(chunk, first);
    } else if constexpr (First::kHasNext) {
      prefetch_for<First>(chunk, first + at.columns);
    }
    alignas(64) T tile[Op::kArrays + Op::kSums][kTile];
    for_each_number<Op::kArrays>([&](auto number) MTA_INLINE_LAMBDA {
      constexpr int a = number.kValue, slot = input_slot(a), in = Access::of(slot);
      if constexpr (!codes.may_use(slot)) {
      } else if constexpr (in == kKept) {
        __builtin_memcpy(tile[a], held.by_column[held.wide_before(a)] + within, sizeof(tile[a]));
      } else if constexpr (in == kRowTotal || !(in & kByColumn)) {
        __builtin_memcpy(tile[a], of_row[a], sizeof(tile[a]));
      } else {
        load(chunk.array(slot), codes.dtype(slot), at.offset(in, row) + column, count, tile[a]);
      }
    });
    const Span span{static_cast<uint32_t>(first), count};
    Op::template apply<SoftwareBF16, SoftwareF16>(scalars, span, tile);
    for_each_number<Op::kArrays>([&](auto number) MTA_INLINE_LAMBDA {
      constexpr int a = number.kValue, slot = output_slot(a), out = Access::of(slot);
      constexpr Fold fold = Access::fold(a);
      if constexpr (!codes.may_use(slot)) {
      } else if constexpr (out == kKept) {
        __builtin_memcpy(held.by_column[held.wide_before(a)] + within, tile[a], sizeof(tile[a]));
      } else if constexpr (out == kColumnSums) {
        add_terms(fold, held.by_column[held.wide_before(a)] + within, tile[a], count);
      } else if constexpr (out == kFull) {
        store(chunk.array(slot), codes.dtype(slot), first, count, tile[a]);
      } else {
        add_terms(fold, of_row[a], tile[a], count);
        const bool is_last = column + kTile >= end;
        if (out == kRowTotal && is_last) held.totals[a] = folded(fold, of_row[a]);
        if (out == kRowSums && (is_last || (column + kTile) % kRowPart == 0)) {
          const T sum = folded(fold, of_row[a]);
          store_sum(chunk.array(slot), codes.dtype(slot), at.row_sum(row, column), sum);
          fill(of_row[a], neutral<T>(fold));
        }
      }
    });
    MTA_UNROLLED
    for (int s = 0; s < Op::kSums; ++s) {
      add_terms(fold_of(Op::kFold, s), running[s], tile[Op::kArrays + s], count);
    }
  }
}

template <class Op, class T, int Sums>
MTA_INLINE void apply_to_tile(const Chunk& chunk, T (&running)[Sums][kTile]) {
  using Access = typename Op::Access;
  constexpr typename Op::Codes codes;
  const Tile at(chunk);
  const uint32_t left = at.columns - at.first_column, width = left < at.width ? left : at.width;
  Held<Op, T> held;
  const auto for_each_column_sum = [&](auto visit) MTA_INLINE_LAMBDA {
    for_each_number<Op::kArrays>([&](auto number) MTA_INLINE_LAMBDA {
      constexpr int a = number.kValue;
      if constexpr (Access::of(output_slot(a)) == kColumnSums) {
        visit(a, held.by_column[held.wide_before(a)]);
      }
    });
  };
  for_each_column_sum([&](int a, T* sums) MTA_INLINE_LAMBDA {
    for (uint32_t i = 0; i < parts_of(width, kTile) * kTile; ++i)
      sums[i] = neutral<T>(Access::fold(a));
  });
  for (uint32_t row = at.first_row; row < at.end_row; ++row) {
    apply_to_row<Op>(chunk, at, row, at.first_column + width, held, running);
    if constexpr (Op::kHasNext) {
      apply_to_row<typename Op::Next>(chunk, at, row, at.first_column + width, held, running);
    }
  }
  for_each_column_sum([&](int a, T* sums) MTA_INLINE_LAMBDA {
    const uint64_t first = at.column_sums() + at.first_column;
    char* data = chunk.array(output_slot(a));
    for (uint32_t i = 0; i < width; ++i)
      store_sum(data, codes.dtype(output_slot(a)), first + i, sums[i]);
  });
}

}  // namespace mta::cpu
