#pragma once

#include "ops/accumulate.h"

namespace mta::ops {

using AccumulateNorms = Accumulation<true>;

}  // namespace mta::ops
