// The device kernels: one block per chunk of a leaf.
#pragma once

#include "core/kernels.h"
#include "core/table.h"
#include "gpu/access.cuh"
#include "gpu/reduce.cuh"
#include "gpu/tiles.cuh"

namespace mta::gpu {

// The elements of a chunk that go by vectors.
struct Vectors {
  MTA_DEVICE explicit Vectors(const Chunk& chunk)
      : head(chunk.unaligned_head()), count((chunk.size - head) & -kVector) {}

  int head, count;
};

// Visits the rest, starting from the block's last thread, which seldom had vector work.
template <class Visit>
MTA_DEVICE void for_each_scalar(const Chunk& chunk, int threads, Visit visit) {
  const auto [head, count] = Vectors(chunk);
#pragma unroll 1
  for (int i = threads - 1 - threadIdx.x; i < chunk.size - count; i += threads) {
    visit(ScalarLane{chunk.begin + (i < head ? i : i + count)});
  }
}

template <class Op, class T, class Codes, class Lane>
MTA_DEVICE void apply_to_lane(const Chunk& chunk, Codes codes, Lane lane, T* sums) {
  constexpr bool kKnown = Codes::kKnowsSlots;
  Raw<T, Lane::kCount> raw[Op::kArrays];
  MTA_UNROLL
  for (int a = 0; a < Op::kArrays; ++a) {
    const bool read = Op::reads_inputs(codes.flags()) && codes.may_use(input_slot(a));
    char* data = read ? chunk.array<kKnown>(input_slot(a)) : nullptr;
    if (kKnown ? read : data != nullptr)
      lane.template transfer<Load>(data, codes.dtype(input_slot(a)), raw[a]);
  }
  const auto* stored_scalars = chunk.scalars<typename Op::template Scalars<T>>();
  assume_global(stored_scalars);
  const auto scalars = *stored_scalars;

  T tile[Op::kArrays + Op::kSums][Lane::kCount];
  MTA_UNROLL
  for (int a = 0; a < Op::kArrays; ++a) decode(raw[a], codes.dtype(input_slot(a)), tile[a]);
  if constexpr (Op::kPositional) {
    Op::template apply<BF16, F16>(scalars, lane, tile);
    MTA_UNROLL
    for (int i = 0; i < Op::kSums * Lane::kCount; ++i) {
      T& term = tile[Op::kArrays + i / Lane::kCount][i % Lane::kCount];
      if (!lane.holds(i % Lane::kCount)) term = neutral<T>(fold_of(Op::kFold, i / Lane::kCount));
    }
  } else {
    Op::template apply<BF16, F16>(scalars, codes, tile);
  }

  MTA_UNROLL
  for (int s = 0; s < Op::kSums; ++s) {
    const Fold fold = fold_of(Op::kFold, s);
    MTA_UNROLL
    for (const T term : tile[Op::kArrays + s]) sums[s] = combine(fold, sums[s], term);
  }
  MTA_UNROLL
  for (int a = 0; a < Op::kArrays; ++a) {
    if (!(Op::kWrittenArrays >> a & 1) || !codes.may_use(output_slot(a))) continue;
    if (char* data = chunk.array<kKnown>(output_slot(a)); kKnown || data) {
      const DType dtype = codes.dtype(output_slot(a));
      auto encoded = encode(tile[a], dtype);
      lane.template transfer<Store>(data, dtype, encoded);
    }
  }
}

// An op with sums has longer chunks than its threads cover at once. Any other takes one sweep.
template <class Op, class Sweep>
MTA_DEVICE void for_each_sweep(int count, Sweep sweep) {
  if constexpr (Op::kSums == 0) {
    sweep(0);
  } else {
#pragma unroll 1
    for (int done = 0; done < count; done += kPlainThreads * kVector) sweep(done);
  }
}

template <class Op, class T, class Codes>
MTA_DEVICE void apply_to_chunk(const Chunk& chunk, Codes codes, int threads, T* sums) {
  const Vectors vectors(chunk);
  for_each_sweep<Op>(vectors.count, [&](int done) {
    const uint64_t begin = chunk.begin + (vectors.head + done);
    if (!has_vector_work(vectors.count - done)) return;
    const HalfLane half(begin, vectors.count - done);
    const WideLane wide(begin, vectors.count - done);
    if constexpr (sizeof(T) == 4 && !Codes::kKnowsSlots && (Op::kMaySkip || Op::kSums > 0)) {
      // Steps and sums have so many instructions that fast memory would wait for them.
      using Halves = UniformCodes<DType::kBF16>;
      using Words = UniformCodes<DType::kF32>;
      if (Halves::fit(codes)) return apply_to_lane<Op>(chunk, Halves{codes}, half, sums);
      if (Words::fit(codes)) return apply_to_lane<Op>(chunk, Words{codes}, wide, sums);
    } else if (sizeof(T) == 4 && codes.all_half()) {
      return apply_to_lane<Op>(chunk, codes, half, sums);
    }
    apply_to_lane<Op>(chunk, codes, wide, sums);
  });
  for_each_scalar(chunk, threads,
                  [&](ScalarLane scalar) { apply_to_lane<Op>(chunk, codes, scalar, sums); });
}

// Threads that shuffle with each other take the same branch.
template <class Op, class T, class Codes>
MTA_DEVICE void apply_by_position(const Chunk& chunk, Codes codes, T* sums) {
  for_each_sweep<Op>(chunk.size, [&](int done) {
    const int own = done + threadIdx.x * kVector, left = chunk.size - own;
    const int left_for_group = chunk.size - (own & -(kShuffleWidth * kVector));
    const uint32_t first = chunk.begin + own;
    if (chunk.codes.aligned() && left_for_group >= kShuffleWidth * kVector) {
      apply_to_lane<Op>(chunk, codes, AdjacentLane<true>{first, left}, sums);
    } else if (left_for_group > 0) {
      apply_to_lane<Op>(chunk, codes, AdjacentLane<false>{first, left}, sums);
    }
  });
}

// Whether the op's calls with a kInPlace leaf go to `sweeping_kernel`. Even its test for skipping
// takes registers, which would slow the ordinary kernel down.
template <class Op, class T>
constexpr bool kHasSweepingKernel = Op::kMaySkip && Op::kSums == 0 && sizeof(T) == 4;

template <class Op, class T>
MTA_DEVICE void run_elementwise(TableView table) {
  const Chunk chunk(table, blockIdx.x, blockIdx.y);
  T sums[Op::kSums ? Op::kSums : 1];
  MTA_UNROLL
  for (int s = 0; s < Op::kSums; ++s) sums[s] = neutral<T>(fold_of(Op::kFold, s));
  const int threads = Op::kSums ? kPlainThreads : table.header.chunk / kVector;
  const auto run = [&](auto op, auto codes) {
    if constexpr (decltype(op)::kTiled) {
      apply_to_tile<decltype(op)>(chunk, sums);
    } else if constexpr (decltype(op)::kPositional) {
      apply_by_position<decltype(op)>(chunk, codes, sums);
    } else {
      apply_to_chunk<decltype(op)>(chunk, codes, threads, sums);
    }
  };
  if constexpr (kHasSweepingKernel<Op, T>) {
    run(Op{}, chunk.codes);
  } else {
    Op::template dispatch<Op, T>(chunk, run);
  }
  if constexpr (Op::kSums > 0) {
    block_fold<kMostThreads<Op>>(Op::kFold, sums);
    if (threadIdx.x == 0) chunk.write_partials<Op::kSums>(sums);
  }
}

#define MTA_BOUNDS(Op, T, threads) MTA_RESIDENT(threads, (mta::gpu::resident_threads<T, Op>()))

template <class Op, class T, size_t Bytes>
__global__ void MTA_BOUNDS(Op, T, kMostThreads<Op>)
    elementwise_kernel(const MTA_GRID_CONSTANT Table<Bytes> argument) {
  run_elementwise<Op, T>(in_place(argument));
}

// For a call that is mostly skipped: its chunks may be several sweeps long.
template <class Op, size_t Bytes>
__global__ void MTA_BOUNDS(Op, float, kThreads)
    sweeping_kernel(const MTA_GRID_CONSTANT Table<Bytes> argument) {
  const Chunk chunk(in_place(argument), blockIdx.x, blockIdx.y);
  Op::template dispatch<Op, float>(chunk, [&](Op, Codes codes) {
    const auto apply = [&](auto lane) { apply_to_lane<Op, float>(chunk, codes, lane, nullptr); };
    const Vectors vectors(chunk);
#pragma unroll 1
    for (int done = 0; has_vector_work(vectors.count - done); done += kSweep) {
      apply(WideLane(chunk.begin + (vectors.head + done), vectors.count - done));
    }
    for_each_scalar(chunk, min(in_place(argument).header.chunk, kSweep) / kVector, apply);
  });
}

template <class Op, class T, int N>
MTA_DEVICE void fold_terms(const Raw<T, N>& raw, Codes codes, T (&sums)[Op::kSums]) {
  T values[N];
  decode(raw, codes.dtype(0), values);
  MTA_UNROLL
  for (int s = 0; s < Op::kSums; ++s) {
    T sum = Op::term(s, codes.flags(), values[0]);
    MTA_UNROLL
    for (int i = 1; i < N; ++i)
      sum = combine(Op::kFold, sum, Op::term(s, codes.flags(), values[i]));
    sums[s] = combine(Op::kFold, sums[s], sum);
  }
}

template <class Op, class Lane, class T>
MTA_DEVICE void fold_vectors(const Chunk& chunk, int threads, T (&sums)[Op::kSums]) {
  const DType dtype = chunk.codes.dtype(0);
  const Vectors vectors(chunk);
  const int stride = threads * kVector;
  Raw<T, kVector> raw[kReductionSweeps];
  MTA_UNROLL
  for (int sweep = 0; sweep < kReductionSweeps; ++sweep) {
    const int count = vectors.count - sweep * stride;
    const Lane lane(chunk.begin + (vectors.head + sweep * stride), count);
    if (has_vector_work(count)) lane.template transfer<Load>(chunk.array(0), dtype, raw[sweep]);
  }
  MTA_UNROLL
  for (int sweep = 0; sweep < kReductionSweeps; ++sweep) {
    if (has_vector_work(vectors.count - sweep * stride)) {
      fold_terms<Op>(raw[sweep], chunk.codes, sums);
    }
  }
}

template <class Op, class T, size_t Bytes>
__global__ void __launch_bounds__(kThreads, resident_reduction_blocks<T>())
    reduce_kernel(const MTA_GRID_CONSTANT Table<Bytes> argument) {
  const TableView table = in_place(argument);
  // Backwards, so that the step that follows starts on gradients that are still in the L2 cache.
  // Reading gridDim would make HIP append hidden arguments, past the 4KB.
  const uint32_t block = table.blocks() - 1 - blockIdx.x;
  const Chunk chunk(table, block, blockIdx.y);
  const int threads = table.header.chunk / (kReductionSweeps * kVector);
  T sums[Op::kSums];
  MTA_UNROLL
  for (T& sum : sums) sum = neutral<T>(Op::kFold);
  if (chunk.codes.all_half()) {
    fold_vectors<Op, HalfLane>(chunk, threads, sums);
  } else {
    fold_vectors<Op, WideLane>(chunk, threads, sums);
  }
  for_each_scalar(chunk, threads, [&](ScalarLane scalar) {
    Raw<T, 1> element;
    scalar.transfer<Load>(chunk.array(0), chunk.codes.dtype(0), element);
    fold_terms<Op>(element, chunk.codes, sums);
  });

  block_fold<kThreads>(Op::kFold, sums, threads);
  if (threadIdx.x == 0) chunk.write_partials<Op::kSums>(sums);
}

#if defined(MTA_GENERATED)
#define MTA_ENTRY_POINT(name, Op, T, Bytes)                                \
  extern "C" __global__ void MTA_BOUNDS(Op, T, mta::gpu::kMostThreads<Op>) \
      name(const MTA_GRID_CONSTANT mta::Table<Bytes> argument) {           \
    mta::gpu::run_elementwise<Op, T>(mta::gpu::in_place(argument));        \
  }
#else
template <class Op, size_t Bytes>
Kernels make_kernels() {
  if constexpr (Op::kKind == Kind::kElementwise) {
    Kernels kernels{reinterpret_cast<const void*>(elementwise_kernel<Op, float, Bytes>),
                    reinterpret_cast<const void*>(elementwise_kernel<Op, double, Bytes>)};
    if constexpr (kHasSweepingKernel<Op, float>) {
      kernels.sweeping = reinterpret_cast<const void*>(sweeping_kernel<Op, Bytes>);
    }
    return kernels;
  } else {
    return {reinterpret_cast<const void*>(reduce_kernel<Op, float, Bytes>),
            reinterpret_cast<const void*>(reduce_kernel<Op, double, Bytes>)};
  }
}
#endif

}  // namespace mta::gpu
