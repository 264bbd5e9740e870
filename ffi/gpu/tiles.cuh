// The device kernel of a tiled op. A thread keeps eight columns, and goes down the tile's rows.
#pragma once

#include "core/tiles.h"
#include "gpu/access.cuh"
#include "gpu/reduce.cuh"

namespace mta::gpu {

constexpr int kQuad = kVector / 2;
constexpr int kMaxRowSweeps = kMaxTileWidth / kSweep;  // Only a tile with a `Next` is that wide.
static_assert(kRowPart == kShuffleWidth * kVector && kLeastTileWidth == kVector);

// Where a thread stands in its tile. All three counts are powers of two.
struct Place {
  MTA_DEVICE Place(const Tile& at, int thread)
      : across(min(static_cast<int>(at.width) / kVector, kThreads)),
        group(min(across, kShuffleWidth)),
        x(thread & (across - 1)),
        y(thread / across),
        down(kThreads / across) {}

  int across;  // The threads in a row.
  int group;   // Those that share a partial sum of it.
  int x, y, down;
};

// A thread's columns of one row. If the rows allow vectors, those are two quads, as in a
// WideLane. Otherwise they lie apart, so that a group's single accesses are contiguous.
struct TileLane {
  static constexpr int kCount = kVector;

  MTA_DEVICE TileLane(const Tile& at, Place place, int sweep, bool aligned) : end(at.columns) {
    const bool has_quads = at.columns % kQuad == 0;
    const int own = place.x & (place.group - 1);
    first = at.first_column + sweep * kSweep + (place.x - own) * kVector;
    first += has_quads ? own * kQuad : own;
    step = has_quads ? 1 : place.group, gap = kQuad * place.group;
    has_vectors = has_quads && aligned;
  }

  MTA_DEVICE uint32_t index(int i) const { return first + i / kQuad * gap + i % kQuad * step; }
  MTA_DEVICE bool holds(int i) const { return index(i) < end; }

  template <class Direction, class T>
  MTA_DEVICE void transfer(char* data, DType dtype, uint64_t row, Raw<T, kCount>& raw) const {
    const int width = byte_width(dtype);
    if (!has_vectors && dtype != DType::kBytePerScaleBlock) {
      return transfer_singly<Direction>(*this, row, data, dtype, raw);
    }
    MTA_UNROLL
    for (int quad = 0; quad < 2; ++quad) {
      if (!holds(quad * kQuad)) continue;
      const uint64_t at = row + index(quad * kQuad);
      uint32_t* words = raw.words + quad * width;
      if (dtype == DType::kBytePerScaleBlock) {  // Here it has the form of four equal bytes.
        if (Direction::kLoads || at % kScaleBlock == 0)
          Direction::template move<uint8_t>(data + at / kScaleBlock, words);
        if (Direction::kLoads) words[0] *= 0x01010101;
      } else if (width == 1) {
        Direction::template move<uint32_t>(data + at, words);
      } else if (width == 2) {
        Direction::template move<uint2>(data + 2 * at, words);
      } else {
        MTA_UNROLL
        for (int i = 0; i < width / 4; ++i) {
          Direction::template move<uint4>(data + width * at + 16 * i, words + 4 * i);
        }
      }
    }
  }

  uint32_t first, step, gap;
  uint32_t end;  // Zero in a row that lies past the tile.
  bool has_vectors;
};

// What a positional functor gets. Scale blocks must fill the rows, in tiles that are 64 wide.
struct TileSpan {
  const TileLane& lane;
  uint32_t row;

  MTA_DEVICE uint32_t index(int i) const { return row + lane.index(i); }

