// A unit of its own, as an old driver refuses any module that holds a 32KB kernel.
#include "gpu/totals.cuh"

mta::Kernels mta::gpu::large_total_kernels() { return total_kernels<kLargeArgBytes>(); }
