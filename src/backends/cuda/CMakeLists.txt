# The rows of the kernel table are always built, so that any machine can explain a GPU.
nybble_layer(cuda SOURCES kernels.cpp op_rows.cpp warpgroup_tiles.cpp weight_layout.cpp USES nybble_gpu)
set_source_files_properties(kernels.cpp op_rows.cpp PROPERTIES
  COMPILE_DEFINITIONS NYBBLE_IS_BUILT=$<IF:$<BOOL:${NYBBLE_HAS_CUDA}>,true,false>)
if(NOT NYBBLE_HAS_CUDA)
  target_sources(nybble_cuda PRIVATE not_built.cpp)
  return()
endif()

target_sources(nybble_cuda PRIVATE
  attention.cpp backend.cpp delta_net.cpp dense_algebra.cpp driver.cpp expanded_mla.cpp input_stage.cpp linear.cpp
  nccl.cpp portable_op.cpp repack.cpp rms_norm.cpp router.cpp runtime.cpp self_test.cpp step_upload.cpp tensor_map.cpp
  warpgroup_args.cpp device/gemm_fp8.cu device/gemm_scaled.cu device/prologue.cu
  device/attention_warpgroups.cu device/expanded_mla.cu device/mla_warpgroups.cu device/widen_pages.cu)
set(portable_kernels
  device/attention.cu device/block_index.cu device/emulation.cu device/mla_decode.cu
  device/quantizers.cu device/rope.cu device/routing.cu device/rows.cu device/sampling.cu
  device/delta_chunks.cu device/delta_steps.cu device/rms_norm.cu device/wide_attention.cu)
# What op_rows.cpp loads.
target_sources(nybble_cuda PRIVATE
  hyper_write.cpp lora.cpp recurrent.cpp softplus_choice.cpp sparse_attention.cpp squared_relu.cpp streams.cpp
  device/sparse_mla.cu device/sparse_mla_warpgroups.cu)
list(APPEND portable_kernels
  device/entries.cu device/fused_router.cu device/hyper_write.cu device/indexer.cu device/kimi_chunks.cu device/mamba_chunks.cu
  device/narrow_gemv.cu device/recurrent_steps.cu device/softplus_choice.cu device/squared_relu.cu
  device/lora.cu device/streams.cu)
get_property(ops GLOBAL PROPERTY NYBBLE_PORTABLE_OPS)
foreach(op ${ops})
  string(APPEND sources "namespace ${op}_op {\n#include \"ops/${op}/${op}.cl\"\n}\n")
  string(APPEND choices "  if (op == \"${op}\") return portable::launch_kernel<portable::${op}_op::Kernel>;\n")
endforeach()
configure_file(portable_ops.cu.in portable_ops.cu @ONLY)
list(APPEND portable_kernels ${CMAKE_CURRENT_BINARY_DIR}/portable_ops.cu)
# One file for each element and GEMM, so that they compile in parallel.
foreach(element BF16 E2M1 E2M3 E3M2 E4M3 E5M2 Int4 Int8)
  file(CONFIGURE OUTPUT gemm_${element}.cu @ONLY CONTENT [[
#include "backends/cuda/device/gemm.cuh"
template cudaError_t nybble::cuda::launch_gemm_of<nybble::Element::k@element@>(const Queue&, const GemmArgs&);
]])
  file(CONFIGURE OUTPUT warpgroups_${element}.cu @ONLY CONTENT [[
#include "backends/cuda/device/gemm_warpgroups.cuh"
template cudaError_t nybble::cuda::launch_warpgroups_of<nybble::Element::k@element@>(const Queue&, const WarpgroupArgs&);
]])
  file(CONFIGURE OUTPUT gemv_${element}.cu @ONLY CONTENT [[
#include "backends/cuda/device/gemv.cuh"
template cudaError_t nybble::cuda::launch_gemv_of<nybble::Element::k@element@>(
    const Queue&, const GemmArgs&, const std::optional<PrologueArgs>&, const Segments&);
]])
  list(APPEND portable_kernels ${CMAKE_CURRENT_BINARY_DIR}/gemm_${element}.cu)
  target_sources(nybble_cuda PRIVATE
    ${CMAKE_CURRENT_BINARY_DIR}/gemv_${element}.cu ${CMAKE_CURRENT_BINARY_DIR}/warpgroups_${element}.cu)
endforeach()
target_sources(nybble_cuda PRIVATE ${portable_kernels})
# An array in local memory costs a GEMV microseconds, and no test would show it. All share the prologue of this one.
set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/gemv_BF16.cu PROPERTIES
  COMPILE_OPTIONS -Xptxas=--warn-on-local-memory-usage)
set_target_properties(nybble_cuda PROPERTIES UNITY_BUILD OFF)  # newer CMakes would join the files of kernels too
# All come from sm_80's PTX, as they would from the driver's compiler: the host uses what Hopper adds on Hopper alone.
string(REPLACE "," ",sm_" machine_code "sm_${NYBBLE_CUDA_ARCHITECTURES}")
set_source_files_properties(${portable_kernels} PROPERTIES
  COMPILE_OPTIONS "-gencode=arch=compute_80,code=[${machine_code},compute_80]")
# These use FP8 instructions, so from Ada on their code comes from sm_89's PTX.
string(REPLACE "," ";" architectures "${NYBBLE_CUDA_ARCHITECTURES}")
set(before_ada "")
set(from_ada sm_89)
foreach(architecture IN LISTS architectures)
  if(architecture LESS 89)
    string(APPEND before_ada "sm_${architecture},")
  elseif(architecture GREATER 89)
    string(APPEND from_ada ",sm_${architecture}")
  endif()
endforeach()
set(fp8_code "-gencode=arch=compute_89,code=[${from_ada},compute_89]")
set_source_files_properties(device/prologue.cu PROPERTIES
  COMPILE_OPTIONS "${fp8_code};-gencode=arch=compute_80,code=[${before_ada}compute_80]")
# Nothing times these two on their own cards, so the build must notice registers that spill.
set_source_files_properties(device/gemm_fp8.cu PROPERTIES COMPILE_OPTIONS "${fp8_code};-Xptxas=--warn-on-spills")
# With an older nvcc there is no such code, and the self-test refuses its row.
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.9)
  set_source_files_properties(device/gemm_scaled.cu PROPERTIES
    COMPILE_OPTIONS "-gencode=arch=compute_120f,code=sm_120f;-Xptxas=--warn-on-spills")
endif()
set_property(SOURCE device/quantizers.cu APPEND PROPERTY COMPILE_OPTIONS --fmad=false)
target_link_libraries(nybble_cuda PRIVATE CUDA::cudart_static)
set(cuda_flags -gencode=arch=compute_90a,code=sm_90a -Xfatbin=-compress-all --expt-relaxed-constexpr)
if(NYBBLE_WERROR)
  list(APPEND cuda_flags --Werror=all-warnings)
endif()
target_compile_options(nybble_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")
