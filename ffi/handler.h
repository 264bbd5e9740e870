#pragma once

#include <cstddef>

namespace mta {

constexpr char kGenerated[] = "generated";

// The XLA FFI handler of `registry()[index]`, or that of generated ops for the index after the
// last.
void* handler_of(size_t index);

// The handler of the QR factorization, which has no table of leaves.
void* qr_handler();

// The handler that loads an op's kernels ahead of its program. Null where nothing has to be loaded.
void* initializer(bool generated);

}  // namespace mta
