add_library(test_rig STATIC amx_model.cpp rig.cpp)
target_include_directories(test_rig PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(test_rig PUBLIC nybble_registry GTest::gtest PRIVATE nybble_cpu nybble_compile_flags)

nybble_test(kernels
  SOURCES attention_test.cpp cpu_test.cpp cuda_small_runs_test.cpp decoding_test.cpp experts_test.cpp linear_test.cpp
          opencl_test.cpp rounding_test.cpp routing_test.cpp sampling_test.cpp transform_test.cpp
  USES nybble_checkpoint nybble_cpu nybble_reference test_rig)
if(NYBBLE_HAS_OPENCL)
  target_sources(kernels_test PRIVATE matrix_unit_test.cpp small_runs_test.cpp)
  target_link_libraries(kernels_test PRIVATE nybble_opencl)
endif()
if(NYBBLE_HAS_CUDA)
  target_sources(kernels_test PRIVATE narrow_mma_test.cpp)
  target_link_libraries(kernels_test PRIVATE nybble_cuda)
endif()
