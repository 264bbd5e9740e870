// Turns an XLA call frame into a validated Call. docs/architecture.md describes the call format.
// It is a part of handler.cc, as XLA's ffi.h is too slow to compile twice.
#pragma once

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <utility>

#include "core/backend.h"
#include "handler.h"
#include "xla/ffi/api/ffi.h"

namespace mta {
namespace {

namespace ffi = xla::ffi;
using Ints = ffi::Span<const int32_t>;
using std::to_string;

struct Buffer {
  void* data;
  uint64_t size;
  DType dtype;
};

[[noreturn]] void reject(const std::string& message) { throw std::invalid_argument(message); }

// The parts from `start` to before `stop`, of a buffer that has `parts` of equal size.
Buffer part_of(const Buffer& whole, int64_t start, int64_t stop, int64_t parts) {
  if (start < 0 || start >= stop || stop > parts || whole.size % parts) {
    reject("a buffer of " + to_string(whole.size) + " elements has no parts " + to_string(start) +
           " to " + to_string(stop) + " of " + to_string(parts));
  }
  const uint64_t size = whole.size / parts;
  return {static_cast<char*>(whole.data) + start * size * byte_width(whole.dtype),
          (stop - start) * size, whole.dtype};
}

// Hands out a call's operands and results in order.
class Buffers {
 public:
  Buffers(ffi::RemainingArgs operands, ffi::RemainingRets results, bool takes_integers)
      : operands_(operands), results_(results), takes_integers_(takes_integers) {}

  Buffer next_operand() {
    const auto buffer = operands_.get<ffi::AnyBuffer>(operand_);
    if (!buffer.has_value()) reject("too few operands: got " + to_string(operands_.size()));
    Buffer next = checked(*buffer, "operand ", operand_);
    if (view_ != views_end_ && size_t(view_[0]) == operand_) {
      next = part_of(next, view_[1], view_[2], view_[3]);
      view_ += kViewFields;
    }
    ++operand_;
    return next;
  }

  // Some operands are only a part of their buffer. XLA would have to copy that part out.
  void set_views(Ints views) {
    if (views.size() % kViewFields) reject("attribute views must have four entries for each");
    view_ = views.begin(), views_end_ = views.end();
  }

  // Makes the next result stand for `parts` results of equal size.
  void divide_next_result(int64_t parts) {
    stack_ = next_result();
    parts_ = parts;
  }

  Buffer next_result() {
    if (part_ < parts_) {
      ++part_;
      return part_of(stack_, part_ - 1, part_, parts_);
    }
    auto buffer = results_.get<ffi::AnyBuffer>(result_);
    if (!buffer.has_value()) reject("too few results: got " + to_string(results_.size()));
    return checked(**buffer, "result ", result_++);
  }

  void expect_end() const {
    if (view_ != views_end_) reject("a view names an operand that is not there, or out of order");
    if (part_ != parts_) reject("a stacked call must have one result for each leaf");
    if (operand_ != operands_.size()) reject("too many operands: expected " + to_string(operand_));
    if (result_ != results_.size()) reject("too many results: expected " + to_string(result_));
  }

 private:
  Buffer checked(const ffi::AnyBuffer& buffer, const char* role, size_t index) const {
    const auto as = [&](DType dtype) {
      return Buffer{buffer.untyped_data(), buffer.element_count(), dtype};
    };
    switch (buffer.element_type()) {
      case ffi::F32:
        return as(DType::kF32);
      case ffi::BF16:
        return as(DType::kBF16);
      case ffi::F16:
        return as(DType::kF16);
      case ffi::F64:
        return as(DType::kF64);
      default:
        break;
    }
    for (const DType dtype : {DType::kBits8, DType::kBits16, DType::kBits32}) {
      if (takes_integers_ && ffi::ByteWidth(buffer.element_type()) == size_t(byte_width(dtype))) {
        return as(dtype);
      }
    }
    reject(role + to_string(index) + " has a dtype other than f32, bf16, f16 and f64");
  }

  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  bool takes_integers_;
  size_t operand_ = 0;
  size_t result_ = 0;
  static constexpr size_t kViewFields = 4;
  const int32_t *view_ = nullptr, *views_end_ = nullptr;
  Buffer stack_{};
  int64_t part_ = 0, parts_ = 0;
};

void expect_math_dtype(const Buffer& buffer, const std::string& name) {
  if (buffer.dtype != DType::kF32 && buffer.dtype != DType::kF64)
    reject(name + " must have dtype f32 or f64");
}

void expect_size(const Buffer& buffer, const std::string& name, uint64_t size) {
  if (buffer.size != size) {
    reject(name + " must have " + to_string(size) + " elements, not " + to_string(buffer.size));
  }
}

// Adds a leaf to a call, and checks its arrays against each other.
class LeafReader {
 public:
  LeafReader(Call& call, uint32_t flags)
      : call_(call), index_(call.leaves.size()), leaf_(call.leaves.emplace_back()) {
    if (flags > Codes::kMaxFlags) reject("has flags out of range");
    leaf_.flags = flags;
  }

