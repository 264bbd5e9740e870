// Turns an XLA call frame into a validated Call. docs/architecture.md describes the call format.
// XLA's ffi.h is slow to compile, so no other file includes it.
#include "handler.h"

#include <array>
#include <stdexcept>
#include <utility>

#include "registry.h"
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

[[noreturn]] void reject_leaf(size_t leaf, const std::string& message) {
  reject("leaf " + to_string(leaf) + " " + message);
}

// Hands out a call's operands and results in order.
class Buffers {
 public:
  Buffers(ffi::RemainingArgs operands, ffi::RemainingRets results)
      : operands_(operands), results_(results) {}

  Buffer next_operand() {
    const auto buffer = operands_.get<ffi::AnyBuffer>(operand_);
    if (!buffer.has_value()) reject("too few operands: got " + to_string(operands_.size()));
    return checked(*buffer, "operand ", operand_++);
  }

  Buffer next_result() {
    auto buffer = results_.get<ffi::AnyBuffer>(result_);
    if (!buffer.has_value()) reject("too few results: got " + to_string(results_.size()));
    return checked(**buffer, "result ", result_++);
  }

  size_t operands_left() const { return operands_.size() - operand_; }

  void expect_end() const {
    if (operands_left()) reject("too many operands: expected " + to_string(operand_));
    if (result_ != results_.size()) reject("too many results: expected " + to_string(result_));
  }

 private:
  static Buffer checked(const ffi::AnyBuffer& buffer, const char* role, size_t index) {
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
        reject(role + to_string(index) + " has a dtype other than f32, bf16, f16 and f64");
    }
  }

  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  size_t operand_ = 0;
  size_t result_ = 0;
};

void expect_math_buffer(const Buffer& buffer, const char* name, uint64_t size) {
  if (byte_width(buffer.dtype) < 4) reject(std::string(name) + " must have dtype f32 or f64");
  if (buffer.size != size) {
    reject(std::string(name) + " must have " + to_string(size) + " elements, not " +
           to_string(buffer.size));
  }
}

void set_dtype(Call& call, int slot, DType dtype) {
  if (byte_width(dtype) > byte_width(call.math)) {
    reject_leaf(call.leaves.size() - 1, "has dtype f64, but the call computes in f32");
  }
  call.leaves.back().codes.set_dtype(slot, dtype);
}

// Slot 0 comes first and gives the leaf its size.
void set_slot(Call& call, int slot, const Buffer& buffer) {
  Leaf& leaf = call.leaves.back();
  if (slot == 0) leaf.size = buffer.size;
  if (buffer.size != leaf.size) {
    reject_leaf(call.leaves.size() - 1, "has arrays of different sizes: " + to_string(leaf.size) +
                                            " and " + to_string(buffer.size));
  }
  leaf.data[slot] = buffer.data;
  set_dtype(call, slot, buffer.dtype);
}

void add_step_leaf(Call& call, const OpSpec& op, Buffers& buffers, uint32_t slots, uint32_t flags,
                   uint32_t update_dtype) {
  const size_t index = call.leaves.size();
  if (slots >> (2 * op.arrays)) reject_leaf(index, "names a slot that the op does not have");
  if (op.required_slots & ~slots) reject_leaf(index, "lacks a required input");
  if (flags > Codes::kMaxFlags) reject_leaf(index, "has flags out of range");
  if (update_dtype >= kDTypeCount) reject_leaf(index, "has an unknown update dtype");

  call.leaves.emplace_back().codes.add_flags(flags);
  for (int array = 0; array < op.arrays; ++array) {
    const bool read = slots >> input_slot(array) & 1;
    if (read) set_slot(call, input_slot(array), buffers.next_operand());
    if (!(slots >> output_slot(array) & 1)) continue;
    if (!read) reject_leaf(index, "has an output without its input");
    const Buffer result = buffers.next_result();
    if (array == kGrad && result.dtype != static_cast<DType>(update_dtype)) {
      reject_leaf(index, "has an update whose dtype is not the one declared");
    }
    set_slot(call, output_slot(array), result);
  }
  set_dtype(call, output_slot(kGrad), static_cast<DType>(update_dtype));
}

