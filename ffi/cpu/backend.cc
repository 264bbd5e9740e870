// Spreads a table's blocks over XLA's thread pool.
#include "core/backend.h"

#include <algorithm>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <numeric>

#include "cpu/skeleton.h"

namespace mta {
namespace {

// Less work than this does not pay for waking a thread.
constexpr uint32_t kElementsPerTask = 1 << 17;

// The calling thread takes tasks too, and waits only for tasks that have started, so a busy pool
// cannot deadlock it. A helper that starts late finds nothing left and never calls `task`.
void run_tasks(const Queue& queue, uint32_t count, const std::function<void(uint32_t)>& task) {
  struct Progress {
    std::atomic<uint32_t> claimed{0};
    uint32_t finished = 0;
    std::mutex mutex;
    std::condition_variable changed;
  };
  const auto progress = std::make_shared<Progress>();
  const auto work = [progress, count, task = &task] {
    uint32_t finished = 0;
    for (uint32_t index; (index = progress->claimed++) < count; ++finished) (*task)(index);
    const std::lock_guard lock(progress->mutex);
    progress->finished += finished;
    progress->changed.notify_one();
  };
  for (int64_t i = 1; i < std::min<int64_t>(queue.threads, count); ++i) queue.schedule(work);
  work();
  std::unique_lock lock(progress->mutex);
  progress->changed.wait(lock, [&] { return progress->finished == count; });
}

template <size_t Bytes>
void launch(const void* entry, const Table<Bytes>& table, uint32_t blocks, int chunk,
            const Queue& queue) {
  const auto kernel = reinterpret_cast<cpu::Kernel<Bytes>>(const_cast<void*>(entry));
  const uint32_t stride = kElementsPerTask / chunk;
  run_tasks(queue, blocks_for(blocks, stride), [&](uint32_t task) {
    kernel(table, task * stride, std::min(blocks, (task + 1) * stride));
  });
}

template <class T>
void add_partials(const Call& call, uint64_t count) {
  const T* partials = static_cast<const T*>(call.partials);
  *static_cast<T*>(call.total) = static_cast<T>(std::accumulate(partials, partials + count, 0.0));
}

}  // namespace

const Device& describe_device(int) {
  static const Device host{{}, cpu::name_of(cpu::best_isa()), {}};
  return host;
}

Failure run(const OpEntry& op, const Call& call, const Queue& queue) {
  Planner planner(call, op.spec.chunk);
  launch_all(op, call.math, planner, describe_device(0).facts, /*capturing=*/false,
             [&](const void* kernel, const auto& table, uint32_t blocks) {
               launch(kernel, table, blocks, op.spec.chunk, queue);
               return Failure{};
             });
  if (op.spec.kind == Kind::kReduction) {
    const auto add = call.math == DType::kF64 ? add_partials<double> : add_partials<float>;
    add(call, planner.total_blocks());
  }
  return {};
}

}  // namespace mta
