nybble_layer(reference
  SOURCES attention.cpp host_backend.cpp kernels.cpp linear.cpp math.cpp quantizers.cpp router.cpp sampler.cpp
  USES nybble_ops)
