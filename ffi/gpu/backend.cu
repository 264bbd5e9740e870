// Launches tables on XLA's stream. Nothing here synchronizes, allocates or copies, so all of it
// can be captured into a graph.
#include <map>
#include <mutex>
#include <thread>

#include "core/backend.h"
#include "gpu/reduce.cuh"
#include "registry.h"

namespace mta {
namespace {

#if defined(_WIN32)
constexpr bool kWindows = true;
#else
constexpr bool kWindows = false;
#endif

Failure failure_of(gpu::Error error) {
  if (error == gpu::kSuccess) return {};
  (void)MTA_GPU(GetLastError)();  // Or the next caller of the runtime would find it.
  return std::string(MTA_GPU(GetErrorString)(error)) + " (" + MTA_GPU(GetErrorName)(error) + ")";
}

// Loads a kernel without launching it, which fails if the build has no code for this GPU.
Failure load(const void* kernel) {
  MTA_GPU(FuncAttributes) attributes;
  return failure_of(MTA_GPU(FuncGetAttributes)(&attributes, kernel));
}

Failure load_all(Kernels OpEntry::* size) {
  for (const OpEntry& op : registry()) {
    const void* kernel = (op.*size).f32;
    if (Failure failure = kernel ? load(kernel) : "not built"; !failure.empty()) return failure;
  }
  return {};
}

Failure inspect(int ordinal, Device& device) {
  DeviceFacts& facts = device.facts;
  facts = {gpu::kVendor, kWindows, gpu::kToolkitVersion};
  gpu::DeviceProperties properties;
  gpu::Error error = MTA_GPU(DriverGetVersion)(&facts.driver_version);
  if (error == gpu::kSuccess) error = MTA_GPU(GetDeviceProperties)(&properties, ordinal);
  if (error == gpu::kSuccess) error = MTA_GPU(SetDevice)(ordinal);
  if (error != gpu::kSuccess) return failure_of(error);

  facts.compute_capability = 10 * properties.major + properties.minor;
  device.description =
      gpu::architecture_of(properties) + ", driver API " + std::to_string(facts.driver_version);
  // The large kernels are not even loaded unless the rules allow them.
  const bool allowed = choose_arg_size(facts, {}).bytes == kLargeArgBytes;
  facts.has_large_kernels = allowed && load_all(&OpEntry::large).empty();
  const Failure failure = load(reinterpret_cast<const void*>(gpu::total_kernel<float>));
  return failure.empty() ? load_all(&OpEntry::small) : failure;
}

Failure launch(const void* kernel, uint32_t blocks, int threads, void** args, gpu::Stream stream) {
  return failure_of(MTA_GPU(LaunchKernel)(kernel, dim3(blocks), dim3(threads), args, 0, stream));
}

Failure launch_total(const Call& call, uint64_t count, gpu::Stream stream) {
  const Kernels kernels{reinterpret_cast<const void*>(gpu::total_kernel<float>),
                        reinterpret_cast<const void*>(gpu::total_kernel<double>)};
  void* partials = call.partials;
  void* total = call.total;
  void* args[] = {&partials, &count, &total};
  return launch(kernels.of(call.math), 1, gpu::kTotalThreads, args, stream);
}

}  // namespace

const Device& describe_device(int ordinal) {
  static std::mutex mutex;
  static std::map<int, Device> devices;
  const std::lock_guard lock(mutex);
  const auto [entry, is_new] = devices.try_emplace(ordinal);
  Device& device = entry->second;
  // A thread of its own leaves the caller's current device, and any capture it runs, untouched.
  if (is_new) std::thread([&] { device.problem = inspect(ordinal, device); }).join();
  return device;
}

Failure run(const OpEntry& op, const Call& call, const Queue& queue) {
  const auto stream = static_cast<gpu::Stream>(queue.stream);
  int ordinal;
  MTA_GPU(StreamCaptureStatus) capture;
  gpu::Error error = MTA_GPU(GetDevice)(&ordinal);
  if (error == gpu::kSuccess) error = MTA_GPU(StreamIsCapturing)(stream, &capture);
  if (error != gpu::kSuccess) return failure_of(error);
  const Device& device = describe_device(ordinal);
  if (!device.problem.empty()) return device.problem;

  Planner planner(call, op.spec.chunk);
  const bool capturing = capture != MTA_GPU(StreamCaptureStatusNone);
  const Failure failure = launch_all(op, call.math, planner, device.facts, capturing,
                                     [&](const void* kernel, auto& table, uint32_t blocks) {
                                       void* args[] = {&table};
                                       return launch(kernel, blocks, gpu::kThreads, args, stream);
                                     });
  if (!failure.empty() || op.spec.kind != Kind::kReduction) return failure;
  return launch_total(call, planner.total_blocks(), stream);
}

}  // namespace mta