  MTA_DEVICE void scale_block_max(int32_t (&values)[kVector]) const {
    MTA_UNROLL
    for (int32_t* quad = values; quad != values + kVector; quad += kQuad) {
      int32_t largest = max(max(quad[0], quad[1]), max(quad[2], quad[3]));
      MTA_UNROLL
      for (int mask = 1; mask < kScaleBlock / kQuad; mask *= 2) {
        largest = max(largest, shuffle_xor(largest, mask));
      }
      quad[0] = quad[1] = quad[2] = quad[3] = largest;
    }
  }
};

MTA_DEVICE constexpr DType in_a_tile(DType dtype) {
  return dtype == DType::kBytePerScaleBlock ? DType::kBits8 : dtype;
}

template <class T>
MTA_DEVICE T lane_fold(Fold fold, const TileLane& lane, const T (&terms)[kVector]) {
  T sum = lane.holds(0) ? terms[0] : neutral<T>(fold);
  MTA_UNROLL
  for (int i = 1; i < kVector; ++i) sum = lane.holds(i) ? combine(fold, sum, terms[i]) : sum;
  return sum;
}

// The first thread of each group gets the result.
template <class T>
MTA_DEVICE T row_fold(Fold fold, Place place, T value) {
  MTA_UNROLL
  for (int distance = kShuffleWidth / 2; distance > 0; distance /= 2) {
    if (distance < place.group) value = combine(fold, value, shuffle_down(value, distance));
  }
  return value;
}

template <class T>
MTA_DEVICE void store_sum(char* data, DType dtype, uint64_t at, T value) {
  const T values[1] = {value};
  auto encoded = encode(values, dtype);
  ScalarLane{at}.transfer<Store>(data, dtype, encoded);
}

template <class T>
MTA_DEVICE T* exchange() {
  __shared__ T values[kSweep];
  return values;
}

// Gives all threads of a row its total.
template <class T>
MTA_DEVICE T row_total(Fold fold, Place place, T value) {
  T* shared = exchange<T>();
  value = row_fold(fold, place, value);
  if ((place.x & (place.group - 1)) == 0) shared[threadIdx.x] = value;
  sync_block();
  const T* of_row = shared + (threadIdx.x - place.x);
  value = of_row[0];
  for (int x = place.group; x < place.across; x += place.group)
    value = combine(fold, value, of_row[x]);
  sync_block();
  return value;
}

template <class T>
MTA_DEVICE void store_columns(Fold fold, const Tile& at, Place place, const TileLane& lane,
                              const T (&sums)[kVector], char* data, DType dtype) {
  T* shared = exchange<T>();
  MTA_UNROLL
  for (int i = 0; i < kVector; ++i)
    shared[place.y * at.width + lane.index(i) - at.first_column] = sums[i];
  sync_block();
  // A narrow tile has many rows of threads, which are first folded onto the first few.
  if (at.width < kThreads) {
    T sum = shared[threadIdx.x];
    MTA_UNROLL
    for (int i = 1; i < kVector; ++i) sum = combine(fold, sum, shared[i * kThreads + threadIdx.x]);
    shared[threadIdx.x] = sum;
    sync_block();
  }
  const uint32_t end = at.width < kThreads ? kThreads : kSweep;
  for (uint32_t x = threadIdx.x; x < at.width && at.first_column + x < at.columns; x += kThreads) {
    T sum = shared[x];
    for (uint32_t i = x + at.width; i < end; i += at.width) sum = combine(fold, sum, shared[i]);
    store_sum(data, dtype, at.column_sums() + at.first_column + x, sum);
  }
  sync_block();
}

// What a thread holds of each array from one row or sweep to a later one.
template <class Op, class T>
struct Held {
  T columns[Op::kArrays][kVector];
  T totals[Op::kArrays];
};

template <class T>
struct alignas(16) Values {
  T at[kVector];
};

// All of a kernel's functors share it.
template <class T>
MTA_DEVICE Values<T>& shared_values(int sweep) {
  __shared__ Values<T> values[kMaxRowSweeps][kThreads];
  return values[sweep][threadIdx.x];
}

// They are apart from the rest, as an index that is known only at run time keeps them in memory.
template <class Op, class T>
struct Kept {
  static MTA_DEVICE constexpr int before(int array) {
    return array ? before(array - 1) + (Op::Access::of(output_slot(array - 1)) == kKept) : 0;
  }

  static constexpr int kCount = before(Op::kArrays) ? before(Op::kArrays) : 1;

  // A thread's own memory would be pushed out of the cache by the arrays that stream through it.
  MTA_DEVICE Values<T>& of(int sweep, int number) {
    if constexpr (kCount * kMaxTileWidth * sizeof(T) <= kMaxSharedRowBytes) {
      return shared_values<T>(sweep);
    } else {
      return own[sweep][number];
    }
  }

