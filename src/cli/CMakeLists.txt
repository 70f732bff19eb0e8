nybble_layer(cli
  SOURCES bench.cpp bench_kernels.cpp chat.cpp command_line.cpp devices.cpp explain.cpp http_options.cpp
          line_editor.cpp print.cpp quantize.cpp rank.cpp replica_shares.cpp replicas.cpp
          run.cpp score.cpp serve.cpp tune.cpp verify.cpp
  PRIVATE_USES nybble_calibration nybble_options nybble_server nybble_tools ${LIBEDIT_LIBRARIES})
target_compile_definitions(nybble_cli PRIVATE NYBBLE_VERSION="${PROJECT_VERSION}")
set_source_files_properties(command_line.cpp PROPERTIES COMPILE_OPTIONS -O1)  # CLI11 is slow to optimise

add_executable(nybble main.cpp)
target_link_libraries(nybble PRIVATE nybble_cli nybble_compile_flags)
