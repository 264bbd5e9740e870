// Turns an XLA call frame into a validated Call. This folder is a part of handler.cc, as XLA's
// ffi.h is too slow to compile twice.
//
// THE CALL FORMAT
//
// The targets are `jax_mta_<op>`, for the ops of cmake/op_table.cmake. An elementwise op has
// numbered arrays. A step's are gradient 0, parameter 1 and then the moments, and the gradient's
// output is the update. A list operation's are its operands, and its number in
// jax_mta/_foreach/table.py is in the flags.
//
// An elementwise op's first operand has the scalars in the math dtype, with an axis for the rows
// and one for the sets of values that leaves can choose from. Each leaf's inputs follow. The
// results are each leaf's outputs, in its operand's buffer or a separate one. A reduction's
// operands are its leaves.
//
// `rows`, `after`, `stacked` and `grouping` are int64, and the other attributes int32 arrays.
//
//   rows           The members of a vmap's batch: every array is that many equal rows.
//   flags          Per leaf: the functor's own bits, such as the decay mask. In an op that can be
//                  skipped, 16 says that the leaf is in place and that most steps are skipped, so
//                  the kernel checks that before it loads.
//   after          How many last operands only order the call. With it, the last result is a
//                  scalar for later calls to wait for.
//   views          Optional: four entries for each operand that is only a part of its buffer. They
//                  are its number, the first part, the part after its last, and how many equal
//                  parts the buffer has.
//
// Only elementwise ops have these:
//
//   slots          Per leaf: bit 2a if array a is read, and bit 2a + 1 if it is written.
//   result_dtypes  Per leaf: what the first result is rounded to, even if it is only added to the
//                  parameter. f32 is 0, bf16 1, f16 2 and f64 3.
//   scalar_sets    Per leaf: its set of scalars.
//   stacked        Optional: one result holds the outputs of all leaves, which have one size.
//
// Reductions have sums, and so do the ops that end in `_norms`. Their first result is the
// workspace, which has the sums of each chunk. A chunk is 8,192 elements of a row in a reduction,
// and otherwise 2,048. `grouping` says what comes last: 0 the sums over all leaves, 1 those of each
// leaf in one array, 2 an array for each leaf with its finished result, and 3 nothing, which leaves
// the adding to XLA.
//
// `jax_mta_generated` is elementwise, and describes its op itself: by the int64s `arrays`,
// `scalars`, `terms` (its sums) and `fold` (a bit for each that is a maximum), and by the strings
// `code`, `digest` and `target`. A leaf's flags are the number of its expression, which knows its
// dtypes. `auxiliary` marks a call that moves no leaf, and which `explain` leaves out.
//
// If its int64 `positional` is 1, each row of a leaf becomes a leaf, and an array may be a window
// into a shared buffer. The buffers follow the scalars among the operands. `buffers` says which of
// them are written, and those come before the leaves' results. `windows` has five entries for each
// window: the leaf, the slot, the buffer, the offset, and its access. That is 8 for a byte for each
// scale block, and otherwise has a bit for each axis that the array has: 1 the columns, 2 the rows
// and 4 the matrices.
//
// A tiled call is positional too. `tiles` has four entries for each leaf: the rows and columns of a
// matrix, and of a tile. `axis_sums` has three for each array of partial sums: the leaf, the array
// and the access. Those arrays follow the leaves' results.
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
