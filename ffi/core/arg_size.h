// Chooses between 4KB and 32KB kernel arguments, at each call.
//
// A kernel finds its leaves in a table of their addresses and sizes. The table is passed by value,
// so a launch needs no copy to the device and can be captured in a CUDA graph. Its size limits how
// many leaves a launch takes, but not how large they are. Both sizes give the same bits.
//
// Drivers before 580 have been reported to crash on graph nodes with more than 4KB of arguments. A
// segmentation fault cannot be caught, so the choice goes by the driver's version.
#pragma once

#include <cstddef>

namespace mta {

enum class ArgMode { kAuto, k4K, kNoCapture };
enum class Vendor { kHost, kCuda, kHip };

// Versions are in CUDA's form: 12010 is 12.1. A compute capability of 90 is 9.0.
struct DeviceFacts {
  Vendor vendor = Vendor::kHost;
  int toolkit_version = 0;
  int driver_version = 0;
  int compute_capability = 0;
  bool has_large_kernels = true;
};

struct CallFacts {
  ArgMode mode = ArgMode::kAuto;
  bool capturing = false;
  bool fits_small_table = false;
};

struct ArgSize {
  size_t bytes;
  const char* reason;
};

ArgSize choose_arg_size(const DeviceFacts& device, const CallFacts& call);

}  // namespace mta
