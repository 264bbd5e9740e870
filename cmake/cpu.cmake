# With no contraction into FMAs, every vector width and every back end rounds alike. The other two
# flags let square roots and selections vectorize, and change no value. The user's flags come last.
string(PREPEND CMAKE_CXX_FLAGS "-ffp-contract=off -fno-math-errno -fno-trapping-math ")

jax_mta_add_backend(cpu
  LANGUAGE CXX
  SOURCE cpu/backend.cc
  DESCRIPTION "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
# GCC vectorizes a loop only after moving the tests of flags out of it, and by default does that only
# for short rules.
if(TARGET cpu_kSmallArgBytes AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  target_compile_options(cpu_kSmallArgBytes PRIVATE --param=max-unswitch-insns=400)
endif()
target_sources(cpu_launcher PRIVATE ffi/cpu/loader.cc)

# Generated ops are compiled against the same skeletons.
install(DIRECTORY ffi/core ffi/cpu ffi/gpu DESTINATION _jax_mta/include
  FILES_MATCHING PATTERN *.h PATTERN *.cuh)

nanobind_add_stub(stub MODULE cpu OUTPUT cpu.pyi MARKER_FILE py.typed
  PYTHON_PATH $<TARGET_FILE_DIR:cpu_module> DEPENDS cpu_module)
file(CONFIGURE OUTPUT __init__.py CONTENT "\"\"\"The extension modules of jax_mta.\"\"\"\n")
install(FILES ${PROJECT_BINARY_DIR}/__init__.py ${PROJECT_BINARY_DIR}/py.typed DESTINATION _jax_mta)
