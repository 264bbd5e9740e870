// The launch table: the one argument of every kernel.
#pragma once

#include "core/op.h"

namespace mta {

// What all of a kernel's arguments may take together.
constexpr size_t kSmallArgBytes = 4096;
constexpr size_t kLargeArgBytes = 32764;

// HIP needs grid x block to stay below 2^32, and a block has 256 threads.
constexpr uint32_t kMaxBlocksPerLaunch = (1u << 24) - 1;
constexpr uint64_t kMaxRowsPerLaunch = 65535;

constexpr uintptr_t kVectorBytes = 16;

// The dtypes of a leaf's first slots, two facts about its arrays, and the op's flags, in one word.
struct Codes {
  static constexpr int kSlots = 2 * kMaxCodedArrays;
  static constexpr uint32_t kAligned = 1u << (kDTypeBits * kSlots);
  static constexpr uint32_t kAllHalf = kAligned << 1;  // No array is wider than 16 bits.
  static constexpr int kFlagShift = kDTypeBits * kSlots + 2;
  static constexpr uint32_t kMaxFlags = ~0u >> kFlagShift;

  static constexpr bool kKnowsSlots = false;  // Whether a slot that it may use is in use.

  uint32_t bits = 0;

  MTA_INLINE bool may_use(int /*slot*/) const { return true; }
  MTA_INLINE DType dtype(int slot) const {
    return static_cast<DType>((bits >> (kDTypeBits * slot)) & (kFloatDTypes - 1));
  }
  MTA_INLINE bool aligned() const { return bits & kAligned; }
  MTA_INLINE bool all_half() const { return bits & kAllHalf; }
  MTA_INLINE uint32_t flags() const { return bits >> kFlagShift; }
};

// For a leaf whose arrays all have one dtype. Its code has no branches on them.
template <DType Stored>
struct UniformCodes : Codes {
  static_assert(Stored == DType::kF32 || Stored == DType::kBF16);

  // An unused slot has the code of f32, but for the first output's, which may say how to round.
  static MTA_INLINE bool fit(Codes codes) {
    constexpr uint32_t kAll = kAligned - 1, kNeither = kAll / 3 * 2;
    if (Stored == DType::kF32) return !(codes.bits & kAll);
    return codes.all_half() && !(codes.bits & kNeither) && codes.dtype(output_slot(0)) == Stored;
  }

  MTA_INLINE constexpr DType dtype(int /*slot*/) const { return Stored; }
  MTA_INLINE constexpr bool all_half() const { return Stored == DType::kBF16; }
};

// Where a slot's pointer stands in a leaf's record. Column 0 is the size, so 0 means "unused". An
// output that is written in place shares its input's column.
struct Columns {
  uint8_t of_slot[kMaxSlots] = {};
  uint16_t pointers = 0;  // With the two words of a tiled leaf, which come last.
};

// Under vmap, every array is made of equal rows. A row has scalars and sums of its own.
struct TableHeader {
  const void* scalars;
  void* partials;  // Each block of an op with sums writes them here.
  uint64_t first_row;
  uint32_t scalar_sets_per_row;
  uint32_t blocks_per_row;  // Over all the tables of the call.
  Columns columns;
  uint16_t leaves;
  int32_t chunk;  // Elements in one block of work.
};

// The size of a leaf's row shares a word with the number of its set of scalars.
constexpr int kSizeBits = 40;
constexpr uint64_t kMaxScalarSets = uint64_t{1} << (64 - kSizeBits);

constexpr size_t kBytesPerGuideEntry = 256;

// `words` starts with one key per leaf: its codes above the count of blocks up to its end. Keys are
// kept together so that the search touches few cache lines. One record per leaf follows: its size,
// then its pointers.
//
// Each step of the search can miss a GPU's small cache of arguments, so `guide` narrows it first.
// It holds a shift, and then for each i the leaf of block `i << shift`, or else the last leaf.
template <size_t Bytes>
struct Table {
  static constexpr size_t kGuideEntries = (Bytes + kBytesPerGuideEntry - 1) / kBytesPerGuideEntry;
  static constexpr size_t kWords =
      (Bytes - sizeof(TableHeader) - kGuideEntries * sizeof(uint16_t)) / sizeof(uint64_t);

