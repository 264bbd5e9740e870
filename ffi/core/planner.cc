#include "core/planner.h"

#include <algorithm>
#include <stdexcept>

namespace mta {
namespace {

// Worked out here once, so that no GPU thread has to.
Codes codes_of(const Leaf& leaf, int slots) {
  uint32_t bits = leaf.flags << Codes::kFlagShift | Codes::kAligned | Codes::kAllHalf;
  for (int slot = 0; slot < slots; ++slot) {
    const uint32_t code = static_cast<uint32_t>(leaf.dtypes[slot]);
    if (slot < Codes::kSlots && code < kFloatDTypes) bits |= code << (kDTypeBits * slot);
    if (!leaf.data[slot]) continue;
    const bool has_vectors = !(leaf.slots_without_vectors >> slot & 1);
    if (has_vectors && reinterpret_cast<uintptr_t>(leaf.data[slot]) % kVectorBytes)
      bits &= ~Codes::kAligned;
    if (byte_width(leaf.dtypes[slot]) > 2) bits &= ~Codes::kAllHalf;
  }
  return {bits};
}

static_assert(uint64_t{kMaxBlocksPerLaunch} * kReductionChunk >> kSizeBits == 0);

}  // namespace

Planner::Planner(const Call& call, int chunk, uint32_t max_blocks)
    : call_(call), chunk_(chunk), max_blocks_(max_blocks) {
  const uint64_t max_size = uint64_t{max_blocks} * chunk;
  pieces_.reserve(call.leaves.size());
  for (const Leaf& leaf : call.leaves) {
    // A kernel takes a piece's size for the distance between its rows.
    if (leaf.size > max_size && call.rows > 1) throw std::invalid_argument("a row is too long");
    for (uint64_t begin = 0; begin < leaf.size; begin += max_size) {
      pieces_.push_back({&leaf, begin, std::min(max_size, leaf.size - begin)});
    }
  }
  assign_columns();
}

void Planner::assign_columns() {
  for (int array = 0; array < call_.arrays; ++array) {
    const int in = input_slot(array), out = output_slot(array);
    bool read = false, written = false, in_place = true;
    for (const Piece& piece : pieces_) {
      const Leaf& leaf = *piece.leaf;
      read |= leaf.data[in] != nullptr;
      written |= leaf.data[out] != nullptr;
      in_place &= leaf.data[in] == leaf.data[out];
    }
    if (read) columns_.of_slot[in] = ++columns_.pointers;
    if (written) columns_.of_slot[out] = in_place ? columns_.of_slot[in] : ++columns_.pointers;
  }
  if (call_.tiled_elements) columns_.pointers += 2;
}

bool Planner::fits_one_table(size_t arg_bytes) const {
  return pieces_.size() <= table_capacity(arg_bytes, columns_.pointers);
}

uint32_t Planner::fill(TableHeader& header, uint64_t* words, size_t capacity) {
  const Piece* pieces = pieces_.data() + planned_pieces_;
  const size_t available = std::min(capacity, pieces_.size() - planned_pieces_);
  uint32_t blocks = 0;
  size_t leaves = 0;
  for (; leaves < available; ++leaves) {
    const uint64_t through = blocks + blocks_for(pieces[leaves].size, chunk_);
    if (through > max_blocks_) break;
    blocks = static_cast<uint32_t>(through);
    words[leaves] = uint64_t{codes_of(*pieces[leaves].leaf, 2 * call_.arrays).bits} << 32 | blocks;
  }
  for (size_t i = 0; i < leaves; ++i) {
    write_record(pieces[i], words + leaves + i * (1 + columns_.pointers));
  }

  const Totals& totals = call_.totals;
  char* partials = static_cast<char*>(totals.partials);
  if (partials) partials += planned_blocks_ * totals.sums * byte_width(call_.math);
  header = {call_.scalars,
            partials,
            /*first_row=*/0,
            call_.scalar_sets_per_row,
            totals.blocks_per_row,
            columns_,
            static_cast<uint16_t>(leaves),
            chunk_};
  planned_pieces_ += leaves;
  planned_blocks_ += blocks;
  return blocks;
}

void Planner::write_record(const Piece& piece, uint64_t* record) const {
  record[0] = uint64_t{piece.leaf->scalar_set} << kSizeBits | piece.size;
  for (int slot = 0; slot < 2 * call_.arrays; ++slot) {
    if (!columns_.of_slot[slot]) continue;
    const auto base = reinterpret_cast<uint64_t>(piece.leaf->data[slot]);
    const uint64_t offset = piece.begin * byte_width(piece.leaf->dtypes[slot]);
    record[columns_.of_slot[slot]] = base ? base + offset : 0;
  }
  if (const Tiles& tiles = piece.leaf->tiles; call_.tiled_elements) {
    record[columns_.pointers - 1] = uint64_t{tiles.columns} << 32 | tiles.rows;
    record[columns_.pointers] = uint64_t{tiles.width} << 32 | tiles.height;
  }
}

void Planner::write_guide(TableView table, uint16_t* guide, uint32_t entries) {
  // The shift takes one entry, and another ends the last range of blocks.
  uint16_t shift = 0;
  while ((table.blocks() - 1) >> shift >= entries - 2) ++shift;
  guide[0] = shift;
  uint16_t leaf = 0;
  for (uint32_t i = 0; i + 1 < entries; ++i) {
    while (leaf + 1 < table.header.leaves && table.blocks_through(leaf) <= i << shift) ++leaf;
    guide[1 + i] = leaf;
  }
}

}  // namespace mta
