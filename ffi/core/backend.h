// What a back end provides, and the launch loop that all of them share. Each extension module
// links exactly one back end.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <functional>
#include <string>
#include <string_view>

#include "core/arg_size.h"
#include "core/kernels.h"
#include "core/planner.h"

namespace mta {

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
  std::string target;  // What to generate code for.
  std::string description;
  std::string problem;  // Why the kernels cannot run here; empty if they can.
};

// Empty on success.
using Failure = std::string;

// The first call for a device loads every built-in kernel that it may launch.
const Device& describe_device(int ordinal);
// Makes sure of that for the current device.
Failure load_built_in(const Queue& queue);
Failure run(const OpEntry& op, const Call& call, const Queue& queue);

// A side is a multiple of the first number. Up to the second, an int can index a matrix.
constexpr int kQrPanel = 32, kMaxQrSide = 1 << 15;

// Stacks of square matrices. `q` starts as identities. `matrices` and `workspace` are overwritten.
struct QrCall {
  void *matrices, *workspace, *q;
  DType dtype;
  uint64_t count;
  int side;
};

// The Q of each matrix's QR factorization, on a GPU.
Failure run(const QrCall& call, const Queue& queue);

// What a run-time compiler has made of a generated op, and for which processor.
struct Code {
  std::string_view digest, target, bytes;
};

// Gives `op` the code's kernels on the current device. It loads them once, and never under capture.
Failure load_generated(const Code& code, const Queue& queue, OpEntry& op);

// The entry points of generated code.
constexpr char kSmallKernelName[] = "jax_mta_generated_4k";
constexpr char kLargeKernelName[] = "jax_mta_generated_32k";

inline std::atomic<ArgMode> arg_mode{ArgMode::kAuto};

struct Counters {
  std::atomic<uint64_t> small_launches{0};
  std::atomic<uint64_t> large_launches{0};
  std::atomic<uint64_t> captures{0};
  // For the benchmark. On the host, the handlers' time includes that of the kernels.
  std::atomic<uint64_t> handler_ns{0};
  std::atomic<uint64_t> host_kernel_ns{0};
};
inline Counters counters;

// Adds its lifetime to a counter.
struct Stopwatch {
  std::atomic<uint64_t>& nanoseconds;
  const std::chrono::steady_clock::time_point start = std::chrono::steady_clock::now();

  ~Stopwatch() {
    nanoseconds += std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
  }
};

// Calls `launch(first_row, rows)` for as many rows at a time as a grid can have.
template <class Launch>
Failure launch_rows(uint64_t rows, Launch launch) {
  for (uint64_t first = 0; first < rows; first += kMaxRowsPerLaunch) {
    const auto count = static_cast<uint32_t>(std::min(rows - first, kMaxRowsPerLaunch));
    if (Failure failure = launch(first, count); !failure.empty()) return failure;
  }
  return {};
}

template <size_t Bytes, class Launch>
Failure launch_tables(Planner& planner, uint64_t rows, const void* kernel, Launch& launch) {
  Table<Bytes> table{};
  while (const uint32_t blocks = planner.next(table)) {
    const Failure failure = launch_rows(rows, [&](uint64_t first_row, uint32_t count) {
      table.header.first_row = first_row;
      ++(Bytes == kSmallArgBytes ? counters.small_launches : counters.large_launches);
      return launch(kernel, table, blocks, count);
    });
    if (!failure.empty()) return failure;
  }
  return {};
}

// Calls `launch(kernel, table, blocks, rows)` until every leaf is covered.
template <class Launch>
Failure launch_all(const OpEntry& op, const Call& call, int chunk, DeviceFacts device,
                   bool capturing, Launch launch) {
  if (capturing) ++counters.captures;
  device.has_large_kernels &= op.large.of(call.math) != nullptr;
  Planner planner(call, chunk);
  const CallFacts facts{arg_mode, capturing, planner.fits_one_table(kSmallArgBytes)};
  if (choose_arg_size(device, facts).bytes == kSmallArgBytes) {
    return launch_tables<kSmallArgBytes>(planner, call.rows, op.small.of(call.math), launch);
  }
  return launch_tables<kLargeArgBytes>(planner, call.rows, op.large.of(call.math), launch);
}

}  // namespace mta