  Values<T> own[kMaxRowSweeps][kCount];
};

template <class Op, class T>
struct RowOfTile {
  using Access = typename Op::Access;

  MTA_DEVICE void load(const Chunk& chunk, const Tile& at, const TileLane& lane, uint32_t row) {
    for_each_number<Op::kArrays>([&](auto number) {
      constexpr typename Op::Codes codes;
      constexpr int a = decltype(number)::kValue, slot = input_slot(a), in = Access::of(slot);
      if constexpr (codes.may_use(slot) && in <= kFull) {
        char* data = chunk.array<true>(slot);
        if constexpr (in & kByColumn) {
          lane.transfer<Load>(data, codes.dtype(slot), at.offset(in, row), raw[a]);
        } else if (lane.end) {
          ScalarLane{at.offset(in, row)}.transfer<Load>(data, codes.dtype(slot), single[a]);
        }
      }
    });
  }

  template <class First>
  MTA_DEVICE void finish(const Chunk& chunk, const Tile& at, Place place, const TileLane& lane,
                         uint32_t row, int sweep, Held<First, T>& held, Kept<First, T>& kept,
                         T* sums) {
    const auto* stored_scalars = chunk.scalars<typename Op::template Scalars<T>>();
    assume_global(stored_scalars);
    const auto scalars = *stored_scalars;
    T tile[Op::kArrays + Op::kSums][kVector];
    for_each_number<Op::kArrays>([&](auto number) {
      constexpr typename Op::Codes codes;
      constexpr int a = decltype(number)::kValue, slot = input_slot(a), in = Access::of(slot);
      if constexpr (!codes.may_use(slot)) {
      } else if constexpr (in == kKept) {
        constexpr int place_kept = Kept<First, T>::before(a);
        MTA_UNROLL
        for (int i = 0; i < kVector; ++i) tile[a][i] = kept.of(sweep, place_kept).at[i];
      } else if constexpr (in == kRowTotal) {
        fill(tile[a], held.totals[a]);
      } else if constexpr (in & kByColumn) {
        decode(raw[a], in_a_tile(codes.dtype(slot)), tile[a]);
      } else {
        T value[1];
        decode(single[a], codes.dtype(slot), value);
        fill(tile[a], value[0]);
      }
    });
    const uint64_t first = at.offset(kFull, row);
    Op::template apply<BF16, F16>(scalars, TileSpan{lane, static_cast<uint32_t>(first)}, tile);
    MTA_UNROLL
    for (int s = 0; s < Op::kSums; ++s) {
      const Fold fold = fold_of(Op::kFold, s);
      sums[s] = combine(fold, sums[s], lane_fold(fold, lane, tile[Op::kArrays + s]));
    }
    for_each_number<Op::kArrays>([&](auto number) {
      constexpr typename Op::Codes codes;
      constexpr int a = decltype(number)::kValue, slot = output_slot(a), out = Access::of(slot);
      constexpr Fold fold = Access::fold(a);
      if constexpr (!codes.may_use(slot)) {
      } else if constexpr (out == kFull) {
        auto encoded = encode(tile[a], in_a_tile(codes.dtype(slot)));
        lane.transfer<Store>(chunk.array<true>(slot), codes.dtype(slot), first, encoded);
      } else if constexpr (out == kKept) {
        constexpr int place_kept = Kept<First, T>::before(a);
        MTA_UNROLL
        for (int i = 0; i < kVector; ++i) kept.of(sweep, place_kept).at[i] = tile[a][i];
      } else if constexpr (out == kRowTotal) {
        held.totals[a] = combine(fold, held.totals[a], lane_fold(fold, lane, tile[a]));
      } else if constexpr (out == kColumnSums) {
        // What lies past the last column is never stored.
        MTA_UNROLL
        for (int i = 0; i < kVector; ++i) {
          if (lane.end) held.columns[a][i] = combine(fold, held.columns[a][i], tile[a][i]);
        }
      } else {
        const T sum = row_fold(fold, place, lane_fold(fold, lane, tile[a]));
        if ((place.x & (place.group - 1)) == 0 && lane.holds(0)) {
          store_sum(chunk.array<true>(slot), codes.dtype(slot), at.row_sum(row, lane.first), sum);
        }
      }
    });
  }

