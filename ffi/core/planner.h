// Packs the leaves of a call into launch tables.
#pragma once

#include <cstdint>
#include <vector>

#include "core/tiles.h"

namespace mta {

struct Leaf {
  void* data[kMaxSlots] = {};
  DType dtypes[kMaxSlots] = {};
  uint64_t size = 0;  // Of one row. With tiles, it is their number.
  Tiles tiles;
  uint32_t flags = 0;
  uint32_t slots_without_vectors = 0;  // A bit for each whose alignment does not matter.
  uint32_t scalar_set = 0;
};

// One validated FFI call.
struct Call {
  std::vector<Leaf> leaves;
  DType math = DType::kF32;
  const void* scalars = nullptr;
  uint64_t rows = 1;
  uint32_t scalar_sets_per_row = 1;
  int arrays = kMaxArrays;      // No leaf has more.
  uint64_t tiled_elements = 0;  // Of all leaves, if they have tiles.
  Totals totals;
  std::vector<Segment> segments;
};

constexpr uint64_t blocks_for(uint64_t size, int chunk) { return (size + chunk - 1) / chunk; }

class Planner {
 public:
  Planner(const Call& call, int chunk, uint32_t max_blocks = kMaxBlocksPerLaunch);

  bool fits_one_table(size_t arg_bytes) const;

  // Fills the next table and returns its number of blocks: 0 once every leaf has been planned.
  template <size_t Bytes>
  uint32_t next(Table<Bytes>& table) {
    const uint32_t blocks =
        fill(table.header, table.words, table_capacity(Bytes, columns_.pointers));
    if (blocks) write_guide(table, table.guide, table.kGuideEntries);
    return blocks;
  }

 private:
  // A whole leaf, or a part of one that has more blocks than a launch may.
  struct Piece {
    const Leaf* leaf;
    uint64_t begin;
    uint64_t size;
  };

  void assign_columns();
  uint32_t fill(TableHeader& header, uint64_t* words, size_t capacity);
  void write_record(const Piece& piece, uint64_t* record) const;
  static void write_guide(TableView table, uint16_t* guide, uint32_t entries);

  const Call& call_;
  const int chunk_;
  const uint32_t max_blocks_;
  std::vector<Piece> pieces_;
  Columns columns_;
  size_t planned_pieces_ = 0;
  uint64_t planned_blocks_ = 0;
};

}  // namespace mta
