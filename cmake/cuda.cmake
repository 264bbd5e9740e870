jax_mta_switch(JAX_MTA_CUDA)

# Passes over an nvcc that is too old, or that refuses the host compiler.
function(jax_mta_check_nvcc usable nvcc)
  set(probe ${PROJECT_BINARY_DIR}/nvcc_probe.cu)
  file(WRITE ${probe} "static_assert(__CUDACC_VER_MAJOR__ >= 12, \"CUDA 12 or newer is needed\");\n")
  separate_arguments(flags UNIX_COMMAND "$ENV{CUDAFLAGS} ${CMAKE_CUDA_FLAGS}")
  foreach(host $ENV{CUDAHOSTCXX} ${CMAKE_CUDA_HOST_COMPILER})
    list(APPEND flags -ccbin ${host})
  endforeach()
  execute_process(COMMAND ${nvcc} ${flags} -c ${probe} -o ${probe}.o
    RESULT_VARIABLE failed OUTPUT_VARIABLE output ERROR_VARIABLE output)
  if(failed)
    message(WARNING "jax_mta: ${nvcc} does not work here:\n${output}")
    set(${usable} FALSE PARENT_SCOPE)
  endif()
endfunction()

if(NOT JAX_MTA_CUDA STREQUAL "off" AND NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  # A system toolkit wins over the one in jax[cuda13]'s wheels.
  list(TRANSFORM SITE_FOLDERS APPEND /nvidia/cu13/bin OUTPUT_VARIABLE wheels)
  find_program(nvcc nvcc NO_CACHE VALIDATOR jax_mta_check_nvcc
    HINTS $ENV{CUDA_HOME} $ENV{CUDA_PATH} PATH_SUFFIXES bin
    PATHS /usr/local/cuda ${wheels})
  if(nvcc)
    set(CMAKE_CUDA_COMPILER ${nvcc})
  endif()
endif()

if(JAX_MTA_CUDA STREQUAL "off" OR NOT (CMAKE_CUDA_COMPILER OR DEFINED ENV{CUDACXX}))
  jax_mta_skip_backend(cuda JAX_MTA_CUDA
    "no usable nvcc was found. Run pip install \"jax[cuda13]\" first, or set CUDACXX to your nvcc.")
  return()
endif()

# The wheels keep their libraries in lib, where nvcc 13.0 looks in lib64.
if(CMAKE_CUDA_COMPILER MATCHES "^(.*/nvidia/cu13)/bin/nvcc$")
  set(CMAKE_CUDA_FLAGS_INIT "-L${CMAKE_MATCH_1}/lib")
endif()

if(NOT CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}")
endif()
set(architectures "${CMAKE_CUDA_ARCHITECTURES}")
if(NOT architectures)
  # Left empty, CMake would cache nvcc's default, and the next run would take it for the user's.
  set(CMAKE_CUDA_ARCHITECTURES 80)
endif()
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
message(STATUS "jax_mta: enabling CUDA; set JAX_MTA_CUDA=off to build without it")
enable_language(CUDA)
string(PREPEND CMAKE_CUDA_FLAGS "--fmad=false ")

if(NOT architectures)
  # Code for x.0 runs on every x.y, and the PTX on GPUs that are yet to come.
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
  set(codes compute_80)
  foreach(architecture 80 90 100 110 120)
    if(known MATCHES "sm_${architecture}\n")
      list(APPEND architectures ${architecture}-real)
      string(APPEND codes ,sm_${architecture})
    endif()
  endforeach()
  list(APPEND architectures 80-virtual)
  # All from the one PTX, which halves the build. CMake's own setting cannot ask for that.
  string(PREPEND CMAKE_CUDA_FLAGS "--generate-code=arch=compute_80,code=[${codes}] ")
  set(by_flag TRUE)
elseif(architectures MATCHES "^(all|all-major|native)$")
  string(TOUPPER "CMAKE_CUDA_ARCHITECTURES_${architectures}" expansion)
  string(REPLACE "-" "_" expansion ${expansion})
  set(architectures "${${expansion}}")
  if(NOT architectures MATCHES "^[0-9]")
    message(FATAL_ERROR "No GPU to take the architecture from. Name it, as in CUDAARCHS=90.")
  endif()
endif()
set(CMAKE_CUDA_ARCHITECTURES "${architectures}")

# A 32KB kernel does not compile below sm_70, or with a toolkit before 12.1.
set(large_architectures "${architectures}")
list(FILTER large_architectures EXCLUDE REGEX "^[1-6][0-9]($|[^0-9])")
set(large "")
if(large_architectures AND CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.1)
  set(large LARGE)
endif()

list(JOIN architectures " " listed)
if(by_flag)
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  set(large_architectures OFF)
endif()
jax_mta_add_backend(cuda ${large}
  LANGUAGE CUDA
  SOURCE gpu/backend.cu
  DESCRIPTION "nvcc ${CMAKE_CUDA_COMPILER_VERSION} for ${listed}")
if(TARGET cuda_kLargeArgBytes)
  set_target_properties(cuda_kLargeArgBytes PROPERTIES CUDA_ARCHITECTURES "${large_architectures}")
  target_sources(cuda_kLargeArgBytes PRIVATE ffi/gpu/large_totals.cu)
  target_compile_definitions(cuda_launcher PRIVATE JAX_MTA_LARGE_TOTALS)
endif()
