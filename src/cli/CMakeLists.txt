nybble_layer(cli
  SOURCES bench.cpp bench_kernels.cpp command_line.cpp explain.cpp model_options.cpp quantize.cpp run.cpp score.cpp
          verify.cpp
  PRIVATE_USES nybble_engine CLI11::CLI11)
target_compile_definitions(nybble_cli PRIVATE NYBBLE_VERSION="${PROJECT_VERSION}")
set_source_files_properties(command_line.cpp PROPERTIES COMPILE_OPTIONS -O1)

add_executable(nybble main.cpp)
target_link_libraries(nybble PRIVATE nybble_cli nybble_flags)
