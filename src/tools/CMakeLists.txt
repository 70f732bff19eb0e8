nybble_layer(tools
  SOURCES kernel_benchmark.cpp tuning.cpp verify/bench.cpp verify/layer_checks.cpp verify/op_checks.cpp
          verify/recording.cpp verify/stored_logits.cpp verify/verify.cpp
  USES nybble_engine)

add_subdirectory(calibration)
