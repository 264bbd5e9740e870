// HIP's runtime and AMD's intrinsics, for kernels that emulation.py has compiled for the host.
//
// A launch runs block after block, and each lane of a block is a fiber. The 64 lanes of a wavefront
// run until each has ended, or waits at a shuffle or a barrier. So a wavefront gets as far ahead of
// the next as the barriers allow, which shows if it reads too early what they write.
#include <dlfcn.h>
#include <hip/hip_runtime_api.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>

namespace {

constexpr int kWavefront = 64, kMaxLanes = 1024, kStackBytes = 1 << 16;

using Kernel = void (*)(void*);
enum class State { kRunnable, kAtShuffle, kAtBarrier, kEnded };

// swapcontext makes a system call, and the tests switch fibers billions of times.
struct Context {
  void* registers[5];
};

__attribute__((noipa)) void resume(Context& context) { __builtin_longjmp(context.registers, 1); }

__attribute__((noipa)) void switch_from(Context& own, Context& other) {
  if (__builtin_setjmp(own.registers) == 0) resume(other);
}

struct Lane {
  Context context;
  State state;
  const void* shuffle;  // Where in the code it waits.
  int source, offered, received;
};

struct Launch {
  Kernel kernel;
  void* argument;
  dim3 block;
  int lane;
} current;

Lane lanes[kMaxLanes];
Context scheduler;

void wait_in(State state) {
  lanes[current.lane].state = state;
  switch_from(lanes[current.lane].context, scheduler);
}

void run_kernels_forever() {
  while (true) {
    wait_in(State::kEnded);
    current.kernel(current.argument);
  }
}

__attribute__((noipa)) void start_fiber(int lane) {
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {std::malloc(kStackBytes), 0, kStackBytes};
  makecontext(&start, run_kernels_forever, 0);
  current.lane = lane;
  if (__builtin_setjmp(scheduler.registers) == 0) setcontext(&start);
}

// As on the hardware, a lane that is not at the same instruction gives zero.
bool serve_a_shuffle(Lane* first, Lane* last) {
  const auto waits = [](const Lane& lane) { return lane.state == State::kAtShuffle; };
  const Lane* const leader = std::find_if(first, last, waits);
  if (leader == last) return false;
  const void* const site = leader->shuffle;
  const auto takes_part = [&](Lane* lane) {
    return lane < last && waits(*lane) && lane->shuffle == site;
  };
  for (Lane* lane = first; lane < last; ++lane) {
    if (!takes_part(lane)) continue;
    lane->received = takes_part(first + lane->source) ? first[lane->source].offered : 0;
  }
  for (Lane* lane = first; lane < last; ++lane) {
    if (takes_part(lane)) lane->state = State::kRunnable;
  }
  return true;
}

void run_wavefront(int first, int last) {
  do {
    for (current.lane = first; current.lane < last; ++current.lane) {
      Lane& lane = lanes[current.lane];
      if (lane.state == State::kRunnable) switch_from(scheduler, lane.context);
    }
  } while (serve_a_shuffle(lanes + first, lanes + last));
}

void run_block(int count) {
  for (State waiting = State::kEnded;; waiting = State::kAtBarrier) {
    int released = 0;
    for (int i = 0; i < count; ++i) {
      if (lanes[i].state == waiting) lanes[i].state = State::kRunnable, ++released;
    }
    if (released == 0) return;
    for (int i = 0; i < count; i += kWavefront) run_wavefront(i, std::min(i + kWavefront, count));
  }
}

hipError_t launch(Kernel kernel, dim3 grid, dim3 threads, void* argument) {
  if (!kernel) return hipErrorInvalidDeviceFunction;
  const bool is_valid = grid.x && grid.y && grid.z && threads.x && threads.x <= kMaxLanes;
  if (!is_valid || threads.y * threads.z != 1) return hipErrorInvalidConfiguration;
  static std::mutex mutex;  // XLA calls from several threads.
  const std::lock_guard lock(mutex);
  for (static int started = 0; started < kMaxLanes; ++started) start_fiber(started);
  current = {kernel, argument};
  dim3& block = current.block;
  for (block.z = 0; block.z < grid.z; ++block.z) {
    for (block.y = 0; block.y < grid.y; ++block.y) {
      for (block.x = 0; block.x < grid.x; ++block.x) run_block(threads.x);
    }
  }
  return hipSuccess;
}

std::map<const void*, std::string>& kernel_names() {
  static std::map<const void*, std::string> names;
  return names;
}

// The kernels are a library of their own, as each has the name of its handle on the host.
Kernel built_in(const void* handle) {
  static void* const library = dlopen(KERNELS_LIBRARY, RTLD_NOW | RTLD_DEEPBIND);
  if (!library) std::fprintf(stderr, "%s\n", dlerror()), std::abort();
  return reinterpret_cast<Kernel>(dlsym(library, kernel_names().at(handle).c_str()));
}

// The bits of `mask`: two kinds of NaN, and then the other classes from -infinity to infinity.
template <class T>
bool is_in_class(T x, int mask) {
  if (std::isnan(x)) return mask & 3;
  const int size = std::isinf(x) ? 3 : std::isnormal(x) ? 2 : x != 0;
  return mask >> (std::signbit(x) ? 5 - size : 6 + size) & 1;
}

template <class T>
int exponent_of(T x) {
  int exponent = 0;
  if (std::isfinite(x)) std::frexp(x, &exponent);
  return exponent;
}

int lanes_below(uint32_t mask, int first) {
  const int count = std::clamp(current.lane % kWavefront - first, 0, 32);
  return __builtin_popcount(mask & ((uint64_t{1} << count) - 1));
}

}  // namespace

