# Test programs for what Python cannot reach. test_engine.py builds and runs them.
add_executable(core_test tests/native/core_test.cc)
target_link_libraries(core_test PRIVATE core)

function(jax_mta_add_engine_test backend language)
  set(source ${PROJECT_BINARY_DIR}/${backend}_engine_test.cc)
  file(CONFIGURE OUTPUT ${source} CONTENT
    "#include \"${PROJECT_SOURCE_DIR}/tests/native/engine_test.cc\"\n")
  set_source_files_properties(${source} PROPERTIES LANGUAGE ${language})
  add_executable(${backend}_engine_test ${source})
  target_link_libraries(${backend}_engine_test PRIVATE ${ARGN})
endfunction()
