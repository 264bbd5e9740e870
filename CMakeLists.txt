cmake_minimum_required(VERSION 3.28...4.1)
project(jax_mta LANGUAGES CXX)

foreach(language CXX CUDA HIP)
  set(CMAKE_${language}_STANDARD 17)
  set(CMAKE_${language}_VISIBILITY_PRESET hidden)
endforeach()
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
  OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
    "import jaxlib, nanobind; print(nanobind.cmake_dir(), jaxlib.__path__[0], jaxlib.__version__, sep=';', end='')"
  OUTPUT_VARIABLE found COMMAND_ERROR_IS_FATAL ANY)
list(POP_FRONT found nanobind_ROOT jaxlib_folder JAXLIB_VERSION)
set(JAXLIB_INCLUDE ${jaxlib_folder}/include)
find_package(nanobind CONFIG REQUIRED)

# JAX's extras bring GPU compilers in wheels. An isolated build cannot import those, so it looks in
# the folders of the environment that is being installed into.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
    "import site; print(*site.getsitepackages(), site.getusersitepackages(), sep=';', end='')"
  OUTPUT_VARIABLE SITE_FOLDERS)
if(DEFINED ENV{VIRTUAL_ENV})
  file(GLOB active_site_folders "$ENV{VIRTUAL_ENV}/lib/python3*/site-packages")
  list(APPEND SITE_FOLDERS ${active_site_folders})
endif()

add_library(core STATIC ffi/core/arg_size.cc ffi/core/planner.cc)
target_include_directories(core PUBLIC ffi)

include(cmake/generate.cmake)
include(cmake/backend.cmake)
option(JAX_MTA_NATIVE_TESTS "Add the test programs of tests/native" OFF)
if(JAX_MTA_NATIVE_TESTS)
  include(tests/native/targets.cmake)
endif()
include(cmake/cpu.cmake)
include(cmake/cuda.cmake)
include(cmake/hip.cmake)

get_property(summary GLOBAL PROPERTY jax_mta_summary)
foreach(line IN LISTS summary)
  message(STATUS "jax_mta back end ${line}")
endforeach()
