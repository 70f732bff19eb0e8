nybble_layer(ops
  SOURCES delta_net.cpp gemm.cpp linear.cpp lora.cpp ngrams/ngrams.cpp op_chain.cpp program.cpp ranks.cpp
          row_error.cpp selection.cpp tile_table.cpp
  USES nybble_formats)
nybble_embed_file(nybble_ops shipped_tiles.json)

# Each folder with a kernel is a portable op. NYBBLE_PORTABLE_OPS hands their names to the CUDA back end.
file(GLOB kernels CONFIGURE_DEPENDS */*.cl)
foreach(kernel ${kernels})
  get_filename_component(op ${kernel} NAME_WE)
  set_property(GLOBAL APPEND PROPERTY NYBBLE_PORTABLE_OPS ${op})
  target_sources(nybble_ops PRIVATE ${op}/${op}.cpp)
  nybble_embed_file(nybble_ops ${op}/${op}.cl)
  string(APPEND declarations "std::vector<OpProblem> ${op}_examples();\n")
  string(APPEND entries "{\"${op}\",\n#include \"${op}.inc\"\n, ${op}_examples},\n")
endforeach()
configure_file(op_folders.cpp.in op_folders.cpp @ONLY)
target_sources(nybble_ops PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/op_folders.cpp)
