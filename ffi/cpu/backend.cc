// Spreads a table's blocks over XLA's thread pool.
#include "core/backend.h"

#include <algorithm>
#include <memory>
#include <thread>

#include "cpu/skeleton.h"

namespace mta {
namespace {

// Less work than this does not pay for waking a thread.
constexpr uint32_t kElementsPerTask = 1 << 17;

// The calling thread takes tasks too, and waits only for tasks that have started, so a busy pool
// cannot deadlock it. A helper that starts late finds nothing left and never calls `task`.
void run_tasks(const Queue& queue, uint32_t count, const std::function<void(uint32_t)>& task) {
  struct Progress {
    std::atomic<uint32_t> claimed{0}, finished{0};
  };
  const auto progress = std::make_shared<Progress>();
  const auto work = [progress, count, task = &task] {
    for (uint32_t index; (index = progress->claimed++) < count; ++progress->finished)
      (*task)(index);
  };
  for (int64_t i = 1; i < std::min<int64_t>(queue.threads, count); ++i) queue.schedule(work);
  work();
  // What is left of a task takes less time than waking from a sleep would.
  while (progress->finished != count) std::this_thread::yield();
}

// Finding a block's leaf takes time, so large leaves get long blocks, unless sums depend on them.
// Small leaves would not fill those, and a task of a few would not be worth a thread.
int chunk_for(const OpSpec& op, const Call& call) {
  uint64_t total = 0;
  for (const Leaf& leaf : call.leaves) total += leaf.size;
  return op.sums || op.tiled || total < call.leaves.size() * kReductionChunk ? op.chunk
                                                                             : kReductionChunk;
}

void launch(const void* entry, TableView table, uint64_t blocks, uint64_t chunk,
            const Queue& queue) {
  const Stopwatch stopwatch{counters.host_kernel_ns};
  const auto kernel = reinterpret_cast<cpu::Kernel>(const_cast<void*>(entry));
  const uint64_t stride = std::max<uint64_t>(1, kElementsPerTask / chunk);
  run_tasks(queue, blocks_for(blocks, stride), [&](uint32_t task) {
    kernel(table, task * stride, std::min(blocks, (task + 1) * stride));
  });
}

template <class T>
void write_totals(const Call& call) {
  const Totals& totals = call.totals;
  for (const Segment& segment : call.segments) {
    for (uint64_t row = 0; row < call.rows; ++row) {
      const T* partials = totals.partials_of<T>(segment, row);
      const auto total_of = [&](int s) {
        const Fold fold = fold_of(totals.fold, s);
        double total = neutral<double>(fold);
        for (uint64_t block = 0; block < segment.blocks; ++block) {
          total = combine<double>(fold, total, partials[block * totals.sums + s]);
        }
        return static_cast<T>(total);
      };
      for (int s = 0; s < totals.written_sums; ++s) {
        const T total = total_of(s);
        totals.write(segment, row, s, totals.take_root ? norm_from(total, total_of(1)) : total);
      }
    }
  }
}

}  // namespace

Failure load_built_in(const Queue&) { return {}; }

Failure run(const QrCall&, const Queue&) { return "the CPU has LAPACK for this"; }

const Device& describe_device(int) {
  static const Device host{{}, cpu::target_of(cpu::best_isa()), cpu::name_of(cpu::best_isa()), {}};
  return host;
}

Failure run(const OpEntry& op, const Call& call, const Queue& queue) {
  const int chunk = chunk_for(op.spec, call);
  uint64_t tiles = 0;
  for (const Leaf& leaf : call.leaves) tiles += leaf.size;
  const uint64_t elements = op.spec.tiled ? call.tiled_elements / tiles : chunk;
  launch_all(op, call, chunk, describe_device(0).facts, /*capturing=*/false,
             [&](const void* kernel, const auto& table, uint32_t blocks, uint64_t rows) {
               launch(kernel, table, blocks * rows, elements, queue);
               return Failure{};
             });
  const Stopwatch stopwatch{counters.host_kernel_ns};
  (call.math == DType::kF64 ? write_totals<double> : write_totals<float>)(call);
  return {};
}

}  // namespace mta
