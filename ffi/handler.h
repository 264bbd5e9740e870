#pragma once

#include <cstddef>

namespace mta {

// The XLA FFI handler of `registry()[index]`.
void* handler_of(size_t index);

}  // namespace mta
