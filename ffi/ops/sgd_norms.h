#pragma once

#include "ops/sgd.h"

namespace mta::ops {

// LARS's first pass.
using SgdNorms = Step<SgdRule, /*Norms=*/true>;

}  // namespace mta::ops
