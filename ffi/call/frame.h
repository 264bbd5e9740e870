// Turns an XLA call frame into a validated Call. docs/architecture.md describes the call format.
// This folder is a part of handler.cc, as XLA's ffi.h is too slow to compile twice.
#pragma once

#include "call/buffers.h"
#include "call/windows.h"
#include "handler.h"

namespace mta {
namespace {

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
  if (op.tiled) read_tiles(call, attributes);
  unroll_rows(call);
  if (!shared.empty()) open_windows(call, rows, shared, attributes);
  if (op.tiled) open_partial_sums(call, rows, buffers, attributes), count_tiles(call);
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
  op.tiled = attributes.contains("tiles");
  if (op.tiled) number(attributes, "positional", 1, 1), op.chunk = 1;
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
