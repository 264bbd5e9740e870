// A leaf as a stack of matrices, cut into tiles. It serves generated ops that sum along axes, or
// that have operands which lack some. jax_mta/_launch/tiles.py chooses the tiles.
#pragma once

#include "core/table.h"

namespace mta {

// Which of a leaf's axes the array in a slot has. An output that lacks the rows or the columns gets
// partial sums over them, with an axis for the parts after that of the matrices.
enum Access : uint8_t {
  kByColumn = 1,
  kByRow = 2,
  kByMatrix = 4,
  kFull = 7,
  kByScaleBlock = 8,
  // A functor may have a `Next`, which runs when the block has finished its rows. These two pass
  // from the one to the other, and never to memory.
  kKept = 9,
  kRowTotal = 10,
  kMaxima = 16,  // With an output: its sums are maxima.
};
constexpr int kColumnSums = kByMatrix | kByColumn, kRowSums = kByMatrix | kByRow;

constexpr uint32_t kRowPart = 256;  // The most columns in one partial sum of a row.
constexpr uint32_t kLeastTileWidth = 8;
constexpr uint32_t kMaxTileWidth = 8192;

MTA_INLINE constexpr uint32_t parts_of(uint32_t size, uint32_t part) {
  return (size + part - 1) / part;
}

// The last two words of a leaf's record.
struct Tiles {
  uint32_t rows = 0, columns = 0;  // Of a matrix.
  uint32_t height = 0, width = 0;  // Of a tile. The width is a power of two.

  MTA_INLINE uint32_t down() const { return parts_of(rows, height); }
  MTA_INLINE uint32_t across() const { return parts_of(columns, width); }
  MTA_INLINE uint32_t row_part() const { return width < kRowPart ? width : kRowPart; }
  MTA_INLINE uint32_t row_parts() const { return parts_of(columns, row_part()); }

  MTA_INLINE uint64_t elements(int access, uint64_t matrices) const {
    return (access & kByMatrix ? matrices : 1) * (access & kByRow ? rows : 1) *
           (access & kByColumn ? columns : 1);
  }
};

// One block's tile. In a tiled call, a leaf's size counts its tiles, and a chunk is one of them.
struct Tile : Tiles {
  MTA_INLINE explicit Tile(const Chunk& chunk) {
    const uint64_t sides = chunk.word_from_end(1), tile = chunk.word_from_end(0);
    rows = static_cast<uint32_t>(sides), columns = static_cast<uint32_t>(sides >> 32);
    height = static_cast<uint32_t>(tile), width = static_cast<uint32_t>(tile >> 32);
    const auto number = static_cast<uint32_t>(chunk.begin);
    const uint32_t band = number / across();
    matrix = band / down();
    row_band = band - matrix * down();
    first_row = row_band * height, first_column = (number - band * across()) * width;
    end_row = rows - first_row < height ? rows : first_row + height;
  }

  // Of a row's first element, in an array with this access.
  MTA_INLINE uint64_t offset(int access, uint32_t row) const {
    uint64_t at = access & kByMatrix ? matrix : 0;
    if (access & kByRow) at = at * rows + row;
    return access & kByColumn ? at * columns : at;
  }

  MTA_INLINE uint64_t row_sum(uint32_t row, uint32_t column) const {
    return (uint64_t{matrix} * row_parts() + column / row_part()) * rows + row;
  }
  MTA_INLINE uint64_t column_sums() const {
    return (uint64_t{matrix} * down() + row_band) * columns;
  }

  uint32_t matrix, row_band, first_row, end_row, first_column;
};

// What a tiled functor says of its slots.
template <int... OfSlots>
struct Accesses {
  static MTA_INLINE constexpr int marked(int slot) {
    int at = 0, found = 0;
    ((found = at++ == slot ? OfSlots : found), ...);
    return found;
  }
  static MTA_INLINE constexpr int of(int slot) { return marked(slot) & ~kMaxima; }
  static MTA_INLINE constexpr Fold fold(int array) {
    return marked(output_slot(array)) & kMaxima ? Fold::kMax : Fold::kSum;
  }
};

// Calls `visit` with each number below `Count` as a type, so that it is known when compiling.
template <int N>
struct Number {
  static constexpr int kValue = N;
};

template <int Count, class Visit>
MTA_INLINE void for_each_number(Visit visit) {
  if constexpr (Count > 0) {
    for_each_number<Count - 1>(visit);
    visit(Number<Count - 1>{});
  }
}

}  // namespace mta
