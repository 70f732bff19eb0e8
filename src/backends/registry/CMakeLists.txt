nybble_layer(registry
  SOURCES registry.cpp
  USES nybble_ops
  PRIVATE_USES nybble_reference nybble_cpu nybble_cuda nybble_opencl)
