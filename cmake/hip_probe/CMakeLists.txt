# Fails to configure unless a kernel compiles and links. See ../hip.cmake.
cmake_minimum_required(VERSION 3.28...4.1)
project(hip_probe LANGUAGES CXX HIP)
try_compile(works SOURCE_FROM_CONTENT probe.hip "#include <hip/hip_runtime.h>
__global__ void kernel(float* x) { x[threadIdx.x] = sqrtf(*x); }
int main() { return hipFree(nullptr); }" OUTPUT_VARIABLE output)
if(NOT works)
  message(FATAL_ERROR "${output}")
endif()
