// What the unit of one op hands to its back end. Units are many, so this header stays light.
#pragma once

#include "core/dtype.h"

namespace mta {

// Entry points by math type. Only the back end that made them knows their real type.
struct Kernels {
  const void* f32 = nullptr;
  const void* f64 = nullptr;
  const void* sweeping = nullptr;  // On a GPU, for f32 math in a call that is mostly skipped.

  MTA_INLINE const void* of(DType math) const { return math == DType::kF64 ? f64 : f32; }
};

// Specialized by the unit that CMake generates for each op and back end.
template <class Op, size_t Bytes>
Kernels kernels_of();

}  // namespace mta
