// The launch table: the one argument of every kernel.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/op.h"

namespace mta {

// What all of a kernel's arguments may take together.
constexpr size_t kSmallArgBytes = 4096;
constexpr size_t kLargeArgBytes = 32764;

constexpr uintptr_t kVectorBytes = 16;

// The dtype of each slot of a leaf, two facts about its arrays, and the op's flags, in one word.
struct Codes {
  static constexpr uint32_t kAligned = 1u << (kDTypeBits * kMaxSlots);
  static constexpr uint32_t kAllHalf = kAligned << 1;
  static constexpr int kFlagShift = kDTypeBits * kMaxSlots + 2;
  static constexpr uint32_t kMaxFlags = UINT32_MAX >> kFlagShift;

  uint32_t bits = 0;

  MTA_INLINE DType dtype(int slot) const {
    return static_cast<DType>((bits >> (kDTypeBits * slot)) & (kDTypeCount - 1));
  }
  MTA_INLINE bool aligned() const { return bits & kAligned; }
  MTA_INLINE bool all_half() const { return bits & kAllHalf; }
  MTA_INLINE uint32_t flags() const { return bits >> kFlagShift; }

  void set_dtype(int slot, DType dtype) {
    bits &= ~(uint32_t{kDTypeCount - 1} << (kDTypeBits * slot));
    bits |= static_cast<uint32_t>(dtype) << (kDTypeBits * slot);
  }
  void add_flags(uint32_t flags) { bits |= flags << kFlagShift; }
};

// Where a slot's pointer stands in a leaf's record. Column 0 is the size, so 0 means "unused". An
// output that is written in place shares its input's column.
struct Columns {
  uint8_t of_slot[kMaxSlots] = {};
  uint16_t pointers = 0;
};

struct TableHeader {
  const void* scalars;
  void* partials;  // A reduction writes one sum per block here.
  Columns columns;
  uint16_t leaves;
};

// `words` starts with one key per leaf: its codes above the count of blocks up to its end. Keys are
// kept together so that the search touches few cache lines. One record per leaf follows: its size,
// then its pointers.
template <size_t Bytes>
struct Table {
  TableHeader header;
  uint64_t words[(Bytes - sizeof(TableHeader)) / sizeof(uint64_t)];

  MTA_INLINE uint32_t blocks_through(uint32_t leaf) const {
    return static_cast<uint32_t>(words[leaf]);
  }
};

static_assert(sizeof(Table<kSmallArgBytes>) <= kSmallArgBytes);
static_assert(sizeof(Table<kLargeArgBytes>) <= kLargeArgBytes);

constexpr size_t table_capacity(size_t arg_bytes, size_t pointers_per_leaf) {
  return (arg_bytes - sizeof(TableHeader)) / sizeof(uint64_t) / (2 + pointers_per_leaf);
}

static_assert(table_capacity(kSmallArgBytes, kMaxSlots) > 0);
static_assert(table_capacity(kLargeArgBytes, 0) <= UINT16_MAX);

// One block's share of one leaf.
template <size_t Bytes>
class Chunk {
 public:
  MTA_INLINE Chunk(const Table<Bytes>& table, uint32_t block, int chunk_size) : table_(table) {
    uint32_t leaf = 0;
    for (uint32_t last = table.header.leaves - 1; leaf < last;) {
      const uint32_t middle = (leaf + last) / 2;
      if (block < table.blocks_through(middle)) {
        last = middle;
      } else {
        leaf = middle + 1;
      }
    }
    codes.bits = static_cast<uint32_t>(table.words[leaf] >> 32);
    record_ = table.header.leaves + leaf * (1 + table.header.columns.pointers);
    begin = uint64_t{block - (leaf ? table.blocks_through(leaf - 1) : 0)} * chunk_size;
    const uint64_t remaining = table.words[record_] - begin;
    size = remaining < static_cast<uint64_t>(chunk_size) ? static_cast<int>(remaining) : chunk_size;
  }

  // The leaf's array in a slot, or null if the leaf does not use the slot.
  MTA_INLINE char* array(int slot) const {
    const uint32_t column = table_.header.columns.of_slot[slot];
    return reinterpret_cast<char*>(column ? table_.words[record_ + column] : 0);
  }

  Codes codes;
  uint64_t begin;
  int size;

 private:
  const Table<Bytes>& table_;
  uint32_t record_;
};

}  // namespace mta