  [[noreturn]] void reject(const std::string& message) const {
    mta::reject("leaf " + to_string(index_) + " " + message);
  }

  void set_dtype(int slot, DType dtype) {
    if (byte_width(dtype) > byte_width(call_.math)) {
      reject("has dtype f64, but the call computes in f32");
    }
    leaf_.dtypes[slot] = dtype;
  }

  void set_slot(int slot, const Buffer& buffer) {
    if (buffer.size != size_.value_or(buffer.size)) {
      reject("has arrays of different sizes: " + to_string(*size_) + " and " +
             to_string(buffer.size));
    }
    if (buffer.size % call_.rows) reject("does not divide into " + to_string(call_.rows) + " rows");
    size_ = buffer.size;
    leaf_.size = buffer.size / call_.rows;
    leaf_.data[slot] = buffer.data;
    set_dtype(slot, buffer.dtype);
  }

  void set_slots(const OpSpec& op, Buffers& buffers, uint32_t slots) {
    if (slots >> (2 * op.arrays)) reject("names a slot that the op does not have");
    for (int array = 0; array < op.arrays; ++array) {
      const bool read = slots >> input_slot(array) & 1;
      if (!read && op.required_arrays >> array & 1) reject("lacks a required input");
      if (read) set_slot(input_slot(array), buffers.next_operand());
      if (!(slots >> output_slot(array) & 1)) continue;
      if (!(op.written_arrays >> array & 1)) reject("names an output that the op does not have");
      if (!read && array > 0 && !op.generated) reject("has an output without its input");
      set_slot(output_slot(array), buffers.next_result());
    }
  }

  void set_result_dtype(uint32_t code) {
    constexpr int slot = output_slot(0);
    if (code >= kFloatDTypes) reject("has an unknown result dtype");
    if (leaf_.data[slot] && leaf_.dtypes[slot] != static_cast<DType>(code)) {
      reject("has a first result whose dtype is not the one declared");
    }
    set_dtype(slot, static_cast<DType>(code));
  }

  void set_scalar_set(uint32_t set) {
    if (set >= call_.scalar_sets_per_row) reject("names a set of scalars that is not there");
    leaf_.scalar_set = set;
  }

