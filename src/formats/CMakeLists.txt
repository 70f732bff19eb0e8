nybble_layer(formats
  SOURCES adapter.cpp
          derived_weights.cpp packed_matrix.cpp plain_weights.cpp quantizer.cpp quantizer_loops.cpp
          random_weights.cpp rotation.cpp scheme.cpp weights.cpp
  USES nybble_base)
# Lets the compiler vectorise the codecs' comparisons. Results do not change.
target_compile_options(nybble_formats PRIVATE -fno-trapping-math -fopenmp-simd)
