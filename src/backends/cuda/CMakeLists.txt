# The rows of the kernel table are always built, so that any machine can explain a GPU.
nybble_layer(cuda SOURCES kernels.cpp weight_layout.cpp USES nybble_ops)
if(NOT NYBBLE_HAS_CUDA)
  target_sources(nybble_cuda PRIVATE not_built.cpp)
  return()
endif()

target_sources(nybble_cuda PRIVATE
  attention.cpp backend.cpp linear.cpp repack.cpp runtime.cpp step_upload.cpp
  device/attention.cu device/emulation.cu device/linear_float.cu device/linear_integer.cu device/prologue.cu
  device/rope.cu device/rows.cu device/sampling.cu)
target_link_libraries(nybble_cuda PRIVATE CUDA::cudart_static)
set(cuda_flags
  "-gencode=arch=compute_80,code=[sm_80,compute_80]" -gencode=arch=compute_90a,code=sm_90a
  -Xfatbin=-compress-all --expt-relaxed-constexpr)
if(NYBBLE_WERROR)
  list(APPEND cuda_flags --Werror=all-warnings)
endif()
target_compile_options(nybble_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")
