// Packs the leaves of a call into launch tables.
#pragma once

#include <cstdint>
#include <vector>

#include "core/table.h"

namespace mta {

// HIP needs grid x block to stay below 2^32, and a block has 256 threads.
constexpr uint32_t kMaxBlocksPerLaunch = (1u << 24) - 1;

struct Leaf {
  void* data[kMaxSlots] = {};
  uint64_t size = 0;
  Codes codes;
};

// One validated FFI call.
struct Call {
  std::vector<Leaf> leaves;
  DType math = DType::kF32;
  const void* scalars = nullptr;
  void* partials = nullptr;
  void* total = nullptr;
};

constexpr uint64_t blocks_for(uint64_t size, int chunk) { return (size + chunk - 1) / chunk; }

class Planner {
 public:
  Planner(const Call& call, int chunk, uint32_t max_blocks = kMaxBlocksPerLaunch);

  uint64_t total_blocks() const { return total_blocks_; }
  bool fits_one_table(size_t arg_bytes) const;

  // Fills the next table and returns its number of blocks: 0 once every leaf has been planned.
  template <size_t Bytes>
  uint32_t next(Table<Bytes>& table) {
    return fill(table.header, table.words, table_capacity(Bytes, columns_.pointers));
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

  const Call& call_;
  const int chunk_;
  const uint32_t max_blocks_;
  std::vector<Piece> pieces_;
  Columns columns_;
  uint64_t total_blocks_ = 0;
  size_t planned_pieces_ = 0;
  uint64_t planned_blocks_ = 0;
};

}  // namespace mta