  Raw<T, kVector> raw[Op::kArrays];
  Raw<T, 1> single[Op::kArrays];
};

// The slot of the one whole array that the op loads, or else a negative number.
template <class Op>
MTA_DEVICE constexpr int only_load() {
  constexpr typename Op::Codes codes;
  int found = -1, count = 0;
  for (int slot = 0; slot < 2 * Op::kArrays; slot += 2) {
    if (codes.may_use(slot) && Op::Access::of(slot) == kFull) found = slot, ++count;
  }
  return count == 1 ? found : -1;
}

template <class Op>
MTA_DEVICE void prefetch_row(const Chunk& chunk, const Tile& at, Place place, uint32_t row) {
  if constexpr (constexpr int slot = only_load<Op>(); slot >= 0) {
    const uint32_t column = at.first_column + place.x * kVector;
    if (row >= at.end_row || column >= at.columns) return;
    const int width = byte_width(typename Op::Codes{}.dtype(slot));
    prefetch(chunk.array<true>(slot) + width * (at.offset(kFull, row) + column));
  }
}

// Every thread of the block takes the same turns, as they shuffle and wait for each other.
template <class Op, class T>
MTA_DEVICE void apply_to_tile(const Chunk& chunk, T* sums) {
  using Access = typename Op::Access;
  const Tile at(chunk);
  const Place place(at, threadIdx.x), lead(at, threadIdx.x & -kShuffleWidth);
  const auto lane_in = [&](uint32_t row, int sweep) {
    TileLane lane(at, place, sweep, chunk.codes.aligned());
    lane.end = row < at.end_row ? lane.end : 0;
    return lane;
  };
  Held<Op, T> held;
  Kept<Op, T> kept;
  MTA_UNROLL
  for (int a = 0; a < Op::kArrays; ++a) fill(held.columns[a], neutral<T>(Access::fold(a)));

  MTA_UNROLL
  for (int turn = 1; turn < kTurnsAhead; ++turn)
    prefetch_row<Op>(chunk, at, place, at.first_row + turn * place.down + place.y);
#pragma unroll 1
  for (uint32_t top = at.first_row; top < at.end_row; top += place.down) {
    prefetch_row<Op>(chunk, at, place, top + kTurnsAhead * place.down + place.y);
    const auto sweep_with = [&](auto op, int sweep) {
      // Threads that shuffle with each other rest together. Dividing their zeros would be slow.
      const uint32_t column = at.first_column + sweep * kSweep + lead.x * kVector;
      if (top + lead.y >= at.end_row || column >= at.columns) return;
      const uint32_t row = top + place.y;
      const TileLane lane = lane_in(row, sweep);
      RowOfTile<decltype(op), T> own;
      own.load(chunk, at, lane, row);
      own.finish(chunk, at, place, lane, row, sweep, held, kept, sums);
    };
    if constexpr (!Op::kHasNext) {
      sweep_with(Op{}, 0);
    } else {
      const int sweeps = parts_of(at.columns, kSweep);
      MTA_UNROLL
      for (int a = 0; a < Op::kArrays; ++a) held.totals[a] = neutral<T>(Access::fold(a));
#pragma unroll 1
      for (int sweep = 0; sweep < sweeps; ++sweep) sweep_with(Op{}, sweep);
      MTA_UNROLL
      for (int a = 0; a < Op::kArrays; ++a) {
        if (Access::of(output_slot(a)) != kRowTotal) continue;
        held.totals[a] = row_total(Access::fold(a), place, held.totals[a]);
      }
#pragma unroll 1
      for (int sweep = 0; sweep < sweeps; ++sweep) sweep_with(typename Op::Next{}, sweep);
    }
  }
  MTA_UNROLL
  for (int a = 0; a < Op::kArrays; ++a) {
    if (Access::of(output_slot(a)) != kColumnSums) continue;
    store_columns(Access::fold(a), at, place, lane_in(at.first_row, 0), held.columns[a],
                  chunk.array<true>(output_slot(a)), typename Op::Codes{}.dtype(output_slot(a)));
  }
}

}  // namespace mta::gpu
