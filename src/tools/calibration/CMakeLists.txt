nybble_layer(calibration
  SOURCES
    accelerator.cpp bit_budget.cpp blas.cpp calibrate.cpp error_feedback.cpp evaluate.cpp fit.cpp moments.cpp
    self_text.cpp sensitivity.cpp sites.cpp static_scales.cpp texts.cpp
  USES nybble_tools
  PRIVATE_USES nybble_cuda nybble_reference)
# Lets the compiler vectorise their loops. Results do not change.
set_source_files_properties(error_feedback.cpp fit.cpp moments.cpp sensitivity.cpp
  PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math;-fopenmp-simd")
