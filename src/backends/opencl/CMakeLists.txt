# The rows of the kernel table are always built, so that any machine can explain a GPU.
nybble_layer(opencl SOURCES kernels.cpp strips.cpp USES nybble_gpu)
set_source_files_properties(kernels.cpp PROPERTIES COMPILE_DEFINITIONS NYBBLE_IS_BUILT=$<IF:$<BOOL:${NYBBLE_HAS_OPENCL}>,true,false>)
if(NOT NYBBLE_HAS_OPENCL)
  target_sources(nybble_opencl PRIVATE not_built.cpp)
  return()
endif()

target_sources(nybble_opencl PRIVATE
  api.cpp attention.cpp backend.cpp collectives.cpp compiler.cpp device_step.cpp devices.cpp input_stage.cpp
  linear.cpp portable_op.cpp queue.cpp router.cpp sampler.cpp self_test.cpp sources.cpp tiled_gemm.cpp)
target_include_directories(nybble_opencl SYSTEM PRIVATE ${OPENCL_HEADERS})
foreach(file arguments.h attention.cl attention_matrix.cl block_index.cl codecs.cl common.cl kv_cache.cl portable.cl gemm_few_rows.cl
             gemm_io.cl gemm_matrix.cl gemm_one_row.cl gemm_scaled.cl gemm_tiles.cl matrix_unit.cl prologue.cl rope.cl routing.cl rows.cl
             sampling.cl scaled_unit.cl strip_reader.cl wave_tiles.cl)
  nybble_embed_file(nybble_opencl device/${file})
endforeach()
nybble_embed_file(nybble_opencl ../gpu/portable_args.h)
