// The device kernels: one block per chunk of a leaf.
#pragma once

#include "core/backend.h"
#include "gpu/access.cuh"
#include "gpu/reduce.cuh"

namespace mta::gpu {

// How many of a chunk's elements go by vectors.
template <size_t Bytes>
MTA_DEVICE int vector_count(const Chunk<Bytes>& chunk) {
  return chunk.codes.aligned() ? chunk.size & -kVector : 0;
}

// Visits the rest, starting from the block's last thread, which seldom had vector work.
template <size_t Bytes, class Visit>
MTA_DEVICE void for_each_scalar(const Chunk<Bytes>& chunk, Visit visit) {
#pragma unroll 1
  for (int at = vector_count(chunk) + (kThreads - 1 - threadIdx.x); at < chunk.size;
       at += kThreads) {
    visit(ScalarLane{chunk.begin + at});
  }
}

template <class Op, class T, size_t Bytes, class Lane>
MTA_DEVICE void step_lane(const Table<Bytes>& table, const Chunk<Bytes>& chunk, Lane lane) {
  constexpr int kArrays = kArraysOf<Op>;
  const Codes codes = chunk.codes;
  Raw<T, Lane::kCount> raw[kArrays];
  MTA_UNROLL
  for (int a = 0; a < kArrays; ++a) {
    char* data = chunk.array(input_slot(a));
    if (data) lane.template transfer<Load>(data, codes.dtype(input_slot(a)), raw[a]);
  }
  assume_global(table.header.scalars);
  const auto scalars = *static_cast<const typename Op::template Scalars<T>*>(table.header.scalars);

  T tile[kArrays][Lane::kCount];
  MTA_UNROLL
  for (int a = 0; a < kArrays; ++a) decode(raw[a], codes.dtype(input_slot(a)), tile[a]);
  step_tile<Op, BF16, F16>(scalars, codes.flags(), codes.dtype(output_slot(kGrad)), tile);

  MTA_UNROLL
  for (int a = 0; a < kArrays; ++a) {
    if (char* data = chunk.array(output_slot(a))) {
      const DType dtype = codes.dtype(output_slot(a));
      auto encoded = encode(tile[a], dtype);
      lane.template transfer<Store>(data, dtype, encoded);
    }
  }
}

template <class Op, class T, size_t Bytes>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T>)
    step_kernel(const MTA_GRID_CONSTANT Table<Bytes> argument) {
  const Table<Bytes>& table = in_place(argument);
  const Chunk<Bytes> chunk(table, blockIdx.x, kStepChunk);
  if (const int count = vector_count(chunk); has_vector_work(count)) {
    if (sizeof(T) == 4 && chunk.codes.all_half()) {
      step_lane<Op, T>(table, chunk, HalfLane(chunk.begin, count));
    } else {
      step_lane<Op, T>(table, chunk, WideLane(chunk.begin, count));
    }
  }
  for_each_scalar(chunk, [&](ScalarLane scalar) { step_lane<Op, T>(table, chunk, scalar); });
}

// Elements that a lane does not hold are zero, which is also their term.
template <class Op, class T, int N>
MTA_DEVICE T sum_terms(const Raw<T, N>& raw, DType dtype) {
  T values[N];
  decode(raw, dtype, values);
  T sum = 0;
  MTA_UNROLL
  for (int i = 0; i < N; ++i) sum += Op::term(values[i]);
  return sum;
}

template <class Op, class T, class Lane, size_t Bytes>
MTA_DEVICE T sum_vectors(const Chunk<Bytes>& chunk) {
  constexpr int kSweeps = kReductionChunk / kSweep;
  const DType dtype = chunk.codes.dtype(0);
  Raw<T, kVector> raw[kSweeps];
  MTA_UNROLL
  for (int sweep = 0; sweep < kSweeps; ++sweep) {
    const int count = vector_count(chunk) - sweep * kSweep;
    const Lane lane(chunk.begin + sweep * kSweep, count);
    if (has_vector_work(count)) lane.template transfer<Load>(chunk.array(0), dtype, raw[sweep]);
  }
  T sum = 0;
  MTA_UNROLL
  for (int sweep = 0; sweep < kSweeps; ++sweep) sum += sum_terms<Op>(raw[sweep], dtype);
  return sum;
}

template <class Op, class T, size_t Bytes>
__global__ void __launch_bounds__(kThreads)
    reduce_kernel(const MTA_GRID_CONSTANT Table<Bytes> argument) {
  const Table<Bytes>& table = in_place(argument);
  // Backwards, so that the step that follows starts on gradients that are still in the L2 cache.
  // Reading gridDim would make HIP append hidden arguments, past the 4KB.
  const uint32_t block = table.blocks_through(table.header.leaves - 1) - 1 - blockIdx.x;
  const Chunk<Bytes> chunk(table, block, kReductionChunk);
  const DType dtype = chunk.codes.dtype(0);
  T sum = chunk.codes.all_half() ? sum_vectors<Op, T, HalfLane>(chunk)
                                 : sum_vectors<Op, T, WideLane>(chunk);
  for_each_scalar(chunk, [&](ScalarLane scalar) {
    Raw<T, 1> element;
    scalar.transfer<Load>(chunk.array(0), dtype, element);
    sum += sum_terms<Op>(element, dtype);
  });

  sum = block_sum<kThreads>(sum);
  if (threadIdx.x == 0) static_cast<T*>(table.header.partials)[block] = sum;
}

template <class Op, size_t Bytes>
Kernels make_kernels() {
  if constexpr (Op::kKind == Kind::kStep) {
    return {reinterpret_cast<const void*>(step_kernel<Op, float, Bytes>),
            reinterpret_cast<const void*>(step_kernel<Op, double, Bytes>)};
  } else {
    return {reinterpret_cast<const void*>(reduce_kernel<Op, float, Bytes>),
            reinterpret_cast<const void*>(reduce_kernel<Op, double, Bytes>)};
  }
}

}  // namespace mta::gpu
