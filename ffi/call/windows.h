// What only a positional call has: windows into shared buffers, tiles, and sums along axes.
#pragma once

#include "call/buffers.h"

namespace mta {
namespace {

// The buffers that a generated op's leaves have windows into. Each is read, and perhaps written.
struct Shared {
  Buffer read, written;
};

std::vector<Shared> read_shared(Buffers& buffers, const ffi::Dictionary& attributes) {
  std::vector<Shared> shared;
  if (!attributes.contains("buffers")) return shared;
  for (const int32_t is_written : per_leaf(attributes, "buffers")) {
    const Buffer read = buffers.next_operand();
    shared.push_back({read, is_written ? buffers.next_result() : Buffer{}});
  }
  return shared;
}

// Makes a leaf of each row, as windows and scale blocks do not lie a leaf's size apart.
void unroll_rows(Call& call) {
  if (call.rows * call.scalar_sets_per_row > kMaxScalarSets) reject("there are too many rows");
  const size_t leaves = call.leaves.size();
  call.leaves.reserve(call.rows * leaves);
  for (size_t i = leaves; i < call.rows * leaves; ++i) {
    Leaf& leaf = call.leaves.emplace_back(call.leaves[i - leaves]);
    leaf.scalar_set += call.scalar_sets_per_row;
    for (int slot = 0; slot < 2 * call.arrays; ++slot) {
      void*& data = leaf.data[slot];
      if (data) data = static_cast<char*>(data) + leaf.size * byte_width(leaf.dtypes[slot]);
    }
  }
  call.scalar_sets_per_row *= std::exchange(call.rows, 1);
}

uint64_t matrices_of(const Leaf& leaf) { return leaf.size / leaf.tiles.elements(kFull, 1); }

void read_tiles(Call& call, const ffi::Dictionary& attributes) {
  const int32_t* at = per_leaf(attributes, "tiles", 4 * call.leaves.size()).begin();
  for (Leaf& leaf : call.leaves) {
    const auto width = static_cast<uint32_t>(at[3]);
    if (*std::min_element(at, at + 4) < 1 || width & (width - 1) || width < kLeastTileWidth ||
        width > kMaxTileWidth) {
      reject("a leaf's tiles must have positive sides, and a width that is a power of two");
    }
    leaf.tiles = {uint32_t(at[0]), uint32_t(at[1]), uint32_t(at[2]), width};
    if (!leaf.size || leaf.size % leaf.tiles.elements(kFull, 1)) {
      reject("a leaf does not divide into its matrices");
    }
    at += 4;
  }
}

// Points a slot of a leaf, in each of the batch's `rows`, at its part of a buffer.
void open(Call& call, uint64_t rows, uint32_t index, uint32_t slot, const Buffer& buffer,
          uint64_t offset, int access) {
  const size_t leaves = call.leaves.size() / rows;
  const uint64_t stride = buffer.size / rows, width = byte_width(buffer.dtype);
  for (uint64_t row = 0; row < rows; ++row) {
    Leaf& leaf = call.leaves[row * leaves + index];
    leaf.data[slot] = static_cast<char*>(buffer.data) + (row * stride + offset) * width;
    leaf.dtypes[slot] = access == kByScaleBlock ? DType::kBytePerScaleBlock : buffer.dtype;
    if (!(access & kByColumn)) leaf.slots_without_vectors |= 1u << slot;
  }
}

void open_windows(Call& call, uint64_t rows, const std::vector<Shared>& shared,
                  const ffi::Dictionary& attributes) {
  constexpr size_t kFields = 5;
  const Ints windows = per_leaf(attributes, "windows");
  if (windows.size() % kFields) reject("attribute windows must have five entries for each");
  for (const int32_t* at = windows.begin(); at != windows.end(); at += kFields) {
    const uint32_t index = at[0], slot = at[1], number = at[2], offset = at[3], access = at[4];
    if (index >= call.leaves.size() / rows || slot >= 2u * call.arrays || number >= shared.size()) {
      reject("a window names a leaf, a slot or a buffer that is not there");
    }
    const Leaf& leaf = call.leaves[index];
    if (access > kByScaleBlock || (access < kFull && (!leaf.tiles.rows || slot % 2))) {
      reject("a window of leaf " + to_string(index) + " has an access that it cannot have");
    }
    const Buffer& buffer = slot % 2 ? shared[number].written : shared[number].read;
    const uint64_t size = access < kFull
                              ? leaf.tiles.elements(access, matrices_of(leaf))
                              : blocks_for(leaf.size, access == kByScaleBlock ? kScaleBlock : 1);
    if (offset + size > buffer.size / rows) {
      reject("a window of leaf " + to_string(index) + " does not lie within its buffer");
    }
    open(call, rows, index, slot, buffer, offset, access);
  }
}

void open_partial_sums(Call& call, uint64_t rows, Buffers& buffers,
                       const ffi::Dictionary& attributes) {
  constexpr size_t kFields = 3;
  const Ints sums = per_leaf(attributes, "axis_sums");
  if (sums.size() % kFields) reject("attribute axis_sums must have three entries for each");
  for (const int32_t* at = sums.begin(); at != sums.end(); at += kFields) {
    const uint32_t index = at[0], array = at[1], access = at[2];
    if (index >= call.leaves.size() / rows || array >= uint32_t(call.arrays) ||
        (access != kRowSums && access != kColumnSums)) {
      reject("a sum names a leaf, an array or an axis that is not there");
    }
    const Leaf& leaf = call.leaves[index];
    const uint64_t parts = access == kRowSums ? leaf.tiles.row_parts() : leaf.tiles.down();
    const Buffer result = buffers.next_result();
    expect_math_dtype(result, "partial sums");
    expect_size(result, "partial sums",
                rows * parts * leaf.tiles.elements(access, matrices_of(leaf)));
    open(call, rows, index, output_slot(array), result, 0, kRowSums);  // They are stored singly.
  }
}

void count_tiles(Call& call) {
  for (Leaf& leaf : call.leaves) {
    call.tiled_elements += leaf.size;
    leaf.size = matrices_of(leaf) * leaf.tiles.down() * leaf.tiles.across();
    if (leaf.size > kMaxBlocksPerLaunch) reject("a leaf has too many tiles");
  }
}

}  // namespace
}  // namespace mta
