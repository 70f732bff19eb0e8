nybble_layer(cpu
  SOURCES attention.cpp backend.cpp bf16_linear.cpp ceilings.cpp float_linear.cpp input_stage.cpp int8_linear.cpp
          kernels.cpp packing.cpp sampler.cpp simd.cpp workspace.cpp
  USES nybble_ops
  PRIVATE_USES nybble_reference hwy::hwy)
