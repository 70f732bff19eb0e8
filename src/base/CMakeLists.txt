nybble_layer(base
  SOURCES atomic_file.cpp atomic_folder.cpp certificates.cpp files.cpp folders.cpp host_buffer.cpp interruption.cpp
          json.cpp log.cpp machine.cpp progress.cpp shared_library.cpp strings.cpp terminal.cpp thread_pool.cpp work_pool.cpp
  USES ${NYBBLE_FMT} nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS}
  PRIVATE_USES CURL::libcurl PkgConfig::numa)