 private:
  const Call& call_;
  const size_t index_;
  Leaf& leaf_;
  std::optional<uint64_t> size_;
};

Ints per_leaf(const ffi::Dictionary& attributes, const std::string& name,
              std::optional<size_t> leaves = {}) {
  const auto values = attributes.get<Ints>(name);
  if (!values.has_value()) reject("attribute " + name + " must be an int32 array");
  if (values->size() != leaves.value_or(values->size())) {
    reject("attribute " + name + " must have one entry per leaf");
  }
  return *values;
}

uint64_t number(const ffi::Dictionary& attributes, const std::string& name, int64_t least,
                int64_t most) {
  const auto value = attributes.get<int64_t>(name);
  if (!value.has_value() || *value < least || *value > most) {
    reject("attribute " + name + " must be an int64 from " + to_string(least) + " to " +
           to_string(most));
  }
  return *value;
}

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

// Makes a leaf of each row, as windows and runs do not lie a leaf's size apart.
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

void open_windows(Call& call, uint64_t rows, const std::vector<Shared>& shared,
                  const ffi::Dictionary& attributes) {
  constexpr size_t kFields = 5;
  const Ints windows = per_leaf(attributes, "windows");
  if (windows.size() % kFields) reject("attribute windows must have five entries for each");
  const size_t leaves = call.leaves.size() / rows;
  for (const int32_t* at = windows.begin(); at != windows.end(); at += kFields) {
    const uint32_t index = at[0], slot = at[1], number = at[2], offset = at[3], per_run = at[4];
    if (index >= leaves || slot >= 2u * call.arrays || number >= shared.size()) {
      reject("a window names a leaf, a slot or a buffer that is not there");
    }
    const Buffer& buffer = slot % 2 ? shared[number].written : shared[number].read;
    const uint64_t stride = buffer.size / rows, width = byte_width(buffer.dtype);
    if (offset + blocks_for(call.leaves[index].size, per_run ? kRun : 1) > stride) {
      reject("a window of leaf " + to_string(index) + " does not lie within its buffer");
    }
    for (uint64_t row = 0; row < rows; ++row) {
      Leaf& leaf = call.leaves[row * leaves + index];
      leaf.data[slot] = static_cast<char*>(buffer.data) + (row * stride + offset) * width;
      leaf.dtypes[slot] = per_run ? DType::kBytePerRun : buffer.dtype;
    }
  }
}

void read_elementwise(Call& call, const OpSpec& op, Buffers& buffers,
                      const ffi::Dictionary& attributes, Ints flags) {
  const Ints slots = per_leaf(attributes, "slots", flags.size());
  const Ints result_dtypes =
      op.generated ? Ints{} : per_leaf(attributes, "result_dtypes", flags.size());
  const Ints scalar_sets = per_leaf(attributes, "scalar_sets", flags.size());
  const Buffer scalars = buffers.next_operand();
  expect_math_dtype(scalars, "the scalars");
  const uint64_t per_set = call.rows * op.scalars;
  const uint64_t sets = std::clamp<uint64_t>(scalars.size / per_set, 1, kMaxScalarSets);
  expect_size(scalars, "the scalars", sets * per_set);
  call.math = scalars.dtype;
  call.scalars = scalars.data;
  call.scalar_sets_per_row = sets;
  const auto shared = op.generated ? read_shared(buffers, attributes) : std::vector<Shared>{};
  if (attributes.contains("stacked")) buffers.divide_next_result(flags.size());
  for (size_t i = 0; i < flags.size(); ++i) {
    LeafReader leaf(call, flags[i]);
    leaf.set_slots(op, buffers, slots[i]);
    if (!op.generated) leaf.set_result_dtype(result_dtypes[i]);
    leaf.set_scalar_set(scalar_sets[i]);
  }
  const uint64_t rows = call.rows;
  if (!op.generated || !number(attributes, "positional", 0, 1)) return;
  unroll_rows(call);
  if (!shared.empty()) open_windows(call, rows, shared, attributes);
}

// How sums come back: see Grouping in jax_mta/_launch/custom_call.py.
enum Grouping { kTotal, kPerLeaf, kApart, kPartial };

void read_totals(Call& call, const OpSpec& op, const Buffer& workspace, Buffers& buffers,
                 uint64_t grouping) {
  const bool apart = grouping == kApart, by_leaf = apart || grouping == kPerLeaf;
  uint64_t blocks = 0;
  for (const Leaf& leaf : call.leaves) {
    const auto first = static_cast<uint32_t>(blocks);
    blocks += blocks_for(leaf.size, op.chunk);
    if (blocks > Segment::kMaxBlocks) reject("the leaves are too large to sum in one call");
    if (by_leaf) call.segments.push_back({nullptr, first, uint32_t(blocks - first), 0});
  }
  if (grouping == kTotal) call.segments.push_back({nullptr, 0, uint32_t(blocks), 0});
  expect_size(workspace, "the workspace", call.rows * blocks * op.sums);
  if (workspace.dtype != call.math) reject("the workspace must have the scalars' dtype");

  const auto sums = static_cast<uint8_t>(op.sums);
  const auto per_row = static_cast<uint32_t>(apart ? 1 : call.segments.size() * sums);
  call.totals = {workspace.data, uint32_t(blocks), per_row, sums, apart ? uint8_t{1} : sums,
                 op.fold,        apart && op.root};
  Buffer result{};
  if (!apart && grouping != kPartial) result = buffers.next_result();
  for (Segment& segment : call.segments) {
    if (apart) result = buffers.next_result();
    if (result.dtype > DType::kF64) reject("a total must be a float");
    expect_size(result, "a total", call.rows * per_row);
    segment.result = result.data;
    segment.dtype = static_cast<uint32_t>(result.dtype);
    result.data = static_cast<char*>(result.data) + sums * byte_width(result.dtype);
  }
}

OpSpec decode_generated_spec(const ffi::Dictionary& attributes) {
  OpSpec op{kGenerated, Kind::kElementwise, kElementwiseChunk};
  op.arrays = number(attributes, "arrays", 1, kMaxArrays);
  op.scalars = number(attributes, "scalars", 1, INT32_MAX);
  op.written_arrays = ~0u;
  op.sums = number(attributes, "terms", 0, kMaxSums);
  op.fold = static_cast<Fold>(number(attributes, "fold", 0, (1 << kMaxSums) - 1));
  op.generated = true;
  return op;
}

Code decode_code(const ffi::Dictionary& attributes) {
  const auto text = [&](const std::string& name) {
    const auto value = attributes.get<std::string_view>(name);
    if (!value.has_value()) reject("attribute " + name + " must be a string");
    return *value;
  };
  return {text("digest"), text("target"), text("code")};
}

Call decode(const OpSpec& op, ffi::RemainingArgs operands, ffi::RemainingRets results,
            const ffi::Dictionary& attributes) {
  Buffers buffers(operands, results, op.generated);
  const Ints flags = per_leaf(attributes, "flags");
  if (attributes.contains("views")) buffers.set_views(per_leaf(attributes, "views"));
  Call call;
  call.rows = number(attributes, "rows", 1, INT32_MAX);
  call.arrays = op.arrays;
  call.leaves.reserve(flags.size());
  Buffer workspace{};
  if (op.sums) {
    workspace = buffers.next_result();
    expect_math_dtype(workspace, "the workspace");
    call.math = workspace.dtype;
  }
  if (op.kind == Kind::kElementwise) {
    read_elementwise(call, op, buffers, attributes, flags);
  } else {
    for (const int32_t bits : flags) LeafReader(call, bits).set_slot(0, buffers.next_operand());
  }
  if (op.sums)
    read_totals(call, op, workspace, buffers, number(attributes, "grouping", 0, kPartial));
  // These are neither read nor written. They only tell XLA in which order to run things.
  if (attributes.contains("after")) {
    for (uint64_t n = number(attributes, "after", 0, INT32_MAX); n > 0; --n) buffers.next_operand();
    buffers.next_result();
  }
  buffers.expect_end();
  return call;
}

}  // namespace
}  // namespace mta
