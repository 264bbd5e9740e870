// Reads the operands, the results and the attributes of an XLA call frame, and checks them.
#pragma once

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <utility>

#include "core/backend.h"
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

}  // namespace
}  // namespace mta
