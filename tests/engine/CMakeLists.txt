nybble_test(engine
  SOURCES engine_test.cpp fairness_test.cpp hybrid_test.cpp mla_test.cpp cuda_ops_test.cpp ops_test.cpp padding_test.cpp
          ranks_test.cpp speculation_test.cpp verify_test.cpp
  USES nybble_tools test_rig)
add_dependencies(engine_test nybble)  # which the other ranks run

add_executable(draft_driver draft_driver.cpp)
target_link_libraries(draft_driver PRIVATE nybble_compile_flags nybble_options)
