jax_mta_switch(JAX_MTA_HIP)

if(NOT JAX_MTA_HIP STREQUAL "off")
  # JAX's plugin takes the ROCm in jax[rocm]'s wheels before the system's, so the build does too.
  list(TRANSFORM SITE_FOLDERS APPEND /_rocm_sdk_core OUTPUT_VARIABLE wheels)
  find_program(hipconfig hipconfig NO_CACHE
    HINTS $ENV{ROCM_PATH} ${wheels} PATHS /opt/rocm PATH_SUFFIXES bin)
endif()

if(hipconfig)
  # With nvcc around, HIP's tools would take this for an NVIDIA machine.
  set(for_amd ${CMAKE_COMMAND} -E env HIP_PLATFORM=amd)
  execute_process(COMMAND ${for_amd} ${hipconfig} --rocmpath
    OUTPUT_VARIABLE rocm OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  execute_process(COMMAND ${for_amd} ${hipconfig} --version OUTPUT_VARIABLE hip_version ERROR_QUIET)
  string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" hip_version "${hip_version}")
  set(device_libraries ${rocm}/lib/${CMAKE_LIBRARY_ARCHITECTURE}/amdgcn/bitcode)
endif()

if(hipconfig MATCHES "^(.*/_rocm_sdk_core)/bin/hipconfig$")
  set(rocm ${CMAKE_MATCH_1})
  set(device_libraries ${rocm}/lib/llvm/amdgcn/bitcode)
  if(NOT CMAKE_HIP_COMPILER AND NOT DEFINED ENV{HIPCXX})
    set(CMAKE_HIP_COMPILER ${rocm}/lib/llvm/bin/clang++)
  endif()

  # The wheel has neither the package hip-lang, which CMake demands, nor the link libamdhip64.so,
  # which clang would ask the linker for. A package of our own names the runtime's file instead.
  file(GLOB wheel_runtime ${rocm}/lib/libamdhip64.so.*)
  set(CMAKE_HIP_COMPILER_ROCM_ROOT ${PROJECT_BINARY_DIR}/rocm)
  file(CONFIGURE OUTPUT ${CMAKE_HIP_COMPILER_ROCM_ROOT}/lib/cmake/hip-lang/hip-lang-config.cmake
    CONTENT [[
set(_CMAKE_HIP_DEVICE_RUNTIME_TARGET hip-lang::device)
add_library(hip-lang::device INTERFACE IMPORTED)
target_link_libraries(hip-lang::device INTERFACE "@wheel_runtime@")
target_link_options(hip-lang::device INTERFACE "$<$<LINK_LANGUAGE:HIP>:--hip-link;-no-hip-rt>")
]] @ONLY)
elseif(hipconfig)
  # CMake wants clang itself, so ask hipcc which one it wraps.
  if(NOT CMAKE_HIP_COMPILER AND NOT DEFINED ENV{HIPCXX})
    cmake_path(REPLACE_FILENAME hipconfig hipcc OUTPUT_VARIABLE hipcc)
    execute_process(COMMAND ${for_amd} ${hipcc} --version OUTPUT_VARIABLE about ERROR_QUIET)
    if(about MATCHES "clang version ([0-9]+).*InstalledDir: ([^\n]+)")
      find_program(clang NAMES clang++-${CMAKE_MATCH_1} clang++
        PATHS ${CMAKE_MATCH_2} NO_DEFAULT_PATH NO_CACHE)
    endif()
    if(clang)
      set(CMAKE_HIP_COMPILER ${clang})
    endif()
  endif()
endif()

if(JAX_MTA_HIP STREQUAL "off" OR NOT (CMAKE_HIP_COMPILER OR DEFINED ENV{HIPCXX}))
  jax_mta_skip_backend(hip JAX_MTA_HIP
    "no HIP compiler was found. Install jax[rocm] first, or set ROCM_PATH to your ROCm or HIPCXX to its clang++.")
  return()
endif()

set(CMAKE_HIP_PLATFORM amd)
set(CMAKE_HIP_FLAGS "$ENV{HIPFLAGS}" CACHE STRING "Flags for the HIP compiler")

# Architectures named in the flags replace ours too.
string(REGEX MATCHALL "--offload-arch=[^ ]+" named "${CMAKE_HIP_FLAGS}")
if(named)
  string(REGEX REPLACE "--offload-arch=[^ ]+" "" CMAKE_HIP_FLAGS "${CMAKE_HIP_FLAGS}")
  string(REPLACE "--offload-arch=" "" named "${named}")
  string(REPLACE "," ";" named "${named}")
  list(APPEND CMAKE_HIP_ARCHITECTURES ${named})
endif()

# Defaults go before the user's flags, so that theirs win. CMake passes them to the link too.
set(defaults -ffp-contract=off)
if(NOT CMAKE_HIP_FLAGS MATCHES "-fgpu-rdc")
  list(APPEND defaults -fno-gpu-rdc)
endif()
# Clang may not find the parts of a ROCm that is in a wheel, or spread over /usr by a distribution.
if(rocm AND hip_version AND EXISTS "${device_libraries}")
  list(APPEND defaults --rocm-path=${rocm} --hip-version=${hip_version})
  if(NOT CMAKE_HIP_FLAGS MATCHES "-device-lib-path")
    list(APPEND defaults --rocm-device-lib-path=${device_libraries})
  endif()
endif()
list(JOIN defaults " " defaults)
string(PREPEND CMAKE_HIP_FLAGS "${defaults} ")

set(architectures "${CMAKE_HIP_ARCHITECTURES}")
if(NOT architectures)
  set(CMAKE_HIP_ARCHITECTURES gfx90a)
endif()
# CMake checks the compiler with a host-only program, which cannot link as relocatable device code.
set(flags "${CMAKE_HIP_FLAGS}")
string(REPLACE "-fgpu-rdc" "" CMAKE_HIP_FLAGS "${flags}")
if(wheel_runtime)
  # CMake links a program to identify the compiler, before it reads any package.
  string(APPEND CMAKE_HIP_FLAGS " -no-hip-rt -Wl,${wheel_runtime}")
endif()
if(JAX_MTA_HIP STREQUAL "auto")
  # A failure in enable_language would end the build, so a project of its own tries it first.
  set(settings "")
  foreach(name HIP_COMPILER HIP_COMPILER_ROCM_ROOT HIP_FLAGS HIP_PLATFORM HIP_ARCHITECTURES
      PREFIX_PATH MAKE_PROGRAM)
    if(CMAKE_${name})
      string(APPEND settings "set(CMAKE_${name} [[${CMAKE_${name}}]] CACHE STRING \"\")\n")
    endif()
  endforeach()
  set(probe ${PROJECT_BINARY_DIR}/hip_probe)
  file(REMOVE_RECURSE ${probe})
  file(WRITE ${probe}/settings.cmake "${settings}")
  execute_process(COMMAND ${CMAKE_COMMAND} -G ${CMAKE_GENERATOR} -C ${probe}/settings.cmake
    -S ${CMAKE_CURRENT_LIST_DIR}/hip_probe -B ${probe}
    RESULT_VARIABLE failed OUTPUT_QUIET ERROR_VARIABLE output)
  if(failed)
    message(WARNING "jax_mta: the HIP compiler does not work here:\n${output}")
    jax_mta_skip_backend(hip JAX_MTA_HIP "ROCm was found, but does not compile a test program.")
    return()
  endif()
endif()
message(STATUS "jax_mta: enabling HIP; set JAX_MTA_HIP=off to build without it")
enable_language(HIP)
set(CMAKE_HIP_FLAGS "${flags}")

if(NOT architectures)
  execute_process(COMMAND ${CMAKE_HIP_COMPILER} --target=amdgcn-amd-amdhsa -nogpulib
    --print-supported-cpus OUTPUT_VARIABLE known ERROR_VARIABLE known)
  foreach(architecture gfx942 gfx950)
    if(known MATCHES "${architecture}\n")
      list(APPEND CMAKE_HIP_ARCHITECTURES ${architecture})
    endif()
  endforeach()
endif()

list(JOIN CMAKE_HIP_ARCHITECTURES " " listed)
jax_mta_add_backend(hip
  LANGUAGE HIP
  SOURCE gpu/backend.cu
  DESCRIPTION "clang ${CMAKE_HIP_COMPILER_VERSION} for ${listed}")
# Relocatable device code is compiled at the link, so clang has to do it.
set_target_properties(hip_module PROPERTIES LINKER_LANGUAGE HIP)

# The version of the headers that clang itself finds, for jax_mta/_native/hip_runtime.py.
set(version_unit ${PROJECT_BINARY_DIR}/generated/hip_version.hip)
file(CONFIGURE OUTPUT ${version_unit} CONTENT [[
#include <hip/hip_version.h>
extern "C" __attribute__((visibility("default"))) int jax_mta_hip_version() { return HIP_VERSION; }
]])
target_sources(hip_module PRIVATE ${version_unit})

# The first runtime to be loaded serves JAX's plugin too, so the module looks where the plugin does,
# in the same order: LD_LIBRARY_PATH (which needs the new tags), the wheels, and then /opt/rocm.
set_target_properties(hip_module PROPERTIES
  INSTALL_RPATH "$ORIGIN/../_rocm_sdk_core/lib;/opt/rocm/lib")
target_link_options(hip_module PRIVATE LINKER:--enable-new-dtags)