Ints attribute(const ffi::Dictionary& attributes, const char* name) {
  const auto values = attributes.get<Ints>(name);
  if (!values.has_value()) reject(std::string("attribute ") + name + " must be an int32 array");
  return *values;
}

Call decode_step(const OpSpec& op, Buffers& buffers, const ffi::Dictionary& attributes) {
  const Ints slots = attribute(attributes, "slots");
  const Ints flags = attribute(attributes, "flags");
  const Ints update_dtypes = attribute(attributes, "update_dtypes");
  if (flags.size() != slots.size() || update_dtypes.size() != slots.size()) {
    reject("slots, flags and update_dtypes must have one entry per leaf");
  }
  const Buffer scalars = buffers.next_operand();
  expect_math_buffer(scalars, "the scalars", op.scalars);

  Call call;
  call.math = scalars.dtype;
  call.scalars = scalars.data;
  call.leaves.reserve(slots.size());
  for (size_t i = 0; i < slots.size(); ++i) {
    add_step_leaf(call, op, buffers, slots[i], flags[i], update_dtypes[i]);
  }
  return call;
}

Call decode_reduction(const OpSpec& op, Buffers& buffers) {
  const Buffer total = buffers.next_result();
  expect_math_buffer(total, "the total", 1);

  Call call;
  call.math = total.dtype;
  call.total = total.data;
  call.leaves.reserve(buffers.operands_left());
  uint64_t blocks = 0;
  while (buffers.operands_left()) {
    call.leaves.emplace_back();
    set_slot(call, 0, buffers.next_operand());
    blocks += blocks_for(call.leaves.back().size, op.chunk);
  }
  const Buffer partials = buffers.next_result();
  expect_math_buffer(partials, "the workspace", blocks);
  if (partials.dtype != total.dtype) reject("the workspace must have the total's dtype");
  call.partials = partials.data;
  return call;
}

Queue queue_of(void* stream) { return {stream, 0, {}}; }

Queue queue_of(ffi::ThreadPool& pool) {
  return {nullptr, pool.num_threads(),
          [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); }};
}

#if JAX_MTA_GPU
using Context = ffi::PlatformStream<void*>;
using Executor = void*;
#else
using Context = ffi::ThreadPool;
using Executor = ffi::ThreadPool;
#endif

struct Execute {
  size_t index;

  ffi::Error operator()(Executor executor, ffi::RemainingArgs operands, ffi::RemainingRets results,
                        ffi::Dictionary attributes) const {
    const OpEntry& op = registry()[index];
    const auto error = [&](ffi::ErrorCode code, const std::string& message) {
      return ffi::Error(code, std::string("jax_mta_") + op.spec.name + ": " + message);
    };
    try {
      Buffers buffers(operands, results);
      const Call call = op.spec.kind == Kind::kStep ? decode_step(op.spec, buffers, attributes)
                                                    : decode_reduction(op.spec, buffers);
      buffers.expect_end();
      const Failure failure = run(op, call, queue_of(executor));
      return failure.empty() ? ffi::Error::Success() : error(ffi::ErrorCode::kInternal, failure);
    } catch (const std::invalid_argument& invalid) {
      return error(ffi::ErrorCode::kInvalidArgument, invalid.what());
    } catch (const std::exception& other) {
      return error(ffi::ErrorCode::kInternal, other.what());
    }
  }
};

template <size_t Index>
XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame) {
  static const auto* handler = ffi::Ffi::Bind()
                                   .Ctx<Context>()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .Attrs()
                                   .To(Execute{Index}, {ffi::Traits::kCmdBufferCompatible})
                                   .release();
  return handler->Call(frame);
}

template <size_t... Indices>
constexpr auto make_handlers(std::index_sequence<Indices...>) {
  return std::array<XLA_FFI_Handler*, sizeof...(Indices)>{handle<Indices>...};
}

}  // namespace

void* handler_of(size_t index) {
  static constexpr auto handlers = make_handlers(std::make_index_sequence<kOpCount>());
  return reinterpret_cast<void*>(handlers.at(index));
}

}  // namespace mta
