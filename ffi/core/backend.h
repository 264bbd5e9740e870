// What a back end provides, and the launch loop that all of them share. Each extension module
// links exactly one back end.
#pragma once

#include <atomic>
#include <functional>
#include <string>

#include "core/arg_size.h"
#include "core/planner.h"

namespace mta {

// Entry points by math type. Only the back end that made them knows their real type.
struct Kernels {
  const void* f32 = nullptr;
  const void* f64 = nullptr;

  const void* of(DType math) const { return math == DType::kF64 ? f64 : f32; }
};

// Specialized by the unit that CMake generates for each op and back end.
template <class Op, size_t Bytes>
Kernels kernels_of();

struct OpEntry {
  OpSpec spec;
  Kernels small;
  Kernels large;
};

// Where a call's work goes: a stream on a GPU, a thread pool on the host.
struct Queue {
  void* stream = nullptr;
  int64_t threads = 0;
  std::function<void(std::function<void()>)> schedule;
};

struct Device {
  DeviceFacts facts;
  std::string description;
  std::string problem;  // Why the kernels cannot run here; empty if they can.
};

// Empty on success.
using Failure = std::string;

const Device& describe_device(int ordinal);
Failure run(const OpEntry& op, const Call& call, const Queue& queue);

inline std::atomic<ArgMode> arg_mode{ArgMode::kAuto};

struct Counters {
  std::atomic<uint64_t> small_launches{0};
  std::atomic<uint64_t> large_launches{0};
  std::atomic<uint64_t> captures{0};
};
inline Counters counters;

template <size_t Bytes, class Launch>
Failure launch_tables(Planner& planner, const void* kernel, Launch& launch) {
  Table<Bytes> table{};
  while (const uint32_t blocks = planner.next(table)) {
    if (Failure failure = launch(kernel, table, blocks); !failure.empty()) return failure;
    ++(Bytes == kSmallArgBytes ? counters.small_launches : counters.large_launches);
  }
  return {};
}

// Calls `launch(kernel, table, blocks)` until every leaf is covered.
template <class Launch>
Failure launch_all(const OpEntry& op, DType math, Planner& planner, const DeviceFacts& device,
                   bool capturing, Launch launch) {
  if (capturing) ++counters.captures;
  const CallFacts facts{arg_mode, capturing, planner.fits_one_table(kSmallArgBytes)};
  if (choose_arg_size(device, facts).bytes == kSmallArgBytes) {
    return launch_tables<kSmallArgBytes>(planner, op.small.of(math), launch);
  }
  return launch_tables<kLargeArgBytes>(planner, op.large.of(math), launch);
}

}  // namespace mta
