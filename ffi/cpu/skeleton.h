// The host kernels: a range of a table's blocks, tile by tile.
#pragma once

#include "core/kernels.h"
#include "core/table.h"
#include "cpu/access.h"
#include "cpu/isa.h"
#include "cpu/stream.h"
#include "cpu/tiles.h"

namespace mta::cpu {

// Blocks are numbered through all rows.
using Kernel = void (*)(TableView table, uint64_t first_block, uint64_t end_block);

template <class T, int Sums>
MTA_INLINE void write_partials(const Chunk& chunk, Fold folds, T (&running)[Sums][kTile]) {
  T sums[Sums];
  for (int s = 0; s < Sums; ++s) sums[s] = folded(fold_of(folds, s), running[s]);
  chunk.write_partials<Sums>(sums);
}

template <class T, int Sums>
MTA_INLINE void start_sums(Fold folds, T (&running)[Sums][kTile]) {
  for (int s = 0; s < Sums; ++s) {
    for (T& sum : running[s]) sum = neutral<T>(fold_of(folds, s));
  }
}

template <class Op, class T, class Codes, int Sums>
MTA_INLINE void apply_to_chunk(const Chunk& chunk, Codes codes, T (&running)[Sums][kTile]) {
  const auto scalars = *chunk.scalars<typename Op::template Scalars<T>>();
  const char* inputs[Op::kArrays];
  char* outputs[Op::kArrays];
  for (int a = 0; a < Op::kArrays; ++a) {
    const bool read = Op::reads_inputs(codes.flags()) && codes.may_use(input_slot(a));
    inputs[a] = read ? chunk.array(input_slot(a)) : nullptr;
    outputs[a] = codes.may_use(output_slot(a)) ? chunk.array(output_slot(a)) : nullptr;
  }

  int done = 0;
  if constexpr (Op::kUsualCount > 0 && sizeof(T) == 4)
    done = stream_whole_tiles<Op>(chunk, scalars);
  for (; done < chunk.size; done += kTile) {
    const uint64_t offset = chunk.begin + done;
    const int count = chunk.size - done;
    alignas(64) T tile[Op::kArrays + Op::kSums][kTile];
    MTA_ROLLED
    for (int a = 0; a < Op::kArrays; ++a) {
      load(inputs[a], codes.dtype(input_slot(a)), offset, count, tile[a]);
    }
    if constexpr (Op::kPositional) {
      const Span span{static_cast<uint32_t>(offset), count};
      Op::template apply<SoftwareBF16, SoftwareF16>(scalars, span, tile);
    } else {
      Op::template apply<SoftwareBF16, SoftwareF16>(scalars, codes, tile);
    }
    MTA_ROLLED
    for (int a = 0; a < Op::kArrays; ++a) {
      store(outputs[a], codes.dtype(output_slot(a)), offset, count, tile[a]);
    }
    MTA_UNROLLED
    for (int s = 0; s < Op::kSums; ++s) {
      add_terms(fold_of(Op::kFold, s), running[s], tile[Op::kArrays + s], count);
    }
  }
}

template <class Op, class T>
MTA_INLINE void run_elementwise(const Chunk& chunk) {
  alignas(64) T running[Op::kSums ? Op::kSums : 1][kTile];
  start_sums(Op::kFold, running);
  Op::template dispatch<Op, T>(chunk, [&](auto op, auto codes) MTA_INLINE_LAMBDA {
    if constexpr (decltype(op)::kTiled) {
      apply_to_tile<decltype(op), T>(chunk, running);
    } else {
      apply_to_chunk<decltype(op), T>(chunk, codes, running);
    }
  });
  if constexpr (Op::kSums > 0) write_partials(chunk, Op::kFold, running);
}

template <class Op, class T>
MTA_INLINE void reduce_chunk(const Chunk& chunk) {
  const char* data = chunk.array(0);
  const Codes codes = chunk.codes;
  alignas(64) T running[Op::kSums][kTile];
  start_sums(Op::kFold, running);
  const auto add_tile = [&](DType dtype, int done, int count) MTA_INLINE_LAMBDA {
    alignas(64) T values[kTile];
    load(data, dtype, chunk.begin + done, count, values);
    for (int s = 0; s < Op::kSums; ++s) {
      for (int i = 0; i < kTile; ++i) {
        const T term = Op::term(s, codes.flags(), values[i]);
        running[s][i] = combine(Op::kFold, running[s][i], i < count ? term : neutral<T>(Op::kFold));
      }
    }
  };
  int done = 0;
  // With a constant dtype and count, a tile stays in registers.
  if (sizeof(T) == 4 && data && codes.dtype(0) == DType::kF32) {
    for (; done + kTile <= chunk.size; done += kTile) add_tile(DType::kF32, done, kTile);
  }
  for (; done < chunk.size; done += kTile) add_tile(codes.dtype(0), done, chunk.size - done);
  write_partials(chunk, Op::kFold, running);
}

template <class Op, class T>
struct Blocks {
  static MTA_INLINE void run(TableView table, uint64_t first, uint64_t end) {
    const uint32_t per_row = table.blocks();
    for (uint64_t block = first; block < end; ++block) {
      const Chunk chunk(table, block % per_row, block / per_row);
      if constexpr (Op::kKind == Kind::kElementwise) {
        run_elementwise<Op, T>(chunk);
      } else {
        reduce_chunk<Op, T>(chunk);
      }
    }
  }

  static void baseline(TableView table, uint64_t first, uint64_t end) { run(table, first, end); }

#if MTA_WIDE_VECTORS
  MTA_TARGET("avx2")
  static void avx2(TableView table, uint64_t first, uint64_t end) { run(table, first, end); }

  MTA_TARGET("avx512f,avx512bw,avx512vl")
  static void avx512(TableView table, uint64_t first, uint64_t end) { run(table, first, end); }
#endif

  static const void* best() {
    Kernel kernel = baseline;
#if MTA_WIDE_VECTORS
    if (best_isa() != Isa::kBaseline) kernel = best_isa() == Isa::kAvx512 ? avx512 : avx2;
#endif
    return reinterpret_cast<const void*>(kernel);
  }
};

// The same kernels read tables of any size.
template <class Op, size_t>
Kernels make_kernels() {
  return {Blocks<Op, float>::best(), Blocks<Op, double>::best()};
}

// Generated code is compiled for one set of vector instructions, which its flags name.
#define MTA_ENTRY_POINT(name, Op, T, Bytes)                             \
  extern "C" __attribute__((flatten, visibility("default"))) void name( \
      mta::TableView table, uint64_t first, uint64_t end) {             \
    mta::cpu::Blocks<Op, T>::run(table, first, end);                    \
  }

}  // namespace mta::cpu
