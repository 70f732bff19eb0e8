nybble_layer(options
  SOURCES arguments.cpp config_file.cpp flag_names.cpp model_download.cpp model_flags.cpp
          model_options.cpp serve_command.cpp serve_environment.cpp serve_flags.cpp serve_setup.cpp
          speculation_flags.cpp values.cpp vllm_flags.cpp wrong_model.cpp
  USES nybble_serving CLI11::CLI11
  PRIVATE_USES PkgConfig::yaml_cpp)
# The files that include CLI11, which is slow to optimise.
set_source_files_properties(model_flags.cpp serve_flags.cpp PROPERTIES COMPILE_OPTIONS -O1)
