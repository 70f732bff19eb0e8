nybble_layer(cpu
  SOURCES attention.cpp backend.cpp bf16_linear.cpp ceilings.cpp float_linear.cpp input_stage.cpp int8_linear.cpp
          kernels.cpp packing.cpp sampler.cpp simd.cpp workspace.cpp
  USES nybble_ops
  PRIVATE_USES nybble_reference hwy::hwy)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # Highway turns this on by a pragma, which GCC does not apply to implicit constructors. No kernel uses its instructions.
  target_compile_options(nybble_cpu PRIVATE -march=armv8-a+crypto)
endif()
