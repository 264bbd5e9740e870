// Stands in for the HIP runtime, to print which kernels a module has, and which of them it loads.
#include <cstdio>

extern "C" {

void** __hipRegisterFatBinary(const void*) { return nullptr; }
void __hipUnregisterFatBinary(void**) {}

void __hipRegisterFunction(void**, const void* kernel, char*, const char* name, ...) {
  std::printf("has %p %s\n", kernel, name);
}

int hipFuncGetAttributes(void*, const void* kernel) {
  return std::printf("loads %p\n", kernel) < 0;
}

int hipDriverGetVersion(int* version) { return *version = 0; }
int hipSetDevice(int) { return 0; }

// Its name has a suffix from ROCm 6 on. Whatever reads the properties finds text that ends.
int hipGetDeviceProperties(char* properties, int) {
  for (int i = 0; i < 768; ++i) properties[i] = 0;
  return 0;
}
int hipGetDevicePropertiesR0600(char* properties, int ordinal) {
  return hipGetDeviceProperties(properties, ordinal);
}
}
