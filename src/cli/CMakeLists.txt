nybble_layer(cli
  SOURCES bench.cpp bench_kernels.cpp command_line.cpp explain.cpp model_options.cpp quantize.cpp run.cpp score.cpp
          serve.cpp tune.cpp verify.cpp
          flags/arguments.cpp flags/config_file.cpp flags/flag_names.cpp flags/model_flags.cpp flags/serve_command.cpp
          flags/serve_environment.cpp flags/serve_flags.cpp flags/values.cpp flags/vllm_flags.cpp
  PRIVATE_USES nybble_engine nybble_server CLI11::CLI11 PkgConfig::yaml_cpp)
target_compile_definitions(nybble_cli PRIVATE NYBBLE_VERSION="${PROJECT_VERSION}")
# The files that include CLI11, which is slow to optimise.
set_source_files_properties(command_line.cpp flags/model_flags.cpp flags/serve_flags.cpp PROPERTIES COMPILE_OPTIONS -O1)

add_executable(nybble main.cpp)
target_link_libraries(nybble PRIVATE nybble_cli nybble_flags)
