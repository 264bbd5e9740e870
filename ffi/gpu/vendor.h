// Every difference between CUDA and HIP in device code.
#pragma once

#if defined(MTA_GENERATED)  // A run-time compiler knows its vendor's names already.
#elif defined(__HIP__)
#include <hip/hip_runtime.h>
#else
#include <cuda_runtime.h>
#endif

#include "core/dtype.h"

#define MTA_DEVICE __device__ __forceinline__

// Caps a kernel's registers, so that this many threads fit on a multiprocessor. CUDA counts that in
// blocks, and HIP in wavefronts for each of four units.
#if defined(__HIP__)
#define MTA_RESIDENT(threads, resident) __launch_bounds__(threads, resident / 256)
#else
#define MTA_RESIDENT(threads, resident) __launch_bounds__(threads, resident / threads)
#endif

// Lets a kernel index its argument where it lies, instead of copying it to each thread.
#if defined(__HIP__) || (defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700)
#define MTA_GRID_CONSTANT
#else
#define MTA_GRID_CONSTANT __grid_constant__
#endif

namespace mta::gpu {

// Reductions shuffle within 32 lanes: a warp, a narrow wavefront or half of a wide one. That gives
// one order of additions on all of them.
constexpr int kShuffleWidth = 32;

#if defined(__HIP__)

template <class T>
MTA_DEVICE T shuffle_down(T value, int distance) {
  return __shfl_down(value, distance, kShuffleWidth);
}

template <class T>
MTA_DEVICE T shuffle(T value, int lane) {
  return __shfl(value, lane, kShuffleWidth);
}

MTA_DEVICE int32_t shuffle_xor(int32_t value, int mask) {
  return __shfl_xor(value, mask, kShuffleWidth);
}

// ROCm 5's __syncthreads calls a function that newer device libraries have dropped.
MTA_DEVICE void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

// Pointers come out of the table as integers, and would otherwise get the slower flat accesses.
template <class T>
MTA_DEVICE void assume_global(T*& pointer) {
  pointer = (T*)(__attribute__((address_space(1))) T*)reinterpret_cast<uintptr_t>(pointer);
}

MTA_DEVICE void prefetch(const void*) {}  // Not all of AMD's GPUs have an instruction for it.

// A kernel's first argument where it lies. Indexed by name, clang copies it to each thread's stack.
template <class T>
MTA_DEVICE const T& in_place(const T&) {
  return *(const T*)__builtin_amdgcn_kernarg_segment_ptr();
}

// ROCm 5 and 6 have different bf16 headers, and bit operations need neither.
using BF16 = SoftwareBF16;

struct F16 {
  static MTA_INLINE float decode(uint32_t bits) {
    return bit_cast<_Float16>(static_cast<uint16_t>(bits));
  }
  static MTA_INLINE uint32_t encode(float value) {
    return bit_cast<uint16_t>(static_cast<_Float16>(value));
  }
};

#else

template <class T>
MTA_DEVICE T shuffle_down(T value, int distance) {
  return __shfl_down_sync(0xffffffff, value, distance, kShuffleWidth);
}

template <class T>
MTA_DEVICE T shuffle(T value, int lane) {
  return __shfl_sync(0xffffffff, value, lane, kShuffleWidth);
}

MTA_DEVICE int32_t shuffle_xor(int32_t value, int mask) {
  return __shfl_xor_sync(0xffffffff, value, mask, kShuffleWidth);
}

MTA_DEVICE void sync_block() { __syncthreads(); }

// Pointers come out of the table as integers, which hides their address space.
MTA_DEVICE void assume_global(const void* pointer) { __builtin_assume(__isGlobal(pointer)); }

MTA_DEVICE void prefetch(const void* at) { asm volatile("prefetch.global.L2 [%0];" : : "l"(at)); }

template <class T>
MTA_DEVICE const T& in_place(const T& argument) {
  return argument;
}

// Plain PTX, because cuda_bf16.h and cuda_fp16.h need headers that the pip toolkit may lack.
#if __CUDA_ARCH__ >= 800
struct BF16 : SoftwareBF16 {
  friend MTA_DEVICE uint32_t pair(BF16, float low, float high) {
    uint32_t bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
  }
  static MTA_DEVICE uint32_t encode(float value) { return pair(BF16{}, value, 0); }
};
#else
using BF16 = SoftwareBF16;
#endif

struct F16 {
  static MTA_DEVICE float decode(uint32_t bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(bits)));
    return value;
  }
  static MTA_DEVICE uint32_t encode(float value) {
    uint16_t bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
  }
};

#endif

}  // namespace mta::gpu
