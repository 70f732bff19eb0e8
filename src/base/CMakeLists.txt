nybble_layer(base
  SOURCES atomic_folder.cpp files.cpp host_buffer.cpp json.cpp log.cpp machine.cpp progress.cpp strings.cpp thread_pool.cpp
  USES fmt::fmt nlohmann_json::nlohmann_json Threads::Threads
  PRIVATE_USES PkgConfig::numa)
