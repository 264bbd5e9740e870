#pragma once

#include "ops/adam.h"

namespace mta::ops {

// LAMB's first pass.
using AdamNorms = Step<AdamRule, /*Norms=*/true>;

}  // namespace mta::ops
