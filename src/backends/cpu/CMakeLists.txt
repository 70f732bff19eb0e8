nybble_layer(cpu
  SOURCES attention.cpp backend.cpp bf16_linear.cpp ceilings.cpp delta_net.cpp elementwise.cpp float_linear.cpp
          input_stage.cpp int8_linear.cpp kernels.cpp packing.cpp recurrences.cpp sampler.cpp simd.cpp
          sparse_attention.cpp workspace.cpp
  USES nybble_ops
  PRIVATE_USES nybble_reference hwy::hwy)
set_target_properties(nybble_cpu PROPERTIES UNITY_BUILD OFF)  # a file of kernels includes itself for each target
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # Highway turns this on by a pragma, which GCC does not apply to implicit constructors. No kernel uses its instructions.
  target_compile_options(nybble_cpu PRIVATE -march=armv8-a+crypto)
endif()
if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=")
  # With a check at each access, all targets would take over ten minutes to compile. They share their source.
  target_compile_definitions(nybble_cpu PRIVATE NYBBLE_X86_TARGETS=HWY_AVX2)
endif()