extern "C" {

void* amdgcn_kernarg_segment_ptr() { return current.argument; }
int amdgcn_workitem_id_x() { return current.lane; }
int amdgcn_workgroup_id_x() { return current.block.x; }
int amdgcn_workgroup_id_y() { return current.block.y; }
int amdgcn_workgroup_id_z() { return current.block.z; }
int amdgcn_mbcnt_lo(uint32_t mask, int base) { return base + lanes_below(mask, 0); }
int amdgcn_mbcnt_hi(uint32_t mask, int base) { return base + lanes_below(mask, 32); }
bool amdgcn_is_shared(const void*) { return false; }
bool amdgcn_is_private(const void*) { return false; }
void amdgcn_s_barrier() { wait_in(State::kAtBarrier); }

int amdgcn_ds_bpermute(int address, int value) {
  Lane& lane = lanes[current.lane];
  lane.shuffle = __builtin_return_address(0);
  lane.source = address / 4 & (kWavefront - 1), lane.offered = value;
  wait_in(State::kAtShuffle);
  return lane.received;
}

// The hardware's are approximate, and AMD's math library refines them.
#define INTRINSICS_OF(T, type)                                                 \
  T amdgcn_rcp_##type(T x) { return 1 / x; }                                   \
  T amdgcn_rsq_##type(T x) { return 1 / std::sqrt(x); }                        \
  T amdgcn_sqrt_##type(T x) { return std::sqrt(x); }                           \
  T amdgcn_fract_##type(T x) { return x - std::floor(x); }                     \
  T amdgcn_ldexp_##type(T x, int exponent) { return std::ldexp(x, exponent); } \
  T amdgcn_frexp_mant_##type(T x) { return std::ldexp(x, -exponent_of(x)); }   \
  int amdgcn_frexp_exp_i32_##type(T x) { return exponent_of(x); }              \
  bool amdgcn_class_##type(T x, int mask) { return is_in_class(x, mask); }
INTRINSICS_OF(float, f32)
INTRINSICS_OF(double, f64)

// Only the sine and its kin of an f64 above 2^30 need this.
double amdgcn_trig_preop_f64(double, int) {
  std::fputs("amdgcn.trig.preop is not emulated\n", stderr);
  std::abort();
}

extern const char __hip_fatbin[1] = {};
void** __hipRegisterFatBinary(const void*) { return nullptr; }
void __hipUnregisterFatBinary(void**) {}
void __hipRegisterFunction(void**, const void* handle, char*, const char* name, ...) {
  kernel_names()[handle] = name;
}
hipError_t __hipPopCallConfiguration(dim3*, dim3*, size_t*, hipStream_t*) { std::abort(); }

hipError_t hipLaunchKernel(const void* handle, dim3 grid, dim3 threads, void** arguments, size_t,
                           hipStream_t) {
  return launch(built_in(handle), grid, threads, arguments[0]);
}

hipError_t hipFuncGetAttributes(hipFuncAttributes*, const void* handle) {
  return built_in(handle) ? hipSuccess : hipErrorInvalidDeviceFunction;
}

// Generated code is the path of a library here.
hipError_t hipModuleLoadData(hipModule_t* module, const void* code) {
  *module = static_cast<hipModule_t>(dlopen(static_cast<const char*>(code), RTLD_NOW));
  return *module ? hipSuccess : hipErrorInvalidImage;
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  *function = static_cast<hipFunction_t>(dlsym(module, name));
  return *function ? hipSuccess : hipErrorNotFound;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z,
                                 unsigned width, unsigned height, unsigned depth, unsigned,
                                 hipStream_t, void** arguments, void**) {
  const auto kernel = reinterpret_cast<Kernel>(function);
  return launch(kernel, {x, y, z}, {width, height, depth}, arguments[0]);
}

hipError_t hipMalloc(void** memory, size_t bytes) {
  return posix_memalign(memory, 256, bytes) ? hipErrorOutOfMemory : hipSuccess;
}
hipError_t hipFree(void* memory) { return std::free(memory), hipSuccess; }
hipError_t hipMemcpy(void* to, const void* from, size_t bytes, hipMemcpyKind) {
  return std::memcpy(to, from, bytes), hipSuccess;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int) {
  *properties = {};
  std::strcpy(properties->gcnArchName, "gfx90a");
  return hipSuccess;
}
hipError_t hipStreamIsCapturing(hipStream_t, hipStreamCaptureStatus* status) {
  return *status = hipStreamCaptureStatusNone, hipSuccess;
}
hipError_t hipDriverGetVersion(int* version) { return *version = HIP_VERSION, hipSuccess; }
hipError_t hipGetDevice(int* ordinal) { return *ordinal = 0, hipSuccess; }
hipError_t hipSetDevice(int) { return hipSuccess; }
hipError_t hipGetLastError() { return hipSuccess; }
const char* hipGetErrorName(hipError_t) { return "emulated"; }
const char* hipGetErrorString(hipError_t) { return "the emulator has refused"; }
}
