// Launches tables on XLA's stream. Nothing here synchronizes, allocates or copies, so all of it
// can be captured into a graph.
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "core/backend.h"
#include "gpu/qr.cuh"
#include "gpu/runtime.h"
#include "gpu/totals.cuh"
#include "registry.h"

namespace mta {

#if !defined(JAX_MTA_LARGE_TOTALS)
Kernels gpu::large_total_kernels() { return {}; }
#endif

namespace {

Failure failure_of(gpu::Error error) {
  if (error == gpu::kSuccess) return {};
  (void)MTA_GPU(GetLastError)();  // Or the next caller of the runtime would find it.
  return std::string(MTA_GPU(GetErrorString)(error)) + " (" + MTA_GPU(GetErrorName)(error) + ")";
}

// Loads kernels without launching them, which fails if the build has no code for this GPU.
Failure load(Kernels kernels) {
  if (!kernels.f32) return "not built";
  for (const void* kernel : {kernels.f32, kernels.f64, kernels.sweeping}) {
    MTA_GPU(FuncAttributes) attributes;
    if (!kernel) continue;
    if (Failure failure = failure_of(MTA_GPU(FuncGetAttributes)(&attributes, kernel));
        !failure.empty()) {
      return failure;
    }
  }
  return {};
}

Failure load_all(Kernels OpEntry::* size, std::vector<Kernels> kernels) {
  for (const OpEntry& op : registry()) kernels.push_back(op.*size);
  for (const Kernels& each : kernels) {
    if (Failure failure = load(each); !failure.empty()) return failure;
  }
  return {};
}

Failure inspect(int ordinal, Device& device) {
  DeviceFacts& facts = device.facts;
  facts = {gpu::kVendor, gpu::kToolkitVersion};
  gpu::DeviceProperties properties;
  gpu::Error error = MTA_GPU(DriverGetVersion)(&facts.driver_version);
  if (error == gpu::kSuccess) error = MTA_GPU(GetDeviceProperties)(&properties, ordinal);
  if (error == gpu::kSuccess) error = MTA_GPU(SetDevice)(ordinal);
  if (error != gpu::kSuccess) return failure_of(error);

  facts.compute_capability = 10 * properties.major + properties.minor;
  device.target = gpu::architecture_of(properties);
  device.description = device.target + ", driver API " + std::to_string(facts.driver_version);
  // The large kernels are not even loaded unless the rules allow them.
  const bool allowed = choose_arg_size(facts, {}).bytes == kLargeArgBytes;
  facts.has_large_kernels =
      allowed && load_all(&OpEntry::large, {gpu::large_total_kernels()}).empty();
  using namespace gpu::qr;
  return load_all(&OpEntry::small,
                  {gpu::total_kernels<gpu::kOneSegmentBytes>(),
                   gpu::total_kernels<kSmallArgBytes>(),
                   {panel_handle<float>(), panel_handle<double>()},
                   {reflect_handle<float, kPanel>(), reflect_handle<double, kPanel>()},
                   {reflect_handle<float, kWide>()}});
}

Failure launch(const void* kernel, dim3 grid, int threads, void* argument, gpu::Stream stream) {
  return failure_of(MTA_GPU(LaunchKernel)(kernel, grid, dim3(threads), &argument, 0, stream));
}

uint64_t elements_of(const Call& call) {
  uint64_t total = 0;
  for (const Leaf& leaf : call.leaves) total += leaf.size;
  return total;
}

// A leaf of a few elements takes a whole block, so calls of small leaves get narrower ones.
int threads_for(const OpSpec& op, const Call& call) {
  if (op.tiled) return gpu::kThreads;
  if (op.sums == 0) {
    const bool has_small_leaves = elements_of(call) < call.leaves.size() * op.chunk;
    return has_small_leaves ? gpu::kNarrowThreads : gpu::kPlainThreads;
  }
  if (op.kind == Kind::kElementwise) return gpu::kPlainThreads;
  uint64_t largest = 0;
  for (const Leaf& leaf : call.leaves) largest = std::max(largest, leaf.size);
  // The workspace has a place for each full chunk, so here a block must still hold any leaf.
  const auto holds_all = [&](int threads) {
    return largest * gpu::kThreads <= uint64_t(threads) * op.chunk;
  };
  int threads = gpu::kThreads;
  while (threads > gpu::kNarrowThreads && holds_all(threads / 2)) threads /= 2;
  return threads;
}

bool is_mostly_skipped(const Call& call) {
  const auto has_flag = [](const Leaf& leaf) { return leaf.flags & kInPlace; };
  return std::any_of(call.leaves.begin(), call.leaves.end(), has_flag);
}

// A skipped call takes as long as the GPU needs to start its blocks, so it gets few and long ones.
// Too few would leave multiprocessors idle at the end of a call that is not skipped.
int sweeps_for(const Call& call) {
  const uint64_t sweeps = elements_of(call) / (gpu::kSweep * gpu::kMinSweepingBlocks);
  return std::clamp<uint64_t>(sweeps, 1, gpu::kMaxSweeps);
}

template <size_t Bytes>
Failure launch_segments(const Call& call, Kernels kernels, gpu::Stream stream) {
  gpu::Segments<Bytes> segments{{call.totals}};
  for (size_t first = 0; first < call.segments.size(); first += segments.kCapacity) {
    const uint32_t count = std::min(segments.kCapacity, call.segments.size() - first);
    std::copy_n(call.segments.begin() + first, count, segments.items);
    uint32_t longest = 1;
    for (uint32_t i = 0; i < count; ++i)
      longest = std::max<uint32_t>(longest, segments.items[i].blocks);
    segments.threads = std::min<uint32_t>(
        gpu::kTotalThreads, blocks_for(longest, gpu::kShuffleWidth) * gpu::kShuffleWidth);
    const Failure failure = launch_rows(call.rows, [&](uint64_t first_row, uint32_t rows) {
      segments.first_row = first_row;
      return launch(kernels.of(call.math), dim3(count, rows, (call.totals.written_sums + 1) / 2),
                    segments.threads, &segments, stream);
    });
    if (!failure.empty()) return failure;
  }
  return {};
}

Failure launch_totals(const Call& call, const DeviceFacts& device, bool capturing,
                      gpu::Stream stream) {
  const size_t count = call.segments.size();
  if (count <= 1) {
    constexpr size_t kBytes = gpu::kOneSegmentBytes;
    return launch_segments<kBytes>(call, gpu::total_kernels<kBytes>(), stream);
  }
  const CallFacts facts{arg_mode, capturing, count <= gpu::Segments<kSmallArgBytes>::kCapacity};
  return choose_arg_size(device, facts).bytes == kSmallArgBytes
             ? launch_segments<kSmallArgBytes>(call, gpu::total_kernels<kSmallArgBytes>(), stream)
             : launch_segments<kLargeArgBytes>(call, gpu::large_total_kernels(), stream);
}

template <class T>
Failure launch_qr(const QrCall& call, gpu::Stream stream) {
  return launch_rows(call.count, [&](uint64_t first, uint32_t count) {
    const auto at = [&](void* stack) {
      return static_cast<T*>(stack) + first * call.side * call.side;
    };
    Failure failure;
    gpu::qr::factor(at(call.matrices), at(call.workspace), at(call.q), call.side,
                    [&](const void* kernel, int blocks, int threads, void* argument) {
                      if (!failure.empty()) return;
                      ++counters.small_launches;
                      failure = launch(kernel, dim3(blocks, count), threads, argument, stream);
                    });
    return failure;
  });
}

Failure ask_stream(const Queue& queue, int& ordinal, bool& capturing) {
  auto capture = MTA_GPU(StreamCaptureStatusNone);
  gpu::Error error = MTA_GPU(GetDevice)(&ordinal);
  if (error == gpu::kSuccess) {
    error = MTA_GPU(StreamIsCapturing)(static_cast<gpu::Stream>(queue.stream), &capture);
  }
  capturing = capture != MTA_GPU(StreamCaptureStatusNone);
  return error == gpu::kSuccess ? describe_device(ordinal).problem : failure_of(error);
}

struct Functions {
  gpu::Function small = nullptr, large = nullptr;
};

Failure load_functions(const Code& code, const Device& device, Functions& functions) {
  const std::string terminated(code.bytes);  // PTX is text.
  gpu::Module module;
  gpu::Error error = gpu::load_module(&module, terminated);
  if (error == gpu::kSuccess)
    error = gpu::find_function(&functions.small, module, kSmallKernelName);
  if (error != gpu::kSuccess) {
    return "code for " + std::string(code.target) + " does not load on " + device.description +
           ": " + failure_of(error);
  }
  // Code for a few leaves has no large kernel.
  if (device.facts.has_large_kernels &&
      !failure_of(gpu::find_function(&functions.large, module, kLargeKernelName)).empty()) {
    functions.large = nullptr;
  }
  return {};
}

// Each device has its own locks. One that loads may wait for a collective, which the other devices
// must then be free to reach.
struct Loaded {
  std::once_flag inspected;
  Device device;
  std::mutex mutex;
  // By digest. Never unloaded, as a captured graph may hold a kernel for as long as it likes.
  std::map<std::string, Functions> generated;
};

Loaded& loaded_on(int ordinal) {
  static std::mutex mutex;
  static std::map<int, Loaded> devices;
  const std::lock_guard lock(mutex);
  return devices[ordinal];
}

}  // namespace

const Device& describe_device(int ordinal) {
  Loaded& loaded = loaded_on(ordinal);
  Device& device = loaded.device;
  std::call_once(loaded.inspected, [&] {
    // A thread of its own leaves the caller's current device, and any capture it runs, untouched.
    std::thread([&] { device.problem = inspect(ordinal, device); }).join();
  });
  return device;
}

Failure load_built_in(const Queue& queue) {
  int ordinal;
  bool capturing;
  return ask_stream(queue, ordinal, capturing);
}

Failure load_generated(const Code& code, const Queue& queue, OpEntry& op) {
  int ordinal;
  bool capturing;
  if (Failure failure = ask_stream(queue, ordinal, capturing); !failure.empty()) return failure;

  Loaded& loaded = loaded_on(ordinal);
  const std::lock_guard lock(loaded.mutex);
  const std::string digest(code.digest);
  auto entry = loaded.generated.find(digest);
  if (entry == loaded.generated.end()) {
    if (capturing) return "the stream is being captured, and the code was not loaded beforehand";
    Functions functions;
    const Failure failure = load_functions(code, describe_device(ordinal), functions);
    if (!failure.empty()) return failure;
    entry = loaded.generated.emplace(digest, functions).first;
  }
  op.small = {entry->second.small, entry->second.small};
  op.large = {entry->second.large, entry->second.large};
  return {};
}

Failure run(const QrCall& call, const Queue& queue) {
  if (Failure failure = load_built_in(queue); !failure.empty()) return failure;
  const auto stream = static_cast<gpu::Stream>(queue.stream);
  return (call.dtype == DType::kF64 ? launch_qr<double> : launch_qr<float>)(call, stream);
}

Failure run(const OpEntry& op, const Call& call, const Queue& queue) {
  const auto stream = static_cast<gpu::Stream>(queue.stream);
  int ordinal;
  bool capturing;
  if (Failure failure = ask_stream(queue, ordinal, capturing); !failure.empty()) return failure;
  const Device& device = describe_device(ordinal);

  OpEntry chosen = op;
  int threads = threads_for(op.spec, call), sweeps = 1;
  if (op.small.sweeping && call.math == DType::kF32 && is_mostly_skipped(call)) {
    chosen = {op.spec, {op.small.sweeping}, {op.large.sweeping}};
    if (threads != gpu::kNarrowThreads) threads = gpu::kThreads, sweeps = sweeps_for(call);
  }
  const bool is_fixed = op.spec.kind == Kind::kElementwise && (op.spec.sums || op.spec.tiled);
  const int chunk = is_fixed ? op.spec.chunk : op.spec.chunk / gpu::kThreads * threads * sweeps;
  const auto launch_table = [&](const void* kernel, auto& table, uint32_t blocks, uint32_t rows) {
    if (!op.spec.generated) return launch(kernel, dim3(blocks, rows), threads, &table, stream);
    const auto function = static_cast<gpu::Function>(const_cast<void*>(kernel));
    return failure_of(gpu::launch_function(function, dim3(blocks, rows), threads, &table, stream));
  };
  const Failure failure = launch_all(chosen, call, chunk, device.facts, capturing, launch_table);
  return failure.empty() ? launch_totals(call, device.facts, capturing, stream) : failure;
}

}  // namespace mta