  TableHeader header;
  uint64_t words[kWords];
  uint16_t guide[kGuideEntries];
};

// A table of either size.
struct TableView {
  template <size_t Bytes>
  MTA_INLINE TableView(const Table<Bytes>& table)
      : header(table.header), words(table.words), guide(table.guide) {}

  MTA_INLINE uint32_t blocks_through(uint32_t leaf) const {
    return static_cast<uint32_t>(words[leaf]);
  }
  MTA_INLINE uint32_t blocks() const { return blocks_through(header.leaves - 1); }

  MTA_INLINE uint32_t leaf_of(uint32_t block) const {
    const uint32_t entry = 1 + (block >> guide[0]);
    uint32_t leaf = guide[entry];
    for (uint32_t last = guide[entry + 1]; leaf < last;) {
      const uint32_t middle = (leaf + last) / 2;
      if (block < blocks_through(middle)) {
        last = middle;
      } else {
        leaf = middle + 1;
      }
    }
    return leaf;
  }

  const TableHeader& header;
  const uint64_t* words;
  const uint16_t* guide;
};

static_assert(sizeof(Table<kSmallArgBytes>) <= kSmallArgBytes);
static_assert(sizeof(Table<kLargeArgBytes>) <= kLargeArgBytes);

MTA_INLINE constexpr size_t table_capacity(size_t arg_bytes, size_t pointers_per_leaf) {
  const bool large = arg_bytes == kLargeArgBytes;
  return (large ? Table<kLargeArgBytes>::kWords : Table<kSmallArgBytes>::kWords) /
         (2 + pointers_per_leaf);
}

static_assert(table_capacity(kSmallArgBytes, kMaxSlots + 2) > 0);
static_assert(table_capacity(kLargeArgBytes, 0) <= 0xffff);

// One block's share of one row of one leaf.
class Chunk {
 public:
  MTA_INLINE Chunk(TableView table, uint32_t block, uint32_t row)
      : table_(table), block_(block), row_(table.header.first_row + row) {
    const int chunk_size = table.header.chunk;
    const uint32_t leaf = table.leaf_of(block);
    codes.bits = static_cast<uint32_t>(table.words[leaf] >> 32);
    record_ = table.header.leaves + leaf * (1 + table.header.columns.pointers);
    const uint64_t row_size = table.words[record_] & ((uint64_t{1} << kSizeBits) - 1);
    const uint64_t at = uint64_t{block - (leaf ? table.blocks_through(leaf - 1) : 0)} * chunk_size;
    const uint64_t remaining = row_size - at;
    begin = row_ * row_size + at;
    size = remaining < static_cast<uint64_t>(chunk_size) ? static_cast<int>(remaining) : chunk_size;
  }

  // How many elements come before the first at which a vector can start: one of eight half values,
  // or of four of any type. Under vmap, a row may begin anywhere.
  MTA_INLINE int unaligned_head() const {
    const int head = -static_cast<uint32_t>(begin) & (codes.all_half() ? 7 : 3);
    return codes.aligned() && head < size ? head : size;
  }

  template <class Scalars>
  MTA_INLINE const Scalars* scalars() const {
    const uint64_t set = table_.words[record_] >> kSizeBits;
    const TableHeader& header = table_.header;
    return static_cast<const Scalars*>(header.scalars) + row_ * header.scalar_sets_per_row + set;
  }

  template <int Sums, class T>
  MTA_INLINE void write_partials(const T* sums) const {
    const TableHeader& header = table_.header;
    T* partials = static_cast<T*>(header.partials) + (row_ * header.blocks_per_row + block_) * Sums;
    MTA_UNROLL
    for (int s = 0; s < Sums; ++s) partials[s] = sums[s];
  }

  // The leaf's array in a slot, or null if the leaf does not use the slot.
  template <bool InUse = false>
  MTA_INLINE char* array(int slot) const {
    const uint32_t column = table_.header.columns.of_slot[slot];
    return reinterpret_cast<char*>(InUse || column ? table_.words[record_ + column] : 0);
  }

  MTA_INLINE uint64_t word_from_end(int back) const {
    return table_.words[record_ + table_.header.columns.pointers - back];
  }

  Codes codes;
  uint64_t begin;
  int size;

 private:
  TableView table_;
  uint32_t block_;
  uint64_t row_;
  uint32_t record_;
};

}  // namespace mta
