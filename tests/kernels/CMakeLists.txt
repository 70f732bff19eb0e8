nybble_test(kernels
  SOURCES attention_test.cpp cpu_test.cpp linear_test.cpp rig.cpp rounding_test.cpp sampling_test.cpp
  USES nybble_cpu nybble_registry nybble_reference)
