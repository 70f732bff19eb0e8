nybble_layer(cpu
  SOURCES backend.cpp kernels.cpp
  USES nybble_ops
  PRIVATE_USES nybble_reference hwy::hwy)
