#include "core/arg_size.h"

#include "core/table.h"

namespace mta {
namespace {

const char* cuda_obstacle(const DeviceFacts& device, bool capturing) {
  if (device.toolkit_version < 12010) return "built with a CUDA toolkit before 12.1";
  if (device.driver_version < 12010) return "the driver is older than 530 (CUDA 12.1)";
  if (device.compute_capability < 70) return "the compute capability is below 7.0";
  if (!device.has_large_kernels) return "the build has no 32KB kernels for this GPU";
  if (capturing && device.driver_version < 13000) {
    return "the stream is being captured and the driver is older than 580 (CUDA 13.0)";
  }
  return nullptr;
}

const char* obstacle(const DeviceFacts& device, const CallFacts& call) {
  if (call.mode == ArgMode::k4K) return "JAX_MTA_KERNEL_ARGS=4k";
  if (device.vendor == Vendor::kHip) return "HIP limits kernel arguments to 4KB";
  if (device.vendor == Vendor::kCuda) {
    if (const char* reason = cuda_obstacle(device, call.capturing)) return reason;
  }
  if (call.capturing && call.mode == ArgMode::kNoCapture) {
    return "the stream is being captured and JAX_MTA_KERNEL_ARGS=no-capture";
  }
  return call.fits_small_table ? "the call fits one 4KB table" : nullptr;
}

}  // namespace

ArgSize choose_arg_size(const DeviceFacts& device, const CallFacts& call) {
  if (const char* reason = obstacle(device, call)) return {kSmallArgBytes, reason};
  return {kLargeArgBytes, device.vendor == Vendor::kHost
                              ? "the host has no argument limit"
                              : "the toolkit, driver and GPU support it"};
}

}  // namespace mta
