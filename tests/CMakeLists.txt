include(GoogleTest)

# nybble_test(NAME SOURCES ... USES ...) makes the GoogleTest program NAME_test.
function(nybble_test name)
  cmake_parse_arguments(test "" "" "SOURCES;USES" ${ARGN})
  add_executable(${name}_test ${test_SOURCES})
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  # Test bodies gain nothing from the optimiser, and take twice as long to compile with it.
  target_compile_options(${name}_test PRIVATE -O1)
  target_link_libraries(${name}_test PRIVATE nybble_options ${test_USES} GTest::gmock GTest::gtest_main rapidcheck)
  gtest_discover_tests(${name}_test DISCOVERY_MODE PRE_TEST WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
                       PROPERTIES ENVIRONMENT RC_PARAMS=seed=1)
endfunction()

add_subdirectory(base)
add_subdirectory(hub)
add_subdirectory(tokenizer)
add_subdirectory(grammar)
add_subdirectory(reply)
add_subdirectory(kernels)
add_subdirectory(template)
add_subdirectory(checkpoint)
add_subdirectory(flags)
add_subdirectory(engine)
add_subdirectory(formats)
add_subdirectory(selection)
add_subdirectory(capi)
add_subdirectory(faults)
add_subdirectory(fuzz)
